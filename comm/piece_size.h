// How two ranks of an all-to-all-v check that they mean the same piece.

#ifndef SHARD8_COMM_PIECE_SIZE_H_
#define SHARD8_COMM_PIECE_SIZE_H_

#include <cstdint>

#include "absl/status/status.h"
#include "comm/operation.h"
#include "device/view.h"

namespace shard8::comm {

// It has no padding, so it can travel as bytes.
struct PieceSize {
  PieceSize() = default;
  explicit PieceSize(View piece)
      : count(piece.count), dtype(piece.empty() ? 0 : static_cast<int64_t>(piece.dtype)) {}

  friend bool operator==(const PieceSize&, const PieceSize&) = default;

  int64_t count = 0;
  int64_t dtype = 0;  // Empty pieces are all alike.
};

// What a rank sends to one peer, and expects from that peer.
struct PeerSizes {
  PieceSize sent;
  PieceSize expected;
};

// An error that names both ranks, by their numbers in the operation's group, if the sizes differ.
absl::Status CheckPiece(const Operation& operation, int sender, PieceSize sent, int receiver,
                        PieceSize expected);

}  // namespace shard8::comm

#endif  // SHARD8_COMM_PIECE_SIZE_H_

#include "comm/piece_size.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "comm/types.h"
#include "device/within.h"

namespace shard8::comm {
namespace {

std::string InWords(PieceSize size) {
  if (size.count == 0) return "nothing";
  return absl::StrCat(size.count, " ", Name(static_cast<DType>(size.dtype)));
}

}  // namespace

absl::Status CheckPiece(const Operation& operation, int sender, PieceSize sent, int receiver,
                        PieceSize expected) {
  if (sent == expected) return absl::OkStatus();
  return Tagged(kMismatchTag,
                absl::FailedPreconditionError(absl::StrFormat(
                    "ranks disagree on %s: rank %d of that group sends %s to rank %d, which "
                    "expects %s; take the receive counts from an AllToAll of the send counts",
                    operation.Describe(), sender, InWords(sent), receiver, InWords(expected))));
}

}  // namespace shard8::comm

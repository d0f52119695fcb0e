#ifndef SHARD8_FSDP_OPTIM_ORTHOGONALIZER_H_
#define SHARD8_FSDP_OPTIM_ORTHOGONALIZER_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "device/arena.h"
#include "fsdp/groups.h"
#include "fsdp/layout.h"
#include "fsdp/whole_transfer.h"

namespace shard8::fsdp {

inline bool TakesMuon(const ParamSpec& param, absl::Span<const int> matrix_groups) {
  return param.trainable && std::ranges::count(matrix_groups, param.group) > 0;
}

// Names a parameter that Muon should take, and that is no matrix.
absl::Status CheckMatrices(const Layout& layout, absl::Span<const int> matrix_groups);

// The part of Muon that needs whole matrices. It works in rounds, in each of which a rank owns at
// most one matrix, or its part of one that is cut. The matrices of a `Sharding` go in the order of
// their cost, so the ranks of a round are about equally busy.
class Orthogonalizer {
 public:
  // Gets this rank's BF16 slice of a parameter's update, which may be empty.
  using SliceFunction = absl::FunctionRef<absl::Status(int param, View update)>;

  // The layout has passed `CheckMatrices`.
  Orthogonalizer(const Layout& layout, absl::Span<const int> matrix_groups, BufferArena& arena);

  // What a rank sends to and from the owners in a step, as a mean over the ranks.
  int64_t sent_bytes() const { return sent_bytes_; }

  // Collective. For each matrix that is `used`, `write` fills the slice, and `read` gets the same
  // slice of the orthogonalised whole.
  absl::Status Run(Stream& stream, const Groups& groups, const std::vector<bool>& used,
                   SliceFunction write, SliceFunction read) const;

 private:
  struct Task {
    int param = 0;
    int owner = 0;
  };

  struct Round {
    Sharding sharding = kDense;
    std::vector<Task> tasks;
  };

  void AddRounds(Sharding sharding, absl::Span<const int> matrix_groups);
  absl::Status RunNewtonSchulz(Stream& stream, const WholeTransfer& matrix,
                               comm::Communicator* tensor) const;

  const Layout& layout_;
  std::vector<Round> rounds_;
  int64_t sent_bytes_ = 0;
  View slices_;                 // This rank's, of one round.
  View whole_, gram_, factor_;  // The owner's X, S and T.
  View sums_;                   // Of a product, before they are scaled and rounded.
  View squares_;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_OPTIM_ORTHOGONALIZER_H_

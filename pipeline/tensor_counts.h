#ifndef SHARD8_PIPELINE_TENSOR_COUNTS_H_
#define SHARD8_PIPELINE_TENSOR_COUNTS_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "comm/communicator.h"
#include "device/stream.h"
#include "pipeline/stage.h"

namespace shard8::pipeline {

// As in `stage 2's output "mask"`.
std::string NameOfOutput(int stage, absl::Span<const TensorSpec> outputs, int tensor);

// Not public. How many elements each tensor between stages has in each round. Until a round is
// added, every tensor has its `max_count` in all rounds.
class TensorCounts {
 public:
  // `outputs` is by stage, and is borrowed.
  explicit TensorCounts(absl::Span<const std::vector<TensorSpec>> outputs) : outputs_(outputs) {}

  // Refuses a count that is out of range. `batch` names the round in that error.
  absl::Status AddRound(absl::FunctionRef<int64_t(int stage, int tensor)> count,
                        std::string_view batch);

  int64_t Of(int stage, int tensor, int round) const {
    return rounds_.empty() ? outputs_[stage][tensor].max_count : rounds_[round][stage][tensor];
  }

  // Collective. Issues empty collectives whose labels hold the counts. Whatever compares the ranks'
  // collectives then compares the counts too, and no GPU's host has to read or wait for anything.
  absl::Status Announce(comm::Communicator& pipeline, Stream& stream) const;

 private:
  absl::Span<const std::vector<TensorSpec>> outputs_;
  std::vector<std::vector<std::vector<int64_t>>> rounds_;  // By round, stage and tensor.
};

}  // namespace shard8::pipeline

#endif  // SHARD8_PIPELINE_TENSOR_COUNTS_H_

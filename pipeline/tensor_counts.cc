#include "pipeline/tensor_counts.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace shard8::pipeline {

std::string NameOfOutput(int stage, absl::Span<const TensorSpec> outputs, int tensor) {
  const std::string output = absl::StrCat("stage ", stage, "'s output");
  if (!outputs[tensor].name.empty()) return absl::StrCat(output, " \"", outputs[tensor].name, "\"");
  return outputs.size() == 1 ? output : absl::StrCat(output, " ", tensor);
}

absl::Status TensorCounts::AddRound(absl::FunctionRef<int64_t(int stage, int tensor)> count,
                                    std::string_view batch) {
  std::vector<std::vector<int64_t>>& round = rounds_.emplace_back(outputs_.size());
  for (int stage = 0; stage < std::ssize(outputs_); ++stage) {
    for (int tensor = 0; tensor < std::ssize(outputs_[stage]); ++tensor) {
      const int64_t given = round[stage].emplace_back(count(stage, tensor));
      const int64_t limit = outputs_[stage][tensor].max_count;
      if (given >= 0 && given <= limit) continue;
      return absl::InvalidArgumentError(
          absl::StrCat(NameOfOutput(stage, outputs_[stage], tensor), " has from 0 to ", limit,
                       " elements, but the count for ", batch, " is ", given,
                       given > limit ? "; raise its `max_count`, or make the batch smaller" : ""));
    }
  }
  return absl::OkStatus();
}

absl::Status TensorCounts::Announce(comm::Communicator& pipeline, Stream& stream) const {
  for (int stage = 0; stage < std::ssize(outputs_); ++stage) {
    std::string label = "the counts of";
    for (int tensor = 0; tensor < std::ssize(outputs_[stage]); ++tensor) {
      absl::StrAppend(&label, tensor == 0 ? " " : "; of ",
                      NameOfOutput(stage, outputs_[stage], tensor), ":");
      for (const auto& round : rounds_) absl::StrAppend(&label, " ", round[stage][tensor]);
    }
    ABSL_ASSIGN_OR_RETURN(comm::Future announced,
                          pipeline.Broadcast(stream, View{}, comm::Rank(0), label));
    ABSL_RETURN_IF_ERROR(announced.Wait(stream));
  }
  return absl::OkStatus();
}

}  // namespace shard8::pipeline

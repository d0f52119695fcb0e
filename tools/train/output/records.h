// The text of a run's logs. docs/training.md gives their formats.

#ifndef SHARD8_TOOLS_TRAIN_OUTPUT_RECORDS_H_
#define SHARD8_TOOLS_TRAIN_OUTPUT_RECORDS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/types/span.h"
#include "comm/operation.h"
#include "fp8/scaler.h"
#include "nlohmann/json_fwd.hpp"

namespace shard8::train {

// What a rank alone may learn during a step, as 0 or 1. The step's end adds them over the ranks.
struct StepFlags {
  float stopping = 0;
  float writing = 0;  // Its file of a checkpoint.
};

struct StepMetrics {
  int64_t step = 0;  // From 1.
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  double tokens_per_s = 0;
  bool skipped = false;
  std::optional<double> val_loss;
  std::vector<fp8::SlotReport> fp8;
  StepFlags flags;
  // At the step's end. The first two count earlier starts of the run.
  int64_t tokens = 0;
  double elapsed_s = 0;
  double time = 0;  // Since 1970.
  double epochs = 0;
  std::optional<int64_t> counted_tokens;  // For conversations: those that the loss is over.

  // Such a step has a loss of 0, and leaves the weights as they are.
  bool counts_nothing() const { return counted_tokens == 0; }
};

// Ends in a line feed. Doubles read back exactly, and those that are not finite are null.
std::string Dump(const nlohmann::ordered_json& json, int indent = -1);
// As in "model.layers.0.mlp.up_proj.input".
std::string NameOf(fp8::Slot slot, absl::Span<const fp8::Product> products);

std::string CollectivesRecord(int rank, std::string_view error,
                              absl::Span<const comm::Operation> operations);
std::string MetricsLine(const StepMetrics& metrics);
std::string Fp8Lines(const StepMetrics& metrics, absl::Span<const fp8::Product> products);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_OUTPUT_RECORDS_H_

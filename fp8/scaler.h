#ifndef SHARD8_FP8_SCALER_H_
#define SHARD8_FP8_SCALER_H_

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/communicator.h"
#include "device/device.h"
#include "fp8/cast_target.h"
#include "fp8/recipe.h"
#include "fp8/slot.h"
#include "fp8/tensor.h"

namespace shard8 {
class BufferArena;
}

namespace shard8::fp8 {

class Kernels;

struct Product {
  std::string name;  // Unique in its scaler.
  Recipe recipe;
};

struct ScalerOptions {
  // Counts saturated and underflowed elements and measures errors, for one more all-reduce in each
  // update.
  bool statistics = false;
  // For stochastic rounding.
  uint64_t seed = 0;
};

struct TargetOptions {
  std::optional<int> microbatch;  // As for `Scaler::Cast`.
  // The cast itself records the tensor in these slots, which saves a launch to clear its state and
  // one for each `Record`. The state then holds only the scales, so do not call `Record` for it.
  absl::Span<const Slot> record_in;
};

// Which slots an update covers. Those of the forward half are inputs and weights.
enum class Direction : uint8_t { kBoth, kForward, kBackward };

struct SlotState {
  std::vector<float> history;  // Amaxes, the oldest first.
  // A custom recipe's name, latest answer and state.
  std::string custom_name;
  float custom_scale = 0;
  std::vector<double> custom_state;

  friend bool operator==(const SlotState&, const SlotState&) = default;
};

// All that a scaler carries from one step to the next. It is the same on all ranks.
struct ScalerState {
  int64_t steps = 0;  // Updates of the backward half.
  std::map<std::string, std::array<SlotState, kRoles.size()>> products;  // By name, then by role.

  friend bool operator==(const ScalerState&, const ScalerState&) = default;
};

// Says what `Scaler::LoadState` would refuse, if anything.
absl::Status CheckState(const ScalerState& state);

// Not thread-safe. Its state is ordered by the streams it is given, so use one, or order them.
//
// Casts the tensors of a fixed set of products by their recipes, and keeps their amax histories and
// scales equal on all ranks. Those live on the device, and a step's calls never wait for it.
class Scaler {
 public:
  static absl::StatusOr<std::unique_ptr<Scaler>> Create(Stream& stream,
                                                        absl::Span<const Product> products,
                                                        const ScalerOptions& options = {});
  ~Scaler();

  // Indexed by `ProductId`.
  absl::Span<const Product> products() const { return products_; }

  // Casts `source`, FP32 or BF16, to a tensor with the slot's format and scale mode. It records
  // nothing, so it also serves evaluation and recomputation. Stochastic rounding depends only on
  // the seed, the step, `microbatch`, the product's name and the element, and is an error without a
  // `microbatch`.
  absl::Status Cast(Stream& stream, Slot slot, View source, const Tensor& to,
                    std::optional<int> microbatch = {});

  // Whether the slot has one scale that does not depend on the next tensor. Under delayed scaling
  // that is so once the slot has a history. It changes only between steps.
  bool KnowsScale(Slot slot) const;

  // For such a slot: lets the kernel that computes a tensor also cast it, with the bytes, scales
  // and amax that `Cast` would give. Launch that kernel on `stream`, before the next `Update`.
  absl::StatusOr<CastTarget> PrepareCast(Stream& stream, Slot slot, const Tensor& to,
                                         const TargetOptions& options = {});

  // Counts a cast tensor in the slot's next update. Call it from the backward pass, so that a
  // forward whose output is dropped leaves no trace. A weight counts only if its input does. A
  // tensor with no rows counts for nothing.
  absl::Status Record(Stream& stream, Slot slot, const Tensor& tensor);

  // Collective. Synchronises what was recorded by one functional MAX all-reduce, appends it to the
  // histories and sets the next scales. A slot that no rank recorded stays as it was.
  absl::Status Update(Stream& stream, comm::Communicator& ranks,
                      Direction direction = Direction::kBoth);

  // With `ScalerOptions::statistics`, says whether the next steps take them, as they do at first.
  // Call it between steps, on all ranks alike. A custom recipe that needs them keeps them on.
  void TakeStatistics(bool take) { wants_counts_ = take; }

  // One float in device memory: 1 if the latest `Update` met an amax that is not finite, else 0.
  // Saturation hides such a value from the gradients, so that step should be skipped.
  View non_finite() const { return non_finite_; }

  // The host's part of an update. Call it on all ranks alike, once the host has waited for the
  // update's stream. It runs custom recipes, and learns which slots have a history, which spares
  // them a pass over the data and the weights an all-reduce. Reports are by role, then by product.
  absl::StatusOr<std::vector<SlotReport>> FinishUpdate();

  // For checkpoints, between steps. They wait for the stream. Recipes may have changed: a slot
  // takes the newest amaxes that its history has room for, or the state of the same custom recipe,
  // and otherwise starts afresh, as does a product that the state does not name.
  absl::StatusOr<ScalerState> SaveState(Stream& stream) const;
  absl::Status LoadState(Stream& stream, const ScalerState& state);
  // Goes on from a scaler with other recipes, as `LoadState` would from its state. If that scaler
  // has had no update since it was loaded, this one gets all that was loaded.
  absl::Status TakeOver(Stream& stream, Scaler& previous);

 private:
  friend class ShardedWeights;
  struct HostSlot;

  Scaler(absl::Span<const Product> products, const ScalerOptions& options);

  int product_count() const { return static_cast<int>(products_.size()); }
  bool counting() const { return needs_counts_ || (options_.statistics && wants_counts_); }
  void Request(BufferArena& arena);
  absl::Status Allocate(Stream& stream);
  absl::StatusOr<int> IndexOf(Slot slot) const;
  std::string NameOf(int index) const;
  // Whether the slot's scale depends on the tensor that is being cast.
  bool NeedsAmax(int index) const;
  CastTarget TargetOf(int index, const Tensor& to, const uint32_t* amax) const;
  absl::StatusOr<CastTarget> CheckedTarget(Slot slot, const Tensor& to,
                                           std::optional<int> microbatch) const;
  // Casts a part of a tensor. `whole_amax` stands in for the part's, unless it is empty.
  absl::Status CastPart(Stream& stream, Slot slot, View source, const CastTarget& target,
                        View whole_amax);
  absl::Status RecordRange(Stream& stream, int first, int count, const TensorState* states);
  SlotReport ReportOf(int index) const;
  void NoteFit(int index, const SlotReport& report);
  absl::Status AskCustomRecipe(int index, int64_t step, const SlotReport& report);

  const Kernels* kernels_ = nullptr;
  const std::vector<Product> products_;
  ScalerOptions options_;
  std::vector<HostSlot> slots_;
  int64_t steps_ = 0;
  bool needs_counts_ = false;          // By a custom recipe.
  bool wants_counts_ = true;           // By `TakeStatistics`.
  std::optional<ScalerState> loaded_;  // Until the next update.

  std::vector<Buffer> buffers_;
  View rules_, history_, cursors_, scales_, records_, counts_, non_finite_;
  View host_scales_, host_records_, host_counts_;
};

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_SCALER_H_

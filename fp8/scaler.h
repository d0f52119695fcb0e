#ifndef SHARD8_FP8_SCALER_H_
#define SHARD8_FP8_SCALER_H_

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/communicator.h"
#include "device/device.h"
#include "device/id.h"
#include "fp8/recipe.h"
#include "fp8/tensor.h"

namespace shard8::fp8 {

class Kernels;
struct ScaleSource;

// A linear layer that runs in FP8, from 0.
using ProductId = Id<struct ProductTag>;

enum class Role : uint8_t { kInput, kWeight, kGradient };

// "input", "weight" or "grad_output".
std::string_view Name(Role role);

// One tensor of one product, with its own history and scale.
struct Slot {
  ProductId product;
  Role role = Role::kInput;
};

// The forward half is inputs and weights.
enum class Half : uint8_t { kBoth, kForward, kBackward };

// What a slot saw, on all ranks together, before its latest update.
struct SlotReport {
  Slot slot;
  DType format = DType::kE4M3;
  bool ran = false;  // If not, only `next_scale` has a meaning.
  float amax = 0;
  float scale_min = 0;  // They differ only while the slot has no history.
  float scale_max = 0;
  double saturated = 0;  // Shares of elements, with `Recipe::statistics`.
  double underflowed = 0;
  float next_scale = 0;  // Zero while the slot has no history.
};

// This rank's slice of a sharded weight, which may be empty.
struct WeightSlice {
  View master;  // FP32.
  View bytes;   // E4M3, as many.
};

// Not thread-safe. Its state is ordered by the streams it is given, so use one, or order them.
//
// The amax histories and scales of a fixed set of products, kept equal on all ranks. They live on
// the device, and nothing here waits for it.
class Scaler {
 public:
  static absl::StatusOr<std::unique_ptr<Scaler>> Create(Stream& stream, int products,
                                                        const Recipe& recipe = {});

  int products() const { return products_; }
  DType format(Role role) const {
    return role == Role::kGradient ? recipe_.gradient_format : DType::kE4M3;
  }

  // `fp8::Cast` with the slot's scale. It records nothing, so it also serves evaluation and
  // recomputation.
  absl::Status Cast(Stream& stream, Slot slot, View source, const Tensor& to);

  // Counts a cast tensor in the slot's next update. Call it from the backward pass, so that a
  // forward whose output is dropped leaves no trace. A weight counts only if its input does.
  absl::Status Record(Stream& stream, Slot slot, const Tensor& tensor);

  // Collective. Casts a slice of every product's weight, so that the slices of all ranks together
  // equal a cast of the whole. Writes one state for each product to `states`, in device memory.
  absl::Status CastWeightSlices(Stream& stream, comm::Communicator& ranks,
                                absl::Span<const WeightSlice> slices, TensorState* states);

  // `Record` for all of those slices.
  absl::Status RecordWeightSlices(Stream& stream, const TensorState* states);

  // Collective. Synchronises what was recorded by one functional MAX all-reduce, appends it to the
  // histories and sets the next scales. A slot that no rank recorded stays as it was.
  absl::Status Update(Stream& stream, comm::Communicator& ranks, Half half = Half::kBoth);

  // One float in device memory: 1 if the latest `Update` met an amax that is not finite, else 0.
  // Saturation hides such a value from the gradients, so that step should be skipped.
  View non_finite() const { return non_finite_; }

  // The latest update of each slot: by role, then by product. Call it only once the host has waited
  // for the stream of that update, and on all ranks alike: it also teaches the scaler which slots
  // have a history, which spares them a pass over the data and the weights an all-reduce.
  std::vector<SlotReport> ReadReport();

 private:
  Scaler(const Kernels& kernels, int products, const Recipe& recipe);

  absl::Status Allocate(Stream& stream);
  absl::StatusOr<int> IndexOf(Slot slot) const;
  float Limit(Role role) const;
  ScaleSource ScaleOf(int index, const uint32_t* amax) const;
  absl::Status RecordRange(Stream& stream, int first, int count, const TensorState* states);

  const Kernels& kernels_;
  const int products_;
  const Recipe recipe_;
  std::vector<bool> has_history_;  // By slot. May lag behind the device, which is only slower.

  std::vector<Buffer> buffers_;
  View history_, cursors_, scales_, records_, counts_, weight_amaxes_, non_finite_;
  View host_scales_, host_records_, host_counts_;
};

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_SCALER_H_

#ifndef SHARD8_FP8_KERNELS_H_
#define SHARD8_FP8_KERNELS_H_

#include <cstdint>

#include "absl/base/attributes.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "device/back_ends.h"
#include "fp8/cast_target.h"
#include "fp8/fp4.h"
#include "fp8/slot_state.h"
#include "fp8/tensor.h"

namespace shard8::fp8 {

// All pointers in this file point to device memory.

// Its tensor may have no elements.
struct CastArgs : CastTarget {
  View source;
  Fp4Options fp4;
};

// As many transposes as one launch takes.
inline constexpr int kMaxTransposes = 8;

// Whether a tensor's transpose has the same bytes and scales in another order. Otherwise its blocks
// run along the other dimension, and it is cast from the source.
constexpr bool SharesScalesWithTranspose(ScaleMode mode) {
  return mode == ScaleMode::kTensor || mode == ScaleMode::kBlock128;
}

// Whether a block's scale counts for the range in its tensor's state.
SHARD8_HOST_DEVICE inline bool CountsForRange(const CastArgs& args, uint32_t amax) {
  return args.count && IsUsable(amax);
}

// Writes both inverse scales of the square whose corner is this element.
SHARD8_HOST_DEVICE inline void WriteSquareScales(const Tensor& to, int64_t row, int64_t col,
                                                 float scale) {
  WriteScale(to.layout(), to.block_scales.data, row, col, scale);
  if (to.transposed_block_scales.count == 0) return;
  // NOLINTNEXTLINE(readability-suspicious-call-argument)
  WriteScale(to.transposed_layout(), to.transposed_block_scales.data, col, row, scale);
}

struct UpdateArgs {
  // Synchronised, for `count` slots that begin with the inputs or are the gradients, so `Ran` takes
  // an index into them in place of a slot. So do `rules`, `cursors` and `scales`.
  const SlotRecord* records = nullptr;
  int count = 0;
  int products = 0;
  const SlotRule* rules = nullptr;
  uint32_t* history = nullptr;  // Of all slots, zero where nothing is recorded yet.
  uint32_t* cursors = nullptr;  // Where the next amax goes.
  float* scales = nullptr;
  float* non_finite = nullptr;  // Set to 1 if an amax that counts is not finite.

  SHARD8_HOST_DEVICE uint32_t* HistoryOf(int i) const { return history + rules[i].offset; }

  // Adds record `i` to its history, if it has one, ran and has a usable amax. Says whether it did.
  SHARD8_HOST_DEVICE bool Append(int i) const {
    if (!Ran(records, i, products)) return false;
    if (!IsFinite(records[i].amax)) *non_finite = 1;
    if (!IsUsable(records[i].amax) || rules[i].length == 0) return false;
    HistoryOf(i)[cursors[i]] = records[i].amax;
    cursors[i] = (cursors[i] + 1) % rules[i].length;
    return true;
  }

  SHARD8_HOST_DEVICE void SetScale(int i, uint32_t largest) const {
    scales[i] = rules[i].NextScale(largest, records[i].amax);
  }
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  // Raises `*amax` to the largest magnitude in `source`.
  virtual absl::Status Amax(Stream& stream, View source, uint32_t* amax) const = 0;
  // With one scale. Unless `args.to` has a transpose, its shape does not matter.
  virtual absl::Status Cast(Stream& stream, const CastArgs& args) const = 0;
  // Of up to `kMaxTransposes` tensors.
  virtual absl::Status Transpose(Stream& stream, absl::Span<const Tensor> tensors) const = 0;

  // With scales along one dimension: each orientation from the source, by its own blocks' amaxes.
  // It leaves out an orientation whose bytes are empty.
  virtual absl::Status CastVectors(Stream& stream, const CastArgs& args) const = 0;

  // The same for FP4. Under `kVector16`, each orientation has its amax by then.
  virtual absl::Status CastFp4(Stream& stream, const CastArgs& args) const = 0;
  // `Amax` of what the Hadamard transform makes of the source's columns.
  virtual absl::Status HadamardAmax(Stream& stream, const CastArgs& args, uint32_t* amax) const = 0;

  // For `kBlock128`, on a run of a matrix's elements from `first` on. The first raises the amaxes
  // that the run touches, which lie as the scales do. The second takes all of them from
  // `args.scale.amax`, writes all scales, and casts the run to `args.to.bytes`.
  virtual absl::Status SquareAmaxes(Stream& stream, View source, int64_t first,
                                    const ScaleLayout& layout, uint32_t* amaxes) const = 0;
  virtual absl::Status CastSquares(Stream& stream, const CastArgs& args, int64_t first) const = 0;

  // Merges `count` states into as many records, and into `counts` unless that is null.
  virtual absl::Status Record(Stream& stream, const TensorState* states, int count,
                              SlotRecord* records, SlotCounts* counts) const = 0;

  // Calls `Append` for each record and, if it did, `SetScale` with the history's largest value.
  virtual absl::Status Update(Stream& stream, const UpdateArgs& args) const = 0;
};

ABSL_ATTRIBUTE_WEAK const Kernels* CpuKernels();
ABSL_ATTRIBUTE_WEAK const Kernels* CudaKernels();

inline absl::StatusOr<const Kernels*> KernelsFor(const Device& device) {
  return ChooseKernels(device, CpuKernels, CudaKernels);
}

absl::Status CheckShape(DType format, int64_t rows, int64_t cols);

absl::Status CheckDestination(const Tensor& to);
absl::Status CheckSource(View source, const Tensor& to);
absl::Status ClearState(Stream& stream, const Tensor& to);

// Casts to a valid tensor of any mode but `kTensor`, and adds to its state. Unless the mode
// `SharesScalesWithTranspose`, the tensor may have only a transpose. Unless `whole_amax` is empty,
// NVFP4 takes it for the amax of the source.
absl::Status CastByBlocks(const Kernels& kernels, Stream& stream, CastArgs args, View whole_amax);

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_KERNELS_H_

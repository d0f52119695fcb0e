#include "fp8/kernels.h"

#include <algorithm>
#include <mutex>

#include "device/cpu/targets.h"
#include "device/cpu/workers.h"
#include "fp8/cpu/blocks.h"
#include "fp8/cpu/caster.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fp8/cpu/kernels.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "fp8/cpu/amax-inl.h"
#include "fp8/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {
namespace {

using cpu::Range;
using cpu::Workers;

void TransposeRows(const Tensor& tensor, int64_t begin, int64_t end) {
  TransposePanel(tensor.bytes.as<uint8_t>() + begin * tensor.cols, tensor.cols, end - begin,
                 tensor.cols, tensor.transposed.as<uint8_t>() + begin, tensor.padded_rows());
}

int64_t RowGrain(const Tensor& tensor) {
  return RoundUp(CeilDiv(cpu::kGrain, tensor.cols), kPanel);
}

class VectorKernels final : public Kernels {
 public:
  absl::Status Amax(Stream& stream, View source, uint32_t* amax) const override {
    std::mutex mutex;
    Workers::Of(stream).For(source.count, cpu::kGrain, [&](Range range) HWY_ATTR {
      WithActivationType(source.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
        const uint32_t largest = AmaxOf(source.as<T>() + range.begin, range.size());
        const std::lock_guard lock(mutex);
        *amax = std::max(*amax, largest);
      });
    });
    return absl::OkStatus();
  }

  absl::Status Cast(Stream& stream, const CastArgs& args) const override {
    const Tensor& to = args.to;
    const float scale = args.scale.Resolve();
    if (args.slots > 0) *to.state = {};
    SetScale(*to.state, scale);
    const bool flat = to.transposed.empty() || args.source.empty();
    // Without a transpose, each element is a row.
    const int64_t cols = flat ? 1 : to.cols;
    const int64_t panel = flat ? args.source.count : kPanel;
    CastInParallel(stream, args, args.source.count / cols, flat ? cpu::kGrain : RowGrain(to),
                   [&](Range rows, TensorState& seen) HWY_ATTR {
                     for (int64_t row = rows.begin; row < rows.end; row += panel) {
                       const int64_t end = std::min(rows.end, row + panel);
                       CastOnCpu(args,
                                 {.first = row * cols,
                                  .cols = (end - row) * cols,
                                  .scales = {&scale},
                                  .to = to.bytes.as<uint8_t>() + row * cols},
                                 seen);
                       if (!flat) TransposeRows(to, row, end);
                     }
                   });
    for (int i = 0; i < args.slots; ++i) Merge(*to.state, *args.records[i], args.counts[i]);
    return absl::OkStatus();
  }

  absl::Status Transpose(Stream& stream, absl::Span<const Tensor> tensors) const override {
    for (const Tensor& tensor : tensors) {
      Workers::Of(stream).For(tensor.rows, RowGrain(tensor), [&](Range rows) {
        for (int64_t row = rows.begin; row < rows.end; row += kPanel) {
          TransposeRows(tensor, row, std::min(rows.end, row + kPanel));
        }
      });
    }
    return absl::OkStatus();
  }

  absl::Status CastVectors(Stream& stream, const CastArgs& args) const override {
    CastVectorsOnCpu(stream, args);
    return absl::OkStatus();
  }

  absl::Status CastFp4(Stream& stream, const CastArgs& args) const override {
    CastFp4OnCpu(stream, args);
    return absl::OkStatus();
  }

  absl::Status HadamardAmax(Stream& stream, const CastArgs& args, uint32_t* amax) const override {
    HadamardAmaxOnCpu(stream, args, amax);
    return absl::OkStatus();
  }

  absl::Status SquareAmaxes(Stream& stream, View source, int64_t first, const ScaleLayout& layout,
                            uint32_t* amaxes) const override {
    SquareAmaxesOnCpu(stream, source, first, layout, amaxes);
    return absl::OkStatus();
  }

  absl::Status CastSquares(Stream& stream, const CastArgs& args, int64_t first) const override {
    CastSquaresOnCpu(stream, args, first);
    return absl::OkStatus();
  }

  absl::Status Record(Stream& /*stream*/, const TensorState* states, int count, SlotRecord* records,
                      SlotCounts* counts) const override {
    for (int i = 0; i < count; ++i) {
      Merge(states[i], records[i], counts == nullptr ? nullptr : counts + i);
    }
    return absl::OkStatus();
  }

  absl::Status Update(Stream& /*stream*/, const UpdateArgs& args) const override {
    for (int i = 0; i < args.count; ++i) {
      if (!args.Append(i)) continue;
      const uint32_t* history = args.HistoryOf(i);
      Words largest = hn::Zero(kU);
      ForVectors(args.rules[i].length, [&](int64_t at, int64_t n) SHARD8_LAMBDA {
        largest = hn::Max(largest, LoadLanes(kU, history + at, n));
      });
      args.SetScale(i, hn::ReduceMax(kU, largest));
    }
    return absl::OkStatus();
  }
};

const Kernels* GetKernels() {
  static const VectorKernels kKernels;
  return &kKernels;
}

}  // namespace
}  // namespace shard8::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::fp8 {

HWY_EXPORT(GetKernels);
const Kernels* CpuKernels() { return HWY_DYNAMIC_DISPATCH(GetKernels)(); }

}  // namespace shard8::fp8
#endif

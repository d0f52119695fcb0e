// cuDNN's attention, computed from the sizes and strides of its description alone. It refuses what
// the real one refuses, and also the layouts that the real one takes without a check.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "models/cudnn/plan.h"
#include "tests/cuda_sim/machine.h"
#include "tests/support/reference.h"

namespace shard8::sim {
namespace {

namespace cudnn = models::cudnn;

// Whether each dimension steps over all that those with smaller strides cover.
bool HasNoOverlap(const cudnn::Layout& layout) {
  std::array<int, 4> order = {0, 1, 2, 3};
  std::ranges::sort(order, {}, [&](int i) { return layout.strides[i]; });
  int64_t covered = 1;
  for (const int i : order) {
    if (layout.sizes[i] == 1) continue;
    if (layout.strides[i] < covered) return false;
    covered += (layout.sizes[i] - 1) * layout.strides[i];
  }
  return true;
}

std::string_view FlawOf(const cudnn::Description& of) {
  const auto [sequences, heads, length, size] = of.q.sizes;
  if (of.k.sizes != of.v.sizes || of.y.sizes != of.q.sizes ||
      of.k.sizes != std::array{sequences, of.k.sizes[1], length, size} ||
      of.log_sums.sizes != std::array<int64_t, 4>{sequences, heads, length, 1}) {
    return "the sizes do not match";
  }
  if (heads % of.k.sizes[1] != 0) return "the key heads do not divide the heads";
  if (size % 8 != 0 || size > 256) return "the head size is not a multiple of 8 up to 256";
  if (of.backward && length == 1) return "s_q = s_kv = 1 is not supported";
  if (of.log_sums.dtype != DType::kF32 ||
      of.log_sums.strides != std::array<int64_t, 4>{heads * length, length, 1, 1}) {
    return "the statistics are not dense FP32";
  }
  for (const cudnn::Layout& layout : {of.q, of.k, of.v, of.y}) {
    const auto& strides = layout.strides;
    if (layout.dtype != DType::kBF16) return "a tensor is not BF16";
    if (strides[3] != 1 || (strides[0] | strides[1] | strides[2]) % 8 != 0) {
      return "a head is not contiguous and aligned to 16 bytes";
    }
    if (!HasNoOverlap(layout)) return "strides overlap";
  }
  return "";
}

// All positions of one head of one sequence.
struct HeadOf {
  HeadOf(void* all, const cudnn::Layout& layout, int64_t sequence, int64_t head)
      : layout(layout),
        data(static_cast<uint16_t*>(all) + sequence * layout.strides[0] +
             head * layout.strides[1]) {}

  uint16_t& At(size_t i) const {
    return data[i / layout.sizes[3] * layout.strides[2] + i % layout.sizes[3]];
  }

  std::vector<float> Read() const {
    std::vector<float> values(layout.sizes[2] * layout.sizes[3]);
    for (size_t i = 0; i < values.size(); ++i) values[i] = testing::Decode(DType::kBF16, At(i));
    return values;
  }

  void Write(const std::vector<float>& values) const {
    for (size_t i = 0; i < values.size(); ++i) At(i) = testing::Encode(DType::kBF16, values[i]);
  }

  const cudnn::Layout& layout;
  uint16_t* data;
};

// As in any fused attention, the factors of each product are BF16, and the backward trusts the
// output and the statistics of the forward.
struct AttentionCall {
  using Values = std::vector<float>;

  static float ToBf16(float value) {
    return testing::Decode(DType::kBF16, testing::Encode(DType::kBF16, value));
  }

  float Dot(const Values& a, int64_t i, const Values& b, int64_t j) const {
    return std::inner_product(&a[i * size], &a[i * size] + size, &b[j * size], 0.0F);
  }

  void AddRow(Values& to, int64_t i, float factor, const Values& from, int64_t j) const {
    for (int64_t e = 0; e < size; ++e) to[i * size + e] += factor * from[j * size + e];
  }

  Values Forward(const Values& q, const Values& k, const Values& v, float* log_sums) const {
    Values y(q.size());
    for (int64_t i = 0; i < length; ++i) {
      Values scores(i + 1);
      for (int64_t j = 0; j <= i; ++j) scores[j] = Dot(q, i, k, j) * of.scale;
      const float max = std::ranges::max(scores);
      float sum = 0;
      for (float& score : scores) sum += score = std::exp(score - max);
      for (int64_t j = 0; j <= i; ++j) AddRow(y, i, ToBf16(scores[j]) / sum, v, j);
      log_sums[i] = max + std::log(sum);
    }
    if (fault == CudnnFault::kWrongOutput) std::fill(y.end() - size, y.end(), 1);
    return y;
  }

  void RunKeyHead(int64_t sequence, int64_t key_head) const {
    const auto head_of = [&](cudnn::Operand operand, const cudnn::Layout& layout, int64_t head) {
      return HeadOf(pointers[operand], layout, sequence, head);
    };
    const Values k = head_of(cudnn::kK, of.k, key_head).Read(),
                 v = head_of(cudnn::kV, of.v, key_head).Read();
    Values dk(k.size()), dv(v.size());
    const int64_t group = of.q.sizes[1] / of.k.sizes[1];
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      const Values q = head_of(cudnn::kQ, of.q, head).Read();
      float* log_sums = static_cast<float*>(pointers[cudnn::kLogSums]) +
                        (sequence * of.q.sizes[1] + head) * length;
      if (!of.backward) {
        head_of(cudnn::kY, of.y, head).Write(Forward(q, k, v, log_sums));
        continue;
      }
      const Values y = head_of(cudnn::kY, of.y, head).Read(),
                   dy = head_of(cudnn::kDy, of.y, head).Read();
      Values dq(q.size());
      for (int64_t i = 0; i < length; ++i) {
        const float mean = Dot(dy, i, y, i);
        for (int64_t j = 0; j <= i; ++j) {
          const float p = std::exp(Dot(q, i, k, j) * of.scale - log_sums[i]);
          const float ds = ToBf16(p * (Dot(dy, i, v, j) - mean) * of.scale);
          AddRow(dv, j, ToBf16(p), dy, i);
          AddRow(dk, j, ds, q, i);
          AddRow(dq, i, ds, k, j);
        }
      }
      head_of(cudnn::kDq, of.q, head).Write(dq);
    }
    if (!of.backward) return;
    if (fault == CudnnFault::kWrongGradient) std::fill(dv.end() - size, dv.end(), 1);
    head_of(cudnn::kDk, of.k, key_head).Write(dk);
    head_of(cudnn::kDv, of.v, key_head).Write(dv);
  }

  cudnn::Description of;
  cudnn::Pointers pointers;
  CudnnFault fault;
  int64_t length = of.q.sizes[2];
  int64_t size = of.q.sizes[3];
};

class SimulatedPlan final : public cudnn::Plan {
 public:
  SimulatedPlan(const cudnn::Description& description, int gpu, CudnnFault fault)
      : of_(description), gpu_(gpu), fault_(fault) {}

  // Less than the real one's, which //tests/cudnn holds against the planner's.
  int64_t workspace_bytes() const override {
    return 256 + (of_.backward ? 4 * of_.log_sums.sizes[0] * of_.log_sums.strides[0] : 0);
  }

  absl::Status Run(Stream& stream, const cudnn::Pointers& pointers, void* workspace) override {
    cudaSetDevice(stream.device().ordinal());
    Lock lock;
    const std::array layouts = {of_.q, of_.k, of_.v, of_.y, of_.log_sums,
                                of_.y, of_.q, of_.k, of_.v};
    const auto fits = [&](void* data, int64_t bytes) {
      return reinterpret_cast<uintptr_t>(data) % 16 == 0 && OnGpu(data, bytes, gpu_);
    };
    bool valid = fits(workspace, workspace_bytes());
    for (int operand = 0; operand < (of_.backward ? cudnn::kOperands : cudnn::kDy); ++operand) {
      const auto& [dtype, sizes, strides] = layouts[operand];
      int64_t last = 0;
      for (int i = 0; i < 4; ++i) last += (sizes[i] - 1) * strides[i];
      valid = valid && fits(pointers[operand], (last + 1) * SizeOf(dtype));
    }
    if (!valid) {
      return absl::InternalError("cuDNN: a tensor is misaligned, or not on the plan's GPU");
    }
    LoadKernel(lock, absl::StrCat("attention ", of_.backward, " of length ", of_.q.sizes[2]));
    counts.atomic_sums += of_.backward && !of_.deterministic ? 1 : 0;
    const auto run = [call = AttentionCall{of_, pointers, fault_}, workspace,
                      bytes = workspace_bytes()] {
      std::memset(workspace, 0xFF, bytes);
      for (int64_t i = 0; i < call.of.k.sizes[0] * call.of.k.sizes[1]; ++i) {
        call.RunKeyHead(i / call.of.k.sizes[1], i % call.of.k.sizes[1]);
      }
      return true;
    };
    return EnqueueLaunch(static_cast<cudaStream_t>(stream.native_handle()), run) == cudaSuccess
               ? absl::OkStatus()
               : absl::InternalError("cuDNN: the stream is not valid");
  }

 private:
  const cudnn::Description of_;
  const int gpu_;
  const CudnnFault fault_;
};

}  // namespace
}  // namespace shard8::sim

namespace shard8::models::cudnn {

absl::StatusOr<std::unique_ptr<Plan>> Build(const Description& description, Device& device) {
  cudaSetDevice(device.ordinal());
  sim::Lock lock;
  sim::WaitForNccl(lock, "cudnnCreate");
  const sim::CudnnFault fault = device.ordinal() == sim::machine.cudnn_faulty_gpu
                                    ? sim::machine.cudnn_fault
                                    : sim::CudnnFault::kNone;
  const std::string_view flaw =
      fault == sim::CudnnFault::kRefusal ? "no valid engine" : sim::FlawOf(description);
  if (!flaw.empty()) return absl::InternalError(absl::StrCat("cuDNN: ", flaw));
  return std::make_unique<sim::SimulatedPlan>(description, device.ordinal(), fault);
}

}  // namespace shard8::models::cudnn

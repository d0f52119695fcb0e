#include "models/cuda/gpu_kernels.h"
#include "models/cuda/runs.h"

namespace shard8::models {
namespace {

using namespace gpu;

// The division is the GPU's quick one, which is within two steps of FP32.
__device__ inline float Sigmoid(float x) { return __fdividef(1, 1 + Exp(-x)); }

template <typename T>
struct SwiGluForward {
  __device__ void Run() const {
    __shared__ typename Sink<T>::Memory memory;
    Sink<T> sink(y.wide, y.cast, packed, memory);
    const auto tile = fp8::Tile<>::At(blockIdx.x, gate.width);
    tile.ForEachRun(gate.count, gate.width, [&](int64_t row, int64_t col) {
      const auto gates = LoadRun<T>(gate, row, col, packed), ups = LoadRun<T>(up, row, col, packed);
      sink.Put(
          row, col,
          Map([](float g, float u) { return g * Sigmoid(g) * u; }, WidenAll(gates), WidenAll(ups)));
    });
    sink.Flush(tile);
    sink.Finish();
  }

  Rows gate, up;
  Output y;
  bool packed;
};

template <typename T>
struct SwiGluGradients {
  __device__ void Run() const {
    __shared__ typename Sink<T>::Memory memory[2];
    Sink<T> to_gate(dgate.wide, dgate.cast, packed, memory[0]);
    Sink<T> to_up(dup.wide, dup.cast, packed, memory[1]);
    const auto tile = fp8::Tile<>::At(blockIdx.x, gate.width);
    tile.ForEachRun(gate.count, gate.width, [&](int64_t row, int64_t col) {
      const auto gates = LoadRun<T>(gate, row, col, packed), ups = LoadRun<T>(up, row, col, packed);
      const auto dys = LoadRun<T>(dy, row, col, packed);
      Values of_gate, of_up;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float g = Widen(gates[i]);
        const float sigmoid = Sigmoid(g);
        const float scaled = Widen(dys[i]) * sigmoid;
        of_gate[i] = scaled * Widen(ups[i]) * fmaf(g, 1 - sigmoid, 1);
        of_up[i] = scaled * g;
      }
      to_gate.Put(row, col, of_gate);
      to_up.Put(row, col, of_up);
    });
    to_gate.Flush(tile);
    to_up.Flush(tile);
    to_gate.Finish();
    to_up.Finish();
  }

  Rows dy, gate, up;
  Output dgate, dup;
  bool packed;
};

}  // namespace

absl::Status GpuKernels::SwiGlu(Stream& stream, Rows gate, Rows up, const Output& y) const {
  return WithActivationType(gate.dtype, [&]<typename T>(T) {
    return Launch(stream, fp8::Tile<>::Count(gate.count, gate.width),
                  SwiGluForward<T>{gate, up, y, ArePacked({gate, up, y.wide})});
  });
}

absl::Status GpuKernels::SwiGluBackward(Stream& stream, View dy, Rows gate, Rows up,
                                        const Output& dgate, const Output& dup) const {
  const Rows of_y = Rows::Of(dy, gate.count, gate.width);
  const bool packed = ArePacked({of_y, gate, up, dgate.wide, dup.wide});
  return WithActivationType(gate.dtype, [&]<typename T>(T) {
    return Launch(stream, fp8::Tile<>::Count(gate.count, gate.width),
                  SwiGluGradients<T>{of_y, gate, up, dgate, dup, packed});
  });
}

}  // namespace shard8::models

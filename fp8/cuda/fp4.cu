// A thread takes one block of one orientation. Neighbouring threads take neighbouring lines, so a
// tile's 16 are half a warp.

#include "fp8/cuda/blocks.h"
#include "fp8/cuda/caster.h"

namespace shard8::fp8::gpu {
namespace {

// The source's rows, or its columns.
template <typename T>
struct SourceLines {
  static SourceLines Of(const CastArgs& args, bool transposed) {
    const Tensor& to = args.to;
    const T* from = args.source.as<T>();
    if (!transposed) return {from, to.rows, to.cols, to.cols, 1, false};
    return {from, to.cols, to.rows, 1, to.cols, args.fp4.hadamard};
  }

  int64_t BlocksFor(int64_t span) const {
    return CeilDiv(RoundUp(lines, kFp4Run) * CeilDiv(terms, span), kThreads);
  }
  __device__ int64_t line() const { return GlobalThread() % RoundUp(lines, kFp4Run); }
  __device__ int64_t block() const { return GlobalThread() / RoundUp(lines, kFp4Run); }

  // Zeros lie beyond the source.
  __device__ Floats<kFp4Run> Read(int64_t line, int64_t term) const {
    const int valid = line < lines ? static_cast<int>(std::min<int64_t>(terms - term, kFp4Run)) : 0;
    Floats<kFp4Run> run;
    int64_t at = line * line_stride + term * term_stride;
#pragma unroll
    for (int i = 0; i < kFp4Run; ++i, at += term_stride) run[i] = i < valid ? Widen(from[at]) : 0;
    if (!hadamard) return run;
    // Adding zero keeps negative zeros out of the results.
#pragma unroll
    for (int i = 0; i < kFp4Run; ++i) run[i] = fmaf(run[i], HadamardFactor(i), 0);
#pragma unroll
    for (int distance = 1; distance < kFp4Run; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kFp4Run; ++i) {
        if ((i & distance) != 0) continue;
        const float first = run[i], second = run[i + distance];
        run[i] = first + second;
        run[i + distance] = first - second;
      }
    }
    return WidenAll(NarrowAll<Bf16>(run));
  }

  const T* from;
  int64_t lines, terms;
  int64_t line_stride, term_stride;
  bool hadamard;
};

template <typename T>
struct FindHadamardAmax {
  __device__ void Run() const {
    const uint32_t largest =
        BlockReduce(AmaxOf(source.Read(source.line(), source.block() * kFp4Run)), Max());
    if (threadIdx.x == 0) Raise(amax, largest);
  }

  SourceLines<T> source;
  uint32_t* amax;
};

template <typename T>
struct CastFp4Blocks {
  __device__ uint64_t Encode(int64_t line, int64_t term, Fp4Block block, Tally& tally) const {
    constexpr DType kFormat = DType::kE2M1x2;
    const Floats<kFp4Run> run = source.Read(line, term);
    uint64_t codes = 0;
#pragma unroll
    for (int i = 0; i < kFp4Run; ++i) {
      float scaled = run[i] * block.scale;
      if (args.dither.on) {
        scaled = args.dither.Round(scaled, to.RandomIndex(line, term + i), kFormat);
      }
      const uint32_t code = ToE2M1(scaled);
      codes |= uint64_t{code} << 4 * i;
      if (args.count) {
        tally.Count(run[i], block.scale, block.flushes ? 0 : FromE2M1(code & 7), kFormat);
      }
    }
    return codes;
  }

  __device__ void Run() const {
    const ScaleLayout& layout = to.layout;
    const int64_t line = source.line(), first = source.block() * layout.block_cols();
    const int64_t end = std::min(layout.cols, first + layout.block_cols());
    // A block of 32 is read twice, since keeping it would take too many registers.
    uint32_t amax = 0;
#pragma unroll 1
    for (int64_t term = first; term < end; term += kFp4Run) {
      amax = Larger(amax, AmaxOf(source.Read(line, term)));
    }
    for (int distance = 1; args.fp4.tiles && distance < kFp4Run; distance *= 2) {
      amax = Larger(amax, __shfl_xor_sync(kAllLanes, amax, distance));
    }
    Tally tally(args);
    if (!source.hadamard) tally.NoteMagnitude(amax);
    if (line < layout.rows && first < end) {
      const Fp4Block block = to.BlockFor(amax, to.TensorScale());
      to.scales[layout.Index(line, first)] = block.code;
      if (CountsForRange(args, amax) && !block.flushes) NoteScale(*args.to.state, block.scale);
#pragma unroll 1
      for (int64_t term = first; term < end; term += kFp4Run) {
        reinterpret_cast<uint64_t*>(to.bytes)[(line * layout.cols + term) / kFp4Run] =
            Encode(line, term, block, tally);
      }
    }
    tally.Publish(layout.rows * layout.cols, /*scale=*/0);
  }

  CastArgs args;
  SourceLines<T> source;
  Fp4Lines to;
};

}  // namespace

absl::Status CastFp4(Stream& stream, const CastArgs& args) {
  return WithActivationType(args.source.dtype, [&]<typename T>(T) {
    const auto launch = [&](bool transposed) {
      const auto source = SourceLines<T>::Of(args, transposed);
      const Fp4Lines to = Fp4Lines::Of(args.to, transposed, args.fp4);
      return Launch(stream, source.BlocksFor(to.layout.block_cols()),
                    CastFp4Blocks<T>{args, source, to});
    };
    const absl::Status status = args.to.bytes.empty() ? absl::OkStatus() : launch(false);
    return status.ok() && !args.to.transposed.empty() ? launch(true) : status;
  });
}

absl::Status HadamardAmax(Stream& stream, const CastArgs& args, uint32_t* amax) {
  return WithActivationType(args.source.dtype, [&]<typename T>(T) {
    const auto source = SourceLines<T>::Of(args, /*transposed=*/true);
    return Launch(stream, source.BlocksFor(kFp4Run), FindHadamardAmax<T>{source, amax});
  });
}

}  // namespace shard8::fp8::gpu

// FP4 casts go by squares of 32 x 32 floats. A square is encoded down its columns, so that each
// lane of a vector has a block of its own. That gives the tensor's transpose; the transposed square
// gives the tensor.

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

#include "device/cpu/targets.h"
#include "device/cpu/workers.h"
#include "fp8/cpu/blocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fp8/cpu/fp4.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "device/cpu/tile-inl.h"
#include "fp8/cpu/caster-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shard8::fp8::HWY_NAMESPACE {
namespace {

constexpr int64_t kSide = 32;
// Squares above each other fill a cache line of the transpose.
constexpr int64_t kBand = 4 * kSide;
constexpr int64_t kCodesInWord = 8;
constexpr DType kE2M1 = DType::kE2M1x2;

template <typename T>
using PerLine = std::array<T, kSide>;

struct alignas(64) FloatSquare {
  // Zeros lie beyond the source.
  HWY_INLINE void Read(const CastArgs& args, int64_t top, int64_t left) {
    const int64_t cols = args.to.cols;
    const int64_t height = std::min(kSide, args.to.rows - top),
                  width = std::min(kSide, cols - left);
    if (height < kSide || width < kSide) rows = {};
    WithActivationType(args.source.dtype, [&]<typename T>(T) SHARD8_LAMBDA {
      const T* from = args.source.as<T>() + top * cols + left;
      for (int64_t row = 0; row < height; ++row, from += cols) {
        cpu::PrefetchToL2(from + 2 * kSide);
        for (int64_t i = 0; i < width; i += kLanes) Set(row, i, Load(from + i, kLanes));
      }
    });
  }

  HWY_INLINE void ReadTransposed(const FloatSquare& from) {
    for (int64_t i = 0; i < kSide; i += kLanes) {
      for (int64_t j = 0; j < kSide; j += kLanes) {
        TransposeSquare(&from.rows[i][j], kSide, &rows[j][i], kSide);
      }
    }
  }

  HWY_INLINE void ApplyHadamard() {
    for (int64_t top = 0; top < kSide; top += kFp4Run) {
      for (int64_t col = 0; col < kSide; col += kLanes) {
        std::array<Floats, kFp4Run> run;
        HWY_UNROLL(16)
        for (int i = 0; i < kFp4Run; ++i) {
          // Adding zero keeps negative zeros out of the results.
          run[i] = hn::MulAdd(At(top + i, col), Splat(HadamardFactor(i)), hn::Zero(kF));
        }
        HWY_UNROLL(4)
        for (int distance = 1; distance < kFp4Run; distance *= 2) {
          HWY_UNROLL(16)
          for (int i = 0; i < kFp4Run; ++i) {
            if ((i & distance) != 0) continue;
            const Floats first = run[i], second = run[i + distance];
            run[i] = hn::Add(first, second);
            run[i + distance] = hn::Sub(first, second);
          }
        }
        HWY_UNROLL(16)
        for (int i = 0; i < kFp4Run; ++i) Set(top + i, col, RoundToBf16(run[i]));
      }
    }
  }

  HWY_INLINE Floats At(int64_t row, int64_t col) const { return hn::Load(kF, &rows[row][col]); }
  HWY_INLINE void Set(int64_t row, int64_t col, Floats values) {
    hn::Store(values, kF, &rows[row][col]);
  }

  std::array<PerLine<float>, kSide> rows;
};

// One thread's share of an orientation.
class Fp4Encoder {
 public:
  HWY_INLINE Fp4Encoder(const CastArgs& args, bool transposed)
      : args_(args),
        to_(Fp4Lines::Of(args.to, transposed, args.fp4)),
        tensor_scale_(to_.TensorScale()) {}

  // The square's columns are the lines from `line` on, and its rows their terms from `term` on.
  HWY_NOINLINE void Encode(const FloatSquare& square, int64_t line, int64_t term) {
    const ScaleLayout layout = to_.layout;
    const int64_t lines = std::min(kSide, layout.rows - line);
    const int64_t terms = std::min(kSide, layout.cols - term);
    for (int64_t top = 0; top < terms; top += layout.block_cols()) {
      const int64_t bottom = std::min(terms, top + layout.block_cols());
      FindScales(square, top, bottom, line, term, lines);
      for (int64_t col = 0; col < lines; col += kLanes) {
        for (int64_t row = top; row < bottom; row += kCodesInWord) {
          hn::StoreU(WordsAt(square, row, col, to_.RandomIndex(line + col, term + row), lines), kU,
                     &words_[row / kCodesInWord][col]);
        }
      }
    }
    uint8_t* to = to_.bytes + (line * layout.cols + term) / 2;
    for (int64_t i = 0; i < lines; ++i, to += layout.cols / 2) {
      for (int64_t word = 0; word < terms / kCodesInWord; word += 2) {
        const uint64_t codes = words_[word][i] | uint64_t{words_[word + 1][i]} << 32;
        std::memcpy(to + 4 * word, &codes, sizeof(codes));
      }
    }
  }

  uint32_t amax() const { return amax_; }
  const Tally& tally() const { return tally_; }

 private:
  // Of the blocks that are the square's rows [top, bottom).
  HWY_INLINE void FindScales(const FloatSquare& square, int64_t top, int64_t bottom, int64_t line,
                             int64_t term, int64_t lines) {
    PerLine<uint32_t> amaxes;
    for (int64_t col = 0; col < kSide; col += kLanes) {
      Words largest = hn::Zero(kU);
      for (int64_t row = top; row < bottom; ++row) {
        largest = hn::Max(largest, MagnitudeBits(square.At(row, col)));
      }
      hn::StoreU(largest, kU, &amaxes[col]);
    }
    const Fp4Lines to = to_;  // Byte stores may alias a member, but not this.
    const float tensor_scale = tensor_scale_;
    const int64_t shared = args_.fp4.tiles ? kFp4Run : 1;
    for (int64_t first = 0; first < lines; first += shared) {
      const uint32_t amax = *std::max_element(&amaxes[first], &amaxes[first] + shared);
      const Fp4Block block = to.BlockFor(amax, tensor_scale);
      amax_ = Larger(amax_, amax);
      if (CountsForRange(args_, amax) && !block.flushes) tally_.NoteScale(block.scale);
      for (int64_t i = first; i < std::min(lines, first + shared); ++i) {
        to.scales[to.layout.Index(line + i, term + top)] = block.code;
        scales_[i] = block.scale;
        kept_[i] = block.flushes ? 0 : 1;
      }
    }
    std::fill(scales_.begin() + lines, scales_.end(), 1);
  }

  // The codes of eight rows, in a word for each column. `index` is the first's, for the dither.
  HWY_INLINE Words WordsAt(const FloatSquare& square, int64_t top, int64_t col, int64_t index,
                           int64_t lines) {
    const Floats scales = hn::LoadU(kF, &scales_[col]);
    const Floats largest = Splat(MaxValue(kE2M1));
    Words words = hn::Zero(kU);
    for (int64_t row = top; row < top + kCodesInWord; ++row, index += to_.layout.rows) {
      const Floats values = square.At(row, col);
      const Floats scaled = hn::Mul(values, scales);
      Floats clamped = hn::IfThenElse(hn::Lt(hn::Abs(scaled), largest), hn::Abs(scaled), largest);
      if (args_.dither.on) clamped = RoundAtRandom(args_.dither, clamped, index, kE2M1);
      const Floats sign = hn::IfThenZeroElse(hn::IsNaN(scaled), hn::And(scaled, hn::SignBit(kF)));
      words = hn::Or3(hn::ShiftRight<4>(words), hn::ShiftLeft<28>(RoundToCode<1, 1>(clamped)),
                      hn::BitCast(kU, sign));
      if (!args_.count) continue;
      const Floats rounded = hn::Mul(NearestValues(clamped, kE2M1), hn::LoadU(kF, &kept_[col]));
      tally_.Count(values, scales, rounded, kE2M1, std::min(kLanes, lines - col));
    }
    return words;
  }

  const CastArgs& args_;
  const Fp4Lines to_;
  const float tensor_scale_;
  uint32_t amax_ = 0;
  Tally tally_;
  PerLine<float> scales_ = {};
  PerLine<float> kept_ = {};  // 0 for a block that `flushes`, and else 1.
  std::array<PerLine<uint32_t>, kSide / kCodesInWord> words_ = {};
};

// Calls `work(for_squares)` on each thread. `for_squares(body)` calls `body(square, top, left)` for
// that thread's squares of the source.
template <typename Work>
void ShareSquares(Stream& stream, const CastArgs& args, const Work& work) {
  const int64_t across = CeilDiv(args.to.cols, kSide);
  cpu::Workers::Of(stream).For(
      CeilDiv(args.to.rows, kBand) * across, CeilDiv(cpu::kGrain, kBand * kSide),
      [&](cpu::Range range) HWY_ATTR {
        work([&](const auto& body) SHARD8_LAMBDA {
          FloatSquare square;
          for (int64_t i = range.begin; i < range.end; ++i) {
            const int64_t band = i / across * kBand, left = i % across * kSide;
            for (int64_t top = band; top < std::min(args.to.rows, band + kBand); top += kSide) {
              square.Read(args, top, left);
              body(square, top, left);
            }
          }
        });
      });
}

void CastFp4Squares(Stream& stream, const CastArgs& args) {
  const Tensor& to = args.to;
  const bool transposes = !to.transposed.empty();
  std::mutex mutex;
  ShareSquares(stream, args, [&](const auto& for_squares) HWY_ATTR {
    Fp4Encoder rows(args, /*transposed=*/false), columns(args, transposes);
    for_squares([&](FloatSquare& square, int64_t top, int64_t left) SHARD8_LAMBDA {
      FloatSquare flipped;
      flipped.ReadTransposed(square);
      rows.Encode(flipped, top, left);
      if (!transposes) return;
      if (args.fp4.hadamard) square.ApplyHadamard();
      columns.Encode(square, left, top);
    });
    const std::lock_guard lock(mutex);
    to.state->amax = Larger(to.state->amax, rows.amax());
    rows.tally().AddTo(*to.state);
    columns.tally().AddTo(*to.state);
  });
}

void FindHadamardAmax(Stream& stream, const CastArgs& args, uint32_t* amax) {
  std::mutex mutex;
  ShareSquares(stream, args, [&](const auto& for_squares) HWY_ATTR {
    uint32_t largest = 0;
    for_squares([&](FloatSquare& square, int64_t, int64_t) SHARD8_LAMBDA {
      square.ApplyHadamard();
      largest = Larger(largest, AmaxOf(square.rows[0].data(), kSide * kSide));
    });
    const std::lock_guard lock(mutex);
    *amax = Larger(*amax, largest);
  });
}

}  // namespace
}  // namespace shard8::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shard8::fp8 {

HWY_EXPORT(CastFp4Squares);
HWY_EXPORT(FindHadamardAmax);

void CastFp4OnCpu(Stream& stream, const CastArgs& args) {
  HWY_DYNAMIC_DISPATCH(CastFp4Squares)(stream, args);
}

void HadamardAmaxOnCpu(Stream& stream, const CastArgs& args, uint32_t* amax) {
  HWY_DYNAMIC_DISPATCH(FindHadamardAmax)(stream, args, amax);
}

}  // namespace shard8::fp8
#endif

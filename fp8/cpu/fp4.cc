// FP4 casts go by squares of 32 x 32 floats. A square is encoded down its columns, so that each
// lane of a vector has a block of its own. That gives the tensor's transpose; the transposed square
// gives the tensor.

#include <algorithm>
#include <array>
#include <cfloat>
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
#include "fp8/cpu/amax-inl.h"
#include "fp8/cpu/rounding-inl.h"
#include "fp8/cpu/tally-inl.h"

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

// `Fp4Lines::BlockFor` of each lane.
struct Fp4Blocks {
  HWY_INLINE Fp4Blocks(const Fp4Lines& to, Words amaxes, float tensor_scale) {
    const Floats amax = hn::BitCast(kF, amaxes);
    const bool is_nvfp4 = to.layout.mode == ScaleMode::kVector16;
    if (is_nvfp4) {
      const Floats wanted = hn::Mul(amax, Splat(tensor_scale * (1 / 6.0F)));
      const Floats stored =
          NearestValues(hn::Min(wanted, Splat(MaxValue(DType::kE4M3))), DType::kE4M3);
      codes = RoundToCode<3, 7>(stored);
      scales = hn::Min(hn::Div(Splat(1), hn::Mul(stored, Splat(1 / tensor_scale))), Splat(FLT_MAX));
    } else {
      const Words exponents = hn::ShiftRight<23>(hn::Add(amaxes, SplatBits(to.exponent_rounding)));
      codes = hn::Sub(hn::Max(exponents, SplatBits(2)), SplatBits(2));
      scales = hn::BitCast(kF, hn::ShiftLeft<23>(hn::Sub(SplatBits(254), codes)));
    }
    const auto is_nan = hn::IsNaN(amax);
    codes = hn::IfThenElse(hn::RebindMask(kU, is_nan), SplatBits(is_nvfp4 ? 127 : 255), codes);
    scales = hn::IfThenElse(is_nan, amax, scales);
    kept = hn::IfThenElse(hn::RebindMask(kF, hn::Eq(codes, hn::Zero(kU))), Splat(is_nvfp4 ? 0 : 1),
                          Splat(1));
  }

  Words codes;
  Floats scales;
  Floats kept;  // 0 for a block that `flushes`, and else 1.
};

// One thread's share of an orientation.
class Fp4Encoder {
 public:
  HWY_INLINE Fp4Encoder(const CastArgs& args, bool transposed)
      : args_(args),
        to_(Fp4Lines::Of(args.to, transposed, args.fp4)),
        tensor_scale_(to_.TensorScale()),
        amax_(hn::Zero(kU)) {}

  // The square's columns are the lines from `line` on, and its rows their terms from `term` on.
  HWY_NOINLINE void Encode(const FloatSquare& square, int64_t line, int64_t term) {
    const Fp4Lines to = to_;  // Byte stores may alias a member, but not this.
    const int64_t lines = std::min(kSide, to.layout.rows - line);
    const int64_t terms = std::min(kSide, to.layout.cols - term);
    for (int64_t top = 0; top < terms; top += to.layout.block_cols()) {
      const int64_t bottom = std::min(terms, top + to.layout.block_cols());
      const PerLine<uint32_t> amaxes = AmaxesOf(square, top, bottom);
      PerLine<uint32_t> codes;
      for (int64_t col = 0; col < lines; col += kLanes) {
        const Fp4Blocks blocks(to, hn::LoadU(kU, &amaxes[col]), tensor_scale_);
        hn::StoreU(blocks.codes, kU, &codes[col]);
        const int64_t count = std::min(kLanes, lines - col);
        if (args_.count) NoteScales(blocks, &amaxes[col], count);
        for (int64_t row = top; row < bottom; row += kCodesInWord) {
          const int64_t index = to.RandomIndex(line + col, term + row);
          hn::StoreU(args_.count || args_.dither.on
                         ? WordsAt<true>(square, row, col, blocks, index, count)
                         : WordsAt<false>(square, row, col, blocks, index, count),
                     kU, &words_[row / kCodesInWord][col]);
        }
      }
      // The scales of 32 lines lie evenly apart.
      uint8_t* scales = to.scales + to.layout.Index(line, term + top);
      const int64_t step = to.layout.Index(1, 0);
      for (int64_t i = 0; i < lines; ++i) scales[i * step] = codes[i];
    }
    for (int64_t word = 0; word < terms / kCodesInWord; word += 2) {
      uint8_t* bytes = to.bytes + (line * to.layout.cols + term) / 2 + 4 * word;
      for (int64_t i = 0; i < lines; ++i, bytes += to.layout.cols / 2) {
        const uint64_t run = words_[word][i] | uint64_t{words_[word + 1][i]} << 32;
        std::memcpy(bytes, &run, sizeof(run));
      }
    }
  }

  HWY_INLINE uint32_t amax() const { return hn::ReduceMax(kU, amax_); }
  const Tally& tally() const { return tally_; }

 private:
  // Of the blocks, or the tiles, that are the square's rows [top, bottom).
  HWY_INLINE PerLine<uint32_t> AmaxesOf(const FloatSquare& square, int64_t top, int64_t bottom) {
    PerLine<uint32_t> amaxes;
    for (int64_t first = 0; first < kSide; first += kFp4Run) {
      Words of_tile = hn::Zero(kU);
      for (int64_t col = first; col < first + kFp4Run; col += kLanes) {
        Words largest = hn::Zero(kU);
        HWY_UNROLL(8)
        for (int64_t row = top; row < bottom; ++row) {
          largest = hn::Max(largest, MagnitudeBits(square.At(row, col)));
        }
        hn::StoreU(largest, kU, &amaxes[col]);
        of_tile = hn::Max(of_tile, largest);
      }
      amax_ = hn::Max(amax_, of_tile);
      for (int64_t col = first; args_.fp4.tiles && col < first + kFp4Run; col += kLanes) {
        hn::StoreU(hn::MaxOfLanes(kU, of_tile), kU, &amaxes[col]);
      }
    }
    return amaxes;
  }

  HWY_INLINE void NoteScales(const Fp4Blocks& blocks, const uint32_t* amaxes, int64_t count) {
    std::array<float, kLanes> scales;
    hn::StoreU(hn::Mul(blocks.scales, blocks.kept), kF, scales.data());
    for (int64_t i = 0; i < count; ++i) {
      if (CountsForRange(args_, amaxes[i]) && scales[i] > 0) tally_.NoteScale(scales[i]);
    }
  }

  // The codes of eight rows, in a word for each of `count` columns. `index` is the first element's,
  // for the dither. Without `kExtras` it neither counts nor rounds at random.
  template <bool kExtras>
  HWY_INLINE Words WordsAt(const FloatSquare& square, int64_t top, int64_t col,
                           const Fp4Blocks& blocks, int64_t index, int64_t count) {
    const Floats largest = Splat(MaxValue(kE2M1));
    // Only a block with a NaN has values that scale to NaN, and then all do.
    const Floats signs = hn::IfThenZeroElse(hn::IsNaN(blocks.scales), hn::SignBit(kF));
    Words words = hn::Zero(kU);
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kCodesInWord; ++i, index += to_.layout.rows) {
      const Floats values = square.At(top + i, col);
      const Floats scaled = hn::Mul(hn::Abs(values), blocks.scales);
      Floats clamped = hn::IfThenElse(hn::Lt(scaled, largest), scaled, largest);
      if (kExtras && args_.dither.on) clamped = RoundAtRandom(args_.dither, clamped, index, kE2M1);
      words = hn::Or3(hn::ShiftRight<4>(words), hn::ShiftLeft<28>(RoundToCode<1, 1>(clamped)),
                      hn::BitCast(kU, hn::And(values, signs)));
      if (!kExtras || !args_.count) continue;
      tally_.Count(values, blocks.scales, hn::Mul(NearestValues(clamped, kE2M1), blocks.kept),
                   kE2M1, count);
    }
    return words;
  }

  const CastArgs& args_;
  const Fp4Lines to_;
  const float tensor_scale_;
  Words amax_;
  Tally tally_;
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
  const bool has_rows = !to.bytes.empty(), transposes = !to.transposed.empty();
  std::mutex mutex;
  ShareSquares(stream, args, [&](const auto& for_squares) HWY_ATTR {
    // An encoder reads its orientation's amax, so one that stays unused takes the other's.
    Fp4Encoder rows(args, /*transposed=*/!has_rows), columns(args, transposes);
    for_squares([&](FloatSquare& square, int64_t top, int64_t left) SHARD8_LAMBDA {
      if (has_rows) {
        FloatSquare flipped;
        flipped.ReadTransposed(square);
        rows.Encode(flipped, top, left);
      }
      if (!transposes) return;
      if (args.fp4.hadamard) square.ApplyHadamard();
      columns.Encode(square, left, top);
    });
    const std::lock_guard lock(mutex);
    to.state->amax = Larger(to.state->amax, (has_rows ? rows : columns).amax());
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

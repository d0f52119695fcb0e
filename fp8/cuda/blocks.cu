#include "absl/status/status_macros.h"
#include "fp8/cuda/blocks.h"
#include "fp8/cuda/caster.h"

namespace shard8::fp8::gpu {
namespace {

constexpr int kSide = Square::kSide;

__device__ float ScaleOfBlock(const CastArgs& args, uint32_t amax) {
  const float scale = args.scale.rule.For(amax);
  if (CountsForRange(args, amax)) NoteScale(*args.to.state, scale);
  return scale;
}

// A word for each block of each line of a tile, a line being a row or a column.
struct TileBlocks {
  static constexpr int kMostInLine = 4;
  // A gap after each run's columns puts a warp's accesses into different banks.
  static constexpr int kStride = kSide + Square::kRuns;
  static constexpr int kWords = 2 * kMostInLine * kStride;

  __device__ uint32_t& At(bool column, int line, int block) {
    return words[((column ? kMostInLine : 0) + block) * kStride + line + line / kRun];
  }

  uint32_t words[kWords];
};

// Finds the amaxes of a tile's rows and columns, and casts it by each. It reads the tile again from
// the cache, since keeping it in registers would halve the occupancy. Whole rows span tiles, so
// under `kRow` a first launch only measures them into `line_amaxes`.
template <typename T, bool kPacked>
struct CastTileVectors {
  __device__ int span() const { return args.to.scale_mode == ScaleMode::kVector32 ? 32 : kSide; }
  __device__ bool has_rows() const { return args.to.bytes.count > 0; }
  __device__ bool transposes() const { return args.to.transposed.count > 0; }

  __device__ Pack<T, kRun> Read(const Square& tile, int i) const {
    return LoadRun<kPacked>(static_cast<const T*>(args.source.data) + tile.Offset(i),
                            tile.Valid(i));
  }

  __device__ void FindAmaxes(const Square& tile, TileBlocks& blocks) const {
    for (uint32_t i = threadIdx.x; i < TileBlocks::kWords; i += kThreads) blocks.words[i] = 0;
    __syncthreads();
    uint32_t of_columns[kRun] = {};
#pragma unroll 1
    for (int i = 0; i < Square::kRows; ++i) {
      const Pack<T, kRun> run = Read(tile, i);
      atomicMax(&blocks.At(false, Square::row() + i, Square::col() / span()), AmaxOf(run));
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        of_columns[j] = Larger(of_columns[j], MagnitudeBits(Widen(run[j])));
      }
    }
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      atomicMax(&blocks.At(true, Square::col() + j, Square::row() / span()), of_columns[j]);
    }
    __syncthreads();
  }

  // Turns the amaxes of this thread's line into scales. Lines past the edge keep zeros.
  __device__ void FindScales(const Square& tile, TileBlocks& blocks) const {
    static_assert(kThreads == 2 * kSide);
    const bool column = threadIdx.x >= kSide;
    const int line = static_cast<int>(threadIdx.x % kSide);
    const Tensor& to = args.to;
    const ScaleLayout layout = column ? to.transposed_layout() : to.layout();
    void* scales = column ? to.transposed_block_scales.data : to.block_scales.data;
    const int64_t row = (column ? tile.left() : tile.top()) + line;
    int64_t col = column ? tile.top() : tile.left();
    if (row >= layout.rows || !(column ? transposes() : has_rows())) return;
    for (int block = 0; block < kSide / span() && col < layout.cols; ++block, col += span()) {
      uint32_t& word = blocks.At(column, line, block);
      if (line_amaxes != nullptr) {
        uint32_t* whole = line_amaxes + (column ? to.rows : 0) + row;
        if (measures) return Raise(whole, word);
        word = *whole;
      }
      const float scale = ScaleOfBlock(args, word);
      if (line_amaxes == nullptr || col == 0) WriteScale(layout, scales, row, col, scale);
      word = ToBits(scale);
    }
  }

  __device__ void Run() const {
    __shared__ TileBlocks blocks;
    const Square tile(args.to, blockIdx.x);
    FindAmaxes(tile, blocks);
    FindScales(tile, blocks);
    if (measures) return;
    __syncthreads();

    Encoder encoder(args);
    __shared__ TileBytes<kSide> by_columns;
#pragma unroll 1
    for (int i = 0; i < Square::kRows && tile.Valid(i) > 0 && has_rows(); ++i) {
      const float scale = FromBits(blocks.At(false, Square::row() + i, Square::col() / span()));
      StoreRun<kPacked>(Encode(encoder, Read(tile, i), tile.Offset(i), scale),
                        static_cast<uint8_t*>(args.to.bytes.data) + tile.Offset(i), tile.Valid(i));
    }
#pragma unroll 1
    for (int i = 0; i < Square::kRows && tile.Valid(i) > 0 && transposes(); ++i) {
      const uint32_t* scales = &blocks.At(true, Square::col(), Square::row() / span());
      by_columns.Put(Square::row() + i, Square::col(),
                     Encode(encoder, Read(tile, i), tile.Offset(i),
                            [scales](int j) { return FromBits(scales[j]); }));
    }
    __syncthreads();
    if (transposes()) by_columns.StoreTransposed(args.to, tile.top(), tile.left());
    encoder.Publish((has_rows() && transposes() ? 2 : 1) * args.source.count, /*scale=*/0);
  }

  CastArgs args;
  uint32_t* line_amaxes;  // Of the rows and then the columns. Null unless the mode is `kRow`.
  bool measures;
};

// A run of a matrix's elements, taken in pieces that lie in one square: 16 if packed, and else 1.
template <typename T, bool kPacked>
struct SquareRuns {
  // Calls `body(index, count, values, place)` for this thread's pieces.
  template <typename Body>
  __device__ void ForEach(const Body& body) const {
    constexpr int kStep = kPacked ? kRun : 1;
    for (int64_t i = GlobalThread() * kStep; i < count; i += GlobalThreads() * kStep) {
      const ScaleLayout squares = {ScaleMode::kBlock128, 0, cols};
      body(i, kStep, LoadRun<kPacked>(from + i, kStep),
           squares.Index((first + i) / cols, (first + i) % cols));
    }
  }

  int64_t blocks() const { return BlocksFor(kPacked ? count / kRun : count); }

  const T* from;
  int64_t count;
  int64_t first;
  int64_t cols;
};

template <typename Runs>
struct FindSquareAmaxes {
  __device__ void Run() const {
    runs.ForEach([&](int64_t, int, const auto& values, int64_t place) {
      Raise(amaxes + place, AmaxOf(values));
    });
  }

  Runs runs;
  uint32_t* amaxes;
};

struct WriteAllSquareScales {
  template <int N>
  __device__ void At(int64_t i) const {
    const int64_t across = CeilDiv(args.to.cols, kSide);
    const int64_t row = i / across * kSide;
    const int64_t col = i % across * kSide;
    const uint32_t amax = args.scale.amax[args.to.layout().Index(row, col)];
    WriteSquareScales(args.to, row, col, ScaleOfBlock(args, amax));
  }

  CastArgs args;
};

template <typename Runs, bool kPacked>
struct CastSquareRuns {
  __device__ void Run() const {
    Encoder encoder(args);
    runs.ForEach([&](int64_t i, int count, const auto& values, int64_t place) {
      const Bytes bytes = Encode(encoder, values, i, args.scale.rule.For(args.scale.amax[place]));
      StoreRun<kPacked>(bytes, static_cast<uint8_t*>(args.to.bytes.data) + i, count);
    });
    encoder.Publish(args.source.count, /*scale=*/0);
  }

  Runs runs;
  CastArgs args;
};

// Calls `body` with the `SquareRuns` of `source`, and whether they are packed.
template <typename Body>
absl::Status WithSquareRuns(View source, int64_t first, int64_t cols, void* bytes,
                            const Body& body) {
  const bool packed = (source.count | first | cols) % kRun == 0 && Aligned({source.data, bytes});
  return WithRuns(source.dtype, packed, [&](auto type, auto is_packed) {
    using T = decltype(type);
    return body(
        SquareRuns<T, decltype(is_packed)::value>{source.as<T>(), source.count, first, cols},
        is_packed);
  });
}

}  // namespace

absl::Status CastVectors(Stream& stream, const CastArgs& args) {
  const Tensor& to = args.to;
  View lines;
  if (to.scale_mode == ScaleMode::kRow) {
    ABSL_ASSIGN_OR_RETURN(lines, stream.Scratch(DType::kU8, RowAmaxBytes(to.rows, to.cols)));
    ABSL_RETURN_IF_ERROR(stream.Zero(lines));
  }
  const bool packed =
      to.cols % kRun == 0 && Aligned({args.source.data, to.bytes.data, to.transposed.data});
  return WithRuns(args.source.dtype, packed, [&](auto type, auto runs) {
    const auto launch = [&](bool measures) {
      return Launch(stream, Square::Count(to),
                    CastTileVectors<decltype(type), decltype(runs)::value>{
                        args, lines.as<uint32_t>(), measures});
    };
    const absl::Status measured = lines.empty() ? absl::OkStatus() : launch(true);
    return measured.ok() ? launch(false) : measured;
  });
}

absl::Status SquareAmaxes(Stream& stream, View source, int64_t first, const ScaleLayout& layout,
                          uint32_t* amaxes) {
  return WithSquareRuns(source, first, layout.cols, nullptr, [&](auto runs, auto /*packed*/) {
    return Launch(stream, runs.blocks(), FindSquareAmaxes<decltype(runs)>{runs, amaxes});
  });
}

absl::Status CastSquares(Stream& stream, const CastArgs& args, int64_t first) {
  const Tensor& to = args.to;
  ABSL_RETURN_IF_ERROR(
      LaunchElementwise<1>(stream, Square::Count(to), false, WriteAllSquareScales{args}));
  return WithSquareRuns(args.source, first, to.cols, to.bytes.data, [&](auto runs, auto packed) {
    return Launch(stream, runs.blocks(),
                  CastSquareRuns<decltype(runs), decltype(packed)::value>{runs, args});
  });
}

}  // namespace shard8::fp8::gpu

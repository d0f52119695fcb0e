#ifndef SHARD8_FP8_SHARDED_WEIGHTS_H_
#define SHARD8_FP8_SHARDED_WEIGHTS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/communicator.h"
#include "device/arena.h"
#include "fp8/scaler.h"
#include "fp8/tensor.h"

namespace shard8::fp8 {

// This rank's part of a weight: any run of its elements, which may be empty.
struct WeightSlice {
  int64_t rows = 0;  // Of the whole.
  int64_t cols = 0;
  int64_t offset = 0;
  View master;  // FP32 or BF16.
  View bytes;   // E4M3, as many. Neither view is used unless the recipe `gathers_fp8`.
  // The matrix above may itself be one of the `parts` of a larger weight, which share a scale if
  // they have only one.
  int part = 0;
  int parts = 1;
  bool held = true;  // If not, only other ranks cast and use it.
  View wide = {};    // The masters as they travel, if that is in BF16.
};

// Not thread-safe. The scaler and the slices' memory must outlive it.
//
// Casts weights where they are sharded, so that they can be gathered as FP8. It holds the state and
// the scales of each whole weight, which every rank computes, so that only bytes travel.
class ShardedWeights {
 public:
  // Takes a slice for each of the scaler's products.
  static absl::StatusOr<std::unique_ptr<ShardedWeights>> Create(
      Stream& stream, Scaler& scaler, absl::Span<const WeightSlice> slices);

  // Counts the memory of such weights and of their scaler, for each of several `phases` that take
  // turns. Only the slices' shapes are read. Returns the bytes that an update all-reduces.
  static int64_t Plan(absl::Span<const std::vector<Product>> phases, const ScalerOptions& options,
                      absl::Span<const WeightSlice> slices, BufferArena& arena);

  // Collective. Of the `stale` weights, casts those whose recipes gather FP8, so that the slices of
  // all ranks together equal a cast of the whole. One MAX all-reduce settles every amax that a
  // scale needs, if any.
  absl::Status Cast(Stream& stream, comm::Communicator& ranks, absl::Span<const int> stale);

  // Whether `CastPiece` can take the place of `Cast` for a weight, because no scale waits for an
  // amax. It is the same on all ranks.
  bool CastsInPieces(int weight) const;
  // Casts a copy of the slice's masters from its element `first` on. The pieces come in order, and
  // an empty slice has one.
  absl::Status CastPiece(Stream& stream, int weight, int64_t first, View masters);

  // For a recipe that does not gather FP8: casts the gathered weight, which is this rank's part.
  // Unless `SharesScalesWithTranspose`, `to` may lack its bytes. A later call, which is not the
  // `first`, can then add the other orientation and its statistics, and leaves this one untouched.
  absl::Status CastGathered(Stream& stream, ProductId product, View gathered, const Tensor& to,
                            bool first);

  // Whether casts take statistics, which a custom recipe can ask for too.
  bool takes_statistics() const { return scaler_.options_.statistics; }

  // `Scaler::Record` for the latest cast of every weight.
  absl::Status Record(Stream& stream);

  // A whole weight, without its bytes. Unless the recipe gathers FP8 it has no scales either: cast
  // the gathered weight to a tensor with this one's state.
  const Tensor& tensor(ProductId product) const { return weights_[product.value()].whole; }

 private:
  struct Weight {
    WeightSlice slice;
    Tensor whole;
    // One for each place of its scales. Null if no other rank's are needed.
    uint32_t* amaxes = nullptr;
    View whole_amax;  // Of a weight in parts that are cast after each gather: the latest of those.
  };

  ShardedWeights(Scaler& scaler, absl::Span<const WeightSlice> slices, BufferArena& arena);

  void PlaceScales();
  absl::Status ClearStates(Stream& stream, int first, int count) const;
  absl::Status CastRun(Stream& stream, int weight, int64_t first, View masters) const;
  absl::Status SettleAmaxes(Stream& stream, comm::Communicator& ranks, absl::Span<const int> stale);

  Scaler& scaler_;
  std::vector<Weight> weights_;
  std::vector<Buffer> buffers_;
  View states_, amaxes_, whole_amaxes_, scales_;
};

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_SHARDED_WEIGHTS_H_

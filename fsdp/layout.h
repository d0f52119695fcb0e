#ifndef SHARD8_FSDP_LAYOUT_H_
#define SHARD8_FSDP_LAYOUT_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "fp8/scaler.h"
#include "fsdp/cut.h"
#include "fsdp/options.h"
#include "fsdp/spec.h"

namespace shard8::fsdp {

inline constexpr int kMaxInputs = 1 << 16;

// The two ways in which units are sharded, as indices. Without an expert group, all are dense.
enum Sharding : uint8_t { kDense, kExperts };
inline constexpr std::array kShardings = {kDense, kExperts};

// What a rank's layout takes from the mesh.
struct MeshPlace {
  int data_ranks = 1;
  int data_rank = 0;
  std::array<int, kShardings.size()> shards = {1, 0};  // The second is 0 without an expert group.
  int tensor_ranks = 1;
  int tensor_rank = 0;
  int expert_ranks = 1;
  int expert_rank = 0;

  // How many ranks that train on different data hold such a unit.
  int holders(Sharding sharding) const {
    return data_ranks / (sharding == kExperts ? expert_ranks : 1);
  }
};

// The parameters of one unit that share their types and trainability, padded and cut into equal
// shards.
struct FlatLayout {
  std::string label;                    // For collectives.
  absl::InlinedVector<DType, 1> wires;  // What it travels as, in each recipe phase.
  DType dtype = DType::kF32;            // The widest of those, which its buffers have room for.
  bool trainable = true;
  bool freezable = false;  // It then has only one parameter.
  bool frozen = false;     // By `Layout::SetFrozen`.
  bool has_cast = false;   // Whether what travels is a copy of the masters.
  int64_t alignment = 0;   // In elements, of each parameter and each shard.
  int64_t count = 0;       // With padding.
  int64_t shard_count = 0;
  int64_t gathered_offset = 0;  // Bytes into the unit's gathered buffer, if sharded.
  int64_t gradient_offset = 0;  // Elements into the unit's full gradient, if trainable.

  bool trains() const { return trainable && !frozen; }
};

struct ParamLayout {
  int flat = 0;
  int64_t offset = 0;  // Elements into the flat.
  int64_t count = 0;   // Of this rank's part.
  int parts = 1;       // Into which the tensor group cuts it.
  int part = 0;
  int fp8_layer = -1;  // Its `fp8::ProductId`, if it is quantised.
  // Bytes into the unit's gathered buffer: its transpose, or all of its cast if it travels as BF16.
  int64_t cast_offset = 0;
};

struct Interval {
  int64_t offset = 0;
  int64_t count = 0;
};

struct UnitLayout {
  UnitSpec spec;
  std::vector<FlatLayout> flats;
  std::vector<ParamLayout> params;
  int first_param = 0;  // In the order of all the model's parameters.
  int64_t gathered_bytes = 0;
  int64_t gradient_count = 0;
  std::vector<Interval> gradient_padding;
  Sharding sharding = kDense;
  // With one rank in its shard group, a shard is the whole flat, and is used where it lies.
  bool sharded = false;
  bool held = true;  // If not, its flats and buffers are empty.

  bool Trains(int param) const { return flats[params[param].flat].trains(); }
  bool HasGradients() const { return held && std::ranges::any_of(flats, &FlatLayout::trains); }
};

struct ParamPlace {
  int unit = 0;
  const ParamSpec& spec;
  const FlatLayout& flat;
  const ParamLayout& param;

  std::vector<int64_t> PartShape() const;
  Cut cut() const { return Cut::Of(spec.shape, spec.tensor_dim, param.parts); }
};

// Where everything lies. It is the same on all ranks that hold the same units, and allocates no
// device memory.
struct Layout {
  static absl::StatusOr<Layout> Create(absl::Span<const UnitSpec> specs, const MeshPlace& mesh,
                                       const Options& options);

  absl::Status CheckUnit(UnitId unit) const;
  // These two take an index into all the model's parameters.
  absl::Status CheckParam(int param) const;
  ParamPlace PlaceOf(int param) const;
  // Enough elements for any one rank's slices of these parameters, each padded to its flat's
  // alignment.
  int64_t RoomForSlices(absl::Span<const int> params) const;
  // By `fp8::ProductId`.
  std::vector<fp8::Product> Fp8LayersIn(int phase) const;

  // Says what `SetFrozen` cannot freeze, if anything.
  absl::Status CheckFrozen(absl::Span<const int> params) const;
  void SetFrozen(absl::Span<const int> params);

  MeshPlace mesh;
  std::vector<UnitLayout> units;
  int param_count = 0;
  int64_t largest_param = 0;  // In elements of a part.
  // This rank's shards of all units.
  int64_t master_count = 0;
  int64_t gradient_count = 0;
  int64_t cast_bytes = 0;
  int fp8_layers = 0;
  int recipe_phases = 1;
};

// The part of a parameter that one rank owns, which may be empty.
struct LocalSlice {
  int64_t param_offset = 0;
  int64_t shard_offset = 0;
  int64_t count = 0;
};

LocalSlice SliceOf(const FlatLayout& flat, const ParamLayout& param, int rank);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_LAYOUT_H_

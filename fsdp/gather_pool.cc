#include "fsdp/gather_pool.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "fp8/kernels.h"

namespace shard8::fsdp {
namespace {

View Place(View buffer, int64_t byte_offset, DType dtype, int64_t count) {
  return {buffer.Slice(byte_offset, 0).data, dtype, count};
}

bool HasOwnSlot(const UnitLayout& unit) {
  const UnitSpec& spec = unit.spec;
  return unit.held && (spec.tied || !spec.reshard_after_forward || !spec.reshard_after_backward);
}

}  // namespace

GatherPool::GatherPool(const Layout& layout, const Options& options, const Groups& groups,
                       ShardStore& store, BufferArena& arena)
    : layout_(layout),
      options_(options),
      groups_(groups),
      store_(store),
      own_(std::ranges::count_if(layout.units, HasOwnSlot)),
      units_(layout.units.size()) {
  auto own = own_.begin();
  std::array<int64_t, kShardings.size()> shared_bytes = {};
  const int most = options.max_open_passes + options.prefetch_depth + options.max_held_units;
  for (size_t i = 0; i < layout.units.size(); ++i) {
    const UnitLayout& unit = layout.units[i];
    if (HasOwnSlot(unit)) {
      own->buffer = arena.New(DType::kU8, unit.gathered_bytes, Purpose::kGatheredWeights);
      units_[i].own_slot = &*own++;
    } else if (unit.held) {
      shared_bytes[unit.sharding] = std::max(shared_bytes[unit.sharding], unit.gathered_bytes);
      if (std::ssize(shared_[unit.sharding]) < most) shared_[unit.sharding].emplace_back();
    }
  }
  for (const Sharding sharding : kShardings) {
    for (Slot& slot : shared_[sharding]) {
      slot.buffer = arena.New(DType::kU8, shared_bytes[sharding], Purpose::kGatheredWeights);
    }
  }
}

// Prefers a free slot, and else evicts a prefetch of a unit outside [spare_from, spare_to].
GatherPool::Slot* GatherPool::FindSlot(int unit, int spare_from, int spare_to) {
  if (units_[unit].slot != nullptr) return units_[unit].slot;
  if (units_[unit].own_slot != nullptr) return units_[unit].own_slot;
  std::vector<Slot>& shared = shared_[layout_.units[unit].sharding];
  if (const auto free = std::ranges::find(shared, -1, &Slot::unit); free != shared.end()) {
    return &*free;
  }
  for (Slot& slot : shared) {
    if (units_[slot.unit].held() || (slot.unit >= spare_from && slot.unit <= spare_to)) continue;
    Reshard(slot.unit);
    return &slot;
  }
  return nullptr;
}

absl::Status GatherPool::AwaitGathers(Slot& slot, Stream& stream) {
  for (comm::Future& gather : slot.gathers) {
    ABSL_RETURN_IF_ERROR(gather.Wait(stream));
    tracer_.Follow(slot.span, gather);
  }
  return tracer_.End(slot.span, stream);
}

absl::Status GatherPool::Gather(int unit, std::optional<int> microbatch, Slot& slot) {
  if (slot.unit == unit && !store_.IsWrittenSince(unit, slot.version)) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(AwaitGathers(slot, gather_stream()));
  slot.gathers.clear();
  ABSL_RETURN_IF_ERROR(store_.Refresh(gather_stream()));
  ABSL_RETURN_IF_ERROR(slot.readers.Guard(gather_stream()));
  ABSL_RETURN_IF_ERROR(layout_.units[unit].sharded ? StartGathers(unit, microbatch, slot)
                                                   : slot.ready.Mark(gather_stream()));
  if (slot.unit != unit) gathered_bytes_ += layout_.units[unit].gathered_bytes;
  slot.unit = unit;
  slot.version = store_.version();
  slot.derived = {};
  units_[unit].slot = &slot;
  return absl::OkStatus();
}

absl::Status GatherPool::StartGathers(int unit, std::optional<int> microbatch, Slot& slot) {
  slot.span = tracer_.Begin("gather", layout_.units[unit].spec.name, microbatch);
  const std::vector<FlatLayout>& flats = layout_.units[unit].flats;
  for (int i = 0; i < std::ssize(flats); ++i) {
    if (slot.unit == unit && store_.flat(unit, i).version <= slot.version) continue;
    const FlatLayout& flat = flats[i];
    const View wire = store_.flat(unit, i).wire;
    const View whole = Place(slot.buffer, flat.gathered_offset, wire.dtype, flat.count);
    ABSL_ASSIGN_OR_RETURN(comm::Future gather,
                          groups_.ShardsOf(layout_.units[unit])
                              .AllGather(gather_stream(), wire, whole, {flat.label, microbatch}));
    slot.gathers.push_back(std::move(gather));
  }
  return absl::OkStatus();
}

absl::Status GatherPool::Require(int unit, std::optional<int> microbatch) {
  if (Slot* slot = FindSlot(unit, unit, unit); slot != nullptr) {
    return Gather(unit, microbatch, *slot);
  }
  const std::string holders = absl::StrJoin(
      shared_[layout_.units[unit].sharding], ", ", [&](std::string* out, const Slot& slot) {
        absl::StrAppend(out, "\"", layout_.units[slot.unit].spec.name, "\"");
      });
  return absl::ResourceExhaustedError(absl::StrCat(
      "no buffer to gather unit \"", layout_.units[unit].spec.name, "\" into: they are held by ",
      holders, "; reshard one or raise max_open_passes or max_held_units"));
}

// Gathers the units with this sharding that follow `unit`.
absl::Status GatherPool::Prefetch(int unit, Sharding sharding, Direction direction,
                                  std::optional<int> microbatch) {
  const int step = direction == Direction::kForward ? 1 : -1;
  const auto counts = [&](int other) {
    return layout_.units[other].held && layout_.units[other].sharding == sharding;
  };
  int last = unit;
  for (int left = options_.prefetch_depth;
       left > 0 && last + step >= 0 && last + step < std::ssize(units_);) {
    last += step;
    if (counts(last)) --left;
  }
  for (int next = unit + step; next != last + step; next += step) {
    if (!counts(next)) continue;
    if (direction == Direction::kBackward && !layout_.units[next].spec.needs_backward()) continue;
    Slot* slot = FindSlot(next, std::min(unit, last), std::max(unit, last));
    if (slot == nullptr) break;
    ABSL_RETURN_IF_ERROR(Gather(next, microbatch, *slot));
    units_[next].prefetched = !units_[next].held();
  }
  return absl::OkStatus();
}

// After a gather, each orientation is made when a pass first reads it: by a transposition if the
// weight travelled as FP8, and else by a cast.
absl::Status GatherPool::DeriveFp8(int unit, Orientations reads, Stream& stream) {
  if (layout_.fp8_layers == 0) return absl::OkStatus();
  Slot& slot = *units_[unit].slot;
  // A weight's statistics are those of its latest gather, and must cover the forward's bytes.
  reads.plain |= store_.fp8_weights()->takes_statistics();
  const bool first = !slot.derived.plain && !slot.derived.transposed;
  const Orientations missing = {reads.plain && !slot.derived.plain,
                                reads.transposed && !slot.derived.transposed};
  const UnitLayout& layout = layout_.units[unit];
  std::vector<fp8::Tensor> transposes;
  bool cast_any = false;
  for (int param = 0; param < std::ssize(layout.params); ++param) {
    const int layer = layout.params[param].fp8_layer;
    if (layer < 0 || !RecipeOf(layer).casts(fp8::Role::kWeight)) continue;
    if (RecipeOf(layer).gathers_fp8()) {
      if (missing.transposed) transposes.push_back(Fp8Param(unit, param, {true, true}));
      continue;
    }
    // Orientations that share their scales come from one cast.
    const bool together =
        fp8::SharesScalesWithTranspose(RecipeOf(layer).scale_mode(fp8::Role::kWeight));
    const fp8::Tensor to = Fp8Param(unit, param, together ? Orientations{first, first} : missing);
    if (to.bytes.empty() && to.transposed.empty()) continue;
    ABSL_RETURN_IF_ERROR(std::exchange(cast_any, true) ? absl::OkStatus() : casts_.Guard(stream));
    ABSL_RETURN_IF_ERROR(store_.fp8_weights()->CastGathered(stream, fp8::ProductId(layer),
                                                            Gathered(unit, param), to, first));
  }
  ABSL_RETURN_IF_ERROR(cast_any ? casts_.Mark(stream) : absl::OkStatus());
  ABSL_RETURN_IF_ERROR(fp8::TransposeAll(stream, transposes));
  const bool queued = cast_any || !transposes.empty();
  ABSL_RETURN_IF_ERROR(queued ? slot.ready.Mark(stream) : absl::OkStatus());
  slot.derived.plain |= reads.plain;
  slot.derived.transposed |= reads.transposed;
  return absl::OkStatus();
}

absl::Status GatherPool::Open(int unit, Direction direction, Orientations reads,
                              std::optional<int> microbatch, Stream& stream) {
  Residency& residency = units_[unit];
  ABSL_RETURN_IF_ERROR(Require(unit, microbatch));
  // Other ranks need not run a pass on a unit that is held on request, so it may issue nothing.
  if (!on_request() || !residency.pinned) {
    if (layout_.units[unit].sharding == kDense) {
      ABSL_RETURN_IF_ERROR(Prefetch(unit, kDense, direction, microbatch));
    }
    if (layout_.mesh.shards[kExperts] > 0) {
      ABSL_RETURN_IF_ERROR(Prefetch(unit, kExperts, direction, microbatch));
    }
  }
  ABSL_RETURN_IF_ERROR(AwaitGathers(*residency.slot, stream));
  ABSL_RETURN_IF_ERROR(residency.slot->ready.Guard(stream));
  ABSL_RETURN_IF_ERROR(DeriveFp8(unit, reads, stream));
  const UnitSpec& spec = layout_.units[unit].spec;
  residency.keeps =
      direction == Direction::kForward ? !spec.reshard_after_forward : !spec.reshard_after_backward;
  residency.prefetched = false;
  ++residency.passes;
  ++residency.unreleased;
  return absl::OkStatus();
}

absl::Status GatherPool::Release(int unit, Stream& stream) {
  --units_[unit].unreleased;
  return units_[unit].slot->readers.Mark(stream);
}

void GatherPool::Close(int unit) {
  --units_[unit].passes;
  VacateIfUnheld(unit);
}

void GatherPool::VacateIfUnheld(int unit) {
  Residency& residency = units_[unit];
  if (residency.held() || residency.prefetched || residency.slot == nullptr) return;
  std::exchange(residency.slot, nullptr)->unit = -1;
  gathered_bytes_ -= layout_.units[unit].gathered_bytes;
}

absl::Status GatherPool::Unshard(int unit) {
  if (!layout_.units[unit].held) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Require(unit, std::nullopt));
  units_[unit].pinned = true;
  return absl::OkStatus();
}

absl::Status GatherPool::RenewHeldUnits() {
  for (int unit = 0; on_request() && unit < std::ssize(units_); ++unit) {
    ABSL_RETURN_IF_ERROR(units_[unit].pinned ? Require(unit, std::nullopt) : absl::OkStatus());
  }
  return absl::OkStatus();
}

void GatherPool::Reshard(int unit) {
  Residency& residency = units_[unit];
  residency.keeps = residency.pinned = residency.prefetched = false;
  VacateIfUnheld(unit);
}

bool GatherPool::IsUnsharded(int unit) const {
  const Residency& residency = units_[unit];
  if (residency.slot == nullptr || store_.IsWrittenSince(unit, residency.slot->version)) {
    return false;
  }
  return residency.unreleased > 0 || residency.keeps || residency.pinned || residency.prefetched;
}

absl::Status GatherPool::Drain(Stream& stream) {
  for (std::vector<Slot>* slots : {&shared_[kDense], &shared_[kExperts], &own_}) {
    for (Slot& slot : *slots) {
      ABSL_RETURN_IF_ERROR(AwaitGathers(slot, stream));
      ABSL_RETURN_IF_ERROR(slot.readers.Guard(stream));
      if (slot.unit < 0) continue;
      units_[slot.unit].prefetched = false;
      VacateIfUnheld(slot.unit);
    }
  }
  return absl::OkStatus();
}

View GatherPool::Gathered(int unit, int param) const {
  const ParamLayout& place = layout_.units[unit].params[param];
  const FlatLayout& flat = layout_.units[unit].flats[place.flat];
  const View wire = store_.flat(unit, place.flat).wire;
  const View whole =
      layout_.units[unit].sharded
          ? Place(units_[unit].slot->buffer, flat.gathered_offset, wire.dtype, flat.count)
          : wire;
  return whole.Slice(place.offset, place.count);
}

View GatherPool::Param(int unit, int param, Orientations reads) const {
  const int layer = layout_.units[unit].params[param].fp8_layer;
  return layer >= 0 && !RecipeOf(layer).offers_bf16() ? Fp8Param(unit, param, reads).bytes
                                                      : Gathered(unit, param);
}

fp8::Tensor GatherPool::Fp8Param(int unit, int param, Orientations reads) const {
  const ParamLayout& place = layout_.units[unit].params[param];
  const fp8::Recipe& recipe = RecipeOf(place.fp8_layer);
  const View derived = Place(units_[unit].slot->buffer, place.cast_offset,
                             recipe.format(fp8::Role::kWeight), place.count);
  fp8::Tensor tensor = store_.fp8_weights()->tensor(fp8::ProductId(place.fp8_layer));
  if (!recipe.casts(fp8::Role::kWeight)) return tensor;
  if (recipe.gathers_fp8()) {
    tensor.bytes = Gathered(unit, param);
    tensor.transposed = derived;
  } else {
    fp8::TensorState* const state = tensor.state;
    tensor = fp8::Tensor::Place(derived.data, derived.dtype, tensor.rows, tensor.cols,
                                tensor.scale_mode);
    tensor.state = state;
  }
  if (!reads.plain) tensor.bytes.count = 0;
  if (!reads.transposed || recipe.bf16.input_gradient) tensor.transposed = {};
  return tensor;
}

}  // namespace shard8::fsdp

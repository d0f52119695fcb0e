#include "fsdp/reducer.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace shard8::fsdp {
namespace {

bool SumsPlainFloats(const Options& options) {
  return options.reduce_dtype == DType::kF32 && !options.reproducible && !options.reduce_hook;
}

bool AccumulatesFloats(const Options& options) {
  return options.reduce != Reduce::kEveryMicrobatch && options.accumulate_dtype == DType::kF32;
}

}  // namespace

Reducer::Reducer(const Layout& layout, const Options& options, const Groups& groups,
                 ShardStore& store, BufferArena& arena)
    : layout_(layout),
      options_(options),
      groups_(groups),
      store_(store),
      units_(layout.units.size()),
      sums_(layout, options, groups, store, tracer_) {
  for (const Sharding sharding : kShardings) Allocate(sharding, arena);
}

void Reducer::Allocate(Sharding sharding, BufferArena& arena) {
  const auto take = [&](DType dtype, int64_t count) {
    return arena.New(dtype, count, Purpose::kFullGradients);
  };
  Lane& lane = lanes_[sharding];
  lane.in_shards = options_.accumulate_in_place && layout_.mesh.shards[sharding] == 1 &&
                   SumsPlainFloats(options_) &&
                   (options_.reduce == Reduce::kEveryMicrobatch || AccumulatesFloats(options_));
  lane.in_place = lane.in_shards || (options_.accumulate_in_place && AccumulatesFloats(options_));
  int64_t largest = 0;
  int64_t largest_untied = 0;
  for (size_t i = 0; i < layout_.units.size(); ++i) {
    if (layout_.units[i].sharding != sharding) continue;
    const int64_t count = layout_.units[i].gradient_count;
    const bool tied = layout_.units[i].spec.tied && !lane.in_place;
    largest = std::max(largest, count);
    if (!tied) largest_untied = std::max(largest_untied, count);
    units_[i].own_buffers.resize(tied ? options_.max_open_passes : 0);
    for (GradientBuffer& buffer : units_[i].own_buffers) buffer.memory = take(DType::kF32, count);
    if (options_.reduce == Reduce::kEveryMicrobatch || lane.in_shards) continue;
    units_[i].accumulator = take(options_.accumulate_dtype, count);
  }
  lane.buffers.resize(lane.in_place ? 0 : options_.max_open_passes + 1);
  for (GradientBuffer& buffer : lane.buffers) buffer.memory = take(DType::kF32, largest_untied);
  if (options_.reduce_dtype != DType::kF32 || options_.reproducible) {
    lane.wire = take(options_.reduce_dtype, largest);
  }
}

absl::Status Reducer::Start() {
  // A CPU's transports divide as they add. On a GPU, and where nothing is reduced, the division
  // would be a pass of its own, so it waits for the pass that takes the norm.
  for (Lane& lane : lanes_) {
    lane.divides_late = lane.in_shards ||
                        (SumsPlainFloats(options_) && groups_.device().kind() == DeviceKind::kCuda);
  }
  View shards = store_.all_gradients().First(0);
  for (int i = 0; i < std::ssize(units_); ++i) {
    const UnitLayout& unit = layout_.units[i];
    shards = shards.Slice(shards.count, unit.gradient_count / layout_.mesh.shards[unit.sharding]);
    if (LaneOf(i).in_shards) units_[i].accumulator = shards;
    if (LaneOf(i).in_place) units_[i].own_buffers.emplace_back().memory = units_[i].accumulator;
  }
  sums_.Start();
  ABSL_RETURN_IF_ERROR(groups_.mesh.shard->ReserveWorkspaces(MpiWorkspaces()));
  return tracer_.Attach(options_.trace, reduce_stream(), "reductions");
}

std::vector<int64_t> Reducer::MpiWorkspaces() const {
  if (options_.reproducible || options_.reduce_hook) return {};
  std::array<std::vector<int64_t>, kShardings.size()> by_lane;
  for (const UnitLayout& unit : layout_.units) {
    std::vector<int64_t> bytes;
    for (const FlatLayout& flat : unit.flats) {
      if (flat.trainable) {
        bytes.push_back((flat.count - flat.shard_count) * SizeOf(options_.reduce_dtype));
      }
    }
    std::ranges::sort(bytes, std::greater());
    std::vector<int64_t>& largest = by_lane[unit.sharding];
    largest.resize(std::max(largest.size(), bytes.size()));
    for (size_t i = 0; i < bytes.size(); ++i) largest[i] = std::max(largest[i], bytes[i]);
  }
  std::vector<int64_t> all;
  std::ranges::merge(by_lane[kDense], by_lane[kExperts], std::back_inserter(all), std::greater());
  return all;
}

void Reducer::Begin(int rounds, float divisor) {
  rounds_ = rounds;
  divisor_ = divisor;
}

GradientBuffer* Reducer::FreeBuffer(int unit) {
  auto& buffers =
      units_[unit].own_buffers.empty() ? LaneOf(unit).buffers : units_[unit].own_buffers;
  const auto buffer = std::ranges::find(buffers, false, &GradientBuffer::taken);
  return buffer == buffers.end() ? nullptr : &*buffer;
}

absl::StatusOr<GradientBuffer*> Reducer::Take(int unit, Stream& stream) {
  if (!layout_.units[unit].HasGradients()) return nullptr;
  const Unit& state = units_[unit];
  Lane& lane = LaneOf(unit);
  // A unit with buffers of its own has no spare one for a reduction in flight.
  ABSL_RETURN_IF_ERROR(!state.own_buffers.empty() && lane.in_flight.unit == unit
                           ? Complete(lane)
                           : absl::OkStatus());
  GradientBuffer* buffer = FreeBuffer(unit);
  if (buffer == nullptr) {
    return absl::FailedPreconditionError(
        lane.in_place ? "with accumulate_in_place, a unit has one backward pass at a time"
                      : "no gradient buffer is left after an earlier error");
  }
  ABSL_RETURN_IF_ERROR(buffer->users.Guard(stream));
  ABSL_RETURN_IF_ERROR(lane.in_shards ? store_.Guard(stream) : absl::OkStatus());
  buffer->accumulates = lane.in_place && (state.accumulated || (lane.in_shards && state.reduced));
  for (const Interval& padding : layout_.units[unit].gradient_padding) {
    if (buffer->accumulates) break;
    ABSL_RETURN_IF_ERROR(stream.Zero(buffer->memory.Slice(padding.offset, padding.count)));
  }
  buffer->taken = true;
  return buffer;
}

absl::Status Reducer::Submit(int unit, std::optional<int> microbatch, GradientBuffer& buffer) {
  Unit& state = units_[unit];
  Lane& lane = LaneOf(unit);
  if (on_request() && state.reduced) {
    return absl::FailedPreconditionError("its gradients have already been reduced in this step");
  }
  if (!groups_.AllowsRepeats(layout_.units[unit].spec) && !on_request() &&
      ++state.passes > rounds_) {
    return absl::FailedPreconditionError(
        "it has had more backward passes than the step has rounds");
  }
  // First, so that the last reduction's end does not wait for this pass's compute.
  ABSL_RETURN_IF_ERROR(on_request() ? absl::OkStatus() : Complete(lane));
  ABSL_RETURN_IF_ERROR(buffer.users.Guard(reduce_stream()));
  const View kept = state.accumulator;
  const View gradients = buffer.memory.First(kept.count);
  if (!kept.empty() && state.passes < rounds_) {
    const bool add = std::exchange(state.accumulated, true);
    buffer.taken = false;
    if (lane.in_place) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(store_.kernels().Accumulate(reduce_stream(), gradients, add, kept));
    return buffer.users.Mark(reduce_stream());
  }
  if (std::exchange(state.accumulated, false) && !lane.in_place) {
    ABSL_RETURN_IF_ERROR(
        store_.kernels().Accumulate(reduce_stream(), kept, /*add=*/true, gradients));
  }
  return StartReduction(unit, microbatch, buffer);
}

absl::Status Reducer::Flush(int unit) {
  Unit& state = units_[unit];
  const View kept = state.accumulator;
  // On request, ranks may have run different passes, so the choice cannot depend on this rank's.
  if (on_request() ? state.reduced || !layout_.units[unit].HasGradients() : !state.accumulated) {
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(Complete(LaneOf(unit)));
  // Open passes can hold all of a unit's own buffers, on every rank alike. It is then reduced
  // later.
  if (FreeBuffer(unit) == nullptr) {
    return on_request()
               ? absl::FailedPreconditionError("close a unit's backward passes before reducing it")
               : absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(GradientBuffer * buffer, Take(unit, reduce_stream()));
  const View gradients = buffer->memory.First(kept.count);
  if (!std::exchange(state.accumulated, false)) {
    ABSL_RETURN_IF_ERROR(reduce_stream().Zero(gradients));
  } else if (!LaneOf(unit).in_place) {
    ABSL_RETURN_IF_ERROR(
        store_.kernels().Accumulate(reduce_stream(), kept, /*add=*/false, gradients));
  }
  return StartReduction(unit, std::nullopt, *buffer);
}

absl::StatusOr<comm::Future> Reducer::Issue(int unit, const FlatLayout& flat, comm::Label label,
                                            View gradients, View shard) {
  const Lane& lane = LaneOf(unit);
  comm::Communicator& ranks = groups_.ShardsOf(layout_.units[unit]);
  const View wire =
      lane.wire.empty() ? gradients : lane.wire.Slice(flat.gradient_offset, flat.count);
  // Piece r of the result comes from rank r, and so the pieces are in the order of their
  // microbatches.
  if (options_.reproducible) return ranks.AllToAll(reduce_stream(), gradients, wire, label);

  // What is to be added to the shard lands in this rank's own piece first.
  const View target =
      lane.in_flight.add ? gradients.Slice(shard.count * ranks.rank().value(), shard.count) : shard;
  const Reduction reduction = {
      reduce_stream(), ranks, gradients, wire, target, lane.divides_late ? 1 : divisor_, label};
  ABSL_ASSIGN_OR_RETURN(comm::Future future, options_.reduce_hook ? options_.reduce_hook(reduction)
                                                                  : DivideAndSum(reduction));
  const View result = future.result();
  if (!IsWideFloat(result.dtype) || result.count != shard.count) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the reduce hook must yield %d floats, not %d %s", shard.count,
                        result.count, Name(result.dtype)));
  }
  if (Overlap(result, shard) && (result.data != shard.data || result.dtype != shard.dtype)) {
    return absl::InvalidArgumentError("a reduce hook's result in `shard` must fill it as FP32");
  }
  return future;
}

absl::Status Reducer::StartReduction(int unit, std::optional<int> microbatch,
                                     GradientBuffer& buffer) {
  ABSL_RETURN_IF_ERROR(store_.Guard(reduce_stream()));
  Lane& lane = LaneOf(unit);
  lane.in_flight = {unit, &buffer, std::exchange(units_[unit].reduced, true),
                    on_request() || units_[unit].passes == rounds_};
  lane.in_flight.span = tracer_.Begin("reduce", layout_.units[unit].spec.name, microbatch);
  const std::vector<FlatLayout>& flats = layout_.units[unit].flats;
  for (int i = 0; i < std::ssize(flats); ++i) {
    if (!flats[i].trains() || lane.in_shards) continue;
    const View gradients = buffer.memory.Slice(flats[i].gradient_offset, flats[i].count);
    const View shard = store_.flat(unit, i).gradients;
    ABSL_ASSIGN_OR_RETURN(comm::Future future,
                          Issue(unit, flats[i], {flats[i].label, microbatch}, gradients, shard));
    lane.in_flight.results.emplace_back(std::move(future), shard);
  }
  return absl::OkStatus();
}

absl::Status Reducer::Complete(Lane& lane) {
  InFlight done = std::exchange(lane.in_flight, {});
  if (done.buffer == nullptr) return absl::OkStatus();
  const Kernels& kernels = store_.kernels();
  for (auto& [future, shard] : done.results) {
    ABSL_RETURN_IF_ERROR(future.Wait(reduce_stream()));
    tracer_.Follow(done.span, future);
    if (future.result().data == shard.data) continue;
    ABSL_RETURN_IF_ERROR(
        options_.reproducible
            ? kernels.AddInOrder(reduce_stream(), future.result(), divisor_, done.add, shard)
            : kernels.Accumulate(reduce_stream(), future.result(), done.add, shard));
  }
  ABSL_RETURN_IF_ERROR(tracer_.End(done.span, reduce_stream()));
  done.buffer->taken = false;
  ABSL_RETURN_IF_ERROR(done.buffer->users.Mark(reduce_stream()));
  // Replicas run the same passes, so their sum can overlap the rest of the backward.
  return done.last ? sums_.SumReplicas(done.unit) : absl::OkStatus();
}

absl::Status Reducer::Finish(Stream& stream) {
  ABSL_RETURN_IF_ERROR(store_.Guard(reduce_stream()));
  const auto units = static_cast<int>(units_.size());
  for (int unit = units - 1; unit >= 0; --unit) ABSL_RETURN_IF_ERROR(Flush(unit));
  for (Lane& lane : lanes_) ABSL_RETURN_IF_ERROR(Complete(lane));
  for (int unit = 0; unit < units; ++unit) {
    const std::vector<FlatLayout>& flats = layout_.units[unit].flats;
    for (int flat = 0; flat < std::ssize(flats); ++flat) {
      if (units_[unit].reduced && !flats[flat].frozen) continue;
      ABSL_RETURN_IF_ERROR(reduce_stream().Zero(store_.flat(unit, flat).gradients));
    }
  }
  ABSL_RETURN_IF_ERROR(sums_.Finish([&](int unit) { return units_[unit].reduced; }));
  for (Unit& state : units_) {
    state.passes = 0;
    state.reduced = false;
  }
  ABSL_RETURN_IF_ERROR(finished_.Mark(reduce_stream()));
  return finished_.Guard(stream);
}

}  // namespace shard8::fsdp

#include "fsdp/reducer.h"

#include <algorithm>
#include <functional>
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
      in_shards_(options.accumulate_in_place && !layout.sharded && SumsPlainFloats(options) &&
                 (options.reduce == Reduce::kEveryMicrobatch || AccumulatesFloats(options))),
      in_place_(in_shards_ || (options.accumulate_in_place && AccumulatesFloats(options))),
      buffers_(in_place_ ? 0 : options.max_open_passes + 1),
      units_(layout.units.size()) {
  const auto take = [&](DType dtype, int64_t count) {
    return arena.New(dtype, count, Purpose::kFullGradients);
  };
  int64_t largest = 0;
  int64_t largest_untied = 0;
  for (size_t i = 0; i < layout.units.size(); ++i) {
    const int64_t count = layout.units[i].gradient_count;
    const bool tied = layout.units[i].spec.tied && !in_place_;
    largest = std::max(largest, count);
    if (!tied) largest_untied = std::max(largest_untied, count);
    units_[i].own_buffers.resize(tied ? options.max_open_passes : 0);
    for (GradientBuffer& buffer : units_[i].own_buffers) buffer.memory = take(DType::kF32, count);
    if (options.reduce == Reduce::kEveryMicrobatch || in_shards_) continue;
    units_[i].accumulator = take(options.accumulate_dtype, count);
  }
  for (GradientBuffer& buffer : buffers_) buffer.memory = take(DType::kF32, largest_untied);
  if (options.reduce_dtype != DType::kF32 || options.reproducible) {
    wire_ = take(options.reduce_dtype, largest);
  }
}

absl::Status Reducer::Start() {
  // A CPU's transports divide as they add. On a GPU, and where nothing is reduced, the division
  // would be a pass of its own, so it waits for the pass that takes the norm.
  divides_late_ = in_shards_ || (SumsPlainFloats(options_) &&
                                 groups_.gather->device().kind() == DeviceKind::kCuda);
  View shards = store_.all_gradients().First(0);
  for (size_t i = 0; in_place_ && i < units_.size(); ++i) {
    if (in_shards_) {
      units_[i].accumulator = shards = shards.Slice(shards.count, layout_.units[i].gradient_count);
    }
    units_[i].own_buffers.emplace_back().memory = units_[i].accumulator;
  }
  ABSL_RETURN_IF_ERROR(groups_.gather->ReserveWorkspaces(MpiWorkspaces()));
  return tracer_.Attach(options_.trace, reduce_stream(), "reductions");
}

std::vector<int64_t> Reducer::MpiWorkspaces() const {
  std::vector<int64_t> largest;
  if (options_.reproducible || options_.reduce_hook) return largest;
  for (const UnitLayout& unit : layout_.units) {
    std::vector<int64_t> bytes;
    for (const FlatLayout& flat : unit.flats) {
      if (flat.trainable) {
        bytes.push_back((flat.count - flat.shard_count) * SizeOf(options_.reduce_dtype));
      }
    }
    std::ranges::sort(bytes, std::greater());
    largest.resize(std::max(largest.size(), bytes.size()));
    for (size_t i = 0; i < bytes.size(); ++i) largest[i] = std::max(largest[i], bytes[i]);
  }
  return largest;
}

void Reducer::Begin(int rounds, float divisor) {
  rounds_ = rounds;
  divisor_ = divisor;
}

GradientBuffer* Reducer::FreeBuffer(int unit) {
  auto& buffers = units_[unit].own_buffers.empty() ? buffers_ : units_[unit].own_buffers;
  const auto buffer = std::ranges::find(buffers, false, &GradientBuffer::taken);
  return buffer == buffers.end() ? nullptr : &*buffer;
}

absl::StatusOr<GradientBuffer*> Reducer::Take(int unit, Stream& stream) {
  if (layout_.units[unit].gradient_count == 0) return nullptr;
  const Unit& state = units_[unit];
  // A unit with buffers of its own has no spare one for a reduction in flight.
  ABSL_RETURN_IF_ERROR(!state.own_buffers.empty() && in_flight_.unit == unit ? Complete()
                                                                             : absl::OkStatus());
  GradientBuffer* buffer = FreeBuffer(unit);
  if (buffer == nullptr) {
    return absl::FailedPreconditionError(
        in_place_ ? "with accumulate_in_place, a unit has one backward pass at a time"
                  : "no gradient buffer is left after an earlier error");
  }
  ABSL_RETURN_IF_ERROR(buffer->users.Guard(stream));
  ABSL_RETURN_IF_ERROR(in_shards_ ? store_.Guard(stream) : absl::OkStatus());
  buffer->accumulates = in_place_ && (state.accumulated || (in_shards_ && state.reduced));
  for (const Interval& padding : layout_.units[unit].gradient_padding) {
    if (buffer->accumulates) break;
    ABSL_RETURN_IF_ERROR(stream.Zero(buffer->memory.Slice(padding.offset, padding.count)));
  }
  buffer->taken = true;
  return buffer;
}

absl::Status Reducer::Submit(int unit, std::optional<int> microbatch, GradientBuffer& buffer) {
  Unit& state = units_[unit];
  if (on_request() && state.reduced) {
    return absl::FailedPreconditionError("its gradients have already been reduced in this step");
  }
  if (!groups_.AllowsRepeats(layout_.units[unit].spec) && !on_request() &&
      ++state.passes > rounds_) {
    return absl::FailedPreconditionError(
        "it has had more backward passes than the step has rounds");
  }
  // First, so that the last reduction's end does not wait for this pass's compute.
  ABSL_RETURN_IF_ERROR(on_request() ? absl::OkStatus() : Complete());
  ABSL_RETURN_IF_ERROR(buffer.users.Guard(reduce_stream()));
  const View kept = state.accumulator;
  const View gradients = buffer.memory.First(kept.count);
  if (!kept.empty() && state.passes < rounds_) {
    const bool add = std::exchange(state.accumulated, true);
    buffer.taken = false;
    if (in_place_) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(store_.kernels().Accumulate(reduce_stream(), gradients, add, kept));
    return buffer.users.Mark(reduce_stream());
  }
  if (std::exchange(state.accumulated, false) && !in_place_) {
    ABSL_RETURN_IF_ERROR(
        store_.kernels().Accumulate(reduce_stream(), kept, /*add=*/true, gradients));
  }
  return StartReduction(unit, microbatch, buffer);
}

absl::Status Reducer::Flush(int unit) {
  Unit& state = units_[unit];
  const View kept = state.accumulator;
  // On request, ranks may have run different passes, so the choice cannot depend on this rank's.
  if (on_request() ? state.reduced || kept.empty() : !state.accumulated) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Complete());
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
  } else if (!in_place_) {
    ABSL_RETURN_IF_ERROR(
        store_.kernels().Accumulate(reduce_stream(), kept, /*add=*/false, gradients));
  }
  return StartReduction(unit, std::nullopt, *buffer);
}

absl::StatusOr<comm::Future> Reducer::Issue(const FlatLayout& flat, comm::Label label,
                                            View gradients, View shard, bool add) {
  comm::Communicator& ranks = *groups_.gather;
  const View wire = wire_.empty() ? gradients : wire_.Slice(flat.gradient_offset, flat.count);
  // Piece r of the result comes from rank r, and so the pieces are in the order of their
  // microbatches.
  if (options_.reproducible) return ranks.AllToAll(reduce_stream(), gradients, wire, label);

  const View own_piece = gradients.Slice(shard.count * ranks.rank().value(), shard.count);
  const Reduction reduction = {reduce_stream(),
                               ranks,
                               gradients,
                               wire,
                               add ? own_piece : shard,
                               divides_late_ ? 1 : divisor_,
                               label};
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
  in_flight_ = {unit, &buffer, std::exchange(units_[unit].reduced, true),
                on_request() || units_[unit].passes == rounds_};
  in_flight_.span = tracer_.Begin("reduce", layout_.units[unit].spec.name, microbatch);
  const std::vector<FlatLayout>& flats = layout_.units[unit].flats;
  for (int i = 0; i < std::ssize(flats); ++i) {
    if (!flats[i].trainable || in_shards_) continue;
    const View gradients = buffer.memory.Slice(flats[i].gradient_offset, flats[i].count);
    const View shard = store_.flat(unit, i).gradients;
    ABSL_ASSIGN_OR_RETURN(comm::Future future, Issue(flats[i], {flats[i].label, microbatch},
                                                     gradients, shard, in_flight_.add));
    in_flight_.results.emplace_back(std::move(future), shard);
  }
  return absl::OkStatus();
}

absl::Status Reducer::Complete() {
  InFlight done = std::exchange(in_flight_, {});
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
  // Among ranks that run the same passes, the first sum can overlap the rest of the backward.
  const bool sums_now = done.last && !groups_.sums.empty() && !groups_.sums[0].unit.has_value();
  return sums_now ? StartSum(done.unit, 0) : absl::OkStatus();
}

absl::Status Reducer::StartSum(int unit, int sum) {
  if (units_[unit].next_sum > sum) return absl::OkStatus();
  units_[unit].next_sum = sum + 1;
  const Groups::Sum& group = groups_.sums[sum];
  const std::vector<FlatLayout>& flats = layout_.units[unit].flats;
  for (int i = 0; i < std::ssize(flats); ++i) {
    if (!flats[i].trainable) continue;
    auto& [future, span] = sums_.emplace_back();
    span = tracer_.Begin(group.name, flats[i].label, std::nullopt);
    ABSL_ASSIGN_OR_RETURN(
        future, group.ranks->AllReduceInPlace(reduce_stream(), store_.flat(unit, i).gradients,
                                              comm::ReduceOp::kSum, flats[i].label));
  }
  return absl::OkStatus();
}

absl::Status Reducer::AwaitSums() {
  for (auto& [sum, span] : sums_) {
    ABSL_RETURN_IF_ERROR(sum.Wait(reduce_stream()));
    tracer_.Follow(span, sum);
    ABSL_RETURN_IF_ERROR(tracer_.End(span, reduce_stream()));
  }
  sums_.clear();
  return absl::OkStatus();
}

absl::Status Reducer::Finish(Stream& stream) {
  ABSL_RETURN_IF_ERROR(store_.Guard(reduce_stream()));
  const auto units = static_cast<int>(units_.size());
  for (int unit = units - 1; unit >= 0; --unit) ABSL_RETURN_IF_ERROR(Flush(unit));
  ABSL_RETURN_IF_ERROR(Complete());
  for (int unit = 0; unit < units; ++unit) {
    if (units_[unit].reduced) continue;
    for (int flat = 0; flat < std::ssize(layout_.units[unit].flats); ++flat) {
      ABSL_RETURN_IF_ERROR(reduce_stream().Zero(store_.flat(unit, flat).gradients));
    }
  }
  for (int sum = 0; sum < std::ssize(groups_.sums); ++sum) {
    const std::optional<int> only = groups_.sums[sum].unit;
    for (int unit = 0; unit < units; ++unit) {
      const bool needed = only.has_value() ? unit == only : units_[unit].reduced;
      ABSL_RETURN_IF_ERROR(needed ? StartSum(unit, sum) : absl::OkStatus());
    }
    ABSL_RETURN_IF_ERROR(AwaitSums());
  }
  for (Unit& state : units_) {
    state.passes = state.next_sum = 0;
    state.reduced = false;
  }
  ABSL_RETURN_IF_ERROR(finished_.Mark(reduce_stream()));
  return finished_.Guard(stream);
}

}  // namespace shard8::fsdp

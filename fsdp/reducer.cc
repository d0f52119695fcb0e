#include "fsdp/reducer.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace shard8::fsdp {

Reducer::Reducer(const Layout& layout, ShardStore& store, const comm::Mesh& mesh,
                 const Options& options)
    : layout_(layout),
      store_(store),
      mesh_(mesh),
      options_(options),
      stream_(*options.reduce_stream),
      units_(layout.units.size()) {}

absl::StatusOr<std::unique_ptr<Reducer>> Reducer::Create(const Layout& layout, ShardStore& store,
                                                         const comm::Mesh& mesh,
                                                         const Options& options) {
  std::unique_ptr<Reducer> reducer(new Reducer(layout, store, mesh, options));
  ABSL_RETURN_IF_ERROR(reducer->tracer_.Attach(options.trace, reducer->stream_, "reductions"));
  const auto allocate = [&](DType dtype, int64_t count) {
    return mesh.shard->device().Allocate(dtype, count, Purpose::kFullGradients);
  };
  const Pool shared = layout.SharedGradients(options);
  reducer->buffers_.resize(shared.buffers);
  for (GradientBuffer& buffer : reducer->buffers_) {
    ABSL_ASSIGN_OR_RETURN(buffer.memory, allocate(DType::kF32, shared.bytes / SizeOf(DType::kF32)));
  }
  for (size_t i = 0; i < layout.units.size(); ++i) {
    const int64_t count = layout.units[i].gradient_count;
    Unit& unit = reducer->units_[i];
    unit.own_buffers.resize(layout.units[i].spec.tied ? options.max_open_passes : 0);
    for (GradientBuffer& buffer : unit.own_buffers) {
      ABSL_ASSIGN_OR_RETURN(buffer.memory, allocate(DType::kF32, count));
    }
    ABSL_ASSIGN_OR_RETURN(
        unit.accumulator,
        allocate(options.accumulate_dtype, options.reduce == Reduce::kEveryMicrobatch ? 0 : count));
  }
  ABSL_ASSIGN_OR_RETURN(reducer->wire_, allocate(options.reduce_dtype, layout.WireCount(options)));
  return reducer;
}

void Reducer::Begin(int rounds, float divisor) {
  rounds_ = rounds;
  divisor_ = divisor;
}

GradientBuffer* Reducer::FreeBuffer(int unit) {
  auto& buffers = layout_.units[unit].spec.tied ? units_[unit].own_buffers : buffers_;
  const auto buffer = std::ranges::find(buffers, false, &GradientBuffer::taken);
  return buffer == buffers.end() ? nullptr : &*buffer;
}

absl::StatusOr<GradientBuffer*> Reducer::Take(int unit, Stream& stream) {
  if (layout_.units[unit].gradient_count == 0) return nullptr;
  // A tied unit has no spare buffer for a reduction in flight.
  const bool tied = layout_.units[unit].spec.tied;
  ABSL_RETURN_IF_ERROR(tied && in_flight_.unit == unit ? Complete() : absl::OkStatus());
  GradientBuffer* buffer = FreeBuffer(unit);
  if (buffer == nullptr) {
    return absl::FailedPreconditionError("no gradient buffer is left after an earlier error");
  }
  ABSL_RETURN_IF_ERROR(buffer->users.Guard(stream));
  for (const Interval& padding : layout_.units[unit].gradient_padding) {
    ABSL_RETURN_IF_ERROR(stream.Zero(buffer->memory.view().Slice(padding.offset, padding.count)));
  }
  buffer->taken = true;
  return buffer;
}

absl::Status Reducer::Submit(int unit, std::optional<int> microbatch, GradientBuffer& buffer) {
  Unit& state = units_[unit];
  if (on_request() && state.reduced) {
    return absl::FailedPreconditionError("its gradients have already been reduced in this step");
  }
  if (!on_request() && ++state.passes > rounds_) {
    return absl::FailedPreconditionError(
        "it has had more backward passes than the step has rounds");
  }
  // First, so that the last reduction's end does not wait for this pass's compute.
  ABSL_RETURN_IF_ERROR(on_request() ? absl::OkStatus() : Complete());
  ABSL_RETURN_IF_ERROR(buffer.users.Guard(stream_));
  const View kept = state.accumulator.view();
  const View gradients = buffer.memory.view().First(kept.count);
  if (!kept.empty() && state.passes < rounds_) {
    ABSL_RETURN_IF_ERROR(store_.kernels().Accumulate(stream_, gradients,
                                                     std::exchange(state.accumulated, true), kept));
    buffer.taken = false;
    return buffer.users.Mark(stream_);
  }
  if (std::exchange(state.accumulated, false)) {
    ABSL_RETURN_IF_ERROR(store_.kernels().Accumulate(stream_, kept, /*add=*/true, gradients));
  }
  return Start(unit, microbatch, buffer);
}

absl::Status Reducer::Flush(int unit) {
  Unit& state = units_[unit];
  const View kept = state.accumulator.view();
  // On request, what this rank has run must not decide.
  if (on_request() ? state.reduced || kept.empty() : !state.accumulated) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Complete());
  // Open passes can hold all of a tied unit's buffers, on every rank alike. It is then reduced
  // later.
  if (FreeBuffer(unit) == nullptr) {
    return on_request() ? absl::FailedPreconditionError(
                              "close a tied unit's backward passes before reducing it")
                        : absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(std::exchange(state.accumulated, false) ? absl::OkStatus()
                                                               : stream_.Zero(kept));
  ABSL_ASSIGN_OR_RETURN(GradientBuffer * buffer, Take(unit, stream_));
  ABSL_RETURN_IF_ERROR(store_.kernels().Accumulate(stream_, kept, /*add=*/false,
                                                   buffer->memory.view().First(kept.count)));
  return Start(unit, std::nullopt, *buffer);
}

absl::StatusOr<comm::Future> Reducer::Issue(const FlatLayout& flat, comm::Label label,
                                            View gradients, View shard, bool add) {
  comm::Communicator& ranks = *mesh_.shard;
  const View wire =
      wire_.view().empty() ? gradients : wire_.view().Slice(flat.gradient_offset, flat.count);
  // Piece r of the result comes from rank r, and so the pieces are in the order of their
  // microbatches.
  if (options_.reproducible) return ranks.AllToAll(stream_, gradients, wire, label);

  const View own_piece = gradients.Slice(shard.count * ranks.rank().value(), shard.count);
  const Reduction reduction = {stream_,  ranks, gradients, wire, add ? own_piece : shard,
                               divisor_, label};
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

absl::Status Reducer::Start(int unit, std::optional<int> microbatch, GradientBuffer& buffer) {
  ABSL_RETURN_IF_ERROR(store_.Guard(stream_));
  in_flight_ = {unit, &buffer, std::exchange(units_[unit].reduced, true),
                on_request() || units_[unit].passes == rounds_};
  in_flight_.span = tracer_.Begin("reduce", layout_.units[unit].spec.name, microbatch);
  const std::vector<FlatLayout>& flats = layout_.units[unit].flats;
  for (int i = 0; i < std::ssize(flats); ++i) {
    if (!flats[i].trainable) continue;
    const View gradients = buffer.memory.view().Slice(flats[i].gradient_offset, flats[i].count);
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
    ABSL_RETURN_IF_ERROR(future.Wait(stream_));
    tracer_.Follow(done.span, future);
    if (future.result().data == shard.data) continue;
    ABSL_RETURN_IF_ERROR(
        options_.reproducible
            ? kernels.AddInOrder(stream_, future.result(), divisor_, done.add, shard)
            : kernels.Accumulate(stream_, future.result(), done.add, shard));
  }
  ABSL_RETURN_IF_ERROR(tracer_.End(done.span, stream_));
  done.buffer->taken = false;
  ABSL_RETURN_IF_ERROR(done.buffer->users.Mark(stream_));
  return done.last ? SumReplicas(done.unit) : absl::OkStatus();
}

absl::Status Reducer::SumReplicas(int unit) {
  if (mesh_.replicate == nullptr || std::exchange(units_[unit].replicated, true)) {
    return absl::OkStatus();
  }
  return SumShards(unit, *mesh_.replicate, "sum replicas");
}

absl::Status Reducer::SumShards(int unit, comm::Communicator& group, std::string_view category) {
  const std::vector<FlatLayout>& flats = layout_.units[unit].flats;
  for (int i = 0; i < std::ssize(flats); ++i) {
    if (!flats[i].trainable) continue;
    auto& [sum, span] = sums_.emplace_back();
    span = tracer_.Begin(category, flats[i].label, std::nullopt);
    ABSL_ASSIGN_OR_RETURN(sum, group.AllReduceInPlace(stream_, store_.flat(unit, i).gradients,
                                                      comm::ReduceOp::kSum, flats[i].label));
  }
  return absl::OkStatus();
}

absl::Status Reducer::AwaitSums() {
  for (auto& [sum, span] : sums_) {
    ABSL_RETURN_IF_ERROR(sum.Wait(stream_));
    tracer_.Follow(span, sum);
    ABSL_RETURN_IF_ERROR(tracer_.End(span, stream_));
  }
  sums_.clear();
  return absl::OkStatus();
}

absl::Status Reducer::Finish(Stream& stream) {
  ABSL_RETURN_IF_ERROR(store_.Guard(stream_));
  const auto units = static_cast<int>(units_.size());
  for (int unit = units - 1; unit >= 0; --unit) ABSL_RETURN_IF_ERROR(Flush(unit));
  ABSL_RETURN_IF_ERROR(Complete());
  for (int unit = 0; unit < units; ++unit) {
    Unit& state = units_[unit];
    ABSL_RETURN_IF_ERROR(state.reduced ? SumReplicas(unit) : absl::OkStatus());
    for (int flat = 0; !state.reduced && flat < std::ssize(layout_.units[unit].flats); ++flat) {
      ABSL_RETURN_IF_ERROR(stream_.Zero(store_.flat(unit, flat).gradients));
    }
    state.passes = 0;
    state.reduced = state.replicated = false;
  }
  ABSL_RETURN_IF_ERROR(AwaitSums());
  for (const auto& [unit, holders] : options_.shared_units) {
    ABSL_RETURN_IF_ERROR(SumShards(unit.value(), *holders, "sum stages"));
  }
  ABSL_RETURN_IF_ERROR(AwaitSums());
  ABSL_RETURN_IF_ERROR(finished_.Mark(stream_));
  return finished_.Guard(stream);
}

}  // namespace shard8::fsdp

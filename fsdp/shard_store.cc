#include "fsdp/shard_store.h"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "device/within.h"

namespace shard8::fsdp {
namespace {

// Elements that are initialised on the host, or staged for other ranks, at a time.
constexpr int64_t kChunk = 1 << 20;

// Takes `count` elements off the front of `rest`.
View Take(View& rest, DType dtype, int64_t count) {
  const View front = {rest.data, dtype, count};
  const int64_t taken = front.bytes() / SizeOf(rest.dtype);
  rest = rest.Slice(taken, rest.count - taken);
  return front;
}

}  // namespace

ShardStore::ShardStore(const Layout& layout, const Options& options, const Groups& groups,
                       BufferArena& arena)
    : layout_(layout),
      groups_(groups),
      offloaded_(options.offload != Offload::kNone),
      masters_(
          offloaded_
              ? arena.NewOnHost(options.master_dtype, layout.master_count, Purpose::kMasterWeights)
              : arena.New(options.master_dtype, layout.master_count, Purpose::kMasterWeights)),
      gradients_(arena.New(DType::kF32, layout.gradient_count, Purpose::kGradientShards)),
      casts_(arena.New(DType::kU8, layout.cast_bytes, Purpose::kCastShards)),
      phases_(layout.recipe_phases),
      rescaled_(layout.fp8_layers),
      uncast_(layout.fp8_layers, true) {
  if (!offloaded_ && options.master_dtype == DType::kF32) return;
  staging_ = arena.New(DType::kF32, std::min(kChunk, layout.largest_param), Purpose::kWorkspace);
}

std::vector<fp8::WeightSlice> ShardStore::Fp8Parts() const {
  std::vector<fp8::WeightSlice> parts;
  for (int param = 0; layout_.fp8_layers > 0 && param < layout_.param_count; ++param) {
    const ParamPlace place = layout_.PlaceOf(param);
    if (!place.spec.quantized()) continue;
    const std::vector<int64_t> shape = place.PartShape();
    parts.push_back({.rows = shape[0],
                     .cols = shape[1],
                     .part = place.param.part,
                     .parts = place.param.parts,
                     .held = layout_.units[place.unit].held});
  }
  return parts;
}

int64_t ShardStore::PlanFp8(const fp8::ScalerOptions& options, BufferArena& arena) const {
  const std::vector<fp8::WeightSlice> shapes = Fp8Parts();
  std::vector<std::vector<fp8::Product>> phases(shapes.empty() ? 0 : layout_.recipe_phases);
  for (int phase = 0; phase < std::ssize(phases); ++phase) {
    phases[phase] = layout_.Fp8LayersIn(phase);
  }
  return fp8::ShardedWeights::Plan(phases, options, shapes, arena);
}

absl::Status ShardStore::Start(Stream& stream, const fp8::ScalerOptions& fp8) {
  ABSL_ASSIGN_OR_RETURN(kernels_, KernelsFor(stream.device()));
  for (const View view : {offloaded_ ? View{} : masters_, gradients_, casts_}) {
    ABSL_RETURN_IF_ERROR(stream.Zero(view));
  }
  const std::vector<fp8::WeightSlice> slices = PlaceParams();
  for (int phase = 0; !slices.empty() && phase < layout_.recipe_phases; ++phase) {
    auto& [scaler, weights] = phases_[phase];
    ABSL_ASSIGN_OR_RETURN(scaler, fp8::Scaler::Create(stream, layout_.Fp8LayersIn(phase), fp8));
    ABSL_ASSIGN_OR_RETURN(weights, fp8::ShardedWeights::Create(stream, *scaler, slices));
  }
  ABSL_RETURN_IF_ERROR(SetPhase(stream, 0));
  return Initialize(stream);
}

absl::Status ShardStore::SetPhase(Stream& stream, int phase) {
  phase = std::min(phase, layout_.recipe_phases - 1);
  if (phase != phase_) {
    ABSL_RETURN_IF_ERROR(phases_[phase].scaler->TakeOver(stream, *scaler()));
  }
  phase_ = phase;
  for (size_t unit = 0; unit < flats_.size(); ++unit) {
    for (size_t i = 0; i < flats_[unit].size(); ++i) {
      flats_[unit][i].wire.dtype = layout_.units[unit].flats[i].wires[phase];
    }
  }
  return absl::OkStatus();
}

std::vector<fp8::WeightSlice> ShardStore::PlaceParams() {
  View masters = masters_, gradients = gradients_, casts = casts_;
  std::vector<fp8::WeightSlice> fp8_slices = Fp8Parts();
  flats_.reserve(layout_.units.size());
  params_.reserve(layout_.param_count);
  for (const UnitLayout& unit : layout_.units) {
    std::vector<FlatShard>& shards = flats_.emplace_back();
    for (const FlatLayout& flat : unit.flats) {
      const View master = Take(masters, masters.dtype, flat.shard_count);
      shards.push_back(
          {.master = master,
           .gradients = Take(gradients, DType::kF32, flat.trainable ? flat.shard_count : 0),
           .wire = flat.has_cast ? Take(casts, flat.dtype, flat.shard_count) : master,
           .trainable = flat.trainable});
    }
    for (size_t i = 0; i < unit.params.size(); ++i) {
      const ParamLayout& param = unit.params[i];
      const ParamSpec& spec = unit.spec.params[i];
      FlatShard& shard = shards[param.flat];
      const LocalSlice slice =
          SliceOf(unit.flats[param.flat], param, groups_.ShardsOf(unit).rank().value());
      const auto of = [&](View view) { return view.Slice(slice.shard_offset, slice.count); };
      params_.push_back({.spec = &spec,
                         .offset = param.part * param.count + slice.param_offset,
                         .weights = of(shard.master),
                         .gradients = spec.trainable ? of(shard.gradients) : View{},
                         .unit = &unit.spec});
      ++shard.params;
      if (!spec.quantized()) continue;
      shard.fp8_layers.push_back(param.fp8_layer);
      fp8::WeightSlice& weight = fp8_slices[param.fp8_layer];
      weight.offset = slice.param_offset;
      weight.master = of(shard.master);
      weight.bytes = of(shard.wire.Reinterpret(DType::kE4M3));
      if (shard.wire.dtype == DType::kBF16) weight.wide = of(shard.wire);
    }
  }
  return fp8_slices;
}

std::vector<GradientRun> ShardStore::GradientRuns() const {
  using enum GradientRun::Kind;
  std::vector<GradientRun> runs;
  runs.reserve(params_.size());
  for (int index = 0; index < std::ssize(layout_.units); ++index) {
    const UnitLayout& unit = layout_.units[index];
    for (int flat = 0; flat < std::ssize(unit.flats); ++flat) {
      for (int i = 0; i < std::ssize(unit.params); ++i) {
        const ParamShard& shard = params_[unit.first_param + i];
        if (unit.params[i].flat != flat || shard.gradients.empty()) continue;
        const auto kind = unit.params[i].parts == layout_.mesh.tensor_ranks ? kOwn
                          : shard.spec->partial_gradient                    ? kPartial
                                                                            : kSame;
        runs.push_back({index, flat, kind, shard.gradients});
      }
    }
  }
  return Joined(runs,
                [](const GradientRun& run) { return std::tuple(run.unit, run.flat, run.kind); });
}

absl::Status ShardStore::Initialize(Stream& stream) {
  int64_t longest = 0;
  for (const ParamShard& param : params_) longest = std::max(longest, param.weights.count);
  ABSL_ASSIGN_OR_RETURN(const Buffer staging,
                        stream.device().AllocateHost(DType::kF32, std::min(kChunk, longest)));
  for (const ParamShard& param : params_) {
    const Cut cut = Cut::Of(param.spec->shape, param.spec->tensor_dim, layout_.mesh.tensor_ranks);
    for (int64_t done = 0; done < param.weights.count; done += kChunk) {
      const View values = staging.view().First(std::min(kChunk, param.weights.count - done));
      const int64_t begin = param.offset + done;
      const absl::Status status =
          cut.ForEachRun(begin, values.count, [&](int64_t first, int64_t count) {
            return param.spec->init(cut.ToRowMajor(first),
                                    absl::MakeSpan(values.as<float>() + (first - begin), count));
          });
      if (!status.ok()) {
        return Within(absl::StrCat("cannot initialise \"", param.spec->name, "\""), status);
      }
      const View to = param.weights.Slice(done, values.count);
      ABSL_RETURN_IF_ERROR(to.dtype == values.dtype ? stream.Copy(values, to)
                                                    : kernels_->Convert(stream, values, to));
      ABSL_RETURN_IF_ERROR(stream.Synchronize());
    }
  }
  return stream.Synchronize();
}

bool ShardStore::IsWrittenSince(int unit, int64_t version) const {
  return std::ranges::any_of(flats_[unit],
                             [&](const FlatShard& flat) { return flat.version > version; });
}

// A slot with no next scale takes its scale from the weight, which then casts as before.
void ShardStore::NoteScales(absl::Span<const fp8::SlotReport> reports) {
  for (const fp8::SlotReport& report : reports) {
    if (report.slot.role != fp8::Role::kWeight || report.next_scale == 0) continue;
    if (report.next_scale != report.scale_max) rescaled_[report.slot.product.value()] = true;
  }
}

void ShardStore::MarkWritten(Written written) {
  ++version_;
  for (std::vector<FlatShard>& unit : flats_) {
    for (FlatShard& shard : unit) {
      const bool changed =
          written == Written::kAll || (written == Written::kTrainable && shard.trainable);
      if (changed) shard.version = version_;
      for (const int layer : shard.fp8_layers) {
        if (!changed && !rescaled_[layer]) continue;
        shard.version = version_;
        uncast_[layer] = true;
      }
      if (std::exchange(shard.params_cast_ahead, 0) == shard.params) shard.cast_ahead_of = version_;
    }
  }
  rescaled_.assign(rescaled_.size(), false);
}

absl::Status ShardStore::Refresh(Stream& stream) {
  ABSL_RETURN_IF_ERROR(Guard(stream));
  if (cast_version_ == version_) return absl::OkStatus();
  std::vector<int> stale_layers;
  for (const std::vector<FlatShard>& unit : flats_) {
    for (const FlatShard& shard : unit) {
      if (shard.version <= std::max(cast_version_, shard.cast_ahead_of)) continue;
      std::ranges::copy_if(shard.fp8_layers, std::back_inserter(stale_layers),
                           [&](int layer) { return uncast_[layer]; });
      if (shard.wire.data == shard.master.data || IsFp8(shard.wire.dtype)) continue;
      ABSL_RETURN_IF_ERROR(kernels_->Convert(stream, shard.master, shard.wire));
    }
  }
  if (!stale_layers.empty()) {
    ABSL_RETURN_IF_ERROR(fp8_weights()->Cast(stream, *groups_.weights, stale_layers));
  }
  uncast_.assign(uncast_.size(), false);
  cast_version_ = version_;
  return MarkUse(stream);
}

absl::Status ShardStore::CastAhead(Stream& stream, int param, int64_t first, View masters) {
  const ParamPlace place = layout_.PlaceOf(param);
  if (!layout_.units[place.unit].held) return absl::OkStatus();
  FlatShard& shard = flats_[place.unit][place.param.flat];
  if (const int layer = place.param.fp8_layer; layer >= 0) {
    if (!fp8_weights()->CastsInPieces(layer)) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(fp8_weights()->CastPiece(stream, layer, first, masters));
  }
  const LocalSlice slice =
      SliceOf(place.flat, place.param, groups_.ShardsOf(layout_.units[place.unit]).rank().value());
  if (!IsFp8(shard.wire.dtype)) {
    ABSL_RETURN_IF_ERROR(kernels_->Convert(
        stream, masters, shard.wire.Slice(slice.shard_offset + first, masters.count)));
  }
  if (first + masters.count == slice.count) ++shard.params_cast_ahead;
  return absl::OkStatus();
}

}  // namespace shard8::fsdp

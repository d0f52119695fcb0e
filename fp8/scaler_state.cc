// Saving and loading a scaler's state.

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "fp8/host_slot.h"
#include "fp8/scaler.h"

namespace shard8::fp8 {
namespace {

// Histories pass through the host in pieces of about this many amaxes. A deep model has millions.
constexpr int64_t kPieceAmaxes = 1 << 18;

bool IsValid(const SlotState& state) {
  return (state.custom_scale == 0 || IsScale(state.custom_scale)) &&
         std::ranges::all_of(state.history, [](float amax) { return IsUsable(ToBits(amax)); });
}

}  // namespace

absl::Status CheckState(const ScalerState& state) {
  if (state.steps < 0) return absl::InvalidArgumentError("the FP8 state's step is negative");
  for (const auto& [name, slots] : state.products) {
    if (std::ranges::all_of(slots, IsValid)) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "the FP8 state of \"%s\" has a scale or an amax that is not positive and finite", name));
  }
  return absl::OkStatus();
}

absl::StatusOr<ScalerState> Scaler::SaveState(Stream& stream) const {
  std::vector<float> piece;
  int64_t first = 0;  // Of the piece.
  std::vector<uint32_t> cursors(cursors_.count);
  ABSL_RETURN_IF_ERROR(stream.Download(cursors_, cursors.data()));
  ScalerState state = {.steps = steps_};
  for (size_t index = 0; index < slots_.size(); ++index) {
    const HostSlot& slot = slots_[index];
    SlotState& saved =
        state.products[products_[slot.slot.product.value()].name][static_cast<int>(slot.slot.role)];
    if (const auto& custom = slot.recipe->custom) {
      saved = {{}, custom->name(), slot.custom_scale, slot.custom_state};
    }
    if (slot.rule.offset + slot.rule.length > first + std::ssize(piece)) {
      first = slot.rule.offset;
      piece.resize(std::min(kPieceAmaxes + slot.rule.length, history_.count - first));
      ABSL_RETURN_IF_ERROR(stream.Download(history_.Slice(first, std::ssize(piece)), piece.data()));
    }
    for (int64_t age = 0; age < slot.rule.length; ++age) {
      const float amax =
          piece[slot.rule.offset - first + (cursors[index] + age) % slot.rule.length];
      if (amax != 0) saved.history.push_back(amax);
    }
  }
  return state;
}

absl::Status Scaler::LoadState(Stream& stream, const ScalerState& state) {
  ABSL_RETURN_IF_ERROR(CheckState(state));
  const SlotState fresh;
  std::vector<float> piece;
  std::vector<uint32_t> cursors(cursors_.count);
  std::vector<float> scales(scales_.count);
  for (size_t index = 0; index < slots_.size(); ++index) {
    HostSlot& slot = slots_[index];
    const auto found = state.products.find(products_[slot.slot.product.value()].name);
    const SlotState& saved =
        found == state.products.end() ? fresh : found->second[static_cast<int>(slot.slot.role)];
    const bool same_custom =
        slot.recipe->custom && slot.recipe->custom->name() == saved.custom_name;
    slot.unread_step = 0;
    slot.misfits = 0;
    slot.custom_scale = (same_custom ? saved : fresh).custom_scale;
    slot.custom_state = (same_custom ? saved : fresh).custom_state;
    slot.scale = slot.custom_scale > 0 ? slot.custom_scale : slot.FirstScale();
    piece.resize(piece.size() + slot.rule.length);
    if (const auto kept = absl::MakeSpan(saved.history)
                              .last(std::min<size_t>(saved.history.size(), slot.rule.length));
        !kept.empty()) {
      std::ranges::copy(kept, piece.end() - slot.rule.length);
      cursors[index] = kept.size() % slot.rule.length;
      slot.scale = slot.rule.NextScale(ToBits(std::ranges::max(kept)), ToBits(kept.back()));
    }
    scales[index] = slot.scale;
    if (const int64_t count = std::ssize(piece);
        count >= kPieceAmaxes || index + 1 == slots_.size()) {
      const int64_t end = slot.rule.offset + slot.rule.length;
      ABSL_RETURN_IF_ERROR(stream.Upload(piece.data(), history_.Slice(end - count, count)));
      piece.clear();
    }
  }
  steps_ = state.steps;
  ABSL_RETURN_IF_ERROR(stream.Upload(cursors.data(), cursors_));
  ABSL_RETURN_IF_ERROR(stream.Upload(scales.data(), scales_));
  std::ranges::copy(scales, host_scales_.as<float>());
  loaded_ = state;
  return absl::OkStatus();
}

absl::Status Scaler::TakeOver(Stream& stream, Scaler& previous) {
  std::optional<ScalerState> state = std::exchange(previous.loaded_, std::nullopt);
  if (!state.has_value()) {
    ABSL_ASSIGN_OR_RETURN(state, previous.SaveState(stream));
  }
  TakeStatistics(previous.wants_counts_);
  return LoadState(stream, *state);
}

}  // namespace shard8::fp8

// Saving and loading a scaler's state.

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "fp8/host_slot.h"
#include "fp8/scaler.h"

namespace shard8::fp8 {
namespace {

bool IsValid(const SlotState& state) {
  return (state.scale == 0 || IsScale(state.scale)) &&
         std::ranges::all_of(state.history, [](float amax) { return IsUsable(ToBits(amax)); });
}

}  // namespace

absl::StatusOr<ScalerState> Scaler::SaveState(Stream& stream) const {
  std::vector<float> history(history_.count);
  std::vector<uint32_t> cursors(cursors_.count);
  std::vector<float> scales(scales_.count);
  ABSL_RETURN_IF_ERROR(stream.Download(history_, history.data()));
  ABSL_RETURN_IF_ERROR(stream.Download(cursors_, cursors.data()));
  ABSL_RETURN_IF_ERROR(stream.Download(scales_, scales.data()));
  ScalerState state = {.steps = steps_};
  for (size_t index = 0; index < slots_.size(); ++index) {
    const HostSlot& slot = slots_[index];
    SlotState& saved = state.slots.emplace_back();
    saved.scale = slot.recipe->custom != nullptr ? slot.scale : scales[index];
    saved.custom = slot.custom_state;
    for (int64_t age = 0; age < slot.rule.length; ++age) {
      const float amax = history[slot.rule.offset + (cursors[index] + age) % slot.rule.length];
      if (amax != 0) saved.history.push_back(amax);
    }
  }
  return state;
}

absl::Status Scaler::LoadState(Stream& stream, const ScalerState& state) {
  if (state.slots.size() != slots_.size() || state.steps < 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("an FP8 state of %d slots at step %d does not fit a scaler with %d",
                        state.slots.size(), state.steps, slots_.size()));
  }
  if (const auto bad = std::ranges::find_if_not(state.slots, IsValid); bad != state.slots.end()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the state of %s has a scale or an amax that is not positive and finite",
                        NameOf(static_cast<int>(bad - state.slots.begin()))));
  }
  std::vector<float> history(history_.count);
  std::vector<uint32_t> cursors(cursors_.count);
  std::vector<float> scales(scales_.count);
  for (size_t index = 0; index < slots_.size(); ++index) {
    HostSlot& slot = slots_[index];
    const SlotState& saved = state.slots[index];
    slot.updated = false;
    if (slot.recipe->scaling != Scaling::kDelayed) continue;
    scales[index] = slot.scale = saved.scale;
    if (slot.recipe->custom != nullptr) {
      slot.custom_state = saved.custom;
      continue;
    }
    const int64_t kept = std::min<int64_t>(std::ssize(saved.history), slot.rule.length);
    std::copy(saved.history.end() - kept, saved.history.end(), history.begin() + slot.rule.offset);
    cursors[index] = kept % slot.rule.length;
  }
  steps_ = state.steps;
  ABSL_RETURN_IF_ERROR(stream.Upload(history.data(), history_));
  ABSL_RETURN_IF_ERROR(stream.Upload(cursors.data(), cursors_));
  ABSL_RETURN_IF_ERROR(stream.Upload(scales.data(), scales_));
  std::ranges::copy(scales, host_scales_.as<float>());
  return absl::OkStatus();
}

}  // namespace shard8::fp8

#include "fsdp/checkpoint/fp8_state.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace shard8::fsdp {
namespace {

std::string StepsKey(std::string_view product) {
  return absl::StrCat(kFp8Prefix, "step/", product);
}

std::string SlotKey(std::string_view product, fp8::Role role, std::string_view field) {
  return absl::StrCat(kFp8Prefix, Name(role), ".", field, "/", product);
}

template <typename T>
absl::StatusOr<std::vector<T>> ReadVector(CheckpointReader& reader, const std::string& key,
                                          std::string_view dtype) {
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, reader.ReadWhole(key, dtype));
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<char*>(values.data()));
  return values;
}

absl::StatusOr<fp8::SlotState> ReadSlot(CheckpointReader& reader, std::string_view product,
                                        fp8::Role role) {
  const auto key = [&](std::string_view field) { return SlotKey(product, role, field); };
  fp8::SlotState slot;
  ABSL_ASSIGN_OR_RETURN(slot.history, ReadVector<float>(reader, key("history"), "F32"));
  ABSL_ASSIGN_OR_RETURN(slot.custom_name, reader.ReadWhole(key("custom_name"), "U8"));
  ABSL_ASSIGN_OR_RETURN(slot.custom_state, ReadVector<double>(reader, key("custom_state"), "F64"));
  ABSL_ASSIGN_OR_RETURN(const auto scale, ReadVector<float>(reader, key("custom_scale"), "F32"));
  if (!scale.empty()) slot.custom_scale = scale[0];
  return slot;
}

}  // namespace

void AddFp8State(const fp8::ScalerState& state, Contents& contents) {
  for (const auto& [product, slots] : state.products) {
    contents.AddWhole(StepsKey(product), "U64", &state.steps, sizeof(state.steps));
    for (const fp8::Role role : fp8::kRoles) {
      const fp8::SlotState& slot = slots[static_cast<int>(role)];
      const auto add = [&](std::string_view field, const char* dtype, const auto& values) {
        contents.AddWhole(SlotKey(product, role, field), dtype, values.data(),
                          values.size() * sizeof(values[0]));
      };
      add("history", "F32", slot.history);
      add("custom_name", "U8", slot.custom_name);
      add("custom_state", "F64", slot.custom_state);
      if (slot.custom_scale != 0) add("custom_scale", "F32", std::vector{slot.custom_scale});
    }
  }
}

absl::StatusOr<fp8::ScalerState> ReadFp8State(CheckpointReader& reader, const fp8::Scaler& scaler,
                                              int64_t step) {
  fp8::ScalerState state;
  bool has_steps = false;
  for (const fp8::Product& product : scaler.products()) {
    ABSL_ASSIGN_OR_RETURN(const auto steps,
                          ReadVector<int64_t>(reader, StepsKey(product.name), "U64"));
    has_steps = has_steps || !steps.empty();
    if (!steps.empty()) state.steps = std::max(state.steps, steps[0]);
    for (const fp8::Role role : fp8::kRoles) {
      ABSL_ASSIGN_OR_RETURN(state.products[product.name][static_cast<int>(role)],
                            ReadSlot(reader, product.name, role));
    }
  }
  if (!has_steps) state.steps = step;
  if (const absl::Status status = fp8::CheckState(state); !status.ok()) {
    return absl::DataLossError(absl::StrCat(reader.folder().string(), ": ", status.message()));
  }
  return state;
}

}  // namespace shard8::fsdp

#include "tools/train/output/records.h"

#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "models/lora.h"
#include "nlohmann/json.hpp"

namespace shard8::train {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kCollectivesFormatVersion = 1;

double Rounded(double value, int steps_in_one) {
  return std::round(value * steps_in_one) / steps_in_one;
}

}  // namespace

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

std::string NameOf(fp8::Slot slot, absl::Span<const fp8::Product> products) {
  return absl::StrCat(models::LayerOf(products[slot.product.value()].name), ".", Name(slot.role));
}

// One operation on each line, so that two ranks' files can be compared line by line.
std::string CollectivesRecord(int rank, std::string_view error,
                              absl::Span<const comm::Operation> operations) {
  bool stuck = false;
  const auto write = [&](std::string* out, const comm::Operation& operation) {
    const char* state = operation.complete           ? "complete"
                        : std::exchange(stuck, true) ? "pending"
                                                     : "stuck";
    out->append(Dump({{"sequence", operation.sequence},
                      {"group", operation.group},
                      {"operation", operation.name},
                      {"unit", operation.label},
                      {"microbatch", operation.microbatch ? Json(*operation.microbatch) : Json()},
                      {"count", operation.count},
                      {"dtype", operation.dtype ? Json(Name(*operation.dtype)) : Json()},
                      {"bytes", operation.count * SizeOf(operation.dtype.value_or(DType::kU8))},
                      {"state", state}}));
    out->pop_back();
  };
  std::string head =
      Dump({{"format_version", kCollectivesFormatVersion}, {"rank", rank}, {"error", error}});
  head.resize(head.rfind('}'));
  return absl::StrCat(head, ",\"collectives\":[\n", absl::StrJoin(operations, ",\n", write),
                      "\n]}\n");
}

std::string MetricsLine(const StepMetrics& metrics) {
  Json line = {{"step", metrics.step},
               {"loss", metrics.loss},
               {"grad_norm", metrics.grad_norm},
               {"lr", metrics.lr},
               {"tokens_per_s", metrics.tokens_per_s},
               {"skipped", metrics.skipped},
               {"tokens", metrics.tokens},
               {"elapsed_s", Rounded(metrics.elapsed_s, 1000)},
               {"time", Rounded(metrics.time, 1000)}};
  if (metrics.counted_tokens.has_value()) line["counted_tokens"] = *metrics.counted_tokens;
  if (metrics.val_loss.has_value()) line["val_loss"] = *metrics.val_loss;
  return Dump(line);
}

std::string Fp8Lines(const StepMetrics& metrics, absl::Span<const fp8::Product> products) {
  std::string lines;
  for (const fp8::SlotReport& report : metrics.fp8) {
    if (!products[report.slot.product.value()].recipe.casts(report.slot.role)) continue;
    Json line = {{"step", metrics.step},
                 {"tensor", NameOf(report.slot, products)},
                 {"format", Name(report.format)},
                 {"amax", report.amax},
                 {"scale", nullptr}};
    const bool scaled = report.ran && report.scale_max > 0;
    if (scaled && report.scale_min == report.scale_max) {
      line["scale"] = report.scale_max;
    } else if (scaled) {
      line["scale_min"] = report.scale_min;
      line["scale_max"] = report.scale_max;
    }
    line["saturated"] = report.saturated;
    line["underflowed"] = report.underflowed;
    line["snr_db"] = report.snr_db ? Json(Rounded(*report.snr_db, 100)) : Json();
    lines += Dump(line);
  }
  return lines;
}

}  // namespace shard8::train

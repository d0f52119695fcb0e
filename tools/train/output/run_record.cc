#include "tools/train/output/run_record.h"

#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "io/input_file.h"
#include "io/json.h"
#include "models/hugging_face/config.h"
#include "nlohmann/json.hpp"
#include "tools/program/installation.h"
#include "tools/train/output/records.h"

namespace shard8::train {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kRunFormatVersion = 1;
constexpr int64_t kMaxRecordBytes = 64 << 20;

Json ValueOf(const auto& value) { return value; }
Json ValueOf(absl::Duration value) { return absl::FormatDuration(value); }
// As the value of a flag, the empty text overrides nothing.
template <typename T>
Json ValueOf(const std::optional<T>& value) {
  return value ? Json(*value) : Json("");
}

// With the defaults resolved, and without the flags that have any of `skipped_traits`.
Json OptionsOf(const Job& job, std::string_view folder, int skipped_traits = 0) {
  Options options = job.options;
  options.out = folder;
  options.fp8_recipe = job.model.fp8.recipe;
  options.fp8_history = job.model.fp8.history;
  options.fp8_margin = job.model.fp8.margin;
  if (job.model.pipeline) options.schedule = ScheduleOf(options);
  Json values;
  ForEachFlag(options, [&](const Flag& flag, const auto& field) {
    if ((flag.traits & skipped_traits) == 0) values[flag.name] = ValueOf(field);
  });
  return values;
}

Json ToJson(const Dataset& data) {
  Json json = {{"tokens", data.tokens()}, {"hash", data.Hash()}};
  if (data.is_chat()) json["conversations"] = data.sequences();
  return json;
}

Json LayerPrecisions(const Job& job) {
  nlohmann::json layers;  // Sorted, so that adding one does not search the others.
  const auto add = [&](std::string_view layer, const fsdp::ParamSpec& weight) {
    const fp8::Recipe& recipe = weight.recipe_in(job.model.fp8.PhaseOf(1));
    if (weight.quantized() && recipe.quantizes()) {
      layers[layer] =
          absl::StrCat(recipe.is_fp4() ? "fp4" : "fp8", recipe.emulate ? "_emulated" : "");
    } else {
      layers[layer] = Name(weight.quantized() ? DType::kBF16 : weight.dtype);
    }
  };
  for (const fsdp::UnitSpec& unit : absl::MakeSpan(job.model.units).subspan(1)) {
    for (const fsdp::ParamSpec& param : unit.params) {
      if (param.group == models::kMatrixGroup) add(models::LayerOf(param.name), param);
    }
  }
  add("lm_head", models::HeadWeightOf(job.model.units));
  return layers;
}

Json PhaseOf(const Json& record, int64_t first_step) {
  Json phase = {{"first_step", first_step}};
  for (const char* key :
       {"version", "given", "options", "fp8", "device", "attention", "data", "val_data"}) {
    if (record.contains(key)) phase[key] = record[key];
  }
  return phase;
}

}  // namespace

std::string RunRecord(const Job& job, std::string_view folder, std::string_view device,
                      std::string_view attention, int64_t steps_done,
                      const nlohmann::json& earlier) {
  Json record = {{"format_version", kRunFormatVersion},
                 {"version", program::kVersion},
                 {"given", job.options.given},
                 {"options", OptionsOf(job, folder)},
                 {"fp8", Json::parse(job.model.fp8.json)},
                 {"device", device},
                 {"attention", attention},
                 {"model", Json::parse(models::ConfigText(job.model.config))},
                 {"parameters", job.model.config.parameter_count()},
                 {"data", ToJson(job.data)},
                 {"val_data", job.val_data ? ToJson(*job.val_data) : Json()},
                 {"products", LayerPrecisions(job)}};
  const Json own = PhaseOf(record, steps_done + 1);
  if (!earlier.is_null() && steps_done == job.options.steps) {
    record = earlier;  // This job trains nothing, so its settings explain no loss.
    if (job.val_data.has_value()) record["val_data"] = own["val_data"];
  }
  record["phases"] = Json::array();
  for (const nlohmann::json& phase : io::Member(earlier, "phases")) {
    if (phase["first_step"] <= steps_done) record["phases"].emplace_back(phase);
  }
  record["phases"].push_back(own);
  return Dump(record, /*indent=*/2);
}

absl::StatusOr<nlohmann::json> ParseRunRecord(std::string_view text, std::string_view source) {
  ABSL_ASSIGN_OR_RETURN(nlohmann::json record, io::ParseJsonObject(text, source));
  const int64_t version = io::ToCount(io::Member(record, "format_version")).value_or(0);
  if (version > kRunFormatVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat(source, " has format_version ", version, ", which needs a newer shard8"));
  }
  const auto lacks = [&](std::string_view what) {
    return absl::InvalidArgumentError(
        absl::StrCat(source, " is not a run's run.json: it lacks ", what));
  };
  if (version == 0) return lacks("a format_version that is a whole number");
  if (!record.contains("phases")) record["phases"] = Json::array({PhaseOf(record, 1)});
  bool valid = record["phases"].is_array() && !record["phases"].empty();
  int64_t previous = 0;
  for (const nlohmann::json& phase : record["phases"]) {
    const nlohmann::json& first = io::Member(phase, "first_step");
    valid = valid && first.is_number_integer() && first > previous &&
            io::Member(phase, "options").is_object();
    if (valid) previous = first;
  }
  if (valid) return record;
  return lacks("options, or phases that each have options and a whole, rising first_step");
}

absl::StatusOr<nlohmann::json> ReadRunRecord(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, io::ReadWholeFile(path, kMaxRecordBytes));
  return ParseRunRecord(text, path.string());
}

std::vector<comm::Fact> FactsOf(const Job& job) {
  std::vector<comm::Fact> facts;
  const auto add = [&](std::string name, const Json& value) {
    facts.push_back(
        {std::move(name), std::string(absl::StripTrailingAsciiWhitespace(Dump(value)))});
  };
  const Json model = Json::parse(models::ConfigText(job.model.config));
  for (const auto& [key, value] : model.items()) add("the model's " + key, value);
  Json options = OptionsOf(job, "", kPath);
  if (!job.options.reproducible) options.erase("threads");  // Hosts may differ in their cores.
  for (const auto& [key, value] : options.items()) add("--" + key, value);
  if (job.model.lora.has_value()) add(std::string(kBaseHashFact), job.model.base_hash);
  add("the FP8 recipe", Json::parse(job.model.fp8.json));
  for (const auto& [flag, data] :
       {std::pair("--data", &job.data), {"--val_data", job.val_data ? &*job.val_data : nullptr}}) {
    add(absl::StrCat("the number of tokens in ", flag), data == nullptr ? 0 : data->tokens());
    add(absl::StrCat("the hash of ", flag), data == nullptr ? "" : data->Hash());
  }
  return facts;
}

}  // namespace shard8::train

#include "tools/train/output/console.h"

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "fp8/linear.h"
#include "nlohmann/json.hpp"

namespace shard8::train {
namespace {

std::string Mebibytes(int64_t bytes) {
  return absl::StrFormat("%10.1f MiB", static_cast<double>(bytes) / (1 << 20));
}

// As in "k_proj [24, 64]", once for all blocks.
std::set<std::string> LayersNotInFp8(const Job& job) {
  std::set<std::string> layers;
  for (const fsdp::ParamSpec& param : job.model.units[1].params) {
    if (param.group != models::kMatrixGroup) continue;
    if (fp8::SupportsWeight(param.shape[0], param.shape[1])) continue;
    const std::vector<std::string_view> parts = absl::StrSplit(param.name, '.');
    layers.insert(
        absl::StrCat(parts[parts.size() - 2], " [", absl::StrJoin(param.shape, ", "), "]"));
  }
  return layers;
}

std::string RecipeOf(const fsdp::ParamSpec& weight, int phase) {
  const fp8::Recipe& recipe = weight.recipe_in(phase);
  if (!weight.quantized() || !recipe.quantizes()) return "bf16";
  return absl::StrCat(recipe.custom ? absl::StrCat("\"", recipe.custom->name(), "\"")
                                    : std::string(Name(recipe.scaling)),
                      recipe.emulate ? " (emulated)" : "",
                      recipe.bf16.forward ? " (forward in bf16)" : "",
                      recipe.bf16.input_gradient ? " (input_gradient in bf16)" : "",
                      recipe.bf16.weight_gradient ? " (weight_gradient in bf16)" : "");
}

// As in "2 bf16, 26 blockwise".
std::string CountRecipes(const Job& job, int phase) {
  std::map<std::string, int> counts;
  for (const fsdp::UnitSpec& block :
       absl::MakeSpan(job.model.units).subspan(1, job.model.config.num_hidden_layers)) {
    for (const fsdp::ParamSpec& param : block.params) {
      if (param.group == models::kMatrixGroup) ++counts[RecipeOf(param, phase)];
    }
  }
  return absl::StrJoin(counts, ", ", [](std::string* out, const auto& entry) {
    absl::StrAppend(out, entry.second, " ", entry.first);
  });
}

void DescribeRecipes(const Job& job, Console& console) {
  const fsdp::ParamSpec& head = models::HeadWeightOf(job.model.units);
  console.Say("Linear layers in the blocks: " + CountRecipes(job, 0));
  if (head.quantized()) console.Say("The head: " + RecipeOf(head, 0));
  for (const int64_t step : job.model.fp8.first_steps) {
    const int phase = job.model.fp8.PhaseOf(step);
    console.Say(absl::StrCat(
        "From step ", step, step > job.options.steps ? ", which is past --steps: " : ": ",
        CountRecipes(job, phase), head.quantized() ? "; the head " + RecipeOf(head, phase) : ""));
  }
}

void DescribeLora(const Job& job, const models::Lora& lora, Console& console) {
  int64_t parameters = 0;
  for (const fsdp::UnitSpec& unit : job.model.units) {
    for (const fsdp::ParamSpec& param : unit.params) {
      if (param.group == models::kAdapterGroup) parameters += param.shape[0] * param.shape[1];
    }
  }
  console.Say(absl::StrFormat("LoRA: rank %d and alpha %g in %d layers, %.2fM parameters",
                              lora.rank, lora.alpha, lora.layers.size(),
                              static_cast<double>(parameters) / 1e6));
}

void DescribeData(std::string_view title, const std::string& path, const Dataset& data,
                  Console& console) {
  if (data.tokens() == 0) return;
  console.Say(absl::StrCat(title, ": ", path.empty() ? "shard8's own docs and sources" : path, ", ",
                           data.tokens(), " tokens",
                           data.is_chat()
                               ? absl::StrCat(" in ", data.sequences(), " conversations, of which ",
                                              data.CountCut(), " are cut to fit --seq_len")
                               : ""));
}

void DescribeInputs(const Job& job, Console& console) {
  const Options& options = job.options;
  for (const auto& [path, data] : {std::pair(options.data, &job.data),
                                   {options.val_data, job.val_data ? &*job.val_data : nullptr}}) {
    const std::string_view oddity =
        path.empty() || data == nullptr || data->tokens() == 0 ? "" : data->Oddity();
    if (oddity.empty()) continue;
    console.Say(
        absl::StrCat("Warning: ", path, " ", oddity, ", and its bytes are used as they are"));
  }
  if (job.ReplaysOtherData()) {
    console.Say("Warning: the recorded run had another version's built-in text, so losses differ");
  }
  if (options.replay.may_hide_phases) {
    console.Say("Warning: the record has only the flags of its run's latest --resume");
  }
}

}  // namespace

void Console::EndLine() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(line_is_open_, false)) out_ << '\n' << std::flush;
}

void Console::Say(std::string_view text) {
  const std::lock_guard lock(mutex_);
  EndLine();
  out_ << Printable(text) << '\n' << std::flush;
}

void Console::DescribeRun(const Job& job, const Device& device, std::string_view placement) {
  const Options& options = job.options;
  Say(absl::StrFormat("Model: %s, %.2fM parameters, in %s", options.model,
                      static_cast<double>(job.model.config.parameter_count()) / 1e6,
                      options.precision));
  if (options.precision == "fp8") DescribeRecipes(job, *this);
  if (job.model.lora.has_value()) DescribeLora(job, *job.model.lora, *this);
  DescribeData("Data", options.data, job.data, *this);
  if (job.val_data) DescribeData("Validation data", options.val_data, *job.val_data, *this);
  Say(absl::StrFormat("Ranks: %d, %s %s", options.ranks, placement, device.description()));
  if (job.model.pipeline.has_value()) {
    Say(absl::StrFormat("Pipeline: %s, with %d stages on %d ranks and %d microbatches",
                        ScheduleOf(options), job.model.pipeline->stages.size(),
                        options.pipeline_ranks, RoundsOf(options)));
  }
  Say(job.model.pipeline ? "Memory of rank 0:" : "Memory per rank:");
  const MemoryStats memory = device.memory_stats();
  for (int purpose = 0; purpose < kPurposeCount; ++purpose) {
    Say(absl::StrFormat("  %-17s%s", Name(static_cast<Purpose>(purpose)),
                        Mebibytes(memory.bytes_by_purpose[purpose])));
  }
  Say(absl::StrFormat("  %-17s%s", "total", Mebibytes(memory.bytes)));
  if (options.offload != "none") {
    Say(absl::StrFormat("  %-17s%s", "and on the host",
                        Mebibytes(device.host_memory_stats().bytes)));
  }
  if (const auto layers = LayersNotInFp8(job); options.precision == "fp8" && !layers.empty()) {
    Say(absl::StrCat("Note: FP8 needs sizes that are multiples of 16, so these run in bf16: ",
                     absl::StrJoin(layers, ", ")));
  }
  if (!job.model.fp8.note.empty()) Say("Note: " + job.model.fp8.note);
  if (options.seq_len > job.model.config.max_position_embeddings) {
    Say(absl::StrCat("Note: --seq_len is above the model's max_position_embeddings of ",
                     job.model.config.max_position_embeddings));
  }
  if (const std::string idle = DescribeIdleRanks(options); !idle.empty() && Trains(options)) {
    Say("Note: " + idle);
  }
  DescribeInputs(job, *this);
}

void Console::WarnOfMisfits(const StepMetrics& metrics, absl::Span<const fp8::Product> products) {
  constexpr size_t kMaxNamed = 64;
  const std::lock_guard lock(mutex_);
  std::map<fp8::Fit, std::vector<std::string>> news;
  for (const fp8::SlotReport& report : metrics.fp8) {
    if (report.fit == fp8::Fit::kGood) continue;
    const auto [entry, is_new] = warned_.emplace(report.fit, NameOf(report.slot, products));
    if (is_new) news[report.fit].push_back(entry->second);
  }
  for (const auto& [fit, names] : news) {
    Say(absl::StrCat(
        "Warning: by step ", metrics.step, ", these FP8 tensors have stayed far ",
        fit == fp8::Fit::kStarved
            ? "below what their scales can represent, so values flush to zero; try a lower margin "
              "or max_headroom:\n  "
            : "above what their scales can represent, so values saturate; try a higher margin:\n  ",
        absl::StrJoin(absl::MakeSpan(names).subspan(0, kMaxNamed), "\n  "),
        names.size() > kMaxNamed ? absl::StrCat("\n  and ", names.size() - kMaxNamed, " more")
                                 : ""));
  }
}

void Console::ShowProgress(const StepMetrics& metrics, int64_t steps) {
  const std::lock_guard lock(mutex_);
  const absl::Time now = absl::Now();
  if (first_step_ == 0) {
    first_step_ = metrics.step;
    first_step_end_ = now;
  }
  const bool keep = metrics.step == steps || metrics.skipped || metrics.val_loss.has_value();
  const absl::Duration pause = is_terminal_ ? absl::Milliseconds(100) : absl::Seconds(2);
  if (!keep && now - last_shown_ < pause) return;
  last_shown_ = now;

  std::string line = absl::StrFormat(
      "step %d/%d  loss %.4f  %.0f tokens/s  epoch %.2f  lr %.2g  norm %.3g", metrics.step, steps,
      metrics.loss, metrics.tokens_per_s, metrics.epochs, metrics.lr, metrics.grad_norm);
  if (metrics.step > first_step_ && metrics.step < steps) {
    const absl::Duration left =
        (now - first_step_end_) / (metrics.step - first_step_) * (steps - metrics.step);
    absl::StrAppend(&line, "  ", absl::Ceil(left, absl::Seconds(1)), " left");
  }
  if (metrics.val_loss.has_value()) {
    absl::StrAppendFormat(&line, "  val_loss %.4f", *metrics.val_loss);
  }
  if (metrics.skipped) line += "  skipped: a gradient or an amax is not finite";
  if (metrics.counts_nothing()) line += "  no token counts, so nothing changes";
  // A line that wraps cannot be rewritten, so the terminal is told to cut it.
  if (is_terminal_ && !keep) line = absl::StrCat("\x1b[?7l", line, "\x1b[?7h");
  out_ << (is_terminal_ ? "\r\x1b[K" : "") << line << std::flush;
  line_is_open_ = true;
  if (keep || !is_terminal_) EndLine();
}

std::string Printable(std::string_view text) {
  using Json = nlohmann::json;
  std::string valid =
      Json::parse(Json(text).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace))
          .get<std::string>();
  for (size_t i = 0; i < valid.size(); ++i) {
    if (absl::ascii_iscntrl(valid[i]) && valid[i] != '\n' && valid[i] != '\t') valid[i] = '?';
    // The controls from U+0080 to U+009F.
    if (valid[i] == '\xC2' && static_cast<uint8_t>(valid[i + 1]) < 0xA0) valid.replace(i, 2, "?");
  }
  return valid;
}

}  // namespace shard8::train

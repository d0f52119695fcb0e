#include "models/hugging_face/model_files.h"

#include <array>
#include <string_view>
#include <system_error>
#include <vector>

#include "absl/status/status_macros.h"
#include "io/input_file.h"
#include "io/json.h"
#include "models/hugging_face/config.h"
#include "models/hugging_face/quantization.h"
#include "nlohmann/json.hpp"

namespace shard8::models {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int64_t kMaxFileBytes = 256 << 20;

constexpr std::array kCopiedFiles = {"added_tokens.json",
                                     "chat_template.jinja",
                                     "chat_template.json",
                                     "generation_config.json",
                                     "merges.txt",
                                     "special_tokens_map.json",
                                     "tokenizer.json",
                                     "tokenizer.model",
                                     "tokenizer_config.json",
                                     "vocab.json",
                                     "vocab.txt"};
constexpr std::string_view kTemplatesFolder = "additional_chat_templates";

absl::StatusOr<std::string> MergedConfig(const LlamaConfig& config, const fs::path& source) {
  json merged = json::object();
  if (!source.empty()) {
    ABSL_ASSIGN_OR_RETURN(merged, io::ReadJsonObject(source, kMaxFileBytes));
  }
  // RoPE has two spellings, and only the one that `ConfigText` chooses may remain.
  for (const char* key : {"rope_theta", "rope_scaling", "rope_parameters"}) merged.erase(key);
  merged.erase(kQuantizationKey);
  ABSL_ASSIGN_OR_RETURN(const json ours, io::ParseJsonObject(ConfigText(config), "the config"));
  merged.update(ours);
  merged["dtype"] = merged["torch_dtype"] = "float32";
  return merged.dump(2) + "\n";
}

std::vector<fs::path> FilesToCopy(const fs::path& folder) {
  std::vector<fs::path> names;
  std::error_code error;
  for (const char* name : kCopiedFiles) {
    if (io::Exists(folder / name)) names.emplace_back(name);
  }
  for (fs::directory_iterator entry(folder / kTemplatesFolder, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path name = entry->path().filename();
    if (name.extension() == ".jinja") names.push_back(kTemplatesFolder / name);
  }
  return names;
}

}  // namespace

absl::StatusOr<ModelFiles> ReadModelFiles(const LlamaConfig& config, const fs::path& source) {
  ModelFiles files;
  std::error_code ignored;
  const bool is_folder = fs::is_directory(source, ignored);
  ABSL_ASSIGN_OR_RETURN(files["config.json"],
                        MergedConfig(config, is_folder ? source / "config.json" : source));
  if (!is_folder) return files;
  for (const fs::path& name : FilesToCopy(source)) {
    std::string& contents = files[name.string()];
    ABSL_ASSIGN_OR_RETURN(contents, io::ReadWholeFile(source / name, kMaxFileBytes));
    ABSL_RETURN_IF_ERROR(io::RefuseLfsPointer((source / name).string(), contents));
  }
  return files;
}

absl::StatusOr<std::string> NarrowedConfig(std::string_view config, const LayerChoice& layers) {
  ABSL_ASSIGN_OR_RETURN(json root, io::ParseJsonObject(config, "the export's config.json"));
  root["dtype"] = root["torch_dtype"] = "bfloat16";
  if (!layers.quantized.empty()) root[kQuantizationKey] = QuantizationConfigOf(layers);
  return root.dump(2) + "\n";
}

}  // namespace shard8::models

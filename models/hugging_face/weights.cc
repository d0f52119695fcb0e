#include "models/hugging_face/weights.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "io/input_file.h"
#include "io/json.h"
#include "io/safetensors.h"
#include "models/hugging_face/config.h"
#include "models/hugging_face/weight_reader.h"
#include "nlohmann/json.hpp"

namespace shard8::models {
namespace {

namespace fs = std::filesystem;
using io::Quoted;

constexpr int64_t kMaxIndexBytes = 100'000'000;
constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHeadName = "lm_head.weight";

using Weights = std::map<std::string, FileTensor>;

absl::Status AddFile(const fs::path& path, Weights& weights) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const io::InputFile> file, io::InputFile::Open(path));
  ABSL_ASSIGN_OR_RETURN(const io::SafetensorsHeader header, io::ReadSafetensorsHeader(*file));
  for (const auto& [name, tensor] : header.tensors) {
    if (const auto [other, added] = weights.try_emplace(name, name, file, tensor); !added) {
      return BadTensor(file->name(), name, "is also in ", other->second.file->name());
    }
  }
  return absl::OkStatus();
}

// By its spelling, since the files in Hugging Face's cache are links to another folder.
bool StaysInFolder(const std::string& name) {
  const fs::path path = name;
  return !name.empty() && !absl::StrContains(name, '\0') && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

absl::Status AddShards(const fs::path& index, Weights& weights) {
  ABSL_ASSIGN_OR_RETURN(const nlohmann::json root, io::ReadJsonObject(index, kMaxIndexBytes));
  const nlohmann::json& map = io::Member(root, "weight_map");
  if (!map.is_object() || map.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(index.string(), " has no weight_map"));
  }
  std::set<fs::path> added;
  for (const auto& [name, value] : map.items()) {
    if (!value.is_string()) return BadTensor(index.string(), name, "has no file name");
    const auto shard = value.get<std::string>();
    if (!StaysInFolder(shard)) {
      return BadTensor(index.string(), name, "is in ", Quoted(shard), ", outside the folder");
    }
    const fs::path path = index.parent_path() / fs::path(shard).lexically_normal();
    if (added.insert(path).second) {
      ABSL_RETURN_IF_ERROR(AddFile(path, weights));
    }
    const auto found = weights.find(name);
    if (found == weights.end() || found->second.file->name() != path.string()) {
      return BadTensor(index.string(), name, "is not in ", Quoted(shard), " as listed");
    }
  }
  return absl::OkStatus();
}

absl::Status AddAllFiles(const fs::path& folder, Weights& weights) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path& path = entry->path();
    if (path.extension() != ".safetensors" || path.filename().string().starts_with('.')) continue;
    ABSL_RETURN_IF_ERROR(AddFile(path, weights));
  }
  if (error) return absl::ErrnoToStatus(error.value(), "cannot list " + folder.string());
  return absl::OkStatus();
}

absl::StatusOr<Weights> FindWeights(const fs::path& folder) {
  Weights weights;
  if (const fs::path single = folder / "model.safetensors"; io::Exists(single)) {
    ABSL_RETURN_IF_ERROR(AddFile(single, weights));
  } else if (const fs::path index = folder / "model.safetensors.index.json"; io::Exists(index)) {
    ABSL_RETURN_IF_ERROR(AddShards(index, weights));
  } else {
    ABSL_RETURN_IF_ERROR(AddAllFiles(folder, weights));
  }
  if (!weights.empty()) return weights;
  return absl::NotFoundError(absl::StrCat(folder.string(), " has no weights in *.safetensors; ",
                                          "to start from random ones, name its config.json"));
}

// Removes a weight from `weights`, with its scales if it has any.
std::optional<StoredWeight> TakeWeight(const std::string& name, Weights& weights) {
  const auto values = weights.extract(name);
  if (!values) return std::nullopt;
  const auto scales = weights.extract(absl::StrCat(name, kScalesSuffix));
  return StoredWeight{values.mapped(), scales ? std::optional(scales.mapped()) : std::nullopt};
}

// For a head that is stored although the model ties it to `embedding`.
absl::Status TieTo(const StoredWeight& head, const std::optional<Quantization>& quantization,
                   fsdp::ParamSpec& embedding) {
  ABSL_ASSIGN_OR_RETURN(fsdp::Initializer read_head, ReaderOf(head, embedding.shape, quantization));
  embedding.init = [read = std::move(embedding.init), read_head = std::move(read_head),
                    file = head.values.file](int64_t offset,
                                             absl::Span<float> values) -> absl::Status {
    std::vector<float> copy(values.size());
    ABSL_RETURN_IF_ERROR(read(offset, values));
    ABSL_RETURN_IF_ERROR(read_head(offset, absl::MakeSpan(copy)));
    if (copy.empty() || std::memcmp(copy.data(), values.data(), copy.size() * sizeof(float)) == 0) {
      return absl::OkStatus();
    }
    return BadTensor(file->name(), kHeadName,
                     "differs from the embedding that it is tied to; set tie_word_embeddings to "
                     "false in config.json");
  };
  return absl::OkStatus();
}

bool HasHead(const fsdp::UnitSpec& unit) {
  return std::ranges::count(unit.params, kHeadName, &fsdp::ParamSpec::name) > 0;
}

}  // namespace

absl::Status InitializeFromSafetensors(const fs::path& folder, std::vector<fsdp::UnitSpec>& units) {
  ABSL_ASSIGN_OR_RETURN(const auto quantization, ReadFolderQuantization(folder));
  ABSL_ASSIGN_OR_RETURN(Weights weights, FindWeights(folder));
  const bool tied = std::ranges::none_of(units, HasHead);
  for (fsdp::UnitSpec& unit : units) {
    for (fsdp::ParamSpec& param : unit.params) {
      std::optional<StoredWeight> weight = TakeWeight(param.name, weights);
      std::optional<StoredWeight> head;
      if (tied && param.name == kEmbedding) {
        (weight ? head : weight) = TakeWeight(kHeadName, weights);
      }
      if (!weight) {
        return absl::NotFoundError(
            absl::StrCat(folder.string(), " has no tensor ", Quoted(param.name)));
      }
      ABSL_ASSIGN_OR_RETURN(param.init, ReaderOf(*weight, param.shape, quantization));
      ABSL_RETURN_IF_ERROR(head ? TieTo(*head, quantization, param) : absl::OkStatus());
    }
  }
  for (const auto& [name, weight] : weights) {
    // Older exports store this table, which follows from the config.
    if (name.ends_with("rotary_emb.inv_freq")) continue;
    return BadTensor(weight.file->name(), name, "is no parameter of the model in the config");
  }
  return absl::OkStatus();
}

}  // namespace shard8::models

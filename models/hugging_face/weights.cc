#include "models/hugging_face/weights.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "device/cpu/convert.h"
#include "io/input_file.h"
#include "io/json.h"
#include "io/safetensors.h"
#include "nlohmann/json.hpp"

namespace shard8::models {
namespace {

namespace fs = std::filesystem;
using io::Quoted;

constexpr int64_t kMaxIndexBytes = 100'000'000;
constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHeadName = "lm_head.weight";

struct Weight {
  std::shared_ptr<const io::InputFile> file;
  io::StoredTensor tensor;
};

using Weights = std::map<std::string, Weight>;

template <typename... Parts>
absl::Status BadTensor(std::string_view file, std::string_view tensor, const Parts&... problem) {
  return absl::InvalidArgumentError(
      absl::StrCat(file, ": tensor ", Quoted(tensor), " ", problem...));
}

absl::Status AddFile(const fs::path& path, Weights& weights) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const io::InputFile> file, io::InputFile::Open(path));
  ABSL_ASSIGN_OR_RETURN(const io::SafetensorsHeader header, io::ReadSafetensorsHeader(*file));
  for (const auto& [name, tensor] : header.tensors) {
    if (const auto [other, added] = weights.try_emplace(name, file, tensor); !added) {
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

absl::Status ReadAsFloats(const Weight& weight, int64_t offset, absl::Span<float> values) {
  const auto& [file, tensor] = weight;
  const int64_t width = io::WidthOf(tensor.dtype);
  const int64_t begin = tensor.begin + offset * width;
  if (width == 4) return file->Read(begin, std::ssize(values) * width, values.data());
  std::vector<uint16_t> halves(values.size());
  ABSL_RETURN_IF_ERROR(file->Read(begin, std::ssize(values) * width, halves.data()));
  const DType dtype = tensor.dtype == "F16" ? DType::kF16 : DType::kBF16;
  cpu::Widen({halves.data(), dtype, std::ssize(halves)}, values.data());
  return absl::OkStatus();
}

absl::StatusOr<fsdp::Initializer> ReaderOf(const std::string& name, const Weight& weight,
                                           const fsdp::ParamSpec& param) {
  const io::StoredTensor& stored = weight.tensor;
  if (stored.shape != param.shape) {
    return BadTensor(weight.file->name(), name, "has shape [", absl::StrJoin(stored.shape, ", "),
                     "], but the config needs [", absl::StrJoin(param.shape, ", "), "]");
  }
  if (stored.dtype != "F32" && stored.dtype != "BF16" && stored.dtype != "F16") {
    return BadTensor(weight.file->name(), name, "is ", stored.dtype, ", not F32, BF16 or F16");
  }
  return [name, weight](int64_t offset, absl::Span<float> values) -> absl::Status {
    ABSL_RETURN_IF_ERROR(ReadAsFloats(weight, offset, values));
    const auto* bad = std::ranges::find_if_not(values, [](float v) { return std::isfinite(v); });
    if (bad == values.end()) return absl::OkStatus();
    return BadTensor(weight.file->name(), name, "is not finite: element ",
                     offset + (bad - values.begin()), " is ", *bad);
  };
}

// For a head that is stored although the model ties it to `embedding`.
absl::Status TieTo(const Weight& head, fsdp::ParamSpec& embedding) {
  ABSL_ASSIGN_OR_RETURN(fsdp::Initializer read_head, ReaderOf(kHeadName, head, embedding));
  embedding.init = [read = std::move(embedding.init), read_head = std::move(read_head),
                    file = head.file](int64_t offset, absl::Span<float> values) -> absl::Status {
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
  ABSL_ASSIGN_OR_RETURN(Weights weights, FindWeights(folder));
  const bool tied = std::ranges::none_of(units, HasHead);
  for (fsdp::UnitSpec& unit : units) {
    for (fsdp::ParamSpec& param : unit.params) {
      auto weight = weights.extract(param.name);
      Weights::node_type head;
      if (tied && param.name == kEmbedding) (weight ? head : weight) = weights.extract(kHeadName);
      if (!weight) {
        return absl::NotFoundError(
            absl::StrCat(folder.string(), " has no tensor ", Quoted(param.name)));
      }
      ABSL_ASSIGN_OR_RETURN(param.init, ReaderOf(weight.key(), weight.mapped(), param));
      ABSL_RETURN_IF_ERROR(head ? TieTo(head.mapped(), param) : absl::OkStatus());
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

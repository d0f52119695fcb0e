#include "models/hugging_face/export.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "io/consensus.h"
#include "io/input_file.h"
#include "io/json.h"
#include "io/output_file.h"
#include "io/safetensors.h"
#include "models/hugging_face/adapter.h"
#include "models/hugging_face/quantization.h"
#include "models/hugging_face/weight_writer.h"
#include "models/kernels.h"
#include "models/llama_spec.h"
#include "nlohmann/json.hpp"

namespace shard8::models {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int64_t kMaxPiece = 1 << 22;  // Elements.
constexpr int64_t kFloat = SizeOf(DType::kF32);

// Rank 0's files, in a folder that takes the final name once they are complete.
class Draft {
 public:
  explicit Draft(const fs::path& folder)
      : final_(folder.has_filename() ? folder : folder.parent_path()),
        partial_(absl::StrCat(final_.string(), io::kPartialSuffix)) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { Discard(); }

  absl::Status Begin(ModelFiles files, DType dtype, const LayerChoice& layers,
                     const char* weights_file, io::SafetensorsHeader& header) {
    if (const auto config = files.find("config.json");
        config != files.end() && dtype != DType::kF32) {
      ABSL_ASSIGN_OR_RETURN(config->second, NarrowedConfig(config->second, layers));
    }
    Discard();
    ABSL_RETURN_IF_ERROR(io::MakeFolder(partial_));
    for (const auto& [name, contents] : files) {
      const fs::path path = partial_ / name;
      ABSL_RETURN_IF_ERROR(io::MakeFolder(path.parent_path()));
      ABSL_RETURN_IF_ERROR(io::WriteNewFile(path, contents));
      ABSL_RETURN_IF_ERROR(io::Sync(path.parent_path()));
    }
    ABSL_ASSIGN_OR_RETURN(const std::string start, io::LayOutSafetensors(header));
    ABSL_ASSIGN_OR_RETURN(weights_, io::OutputFile::Create(partial_ / weights_file));
    return weights_->Write(0, start);
  }

  io::OutputFile& weights() const { return *weights_; }

  // Returns where an earlier folder went.
  absl::StatusOr<fs::path> Publish() {
    ABSL_RETURN_IF_ERROR(weights_->Finish());
    ABSL_RETURN_IF_ERROR(io::Sync(partial_));
    fs::path earlier;
    if (io::Exists(final_)) {
      ABSL_ASSIGN_OR_RETURN(earlier, io::MoveAside(final_, ".earlier"));
    }
    ABSL_RETURN_IF_ERROR(io::Rename(partial_, final_));
    return earlier;
  }

 private:
  void Discard() {
    weights_.reset();
    std::error_code ignored;
    fs::remove_all(partial_, ignored);
  }

  const fs::path final_;
  const fs::path partial_;
  std::unique_ptr<io::OutputFile> weights_;
};

struct ExportedWeight {
  std::vector<int64_t> shape;
  int stage = 0;  // The first pipeline rank that has it.
  int param = 0;  // There.
  bool quantized = false;
  std::vector<ExportedWeight> adapter = {};  // A and B, if they are to be merged into it.

  int64_t count() const { return io::BytesOf("F32", shape).value_or(0) / kFloat; }
  // A merge needs whole rows.
  int64_t piece_count() const {
    return std::min(count(), adapter.empty() ? kMaxPiece : kMaxPiece / shape[1] * shape[1]);
  }
  // The device memory that it needs. B starts at an aligned place.
  int64_t adapter_count() const {
    return adapter.empty() ? 0 : RoundUp(adapter[0].count(), kAlignment) + adapter[1].count();
  }

  // How many elements the host holds at once: a piece, or else whole rows of blocks.
  int64_t host_count() const {
    if (!quantized) return piece_count();
    const int64_t row_of_blocks = kExportBlock * shape.back();
    return std::max(row_of_blocks, piece_count() / row_of_blocks * row_of_blocks);
  }
};
using ExportedWeights = std::map<std::string, ExportedWeight>;

// Collective. Those of all pipeline ranks.
absl::StatusOr<ExportedWeights> ListWeights(const fsdp::ShardManager& shards) {
  comm::Communicator* pipeline = shards.mesh().pipeline;
  json own = json::object();
  for (const fsdp::ParamShard& param : shards.params()) {
    own[param.spec->name] = {&param - shards.params().data(), param.spec->shape};
  }
  ExportedWeights weights;
  for (int rank = 0; rank < (pipeline ? pipeline->size() : 1); ++rank) {
    ABSL_ASSIGN_OR_RETURN(std::string text, io::ToText(own));
    if (pipeline != nullptr) {
      ABSL_ASSIGN_OR_RETURN(text, pipeline->BroadcastText(text, comm::Rank(rank)));
    }
    ABSL_ASSIGN_OR_RETURN(const json listed, io::ParseJsonObject(text, "a stage's parameters"));
    for (const auto& [name, entry] : listed.items()) {
      weights.try_emplace(name, entry[1].get<std::vector<int64_t>>(), rank, entry[0].get<int>());
    }
  }
  return weights;
}

// Makes each adapter's matrices a part of their layer's weight.
void AttachAdapters(ExportedWeights& weights) {
  for (auto entry = weights.begin(); entry != weights.end();) {
    if (!IsAdapter(entry->first)) {
      ++entry;
      continue;
    }
    // A's name sorts before B's.
    weights.at(absl::StrCat(LayerOf(entry->first), ".weight")).adapter.push_back(entry->second);
    entry = weights.erase(entry);
  }
}

// In elements of FP32.
struct Capacities {
  static Capacities For(const ExportedWeights& weights) {
    Capacities most;
    for (const auto& [name, weight] : weights) {
      most.piece = std::max(most.piece, weight.piece_count());
      most.adapter = std::max(most.adapter, weight.adapter_count());
      most.host = std::max(most.host, weight.host_count());
    }
    return most;
  }

  int64_t piece = 0;
  int64_t adapter = 0;
  int64_t host = 0;
};

LayerChoice MarkQuantized(ExportedWeights& weights) {
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const auto& [name, weight] : weights) shapes[name] = weight.shape;
  LayerChoice layers = ChooseLayers(shapes);
  for (const std::string& layer : layers.quantized) weights.at(layer + ".weight").quantized = true;
  return layers;
}

io::SafetensorsHeader HeaderOf(const ExportedWeights& weights, DType dtype) {
  io::SafetensorsHeader header = {.metadata = {{"format", "pt"}}};
  const DType wide = dtype == DType::kF32 ? DType::kF32 : DType::kBF16;
  for (const auto& [name, weight] : weights) {
    header.tensors[name] = {io::StoredName(weight.quantized ? dtype : wide), weight.shape};
    if (!weight.quantized) continue;
    header.tensors[absl::StrCat(name, kScalesSuffix)] = {"F32",
                                                         Quantization().ScalesShape(weight.shape)};
  }
  return header;
}

// Collective. Brings a weight's elements from `offset` on into `piece` on the world's rank 0.
absl::Status Fetch(Stream& stream, const comm::Mesh& mesh, fsdp::ShardReader& reader,
                   const ExportedWeight& weight, int64_t offset, View piece) {
  const int stage = mesh.pipeline ? mesh.pipeline->rank().value() : 0;
  if (stage == weight.stage) {
    // To all ranks, since a root would make NCCL connect it to each, when memory is at its fullest.
    ABSL_RETURN_IF_ERROR(
        reader.Gather({.param = weight.param, .offset = offset, .count = piece.count}, piece));
  }
  if (weight.stage == 0 || mesh.data_rank() != 0 || (stage != 0 && stage != weight.stage)) {
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(
      comm::Future moved,
      stage == 0 ? mesh.pipeline->Receive(stream, piece, comm::Rank(weight.stage), "an export")
                 : mesh.pipeline->Send(stream, piece, comm::Rank(0), "an export"));
  return moved.Wait(stream);
}

// Collective. Fetches a weight's A and B into `memory`, and scales B.
absl::StatusOr<std::array<Matrix, 2>> FetchAdapter(Stream& stream, const comm::Mesh& mesh,
                                                   fsdp::ShardReader& reader,
                                                   const ExportedWeight& weight, float scale,
                                                   View memory) {
  std::array<Matrix, 2> matrices = {};
  if (weight.adapter.empty()) return matrices;
  int64_t offset = 0;
  for (size_t i = 0; i < matrices.size(); ++i) {
    const ExportedWeight& part = weight.adapter[i];
    matrices[i] = {memory.Slice(offset, part.count()), part.shape[0], part.shape[1]};
    ABSL_RETURN_IF_ERROR(Fetch(stream, mesh, reader, part, 0, matrices[i].view));
    offset = RoundUp(part.count(), kAlignment);
  }
  ABSL_ASSIGN_OR_RETURN(const Kernels* kernels, KernelsFor(stream.device()));
  ABSL_RETURN_IF_ERROR(kernels->Scale(stream, matrices[1].view, scale));
  return matrices;
}

// Adds B x A to the rows of a weight that start at its element `offset`.
absl::Status Merge(Stream& stream, const std::array<Matrix, 2>& adapter, int64_t offset,
                   View rows) {
  const auto& [a, b] = adapter;
  if (a.view.empty()) return absl::OkStatus();
  const int64_t count = rows.count / a.cols;
  const Matrix of_b = {b.view.Slice(offset / a.cols * b.cols, count * b.cols), count, b.cols};
  return stream.Matmul({.a = of_b, .b = a, .out = rows, .addend = rows});
}

// Collective. `file` is null on all ranks but the first.
absl::Status WriteWeights(Stream& stream, const comm::Mesh& mesh, fsdp::ShardReader& reader,
                          const ExportedWeights& weights, float lora_scale,
                          io::Consensus& consensus, const io::SafetensorsHeader& header,
                          io::OutputFile* file) {
  const Capacities capacity = Capacities::For(weights);
  Device& device = stream.device();
  const auto pieces = device.Allocate(DType::kF32, capacity.piece, Purpose::kWorkspace);
  const auto adapters = device.Allocate(DType::kF32, capacity.adapter, Purpose::kWorkspace);
  const auto host = device.AllocateHost(DType::kF32, file == nullptr ? 0 : capacity.host);
  absl::Status allocated = pieces.status();
  allocated.Update(adapters.status());
  allocated.Update(host.status());
  ABSL_RETURN_IF_ERROR(consensus.Agree(stream, allocated));
  for (const auto& [name, weight] : weights) {
    ABSL_ASSIGN_OR_RETURN(const auto adapter,
                          FetchAdapter(stream, mesh, reader, weight, lora_scale, adapters->view()));
    absl::Status written;
    for (int64_t first = 0; first < weight.count(); first += weight.host_count()) {
      const int64_t count = std::min(weight.host_count(), weight.count() - first);
      const bool writes = file != nullptr && written.ok();
      for (int64_t done = 0; done < count; done += weight.piece_count()) {
        const View piece = pieces->view().First(std::min(weight.piece_count(), count - done));
        ABSL_RETURN_IF_ERROR(Fetch(stream, mesh, reader, weight, first + done, piece));
        if (!writes) continue;
        ABSL_RETURN_IF_ERROR(Merge(stream, adapter, first + done, piece));
        ABSL_RETURN_IF_ERROR(stream.Copy(piece, host->view().Slice(done, piece.count)));
      }
      if (!writes) continue;
      ABSL_RETURN_IF_ERROR(mesh.world->Await(stream));
      written = WeightWriter(stream, pieces->view(), header, *file)
                    .Write(name, first, absl::MakeSpan(host->view().as<float>(), count));
    }
    ABSL_RETURN_IF_ERROR(consensus.Agree(stream, written));
  }
  return absl::OkStatus();
}

// What a folder has of the model's parameters.
struct Selection {
  const char* weights_file;
  void (*select)(ExportedWeights&);
  DType dtype = DType::kF32;
  float lora_scale = 1;
};

void KeepAdapters(ExportedWeights& weights) {
  for (const auto& [name, weight] : std::exchange(weights, {})) {
    if (IsAdapter(name)) weights[absl::StrCat(kAdapterPrefix, name)] = weight;
  }
}

absl::StatusOr<fs::path> Export(Stream& stream, fsdp::ShardManager& shards, const ModelFiles& files,
                                const fs::path& folder, const Selection& selection) {
  const DType dtype = selection.dtype;
  if (folder.empty()) return absl::InvalidArgumentError("an export needs a folder");
  ABSL_ASSIGN_OR_RETURN(io::Consensus consensus, io::Consensus::Create(*shards.mesh().world));
  absl::StatusOr<fsdp::ShardReader> reader = shards.Read(stream);
  ABSL_RETURN_IF_ERROR(consensus.Agree(stream, reader.status()));

  ABSL_ASSIGN_OR_RETURN(ExportedWeights weights, ListWeights(shards));
  selection.select(weights);
  const LayerChoice layers = dtype == DType::kE4M3 ? MarkQuantized(weights) : LayerChoice();
  io::SafetensorsHeader header = HeaderOf(weights, dtype);
  const auto draft = consensus.is_first() ? std::make_unique<Draft>(folder) : nullptr;
  ABSL_RETURN_IF_ERROR(consensus.Agree(
      stream, draft ? draft->Begin(files, dtype, layers, selection.weights_file, header)
                    : absl::OkStatus()));
  ABSL_RETURN_IF_ERROR(WriteWeights(stream, shards.mesh(), *reader, weights, selection.lora_scale,
                                    consensus, header, draft ? &draft->weights() : nullptr));
  absl::StatusOr<fs::path> earlier = draft ? draft->Publish() : fs::path();
  ABSL_RETURN_IF_ERROR(consensus.Agree(stream, earlier.status()));
  return earlier;
}

}  // namespace

std::string DescribeExport(absl::Span<const fsdp::UnitSpec> units, DType dtype) {
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const fsdp::UnitSpec& unit : units) {
    for (const fsdp::ParamSpec& param : unit.params) shapes[param.name] = param.shape;
  }
  const auto [quantized, left_out] = ChooseLayers(shapes);
  if (dtype != DType::kE4M3 || left_out.empty()) return "";
  std::set<std::string> kinds;
  for (const std::string& layer : left_out) {
    kinds.insert(absl::StrCat(layer.substr(layer.rfind('.') + 1), " ",
                              absl::StrJoin(shapes.at(layer + ".weight"), " x ")));
  }
  return absl::StrFormat(
      "the export will %s (%s), since FP8 needs both sizes of a layer, and of those that vLLM "
      "fuses with it, to divide by %d",
      quantized.empty() ? "be plain BF16, with no layer in FP8"
                        : absl::StrFormat("keep %d of %d layers in BF16", left_out.size(),
                                          left_out.size() + quantized.size()),
      absl::StrJoin(kinds, ", "), kExportBlock);
}

void PlanExport(absl::Span<const fsdp::UnitSpec> units, BufferArena& arena) {
  ExportedWeights weights;
  for (const fsdp::UnitSpec& unit : units) {
    for (const fsdp::ParamSpec& param : unit.params) weights[param.name] = {param.shape};
  }
  AttachAdapters(weights);
  const Capacities capacity = Capacities::For(weights);
  arena.Count(capacity.piece * kFloat);
  arena.Count(capacity.adapter * kFloat);
  arena.Count(io::Consensus::kDeviceBytes);
}

absl::StatusOr<fs::path> ExportModel(Stream& stream, fsdp::ShardManager& shards,
                                     const ModelFiles& files, const fs::path& folder, DType dtype,
                                     float lora_scale) {
  if (dtype != DType::kF32 && dtype != DType::kBF16 && dtype != DType::kE4M3) {
    return absl::InvalidArgumentError(
        absl::StrCat("an export is in fp32, bf16 or e4m3, not ", Name(dtype)));
  }
  return Export(stream, shards, files, folder,
                {"model.safetensors", AttachAdapters, dtype, lora_scale});
}

absl::StatusOr<fs::path> ExportAdapter(Stream& stream, fsdp::ShardManager& shards,
                                       const std::string& config, const fs::path& folder) {
  return Export(stream, shards, {{kAdapterConfigFile, config}}, folder,
                {kAdapterWeightsFile, KeepAdapters});
}

}  // namespace shard8::models

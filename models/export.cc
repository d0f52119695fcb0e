#include "models/export.h"

#include <algorithm>
#include <map>
#include <memory>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "io/consensus.h"
#include "io/json.h"
#include "io/output_file.h"
#include "io/safetensors.h"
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

  absl::Status Begin(const ModelFiles& files, io::SafetensorsHeader& header) {
    Discard();
    ABSL_RETURN_IF_ERROR(io::MakeFolder(partial_));
    for (const auto& [name, contents] : files) {
      const fs::path path = partial_ / name;
      ABSL_RETURN_IF_ERROR(io::MakeFolder(path.parent_path()));
      ABSL_RETURN_IF_ERROR(io::WriteNewFile(path, contents));
      ABSL_RETURN_IF_ERROR(io::SyncFolder(path.parent_path()));
    }
    ABSL_ASSIGN_OR_RETURN(const std::string start, io::LayOutSafetensors(header));
    ABSL_ASSIGN_OR_RETURN(weights_, io::OutputFile::Create(partial_ / "model.safetensors"));
    return weights_->Write(0, start);
  }

  io::OutputFile& weights() const { return *weights_; }

  // Returns where an earlier folder went.
  absl::StatusOr<fs::path> Publish() {
    ABSL_RETURN_IF_ERROR(weights_->Finish());
    ABSL_RETURN_IF_ERROR(io::SyncFolder(partial_));
    fs::path earlier;
    if (std::error_code ignored; fs::exists(fs::symlink_status(final_, ignored))) {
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
  fsdp::ParamShard slice;  // Empty unless this rank is the one to provide it.

  int64_t count() const { return io::BytesOf("F32", shape).value_or(0) / kFloat; }
};
using ExportedWeights = std::map<std::string, ExportedWeight>;

// Collective. Those of all pipeline stages, each provided by the first replica that has it.
absl::StatusOr<ExportedWeights> ListWeights(const fsdp::ShardManager& shards) {
  const comm::Mesh& mesh = shards.mesh();
  json own = json::object();
  for (const fsdp::ParamShard& param : shards.params()) own[param.spec->name] = param.spec->shape;
  ExportedWeights weights;
  for (int rank = 0; rank < (mesh.pipeline ? mesh.pipeline->size() : 1); ++rank) {
    const bool is_own = mesh.pipeline == nullptr || mesh.pipeline->rank() == comm::Rank(rank);
    for (const fsdp::ParamShard& param : shards.params()) {
      if (!is_own || mesh.data_rank() >= mesh.shard->size()) break;
      weights.try_emplace(param.spec->name, param.spec->shape, param);
    }
    std::string text = own.dump(-1, ' ', /*ensure_ascii=*/false, json::error_handler_t::replace);
    if (mesh.pipeline != nullptr) {
      ABSL_ASSIGN_OR_RETURN(text, mesh.pipeline->BroadcastText(text, comm::Rank(rank)));
    }
    ABSL_ASSIGN_OR_RETURN(const json listed, io::ParseJsonObject(text, "a stage's parameters"));
    for (const auto& [name, shape] : listed.items()) {
      weights.try_emplace(name, shape.get<std::vector<int64_t>>());
    }
  }
  return weights;
}

// Brings elements of a parameter from `offset` on into `piece` on all ranks. Each is on one rank
// and zero on the others, so adding them as integers keeps every bit.
absl::Status Assemble(Stream& stream, comm::Communicator& ranks, const fsdp::ParamShard& param,
                      int64_t offset, View piece) {
  ABSL_RETURN_IF_ERROR(stream.Zero(piece));
  const int64_t begin = std::max(offset, param.offset);
  const int64_t end = std::min(offset + piece.count, param.offset + param.weights.count);
  if (begin < end) {
    ABSL_RETURN_IF_ERROR(stream.Copy(param.weights.Slice(begin - param.offset, end - begin),
                                     piece.Slice(begin - offset, end - begin)));
  }
  ABSL_ASSIGN_OR_RETURN(comm::Future whole,
                        ranks.AllReduceInPlace(stream, piece, comm::ReduceOp::kSum, "an export"));
  return whole.Wait(stream);
}

// Collective. `file` is null on all ranks but the first.
absl::Status WriteWeights(Stream& stream, comm::Communicator& ranks, const ExportedWeights& weights,
                          io::Consensus& consensus, const io::SafetensorsHeader& header,
                          io::OutputFile* file) {
  int64_t capacity = 0;
  for (const auto& [name, weight] : weights) {
    capacity = std::max(capacity, std::min(weight.count(), kMaxPiece));
  }
  Device& device = ranks.device();
  const auto pieces = device.Allocate(DType::kU32, capacity, Purpose::kWorkspace);
  const auto host = device.AllocateHost(DType::kU32, file == nullptr ? 0 : capacity);
  ABSL_RETURN_IF_ERROR(consensus.Agree(stream, pieces.ok() ? host.status() : pieces.status()));
  for (const auto& [name, weight] : weights) {
    absl::Status written;
    for (int64_t done = 0; done < weight.count(); done += capacity) {
      const View piece = pieces->view().First(std::min(capacity, weight.count() - done));
      ABSL_RETURN_IF_ERROR(Assemble(stream, ranks, weight.slice, done, piece));
      if (file == nullptr || !written.ok()) continue;
      ABSL_RETURN_IF_ERROR(stream.Copy(piece, host->view().First(piece.count)));
      ABSL_RETURN_IF_ERROR(ranks.Await(stream));
      const std::string_view values(host->view().as<char>(), piece.bytes());
      written =
          io::AreFinite(values)
              ? file->Write(header.tensors.at(name).begin + done * kFloat, values)
              : absl::InvalidArgumentError(absl::StrCat("cannot export ", io::Quoted(name),
                                                        ": it has a value that is not finite"));
    }
    ABSL_RETURN_IF_ERROR(consensus.Agree(stream, written));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<fs::path> ExportModel(Stream& stream, fsdp::ShardManager& shards,
                                     const ModelFiles& files, const fs::path& folder) {
  if (folder.empty()) return absl::InvalidArgumentError("an export needs a folder");
  comm::Communicator& ranks = *shards.mesh().world;
  ABSL_ASSIGN_OR_RETURN(io::Consensus consensus, io::Consensus::Create(ranks));
  // It orders the stream after the optimizer, and refuses to open within a step.
  const absl::StatusOr<fsdp::ShardWriter> hold = shards.Write(stream);
  ABSL_RETURN_IF_ERROR(consensus.Agree(stream, hold.status()));

  io::SafetensorsHeader header = {.metadata = {{"format", "pt"}}};
  ABSL_ASSIGN_OR_RETURN(const ExportedWeights weights, ListWeights(shards));
  for (const auto& [name, weight] : weights) header.tensors[name] = {"F32", weight.shape};
  const auto draft = consensus.is_first() ? std::make_unique<Draft>(folder) : nullptr;
  ABSL_RETURN_IF_ERROR(
      consensus.Agree(stream, draft ? draft->Begin(files, header) : absl::OkStatus()));
  ABSL_RETURN_IF_ERROR(
      WriteWeights(stream, ranks, weights, consensus, header, draft ? &draft->weights() : nullptr));
  absl::StatusOr<fs::path> earlier = draft ? draft->Publish() : fs::path();
  ABSL_RETURN_IF_ERROR(consensus.Agree(stream, earlier.status()));
  return earlier;
}

}  // namespace shard8::models

#ifndef SHARD8_TOOLS_TRAIN_RANK_MODEL_H_
#define SHARD8_TOOLS_TRAIN_RANK_MODEL_H_

#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "comm/mesh.h"
#include "fsdp/shard_manager.h"
#include "models/llama.h"
#include "tools/train/job.h"

namespace shard8::train {

// Not thread-safe. The mesh and the stream must outlive it. Calls are collective.
//
// What one rank computes: the whole model, or its stages of a pipeline. The contracts are those of
// `LlamaPipeline`.
class RankModel {
 public:
  static absl::StatusOr<std::unique_ptr<RankModel>> Create(const Job& job, const comm::Mesh& mesh,
                                                           Stream& stream, Trace* trace);
  virtual ~RankModel() = default;

  virtual fsdp::ShardManager& shards() const = 0;

  virtual absl::Status Train(fsdp::Step& step, absl::Span<const models::Batch> batches,
                             View losses) = 0;
  virtual absl::Status Evaluate(const models::Batch& batch, View loss) = 0;
  // On every rank.
  virtual absl::StatusOr<View> LastLogits(const models::Batch& batch) = 0;
};

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_RANK_MODEL_H_

// Reading and writing master weights, as shards or as whole parameters.

#ifndef SHARD8_FSDP_SHARD_ACCESS_H_
#define SHARD8_FSDP_SHARD_ACCESS_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "comm/types.h"
#include "device/stream.h"

namespace shard8::fsdp {

class Runtime;
enum class Written : uint8_t;

// Which values `Gather` and `Scatter` move. The same on all ranks.
struct WholeParam {
  int param = 0;          // An index into `ShardManager::params`.
  bool gradient = false;  // The last step's reduced gradient, in place of the master weights.
  // The one rank that holds the whole values, as `Mesh::data_rank` counts. Without it, all ranks
  // do. A root exchanges with every owner, and NCCL keeps buffers for each such pair of ranks.
  // Each rank of a tensor group has a root of its own. A parameter that such a group cuts, or an
  // expert's on a mesh with an expert group, takes no root.
  std::optional<comm::Rank> root;
  // For a parameter too large to hold: only these elements, in row-major order. By default, all.
  int64_t offset = 0;
  std::optional<int64_t> count;
};

// Not thread-safe. The manager must outlive it.
//
// The right to read master weights and their gradients between steps, on one stream. Closing it is
// collective, so all ranks close it at the same point.
class ShardReader {
 public:
  ShardReader(ShardReader&& other) noexcept;
  ShardReader& operator=(ShardReader&&) = delete;
  ~ShardReader();

  // Collective over `Mesh::stage`. Puts the values together in `whole`, which is FP32 device memory
  // of just their size, and is ready on the stream. Ranks other than a root pass an empty view. It
  // allocates nothing. An error in the arguments also fails the communicators.
  absl::Status Gather(const WholeParam& what, View whole);

  // Collective over `Mesh::stage`. Writes the norm of each whole parameter's gradient, from the
  // last step and before clipping. `norms` is FP32 device memory with an element for each of
  // `ShardManager::params`, and is ready on the stream. A frozen parameter's is 0.
  absl::Status GradientNorms(View norms);

  // FP8 weights whose scales have moved since their cast are then cast again, as they would be in a
  // job that loaded this state.
  absl::Status Close();
  // Closes it if nothing was written. All copies stay valid, and nothing is gathered.
  absl::Status Cancel();

 private:
  friend class ShardManager;
  friend class ShardWriter;

  ShardReader(Runtime& runtime, Stream& stream, Written written)
      : runtime_(&runtime), stream_(&stream), written_(written) {}

  absl::Status Move(const WholeParam& what, View whole, bool scatter);

  Runtime* runtime_;  // Null once closed.
  Stream* stream_;
  Written written_;
};

// The right to change them too. Closing it makes gathered and cast copies of the weights stale.
// Under `Reduce::kOnRequest` that also gathers again the units that `Unshard` holds.
class ShardWriter : public ShardReader {
 public:
  // The reverse of `Gather`: the shards of every replica take their parts of `whole`. For one of
  // `Options::shared_units`, every pipeline rank that holds it must scatter the same values. A new
  // gradient does not change the step's norm, or which parameters count as used. BF16 masters take
  // the nearest values.
  absl::Status Scatter(const WholeParam& what, View whole);

 private:
  using ShardReader::ShardReader;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_SHARD_ACCESS_H_

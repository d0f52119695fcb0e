// Models whose gradients a test dictates.

#ifndef SHARD8_TESTS_FSDP_TOY_H_
#define SHARD8_TESTS_FSDP_TOY_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/shard_manager.h"
#include "tests/support/bench.h"

namespace shard8::testing {

using fsdp::MicrobatchId;
using fsdp::UnitId;

// An FP32 vector whose elements start as 1, 2, 3...
fsdp::ParamSpec Vector(std::string name, int64_t count, bool trainable = true);
Floats Counting(int64_t count);

// Units "u0", "u1"... with one such vector each, and one input.
std::vector<fsdp::UnitSpec> Stack(int units, int64_t count = 3);

// An FP32 matrix whose elements start as `Random` ones, from the length of its name.
fsdp::ParamSpec RandomMatrix(std::string name, int64_t rows, int64_t cols,
                             std::optional<int> tensor_dim = {});
fsdp::Initializer From(Floats values);

// What this rank of a tensor group has of a whole parameter's values.
Floats PartOf(const fsdp::ParamSpec& param, const Floats& whole, const comm::Mesh& mesh);

// Collective: all of a parameter or of its gradient, through `ShardReader::Gather`.
Floats GatherWhole(Rank& rank, fsdp::ShardManager& shards, int param, bool gradient = false);

class Toy {
 public:
  Toy(Rank& rank, const std::vector<fsdp::UnitSpec>& units, const fsdp::Options& options = {},
      int replicas = 1);
  Toy(Rank& rank, const std::vector<fsdp::UnitSpec>& units, const fsdp::Options& options,
      const comm::MeshShape& shape);

  comm::Mesh mesh() const { return groups_.mesh(); }

  fsdp::ShardManager& shards() const { return *shards_; }

  // One microbatch for each rank, unless told otherwise.
  fsdp::Step Begin(int microbatches = 0, std::optional<float> divisor = {}) const;
  fsdp::Pass Forward(fsdp::Step& step, int unit, int round = 0) const;
  fsdp::Pass Backward(fsdp::Step& step, int unit, int round = 0,
                      const fsdp::BackwardOptions& options = {}) const;
  fsdp::StepResult Finish(fsdp::Step& step) const;

  // Writes or adds a gradient, as the pass asks, and reports it.
  void Produce(fsdp::Pass& pass, int param, const Floats& values) const;
  void Produce(fsdp::Pass& pass, int param, float value) const;

  // A forward and a backward over all units, in which every gradient element is `value`.
  void RunRound(fsdp::Step& step, int round, float value) const;

  // A step in which each parameter that trains has this whole gradient.
  fsdp::StepResult RunStep(const std::function<Floats(int param)>& gradient) const;

  // Collective: a whole parameter that is neither cut nor an expert's, by its index in the model.
  Floats Gradient(int param) const;
  Floats Weights(int param) const;

 private:
  Floats Assemble(int param, View slice) const;

  Rank& rank_;
  std::vector<fsdp::UnitSpec> units_;
  comm::MeshGroups groups_;
  std::unique_ptr<fsdp::ShardManager> shards_;
  View one_;
};

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_FSDP_TOY_H_

#ifndef SHARD8_TESTS_FSDP_CHECKPOINT_MARKED_MODEL_H_
#define SHARD8_TESTS_FSDP_CHECKPOINT_MARKED_MODEL_H_

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "fsdp/adamw.h"
#include "fsdp/checkpoint/checkpointer.h"
#include "tests/support/bench.h"

namespace shard8::testing {

// Four units: 6 elements; a matrix and a frozen vector; FP8 with a history; FP8 with a custom
// recipe. The fixture of format 1 holds them with mark 1, so neither they nor the marks may change.
std::vector<fsdp::UnitSpec> MixedUnits();

// A model with AdamW and an optimizer of its own, whose every saved value says where it belongs.
class MarkedModel {
 public:
  // On `ranks`, by default all of them.
  explicit MarkedModel(Rank& rank, const std::vector<fsdp::UnitSpec>& units = MixedUnits(),
                       int replicas = 1, comm::Communicator* ranks = nullptr);

  const fsdp::ModelPart& part() const { return part_; }

  // Sets each element by `mark`, its tensor's name and its index in the whole tensor.
  void Mark(int mark);
  void ExpectMark(int mark, Where where = Where::current()) const;

 private:
  struct Tensor {
    fsdp::StateTensor state;
    Floats values;
  };

  std::vector<Tensor> TensorsWith(int mark) const;
  fp8::ScalerState Fp8With(int mark) const;

  Rank& rank_;
  comm::MeshGroups groups_;
  std::unique_ptr<fsdp::ShardManager> shards_;
  std::unique_ptr<fsdp::AdamW> adamw_;
  fsdp::ModelPart part_;
};

std::unique_ptr<fsdp::Checkpointer> CheckpointerFor(Rank& rank, const std::filesystem::path& folder,
                                                    int keep = 2);

// Saves each of these steps with the step as its mark.
void SaveMarks(int ranks, const std::filesystem::path& folder, const std::vector<int>& steps,
               const std::vector<fsdp::UnitSpec>& units = MixedUnits());

// The newest checkpoint is sound, and is what `SaveMarks` saves for this step.
void ExpectNewest(int ranks, const std::filesystem::path& folder, int step,
                  const std::vector<fsdp::UnitSpec>& units = MixedUnits());

std::vector<std::string> NamesIn(const std::filesystem::path& folder);

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_FSDP_CHECKPOINT_MARKED_MODEL_H_

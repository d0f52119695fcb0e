// A random model with dense layers and experts, and its training on the host without any ranks.
//
// A layer adds x `mix` `pre` `up`' `down`' to some rows x of its input: all rows if it is dense,
// and a random run of them if it is an expert. The loss is half the sum of the output's squares.

#ifndef SHARD8_TESTS_FSDP_MESH_SERIAL_MODEL_H_
#define SHARD8_TESTS_FSDP_MESH_SERIAL_MODEL_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "fsdp/adamw.h"
#include "tests/support/expect.h"

namespace shard8::testing {

struct RandomModel {
  // A unit's parameters. A tensor group cuts `up` by rows and `down` by columns, so `pre`, which
  // comes after the gradients of their input have parted, has a partial gradient.
  enum Param : uint8_t { kMix, kPre, kUp, kDown, kParams };
  static constexpr int kRows = 5, kWidth = 6, kCount = kRows * kWidth;

  struct Rows {
    int first = 0;
    int count = 0;
  };

  explicit RandomModel(uint32_t seed);

  // The experts are dealt out at random, so a rank may hold none.
  std::vector<fsdp::UnitSpec> UnitsFor(int expert_ranks) const;
  Floats Input(int step, int microbatch) const;
  // In some steps an expert gets no row at all.
  Rows RowsOf(int unit, int step, int microbatch) const;
  // What a microbatch adds to the divisor, if the model counts that.
  float Tokens(int microbatch) const { return static_cast<float>(1 + (seed + microbatch) % 7); }
  std::vector<int> FrozenIn(int step) const;

  uint32_t seed;
  int hidden;
  std::vector<fsdp::UnitSpec> units;  // Any `expert_rank` is 0.
  std::vector<Floats> initial;        // By parameter.
  std::vector<int> layers;            // Their units. The last may be tied to the first.
  bool counts_tokens;
  bool reports_empty;  // Whether an expert with no row reports zeros, or no gradients.
};

// With an epsilon so large that no update hangs on the rounding of a tiny gradient.
fsdp::AdamWOptions SmoothAdamW();
inline constexpr double kSmoothRate = 0.05;

class SerialModel {
 public:
  struct Step {
    std::vector<Floats> gradients;  // By parameter, and empty for one that is not trainable.
    std::vector<Floats> weights;    // After the update.
    Floats norms;
    float norm = 0;
    float divisor = 0;
  };

  explicit SerialModel(const RandomModel& model);

  Step Train(int step, int microbatches);

 private:
  using Doubles = std::vector<double>;

  struct State {
    Doubles weights, means, squares, gradient;
    bool used = false;
    int steps = 0;
  };

  void AddGradients(int step, int microbatch);

  const RandomModel& model_;
  std::vector<State> params_;
};

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_FSDP_MESH_SERIAL_MODEL_H_

// Trains the Llama with a recipe of its own: each scale follows the 90th percentile of the last 64
// amaxes, so that one spike does not coarsen a whole history. It takes the flags of //tools/train:
//
//   tools/bazel run //examples:percentile_recipe -- --fp8_stats

#include <algorithm>
#include <cfloat>
#include <memory>
#include <string>
#include <vector>

#include "fp8/recipe.h"
#include "fp8/tensor.h"
#include "tools/train/command_line.h"

namespace {

class Percentile final : public shard8::fp8::CustomRecipe {
 public:
  std::string name() const override { return "90th percentile of 64"; }

  // The runtime keeps one `amaxes` for each tensor, and saves it with the scaler's state.
  float NextScale(const Observation& latest, std::vector<double>& amaxes) const override {
    amaxes.push_back(latest.amax);
    if (amaxes.size() > 64) amaxes.erase(amaxes.begin());
    std::vector<double> sorted = amaxes;
    std::ranges::sort(sorted);
    const double scale = shard8::fp8::MaxValue(latest.format) / sorted[sorted.size() * 9 / 10];
    return static_cast<float>(std::min<double>(scale, FLT_MAX));
  }
};

}  // namespace

int main(int argc, char** argv) {
  return shard8::train::Main(argc, argv, std::make_shared<Percentile>());
}

// How the tensors of one FP8 or FP4 layer are scaled. docs/fp8.md and docs/fp4.md give the rules.
// Recipes are plain values, and the functions here are thread-safe.

#ifndef SHARD8_FP8_RECIPE_H_
#define SHARD8_FP8_RECIPE_H_

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "device/device.h"
#include "fp8/slot.h"

namespace shard8::fp8 {

inline constexpr int kMaxHistory = 1 << 16;
inline constexpr int kMaxMargin = 32;
inline constexpr int kMaxHeadroom = 64;

enum class Scaling : uint8_t {
  kDelayed,    // One scale for a tensor, from the amaxes of earlier steps.
  kCurrent,    // One for a tensor, from its own amax.
  kRowwise,    // One for each run of elements that a product sums.
  kBlockwise,  // One for 128 of those elements, and for 128 x 128 of a weight.
  kMxfp8,      // One E8M0 byte for 32 of them.
  kNvfp4,      // FP4, with one E4M3 byte for 16 of them, and a scale for the tensor.
  kMxfp4,      // FP4, with one E8M0 byte for 32 of them.
};

inline constexpr auto kScalingNames = std::to_array<std::string_view>(
    {"delayed", "current", "rowwise", "blockwise", "mxfp8", "nvfp4", "mxfp4"});

constexpr std::string_view Name(Scaling scaling) {
  return kScalingNames[static_cast<int>(scaling)];
}

// scale = MaxValue(format) * 2^-margin / amax.
struct ScaleOptions {
  // From -kMaxMargin to kMaxMargin. The FP4 recipes have none.
  int margin = 0;
  // Rounds the scale down to one. By default, where a tensor has several scales; `kMxfp8` and
  // `kMxfp4` must, and `kNvfp4` cannot.
  std::optional<bool> power_of_two;

  // Only `kDelayed` reads the rest. Its amax is the largest of this many, or the most recent.
  int history = 1024;
  bool most_recent = false;
  // A slot with no history scales each tensor by its own amax, and a sharded weight by the amax of
  // the whole. This uses 1 instead, which flushes small first gradients to zero.
  bool start_at_one = false;
  // The amax is at most 2 to this power times the most recent one, so that one spike cannot flush a
  // tensor to zero for a whole history. From 0 to kMaxHeadroom. None is Transformer Engine's rule.
  std::optional<int> max_headroom = 10;

  friend bool operator==(const ScaleOptions&, const ScaleOptions&) = default;
};

// Your own rule for the next scale of a tensor, in place of that of delayed scaling. It runs on the
// host between steps, so it serves every back end. Ranks may call one object at once, and each must
// get the same answer: keep what changes in `state`.
class CustomRecipe {
 public:
  // What a slot saw on all ranks in one update.
  struct Observation {
    std::string_view product;  // Its name.
    Role role = Role::kInput;
    DType format = DType::kE4M3;
    int64_t step = 0;      // From 1.
    float amax = 0;        // Finite, and above zero.
    float scale = 0;       // The latest answer for this slot, or zero before the first.
    double saturated = 0;  // Shares of elements, if `needs_statistics`.
    double underflowed = 0;
  };

  virtual ~CustomRecipe() = default;

  // For records, and to tell whose state a checkpoint holds.
  virtual std::string name() const = 0;

  // Counting costs some time in each cast, and an all-reduce in each update.
  virtual bool needs_statistics() const { return false; }

  // Returns a positive normal float. `state` is the slot's own, starts empty, and is part of
  // `Scaler::SaveState`.
  virtual float NextScale(const Observation& latest, std::vector<double>& state) const = 0;
};

// The defaults are Transformer Engine's.
struct Nvfp4Options {
  // Mixes each 16 tokens of the weight gradient's operands by an orthogonal matrix, which cancels
  // in the product and spreads outliers.
  bool hadamard = true;
  // Gives 16 x 16 elements of a weight one scale, so that both orientations have the same values.
  bool weight_tiles = true;
  // In place of `Recipe::stochastic_rounding`.
  bool stochastic_rounding = true;

  friend bool operator==(const Nvfp4Options&, const Nvfp4Options&) = default;
};

// How `kMxfp4` takes a block's power of two from its amax. The names are torchao's.
enum class ScaleRounding : uint8_t {
  kFloor,  // floor(log2 amax) - 2, as the OCP specifies. The amax may saturate.
  kRceil,  // ceil(log2(amax / 6)). Nothing saturates.
  kEven,   // As `kFloor`, after rounding the amax to E2M1's two significant bits.
};

// Which of a layer's three matrix products take BF16 operands instead of the recipe's. Your model
// runs those with `Stream::Matmul`, on the weight that `fsdp::Pass::param` then gives in BF16.
struct Bf16Products {
  static constexpr Bf16Products All() { return {true, true, true}; }

  bool forward = false;
  bool input_gradient = false;
  bool weight_gradient = false;

  friend bool operator==(const Bf16Products&, const Bf16Products&) = default;
};

struct Recipe {
  Scaling scaling = Scaling::kDelayed;
  ScaleOptions input;
  ScaleOptions weight;
  ScaleOptions grad_output;
  // Inputs and weights are E4M3. Gradients are by default E5M2 where a tensor has one scale, and
  // else E4M3. The FP4 recipes have E2M1 for all three.
  std::optional<DType> gradient_format;
  // Rounds gradients up or down at random, so that their expected value is exact.
  bool stochastic_rounding = false;
  // See `MatmulArgs`. Only the forward product accumulates fast.
  bool fast_accumulation = false;
  bool emulate = false;
  // Needs `kDelayed`. `ScaleOptions` then apply only until its first answer.
  std::shared_ptr<const CustomRecipe> custom;
  // For a sharded weight that the model also reads as BF16, such as an embedding that is tied to an
  // FP8 head. It travels as BF16 and is cast after each gather, and a pass offers both forms.
  bool keep_bf16 = false;
  Bf16Products bf16 = {};
  Nvfp4Options nvfp4 = {};
  ScaleRounding scale_rounding = ScaleRounding::kFloor;

  const ScaleOptions& options(Role role) const;
  DType format(Role role) const;
  ScaleMode scale_mode(Role role) const;
  bool power_of_two(Role role) const;
  // How many amaxes the scaler keeps, which may be none.
  int history(Role role) const;
  bool is_fp4() const { return scaling == Scaling::kNvfp4 || scaling == Scaling::kMxfp4; }
  bool rounds_stochastically() const {
    return scaling == Scaling::kNvfp4 ? nvfp4.stochastic_rounding : stochastic_rounding;
  }

  // False if all three products are in BF16.
  bool quantizes() const { return bf16 != Bf16Products::All(); }
  // Whether any product reads the tensor in the recipe's format.
  bool casts(Role role) const;
  // Whether a pass offers the weight in BF16.
  bool offers_bf16() const { return keep_bf16 || bf16.forward || bf16.input_gradient; }

  // Whether one set of bytes serves both orientations of the weight, so that shards travel as FP8.
  // Otherwise they travel as BF16, and are cast after each gather.
  bool gathers_fp8() const {
    return !offers_bf16() && !is_fp4() && scaling != Scaling::kRowwise &&
           scaling != Scaling::kMxfp8;
  }

  // Whether two products that always record the same input can share one cast of it.
  bool CastsInputLike(const Recipe& other) const {
    return scaling == other.scaling && input == other.input && !custom && !other.custom &&
           bf16 == other.bf16 && nvfp4.hadamard == other.nvfp4.hadamard &&
           scale_rounding == other.scale_rounding;
  }

  friend bool operator==(const Recipe&, const Recipe&) = default;
};

// Says what is wrong with a recipe, if anything: in itself, or also on this device.
absl::Status CheckRecipe(const Recipe& recipe, const Device* device = nullptr);

}  // namespace shard8::fp8

#endif  // SHARD8_FP8_RECIPE_H_

#include "tests/fsdp/mesh/serial_model.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "device/split_mix.h"
#include "tests/fsdp/toy.h"
#include "tests/support/reference.h"

namespace shard8::testing {

RandomModel::RandomModel(uint32_t seed) : seed(seed) {
  std::mt19937 random(seed);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  hidden = 24 * (1 + below(2));
  counts_tokens = below(2) == 0;
  reports_empty = below(2) == 0;
  units.resize(8 + below(2));
  for (fsdp::UnitSpec& unit : units) {
    layers.push_back(static_cast<int>(layers.size()));
    unit = {absl::StrCat("u", layers.back()), {}, 1, below(4) != 0, below(4) != 0};
    if (layers.size() > 1 && below(2) == 0) unit.expert_rank = 0;
    const auto add = [&](const char* name, int rows, int cols, std::optional<int> dim) {
      initial.push_back(Random(int64_t{rows} * cols, random(), 0.25F));
      unit.params.push_back({.name = unit.name + name,
                             .shape = {rows, cols},
                             .trainable = below(8) != 0,
                             .init = From(initial.back()),
                             .tensor_dim = dim,
                             .freezable = below(4) == 0});
    };
    add(".mix", kWidth, kWidth, std::nullopt);
    add(".pre", kWidth, kWidth, std::nullopt);
    add(".up", hidden, kWidth, 0);
    add(".down", kWidth, hidden, 1);
    unit.params[kPre].partial_gradient = true;
  }
  units[0].tied = below(4) == 0;
  if (units[0].tied) layers.push_back(0);
}

std::vector<fsdp::UnitSpec> RandomModel::UnitsFor(int expert_ranks) const {
  std::vector<fsdp::UnitSpec> dealt = units;
  for (size_t unit = 0; unit < dealt.size(); ++unit) {
    if (dealt[unit].expert_rank.has_value()) {
      dealt[unit].expert_rank = SplitMix(seed, unit) % expert_ranks;
    }
  }
  return dealt;
}

Floats RandomModel::Input(int step, int microbatch) const {
  return Random(kCount, SplitMix(seed, step * 100 + microbatch));
}

RandomModel::Rows RandomModel::RowsOf(int unit, int step, int microbatch) const {
  if (!units[unit].expert_rank.has_value()) return {0, kRows};
  const uint64_t key = SplitMix(~seed, step * 100 + unit);
  const uint64_t bits = SplitMix(key, microbatch);
  const auto first = static_cast<int>(bits % kRows);
  return {first, key % 4 == 0 ? 0 : static_cast<int>((bits >> 8) % (kRows - first + 1))};
}

std::vector<int> RandomModel::FrozenIn(int step) const {
  std::vector<int> frozen;
  for (int param = 0; param < std::ssize(initial); ++param) {
    const bool whole_unit = SplitMix(seed + step, param / kParams) % 8 == 0;
    const bool alone = units[param / kParams].params[param % kParams].freezable &&
                       SplitMix(seed - step, param) % 2 == 0;
    if (whole_unit || alone) frozen.push_back(param);
  }
  return frozen;
}

fsdp::AdamWOptions SmoothAdamW() {
  return {.epsilon = 0.05, .clip_norm = 2, .groups = {{.weight_decay = 0.1}}};
}

SerialModel::SerialModel(const RandomModel& model) : model_(model) {
  for (const Floats& values : model.initial) {
    params_.push_back(
        {{values.begin(), values.end()}, Doubles(values.size()), Doubles(values.size())});
  }
}

// One row at a time.
void SerialModel::AddGradients(int step, int microbatch) {
  constexpr int kWidth = RandomModel::kWidth, kParams = RandomModel::kParams;
  const std::array<int, kParams + 1> widths = {kWidth, kWidth, kWidth, model_.hidden, kWidth};
  // Calls `term(element, in, out)` for each element of a unit's parameter.
  const auto for_elements = [&](int param, const auto& term) {
    for (int in = 0; in < widths[param]; ++in) {
      for (int out = 0; out < widths[param + 1]; ++out) {
        term(param < RandomModel::kUp ? in * kWidth + out : out * widths[param] + in, in, out);
      }
    }
  };
  const Floats input = model_.Input(step, microbatch);
  for (int row = 0; row < RandomModel::kRows; ++row) {
    Doubles x(input.begin() + row * kWidth, input.begin() + (row + 1) * kWidth);
    std::vector<std::pair<int, std::vector<Doubles>>> tape;
    for (const int unit : model_.layers) {
      const auto [first, count] = model_.RowsOf(unit, step, microbatch);
      if (row < first || row >= first + count) continue;
      std::vector<Doubles>& values = tape.emplace_back(unit, std::vector<Doubles>{x}).second;
      for (int param = 0; param < kParams; ++param) {
        values.emplace_back(widths[param + 1]);
        for_elements(param, [&](int element, int in, int out) {
          values[param + 1][out] +=
              values[param][in] * params_[unit * kParams + param].weights[element];
        });
      }
      std::ranges::transform(x, values.back(), x.begin(), std::plus());
    }
    for (; !tape.empty(); tape.pop_back()) {
      Doubles later = x;  // From here on, `x` is its gradient.
      for (int param = kParams - 1; param >= 0; --param) {
        State& state = params_[tape.back().first * kParams + param];
        Doubles earlier(widths[param]);
        for_elements(param, [&](int element, int in, int out) {
          state.gradient[element] += tape.back().second[param][in] * later[out];
          earlier[in] += state.weights[element] * later[out];
        });
        state.used = true;
        later = earlier;
      }
      std::ranges::transform(x, later, x.begin(), std::plus());
    }
  }
}

SerialModel::Step SerialModel::Train(int step, int microbatches) {
  Step result;
  for (State& state : params_) {
    state.gradient.assign(state.weights.size(), 0);
    state.used = model_.reports_empty;
  }
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    AddGradients(step, microbatch);
    result.divisor += model_.counts_tokens ? model_.Tokens(microbatch) : 1;
  }
  const std::vector<int> frozen = model_.FrozenIn(step);
  double squares = 0;
  for (int param = 0; param < std::ssize(params_); ++param) {
    State& state = params_[param];
    const bool trainable =
        model_.units[param / RandomModel::kParams].params[param % RandomModel::kParams].trainable;
    state.used = state.used && trainable && std::ranges::count(frozen, param) == 0;
    for (double& value : state.gradient) value = state.used ? value / result.divisor : 0;
    const double own = std::inner_product(state.gradient.begin(), state.gradient.end(),
                                          state.gradient.begin(), 0.0);
    squares += own;
    result.norms.push_back(static_cast<float>(std::sqrt(own)));
    result.gradients.emplace_back(state.gradient.begin(),
                                  trainable ? state.gradient.end() : state.gradient.begin());
  }
  result.norm = static_cast<float>(std::sqrt(squares));

  const fsdp::AdamWOptions adamw = SmoothAdamW();
  const double clip = std::min(1.0, adamw.clip_norm / (std::sqrt(squares) + 1e-6));
  for (State& state : params_) {
    state.steps += state.used ? 1 : 0;
    for (size_t i = 0; state.used && i < state.weights.size(); ++i) {
      const double gradient = state.gradient[i] * clip;
      state.means[i] = std::lerp(gradient, state.means[i], adamw.beta1);
      state.squares[i] = std::lerp(gradient * gradient, state.squares[i], adamw.beta2);
      const double mean = state.means[i] / (1 - std::pow(adamw.beta1, state.steps));
      const double root = std::sqrt(state.squares[i] / (1 - std::pow(adamw.beta2, state.steps)));
      state.weights[i] -= kSmoothRate * (adamw.groups[0].weight_decay * state.weights[i] +
                                         mean / (root + adamw.epsilon));
    }
    result.weights.emplace_back(state.weights.begin(), state.weights.end());
  }
  return result;
}

}  // namespace shard8::testing

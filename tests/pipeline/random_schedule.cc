#include "tests/pipeline/random_schedule.h"

#include <utility>
#include <vector>

namespace shard8::testing {
namespace {

using pipeline::Action;
using enum Action::Kind;

// The standard distributions differ between libraries, and a seed should mean one schedule.
int Below(std::mt19937& random, size_t bound) { return static_cast<int>(random() % bound); }

// All compute actions, each after those that it needs.
std::vector<Action> RandomOrder(std::mt19937& random, int stages, int microbatches) {
  const int split_share = Below(random, 4);  // In thirds.
  const auto backward = [&] {
    return Below(random, 3) < split_share ? kInputGradients : kBackward;
  };
  std::vector<Action> ready(microbatches);
  for (int i = 0; i < microbatches; ++i) ready[i] = {kForward, 0, i};
  std::vector<Action> order;
  while (!ready.empty()) {
    std::swap(ready[Below(random, ready.size())], ready.back());
    const auto [kind, stage, microbatch] = order.emplace_back(ready.back());
    ready.pop_back();
    if (kind == kForward) {
      ready.push_back(stage + 1 < stages ? Action{kForward, stage + 1, microbatch}
                                         : Action{backward(), stage, microbatch});
    } else if (kind != kWeightGradients && stage > 0) {
      ready.push_back({backward(), stage - 1, microbatch});
    }
    if (kind == kInputGradients) ready.push_back({kWeightGradients, stage, microbatch});
  }
  return order;
}

struct Stage {
  int rank = 0;
  int backwards_left = 0;
  bool writes_sharding = false;
  bool needs_unshard = false;
};

}  // namespace

pipeline::Schedule RandomSchedule(std::mt19937& random, int ranks, int stages, int microbatches) {
  const bool writes_sharding = Below(random, 2) == 0;
  std::vector<Stage> states(stages);
  for (int i = 0; i < stages; ++i) {
    Stage& stage = states[i];
    stage.rank = i < ranks ? i : Below(random, ranks);
    stage.backwards_left = microbatches;
    stage.writes_sharding = writes_sharding && Below(random, 4) > 0;
    stage.needs_unshard = stage.writes_sharding && Below(random, 4) > 0;
    std::swap(stage, states[Below(random, i + 1)]);
  }
  pipeline::Schedule schedule = {std::vector<std::vector<Action>>(ranks)};
  for (const Action& action : RandomOrder(random, stages, microbatches)) {
    Stage& stage = states[action.stage];
    std::vector<Action>& actions = schedule.ranks[stage.rank];
    if (stage.needs_unshard) actions.push_back({kUnshard, action.stage});
    actions.push_back(action);
    stage.needs_unshard = stage.writes_sharding && Below(random, 3) == 0;
    if (stage.needs_unshard) actions.push_back({kReshard, action.stage});
    stage.backwards_left -= action.kind == kBackward || action.kind == kWeightGradients;
    if (stage.backwards_left == 0 && stage.writes_sharding && Below(random, 2) == 0) {
      actions.push_back({kReduceGradients, action.stage});
    }
  }
  return schedule;
}

}  // namespace shard8::testing

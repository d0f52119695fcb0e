#include "tools/plan/changes.h"

#include <cstdint>
#include <string_view>

#include "absl/strings/str_format.h"

namespace shard8::plan {
namespace {

using train::Options;

template <typename Field, typename Value>
Change Setting(std::string_view name, Field field, Value value, int cost) {
  return {{absl::StrFormat("--%s=%v", name, value)}, cost, [=](Options& options) {
            options.*field = value;
          }};
}

// Each size is at most half the one before.
Ladder SmallerMicrobatches(const Options& options) {
  Ladder ladder;
  for (int64_t size = options.microbatch_size / 2; size > 0; size /= 2) {
    while (options.global_batch % size != 0) --size;
    const int cost = 2 * (static_cast<int>(ladder.size()) + 1);
    ladder.push_back(Setting("microbatch_size", &Options::microbatch_size, size, cost));
  }
  return ladder;
}

}  // namespace

std::vector<Ladder> LaddersFor(const Options& options) {
  using Text = std::string_view;
  return {{Setting("reshard_after_forward", &Options::reshard_after_forward, true, 1)},
          {Setting("reduce", &Options::reduce, Text("every_microbatch"), 1)},
          SmallerMicrobatches(options),
          {Setting("optimizer_state", &Options::optimizer_state, Text("bf16"), 2),
           Setting("optimizer_state", &Options::optimizer_state, Text("8bit"), 3)},
          {Setting("replicas", &Options::replicas, 1, 3)},
          {{{"--pipeline_ranks=1", "--schedule="},
            4,
            [](Options& changed) {
              changed.pipeline_ranks = 1;
              changed.schedule.clear();
            }}},
          {Setting("master_dtype", &Options::master_dtype, Text("bf16"), 4)},
          {Setting("recompute", &Options::recompute, true, 5)},
          {Setting("attention", &Options::attention, Text("tiled"), 8)},
          {Setting("offload", &Options::offload, Text("optimizer"), 16)}};
}

Change WithRanks(int ranks) { return Setting("ranks", &Options::ranks, ranks, 0); }

}  // namespace shard8::plan

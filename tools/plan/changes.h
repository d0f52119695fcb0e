// The changes of flags that can save a run memory, and what each costs it.

#ifndef SHARD8_TOOLS_PLAN_CHANGES_H_
#define SHARD8_TOOLS_PLAN_CHANGES_H_

#include <functional>
#include <string>
#include <vector>

#include "tools/train/options/options.h"

namespace shard8::plan {

struct Change {
  std::vector<std::string> flags;
  // A rank of what it loses in speed or in precision, and no measurement. Costs of changes add up.
  int cost = 0;
  std::function<void(train::Options&)> apply;
};

// Values of one flag, each of which goes further than the one before.
using Ladder = std::vector<Change>;

// Some of these may save nothing, or may not suit the run's other flags.
std::vector<Ladder> LaddersFor(const train::Options& options);

Change WithRanks(int ranks);

}  // namespace shard8::plan

#endif  // SHARD8_TOOLS_PLAN_CHANGES_H_

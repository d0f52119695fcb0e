#ifndef SHARD8_TESTS_PIPELINE_RANDOM_SCHEDULE_H_
#define SHARD8_TESTS_PIPELINE_RANDOM_SCHEDULE_H_

#include <random>

#include "pipeline/schedule.h"

namespace shard8::testing {

// A valid schedule without sends and receives, for `stages >= ranks >= 1`. Placement and order are
// random, so microbatches overtake each other, and backwards are a random mix of B and of I with W.
// Some stages have written UNSHARD and RESHARD, also between an I and its W, or a REDUCE_GRAD.
pipeline::Schedule RandomSchedule(std::mt19937& random, int ranks, int stages, int microbatches);

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_PIPELINE_RANDOM_SCHEDULE_H_

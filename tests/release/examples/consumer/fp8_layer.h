#ifndef SHARD8_EXAMPLES_CONSUMER_FP8_LAYER_H_
#define SHARD8_EXAMPLES_CONSUMER_FP8_LAYER_H_

#include <ostream>

#include "absl/status/status.h"
#include "comm/communicator.h"

// Collective. One sharded FP8 layer learns y = -x, on a device of any kind. Rank 0 prints the loss.
absl::Status TrainFp8Layer(shard8::comm::Communicator& ranks, std::ostream& out);

#endif  // SHARD8_EXAMPLES_CONSUMER_FP8_LAYER_H_

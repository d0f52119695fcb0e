// The connections that NCCL makes in its first calls. Everything here needs the lock.

#ifndef SHARD8_TESTS_CUDA_SIM_NCCL_CONNECTIONS_H_
#define SHARD8_TESTS_CUDA_SIM_NCCL_CONNECTIONS_H_

#include <functional>
#include <vector>

#include "tests/cuda_sim/nccl_operations.h"

namespace shard8::sim {

// Offers the peers what one group of calls needs and does not have yet. The result returns true
// once they have answered, or once the member has an error.
std::function<bool()> StartConnecting(const std::vector<Call>& calls);

}  // namespace shard8::sim

#endif  // SHARD8_TESTS_CUDA_SIM_NCCL_CONNECTIONS_H_

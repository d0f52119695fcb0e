// What this process may use, which in a container is less than the machine has.

#ifndef SHARD8_TOOLS_TRAIN_OPTIONS_MACHINE_H_
#define SHARD8_TOOLS_TRAIN_OPTIONS_MACHINE_H_

#include <cstdint>

namespace shard8::train {

// With several `processes` on the host, this one's share: a launcher may have bound it to that.
int UsableCores(int processes = 1);
int64_t UsableMemoryBytes();

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_OPTIONS_MACHINE_H_

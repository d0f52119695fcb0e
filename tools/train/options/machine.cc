#include "tools/train/options/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "device/view.h"

namespace shard8::train {

// A cgroup with no limit holds the word "max", so reading a number fails.

int UsableCores(int processes) {
  cpu_set_t allowed;
  int64_t cores = sysconf(_SC_NPROCESSORS_ONLN) / processes;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
    cores = std::min<int64_t>(cores, CPU_COUNT(&allowed));
  }
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, CeilDiv(quota, period) / processes);
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t UsableMemoryBytes() {
  const int64_t physical = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  int64_t limit = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> limit ? std::min(physical, limit) : physical;
}

}  // namespace shard8::train

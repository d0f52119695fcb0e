#ifndef SHARD8_TOOLS_GPU_CHECK_COMMAND_LINE_H_
#define SHARD8_TOOLS_GPU_CHECK_COMMAND_LINE_H_

#include "tools/gpu_check/benchmarks.h"

namespace shard8::gpu_check {

// Describes the GPUs, and runs the benchmarks at up to these sizes. Returns the exit code.
int Main(int argc, char** argv, const Sizes& sizes);

}  // namespace shard8::gpu_check

#endif  // SHARD8_TOOLS_GPU_CHECK_COMMAND_LINE_H_

// Every GPU kernel, as the simulated GPU runs it.

#include "tests/cuda_sim/device_code.h"
// The kernels come after the header that makes them host code.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "comm/cuda/kernels.cu"
#include "device/cuda/decode.cu"
#include "examples/fused_cast.cu"
#include "fp8/cuda/blocks.cu"
#include "fp8/cuda/fp4.cu"
#include "fp8/cuda/kernels.cu"
#include "fsdp/cuda/kernels.cu"
#include "fsdp/optim/cuda/kernels.cu"
#include "models/cuda/attention.cu"
#include "models/cuda/embedding.cu"
#include "models/cuda/kernels.cu"
#include "models/cuda/loss.cu"
#include "models/cuda/norm.cu"
#include "models/cuda/rope.cu"
#include "models/cuda/swiglu.cu"
#include "tests/cuda/own_kernels.cu"
// NOLINTEND(bugprone-suspicious-include)

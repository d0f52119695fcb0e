// A stand-in for NVIDIA's driver, with which cuDNN can build a plan but run nothing. cuDNN looks up
// all these functions, and needs only those that load its kernels to succeed.

namespace {

constexpr int kSuccess = 0, kNoDevice = 100;
int some_handle = 0;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cuLibraryLoadData(void** library) { return *library = &some_handle, kSuccess; }
int cuLibraryGetKernel(void** kernel) { return *kernel = &some_handle, kSuccess; }
int cuLibraryUnload() { return kSuccess; }

#define SHARD8_FAILS(name) \
  int name() { return kNoDevice; }
SHARD8_FAILS(cuCtxGetCurrent)
SHARD8_FAILS(cuCtxGetLimit)
SHARD8_FAILS(cuCtxPopCurrent)
SHARD8_FAILS(cuCtxPushCurrent)
SHARD8_FAILS(cuDeviceGet)
SHARD8_FAILS(cuDeviceGetCount)
SHARD8_FAILS(cuDriverGetVersion)
SHARD8_FAILS(cuGetErrorName)
SHARD8_FAILS(cuGetErrorString)
SHARD8_FAILS(cuKernelGetAttribute)
SHARD8_FAILS(cuKernelSetAttribute)
SHARD8_FAILS(cuLaunchCooperativeKernel)
SHARD8_FAILS(cuLaunchKernel)
SHARD8_FAILS(cuLaunchKernelEx)
SHARD8_FAILS(cuLibraryLoadFromFile)
SHARD8_FAILS(cuLinkAddData)
SHARD8_FAILS(cuLinkComplete)
SHARD8_FAILS(cuLinkCreate)
SHARD8_FAILS(cuLinkDestroy)
SHARD8_FAILS(cuOccupancyMaxPotentialClusterSize)
SHARD8_FAILS(cuStreamGetCtx)
}
// NOLINTEND(readability-identifier-naming)

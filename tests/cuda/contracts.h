#ifndef SHARD8_TESTS_CUDA_CONTRACTS_H_
#define SHARD8_TESTS_CUDA_CONTRACTS_H_

namespace shard8::testing {

// Goes through a table of what shard8 believes that cuBLASLt accepts and refuses at the GPU's
// compute capability. On the simulated GPU this pins the stand-in to the table; on a real one it
// checks the table. A misaligned scale has no row, since a real GPU may fault on one instead of
// refusing it.
void CheckCublasLtContracts();

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_CUDA_CONTRACTS_H_

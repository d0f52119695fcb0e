// Trains as one rank of a job that mpirun started.

#include <iostream>

#include "absl/status/status_macros.h"
#include "comm/mpi/mpi_communicator.h"
#include "device/cpu/cpu_device.h"
#include "fp8_layer.h"

namespace {

absl::Status Run() {
  ABSL_ASSIGN_OR_RETURN(auto device, shard8::cpu::CreateDevice());
  ABSL_ASSIGN_OR_RETURN(auto ranks, shard8::comm::mpi::Connect(*device));
  absl::Status status = TrainFp8Layer(*ranks, std::cout);
  if (!status.ok()) ranks->Abort(status);  // So that no other rank waits for this one.
  return status;
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}

// Trains on two ranks that are threads.

#include <iostream>

#include "comm/threads/run_on_cpus.h"
#include "fp8_layer.h"

int main() {
  const absl::Status status = shard8::comm::threads::RunOnCpus(
      /*ranks=*/2, [](auto& ranks) { return TrainFp8Layer(ranks, std::cout); });
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}

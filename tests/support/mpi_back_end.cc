// For a suite that runs in four processes under mpirun. Each takes part as the rank of its number,
// if the test has that many. SHARD8_TEST_MAX_COUNT makes small data take the paths of huge data.

#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "catch2/reporters/catch_reporter_event_listener.hpp"
#include "catch2/reporters/catch_reporter_registrars.hpp"
#include "comm/mpi/mpi_communicator.h"
#include "comm/mpi/mpi_transport.h"
#include "device/cpu/cpu_device.h"
#include "tests/support/back_end.h"
#include "tests/support/expect.h"

namespace shard8::testing::back_end {
namespace {

// The suite goes on after failures, whose collectives MPI may still finish.
class KeepingAllocator final : public Allocator {
 public:
  absl::StatusOr<void*> Allocate(int64_t bytes) override {
    return std::memset(std::aligned_alloc(kAlignment, bytes), 0xFF, bytes);
  }
  void Free(void* /*data*/, int64_t /*bytes*/) override {}
};

class MpiLifetime final : public Catch::EventListenerBase {
 public:
  using EventListenerBase::EventListenerBase;

  void testRunStarting(const Catch::TestRunInfo& /*info*/) override {
    int level = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
  }
  void testRunEnded(const Catch::TestRunStats& /*stats*/) override { MPI_Finalize(); }
};

absl::StatusOr<std::unique_ptr<comm::Communicator>> Wrap(Device& device, MPI_Comm group,
                                                         const comm::Options& options) {
  const char* max_count = std::getenv("SHARD8_TEST_MAX_COUNT");
  if (max_count == nullptr) return comm::mpi::Borrow(device, group, options);
  ABSL_ASSIGN_OR_RETURN(auto transport, comm::mpi::CreateTransport(device, group, options.timeout,
                                                                   nullptr, std::stoi(max_count)));
  return std::make_unique<comm::Communicator>(std::move(transport), options);
}

}  // namespace

CATCH_REGISTER_LISTENER(MpiLifetime)

std::string_view DeviceFlag() { return "cpu"; }

bool IsMpi() { return true; }

bool IsSlow() { return kSanitized; }

double Fp8SumTolerance(int64_t /*k*/) { return 2e-6; }

bool HasExactFp8Sums() { return true; }

absl::Duration ShortTimeout() { return absl::Seconds(2); }

bool ComparesCalls(int /*ranks*/) { return false; }

void RepeatForEachVariant() {}

absl::StatusOr<std::unique_ptr<Device>> CreateDevice(int /*rank*/, int /*ranks*/) {
  return cpu::CreateDevice({.allocator = std::make_shared<KeepingAllocator>()});
}

absl::StatusOr<std::vector<std::unique_ptr<comm::Communicator>>> Connect(
    absl::Span<Device* const> devices, const comm::Options& options) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size < std::ssize(devices)) return absl::FailedPreconditionError("too few processes");
  MPI_Comm group = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank < std::ssize(devices) ? 0 : MPI_UNDEFINED, rank, &group);
  std::vector<std::unique_ptr<comm::Communicator>> own;
  if (group == MPI_COMM_NULL) return own;
  ABSL_ASSIGN_OR_RETURN(own.emplace_back(), Wrap(*devices[rank], group, options));
  MPI_Comm_free(&group);
  return own;
}

}  // namespace shard8::testing::back_end

// Tests of the simulator: it must catch each planted fault, and pass the same code without it.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <functional>

#include "catch2/catch_test_macros.hpp"
#include "device/cuda/cuda_device.h"
#include "tests/cuda/bare_product.h"
#include "tests/cuda_sim/device_code.h"
#include "tests/cuda_sim/processes.h"
#include "tests/cuda_sim/sim.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

// `goes_wrong(planted)` must be true for some seed with the fault, and for none without.
void ExpectCaught(const std::function<bool(bool)>& goes_wrong) {
  int caught = 0;
  for (uint32_t seed = 0; seed < 16; ++seed) {
    sim::Reset(seed);
    CHECK_FALSE(goes_wrong(false));
    caught += goes_wrong(true) ? 1 : 0;
  }
  CHECK(caught > 0);
}

void Order(const Bench& first, const Bench& second) {
  const auto event = Must(first.device().CreateEvent());
  Must(first.stream().Record(*event));
  Must(second.stream().WaitFor(*event));
}

TEST_CASE("A dropped event wait is caught") {
  Bench consumer;
  ExpectCaught([&](bool planted) {
    Bench producer(consumer.device());
    const View source = producer.Put({1});
    const View middle = producer.Put({0});
    Must(producer.stream().Copy(source, middle));
    if (!planted) Order(producer, consumer);
    return consumer.Get(middle) != Floats{1};
  });
}

TEST_CASE("A buffer reused early is caught") {
  Bench writer;
  ExpectCaught([&](bool planted) {
    Bench reader(writer.device());
    const View buffer = writer.Put({1});
    const View out = writer.Put({0});
    Must(reader.stream().Copy(buffer, out));
    if (!planted) Order(reader, writer);
    Must(writer.stream().Zero(buffer));
    return reader.Get(out) != Floats{1};
  });
}

TEST_CASE("A wrong transpose flag is caught: refused in FP8, and a wrong result in BF16") {
  Bench bench;
  CHECK(BareProduct(bench.stream(), {}).Run());
  CHECK_FALSE(BareProduct(bench.stream(), {.transpose_a = false}).Run());
  Floats upper(256);
  upper[1] = 1;
  ExpectCaught([&](bool planted) {
    BareProduct product(bench.stream(),
                        {.a = DType::kBF16, .b = DType::kBF16, .transpose_a = !planted});
    bench.Set(product.a(), upper);
    bench.Set(product.b(), upper);
    return !product.Run() || bench.Get(product.out())[0] != 1;
  });
}

TEST_CASE("A misaligned scale is caught") {
  const Bench bench;
  ExpectCaught([&](bool planted) {
    return !BareProduct(bench.stream(), {.scale_offset = planted ? 4 : 16}).Run();
  });
}

// Both ranks issue two operations, and rank 1 swaps them if `planted`.
bool SwapFails(bool planted, bool two_communicators) {
  std::atomic<bool> failed = false;
  sim::SetProcessPerGpu();
  OnConnectedRanks(2, [&](Rank& rank) {
    const auto other = Must(rank.ranks().Split(0));
    const View data = rank.Put({1, 2, 3});
    for (comm::Communicator* ranks : {&rank.ranks(), other.get()}) {  // First calls would block.
      Must(rank.Complete(ranks->AllReduceInPlace(rank.stream(), data, comm::ReduceOp::kSum)));
    }
    absl::Status status;
    std::vector<absl::StatusOr<comm::Future>> futures;
    for (int turn = 0; turn < 2; ++turn) {
      const bool second = (turn == 1) != (planted && rank.index() == 1);
      comm::Communicator& ranks = second && two_communicators ? *other : rank.ranks();
      futures.push_back(
          ranks.AllReduceInPlace(rank.stream(), data.First(second ? 3 : 2), comm::ReduceOp::kSum));
    }
    for (auto& future : futures) status.Update(rank.Complete(std::move(future)));
    if (!status.ok()) failed = true;
  });
  return failed;
}

TEST_CASE("Swapped collectives are caught, as a mismatch or as a deadlock") {
  for (const bool two_communicators : {false, true}) {
    CHECK_FALSE(SwapFails(false, two_communicators));
    CHECK(SwapFails(true, two_communicators));
    const std::vector<std::string> faults = sim::TakeFaults();
    REQUIRE_FALSE(faults.empty());
    CHECK(
        faults[0].starts_with(two_communicators ? "deadlock" : "NCCL calls that belong together"));
  }
}

void RunKernel(const Bench& bench, const std::function<void()>& kernel) {
  const cudaLaunchConfig_t config = {
      .gridDim = 1, .blockDim = 64, .stream = cuda::NativeStream(bench.stream())};
  Expect(sim::LaunchGrid(config, kernel) == cudaSuccess);
  Must(bench.stream().Synchronize());
}

TEST_CASE("A missing barrier, and a shuffle that some lanes skip, are caught") {
  Bench bench;
  ExpectCaught([&](bool planted) {
    const View data = bench.Put(Floats(64));
    RunKernel(bench, [&] {
      if (threadIdx.x == 0) data.as<float>()[0] = 7;
      if (!planted) __syncthreads();
      data.as<float>()[threadIdx.x] = data.as<float>()[0];
    });
    return bench.Get(data) != Floats(64, 7);
  });
  ExpectCaught([&](bool planted) {
    RunKernel(bench, [&] {
      if (!planted || threadIdx.x != 5) __shfl_xor_sync(0xFFFFFFFF, 1, 1);
    });
    return !sim::TakeFaults().empty();
  });
}

TEST_CASE("A host read of device memory is caught") {
  Bench bench;
  const View data = bench.Put({1});
  const pid_t child = fork();
  if (child == 0) {
    std::signal(SIGSEGV, SIG_DFL);
    std::_Exit(*data.as<volatile int>() == 0 ? 1 : 0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV));
}

}  // namespace
}  // namespace shard8::testing

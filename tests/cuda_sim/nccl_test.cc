// NCCL's communicators, where NCCL and the driver differ from the other back ends.

#include <nccl.h>

#include <latch>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "comm/nccl/nccl_communicator.h"
#include "device/cuda/cuda_device.h"
#include "fsdp/shard_manager.h"
#include "tests/cuda_sim/processes.h"
#include "tests/cuda_sim/sim.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

using comm::ReduceOp;
using enum comm::Message::Direction;

// More than the simulated NCCL buffers, and what it reduces on a ring and not on a tree.
constexpr int kLargeCount = 2000;
constexpr comm::Options kImpatient = {.timeout = absl::Milliseconds(300)};

absl::Status SumOver(const Rank& rank, comm::Communicator& group, View data) {
  return rank.Complete(group.AllReduceInPlace(rank.stream(), data, ReduceOp::kSum));
}

// A call that the driver holds up while the process has NCCL kernels queued.
void AllocateInDriver() {
  void* data = nullptr;
  Expect(cudaMalloc(&data, 1) == cudaSuccess && cudaFree(data) == cudaSuccess);
}

// One rank allocates just before a collective and another just after it.
void AllocateAroundCollectives(Rank& rank) {
  const auto half = Must(rank.ranks().Split(rank.index() / 2));
  const View data = rank.Put({1});
  for (comm::Communicator* group : {&rank.ranks(), half.get()}) {
    for (int round = 0; round < 4; ++round) {
      if (rank.index() == round) {
        absl::SleepFor(absl::Milliseconds(5));
        AllocateInDriver();
      }
      const comm::Future sum = Must(group->AllReduceInPlace(rank.stream(), data, ReduceOp::kMax));
      AllocateInDriver();
    }
  }
  Must(rank.ranks().Await(rank.stream()));
}

TEST_CASE("Ranks of one process may allocate around collectives") {
  SECTION("on their own communicators") { OnRanks(4, AllocateAroundCollectives); }
  SECTION("on borrowed ones") { OnBorrowedRanks(4, AllocateAroundCollectives); }
  SECTION("but not if each has connected as a process would") {
    OnConnectedRanks(4, AllocateAroundCollectives);
    const std::vector<std::string> faults = sim::TakeFaults();
    REQUIRE_FALSE(faults.empty());
    CHECK(faults[0].starts_with("deadlock: cuda"));
  }
}

TEST_CASE("Ranks of one process may allocate around transfers, however those are grouped") {
  OnRanks(3, [](Rank& rank) {
    const View out = rank.Put(Floats(kLargeCount, static_cast<float>(rank.index())));
    const View in = rank.New(DType::kF32, kLargeCount);
    const int previous = (rank.index() + 2) % 3;
    const comm::Message send = {kSend, out, comm::Rank((rank.index() + 1) % 3)};
    const comm::Message receive = {kReceive, in, comm::Rank(previous)};
    for (int apart = 0; apart < 6; ++apart) {
      std::vector<comm::Future> futures;
      const auto issue = [&](absl::Span<const comm::Message> messages) {
        futures.push_back(Must(rank.ranks().Exchange(rank.stream(), messages)));
        AllocateInDriver();
      };
      if (rank.index() == apart % 3) {
        issue({apart < 3 ? send : receive});
        issue({apart < 3 ? receive : send});
      } else {
        issue({send, receive});
      }
      futures.clear();
      ExpectEqual(rank.Get(in), Floats(kLargeCount, static_cast<float>(previous)));
      Must(rank.stream().Zero(in));
    }
  });
}

TEST_CASE("A first exchange between processes works though the peer groups it differently") {
  sim::SetProcessPerGpu();
  OnConnectedRanks(2, [](Rank& rank) {
    const comm::Rank peer(1 - rank.index());
    const View out = rank.Put(Floats(kLargeCount, static_cast<float>(rank.index())));
    const View in = rank.New(DType::kF32, kLargeCount);
    if (rank.index() == 0) {
      Must(rank.Complete(
          rank.ranks().Exchange(rank.stream(), {{kSend, out, peer}, {kReceive, in, peer}})));
    } else {
      Must(rank.Complete(rank.ranks().Receive(rank.stream(), in, peer)));
      Must(rank.Complete(rank.ranks().Send(rank.stream(), out, peer)));
    }
    ExpectEqual(rank.Get(in), Floats(kLargeCount, static_cast<float>(peer.value())));
  });
}

TEST_CASE(
    "Between processes a small send can complete before its receive, and a large one cannot") {
  sim::SetProcessPerGpu();
  const int count = GENERATE(1, kLargeCount);
  OnConnectedRanks(
      2,
      [&](Rank& rank) {
        const comm::Rank peer(1 - rank.index());
        const View data = rank.Put(Floats(count, static_cast<float>(rank.index())));
        const absl::Status sent = rank.Complete(rank.ranks().Send(rank.stream(), data, peer));
        Expect(sent.ok() == (count == 1));
        if (!sent.ok()) return;
        Must(rank.Complete(rank.ranks().Receive(rank.stream(), data, peer)));
        ExpectEqual(rank.Get(data), {static_cast<float>(peer.value())});
      },
      count == 1 ? comm::Options{} : kImpatient);
}

TEST_CASE("A first collective between processes blocks the host, up to the deadline") {
  sim::SetProcessPerGpu();
  std::latch late(1);
  OnConnectedRanks(
      2,
      [&](Rank& rank) {
        if (rank.index() == 1) return late.wait();
        const absl::Status status =
            rank.ranks().AllReduceInPlace(rank.stream(), rank.Put({1}), ReduceOp::kSum).status();
        late.count_down();
        ExpectError(status, {"rank 0 waited 300ms in all-reduce"});
      },
      kImpatient);
}

TEST_CASE("The error of ranks that cannot see each other's GPUs says what to give srun") {
  sim::SetProcessPerGpu();
  sim::HidePeerGpus();
  OnConnectedRanks(2, [](Rank& rank) {
    ExpectError(SumOver(rank, rank.ranks(), rank.Put({1})),
                {"invalid device ordinal", "--gpus-per-task", "--gpus-per-node"});
  });
}

TEST_CASE("Hybrid sharding trains on a mesh of borrowed groups") {
  sim::SetProcessPerGpu();
  CAPTURE(GENERATE(range(0, 8)));
  OnOwnCommunicators(4, [](Device& device, ncclComm_t all, int rank) {
    const OwnCommunicator shards(SplitOwn(all, rank / 2));
    const OwnCommunicator replicas(SplitOwn(all, rank % 2));
    const auto shard = Must(comm::nccl::Borrow(device, shards.get()));
    const auto replicate = Must(comm::nccl::Borrow(device, replicas.get()));
    const auto data = Must(comm::nccl::Borrow(device, all));
    std::vector<fsdp::UnitSpec> units;
    for (const char* name : {"a", "b", "c", "d"}) {
      units.push_back({name, {{.name = name, .shape = {256}, .init = fsdp::Constant(1)}}, 0});
    }
    const auto manager =
        Must(fsdp::ShardManager::Create({shard.get(), replicate.get(), data.get()}, units));
    Bench bench(device);
    const View gradient = bench.Put(Floats(256, static_cast<float>(rank)));
    const fsdp::MicrobatchId microbatch(rank);
    for (int repeat = 0; repeat < 2; ++repeat) {
      fsdp::Step step = Must(manager->BeginStep({.global_microbatches = 4}));
      for (int unit = 0; unit < 4; ++unit) {
        Must(Must(step.Forward(fsdp::UnitId(unit), microbatch, bench.stream())).Close());
      }
      for (int unit = 3; unit >= 0; --unit) {
        fsdp::Pass pass = Must(step.Backward(fsdp::UnitId(unit), microbatch, bench.stream()));
        Must(bench.stream().Copy(gradient, pass.grad(0).view));
        Must(pass.GradReady(0));
      }
      Must(step.Finish(bench.stream()));
    }
    for (const fsdp::ParamShard& param : manager->params()) {
      ExpectEqual(bench.Get(param.gradients), Floats(128, 1.5));
    }
  });
}

TEST_CASE("Operations of two borrowed communicators on two streams have one order") {
  sim::SetProcessPerGpu();
  CAPTURE(GENERATE(range(0, 8)));
  OnOwnCommunicators(2, [](Device& device, ncclComm_t all, int /*rank*/) {
    const OwnCommunicator copy(SplitOwn(all, 0));
    const auto first = Must(comm::nccl::Borrow(device, all));
    const auto second = Must(comm::nccl::Borrow(device, copy.get()));
    Rank one(*first), other(*second);
    const View a = one.Put({1}), b = other.Put({1});
    for (int round = 0; round < 4; ++round) {
      auto future = first->AllReduceInPlace(one.stream(), a, ReduceOp::kSum);
      Must(SumOver(other, *second, b));
      Must(one.Complete(std::move(future)));
    }
    ExpectEqual(one.Get(a), {16});
  });
}

TEST_CASE("A failure that cuts operations short fails a GPU's other communicators too") {
  sim::SetProcessPerGpu();
  const bool in_flight = GENERATE(true, false);
  OnOwnCommunicators(2, [&](Device& device, ncclComm_t all, int rank) {
    const OwnCommunicator alone(SplitOwn(all, rank));
    const auto pair = Must(comm::nccl::Borrow(device, all));
    const auto single = Must(comm::nccl::Borrow(device, alone.get()));
    Rank place(*single);
    const View data = place.Put({1});
    Must(SumOver(place, *single, data));
    Must(SumOver(place, *pair, data));
    Must(pair->Await(place.stream()));
    if (rank == 1) return;
    if (in_flight) Must(pair->AllReduceInPlace(place.stream(), data, ReduceOp::kSum).status());
    pair->Abort(absl::InternalError("the disk is full"));
    const absl::Status status = SumOver(place, *single, data);
    in_flight ? ExpectError(status, {"the disk is full"}) : Must(status);
    // One that is borrowed afterwards starts afresh.
    const OwnCommunicator later(ConnectOwn(Must(comm::nccl::CreateId()), 0, 1));
    const auto fresh = Must(comm::nccl::Borrow(device, later.get()));
    Must(SumOver(Rank(*fresh), *fresh, data));
  });
}

TEST_CASE("A borrowed communicator is not revoked during a call, and leaves no stream waiting") {
  sim::SetProcessPerGpu();
  const bool splits = GENERATE(false, true);
  const bool after_stuck_work = GENERATE(false, true);
  std::latch connected(2);
  OnOwnCommunicators(2, [&](Device& device, ncclComm_t all, int rank) {
    const auto group = Must(comm::nccl::Borrow(device, all, {.timeout = absl::Seconds(1)}));
    Rank place(*group);
    const View small = place.Put({1}), large = place.Put(Floats(kLargeCount));
    connected.arrive_and_wait();
    Must(SumOver(place, *group, small));
    if (rank == 1) return;
    if (after_stuck_work) {
      Must(group->AllReduceInPlace(place.stream(), small, ReduceOp::kSum).status());
    }
    const absl::Status status = splits ? group->Split(0).status() : SumOver(place, *group, large);
    Expect(absl::IsDeadlineExceeded(status));
    Expect(absl::StrContains(status.message(), "ncclCommAbort") == !after_stuck_work);
    Must(place.stream().Synchronize());
  });
}

}  // namespace
}  // namespace shard8::testing

// NCCL's communicators, where NCCL and the driver differ from the other back ends.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "comm/nccl/nccl_communicator.h"
#include "device/cuda/cuda_device.h"
#include "tests/cuda_sim/processes.h"
#include "tests/cuda_sim/sim.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

using comm::ReduceOp;
using enum comm::Message::Direction;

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

TEST_CASE("Time in which the process is suspended does not count towards a deadline") {
  const auto body = [](Rank& rank) {
    const View data = rank.Put({1});
    for (const bool suspend : {false, true}) {
      if (suspend && rank.index() == 1) {
        absl::SleepFor(absl::Milliseconds(100));  // Until rank 0 waits.
        const pid_t child = fork();
        if (child == 0) {
          kill(getppid(), SIGSTOP);
          usleep(2'200'000);
          _exit(kill(getppid(), SIGCONT));
        }
        Expect(child > 0 && waitpid(child, nullptr, 0) == child);
        absl::SleepFor(absl::Milliseconds(100));  // Until rank 0 has looked at its clock.
      }
      Must(rank.Complete(rank.ranks().AllReduceInPlace(rank.stream(), data, ReduceOp::kSum)));
    }
    ExpectEqual(rank.Get(data), {4});
  };
  OnRanks(2, body, {.timeout = absl::Seconds(2)});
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
  OnConnectedRanks(2,
                   [&](Rank& rank) {
                     const comm::Rank peer(1 - rank.index());
                     const View data = rank.Put(Floats(count, static_cast<float>(rank.index())));
                     const absl::Status sent =
                         rank.Complete(rank.ranks().Send(rank.stream(), data, peer));
                     Expect(sent.ok() == (count == 1));
                     if (!sent.ok()) return;
                     Must(rank.Complete(rank.ranks().Receive(rank.stream(), data, peer)));
                     ExpectEqual(rank.Get(data), {static_cast<float>(peer.value())});
                   },
                   {.timeout = count == 1 ? kLongTimeout : back_end::ShortTimeout()});
}

TEST_CASE("A first collective between processes blocks the host, up to the deadline") {
  sim::SetProcessPerGpu();
  OnConnectedRanks(
      2,
      [&](Rank& rank) {
        if (rank.index() == 1) return;
        ExpectError(
            rank.ranks().AllReduceInPlace(rank.stream(), rank.Put({1}), ReduceOp::kSum).status(),
            {"rank 0 waited 2s in all-reduce"});
      },
      {.timeout = back_end::ShortTimeout()});
}

// Rank 2 comes to its first transfer with rank 0 only after rank 0's message has gone round.
TEST_CASE("An exchange waits for all its new peers, unless an all-to-all has connected them") {
  sim::SetProcessPerGpu();
  const bool connected = GENERATE(true, false);
  OnConnectedRanks(
      3,
      [&](Rank& rank) {
        comm::Communicator& ranks = rank.ranks();
        const View out = rank.Put({7, 8, 9}), in = rank.New(DType::kF32, 3);
        if (connected) Must(rank.Complete(ranks.AllToAll(rank.stream(), out, in)));
        const comm::Rank next((rank.index() + 1) % 3), previous((rank.index() + 2) % 3);
        if (rank.index() > 0) {
          absl::Status status = rank.Complete(ranks.Receive(rank.stream(), in, previous));
          status.Update(rank.Complete(ranks.Send(rank.stream(), in, next)));
          return Expect(status.ok() == connected);
        }
        const absl::Status status = rank.Complete(
            ranks.Exchange(rank.stream(), {{kSend, out, next}, {kReceive, in, previous}}));
        if (!connected) return ExpectError(status, {"connecting to rank"});
        Must(status);
        ExpectEqual(rank.Get(in), {7, 8, 9});
      },
      {.timeout = connected ? kLongTimeout : back_end::ShortTimeout()});
}

// Runs `body` as processes would, on communicators from `Connect` or from `Borrow`.
void OnProcesses(int count, bool borrowed, const std::function<void(Rank&)>& body,
                 bool checks = false) {
  sim::SetProcessPerGpu();
  const comm::Options options = {.timeout = kLongTimeout, .check_collectives = checks};
  if (!borrowed) return OnConnectedRanks(count, body, options);
  OnOwnCommunicators(count, [&](Device& device, ncclComm_t all, int /*rank*/) {
    const auto ranks = Must(comm::nccl::Borrow(device, all, options));
    Rank rank(*ranks);
    body(rank);
  });
}

TEST_CASE("After a first all-to-all-v of nothing, a late first piece does not block the host") {
  std::atomic<bool> issued = false;
  OnProcesses(3, GENERATE(false, true), [&](Rank& rank) {
    const View data = rank.Put(Floats(kLargeCount, static_cast<float>(rank.index())));
    std::vector<int64_t> sent(3), expected(3);
    Must(rank.Complete(rank.ranks().AllToAllV(rank.stream(), {}, sent, {}, expected)));
    if (rank.index() == 0) sent[2] = kLargeCount;
    if (rank.index() == 2) expected[0] = kLargeCount;
    if (rank.index() > 0) Await([&] { return issued.load(); });
    auto future = rank.ranks().AllToAllV(rank.stream(), data, sent, data, expected);
    issued = true;
    Must(rank.Complete(std::move(future)));
    ExpectEqual(rank.Get(data), Floats(kLargeCount, rank.index() == 1 ? 1 : 0));
  });
}

TEST_CASE("An all-to-all-v between processes does not take a buffered send for its piece") {
  OnProcesses(2, GENERATE(false, true), [](Rank& rank) {
    comm::Communicator& ranks = rank.ranks();
    const comm::Rank peer(1 - rank.index());
    const bool sends = rank.index() == 0;
    const View message = rank.Put({sends ? 7.0F : 0.0F}), in = rank.New(DType::kF32, 2);
    const auto transfer = [&] {
      Must(rank.Complete(
          ranks.Exchange(rank.stream(), {{sends ? kSend : kReceive, message, peer}})));
    };
    transfer();  // The first one waits for its peer.
    if (sends) transfer();
    Must(rank.Complete(ranks.AllToAllV(rank.stream(), rank.Put({1, 1}), {1, 1}, in, {1, 1})));
    if (!sends) transfer();
    ExpectEqual(rank.Get(in), {1, 1});
    ExpectEqual(rank.Get(message), {7});
  });
}

TEST_CASE("Checking tells every process which two differ on a piece of an all-to-all-v") {
  const auto body = [](Rank& rank) {
    const std::vector<int64_t> sent = {0, 0, rank.index() == 1 ? 1 : 0};
    ExpectError(rank.ranks().AllToAllV(rank.stream(), rank.Put({1}), sent, {}, {0, 0, 0}).status(),
                {"rank 1 of that group sends 1 fp32 to rank 2, which expects nothing"});
  };
  OnProcesses(3, /*borrowed=*/false, body, /*checks=*/true);
}

TEST_CASE("The error of ranks that cannot see each other's GPUs says what to give srun") {
  sim::SetProcessPerGpu();
  sim::HidePeerGpus();
  OnConnectedRanks(2, [](Rank& rank) {
    ExpectError(SumOver(rank, rank.ranks(), rank.Put({1})),
                {"invalid device ordinal", "--gpus-per-task", "--gpus-per-node"});
  });
}

}  // namespace
}  // namespace shard8::testing

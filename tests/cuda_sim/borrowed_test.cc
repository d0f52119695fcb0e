// NCCL communicators that belong to the program.

#include <nccl.h>

#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "comm/nccl/nccl_communicator.h"
#include "device/cuda/cuda_device.h"
#include "fsdp/shard_manager.h"
#include "tests/cuda_sim/processes.h"
#include "tests/cuda_sim/sim.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

using comm::ReduceOp;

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
    for (int repeat = 0; repeat < 3; ++repeat) {
      const int64_t events = sim::ThreadCounts().streams_and_events;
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
      Expect(repeat == 0 || sim::ThreadCounts().streams_and_events == events);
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

TEST_CASE("Borrowed communicators fail together if they are in one mesh, and else apart") {
  sim::SetProcessPerGpu();
  const bool in_mesh = GENERATE(true, false);
  OnOwnCommunicators(2, [&](Device& device, ncclComm_t all, int rank) {
    const OwnCommunicator alone(SplitOwn(all, rank)), copy(SplitOwn(all, 0));
    const auto shard = Must(comm::nccl::Borrow(device, alone.get()));
    const auto replicate = Must(comm::nccl::Borrow(device, copy.get()));
    const auto data = Must(comm::nccl::Borrow(device, all));
    if (in_mesh) {
      Must(fsdp::ShardManager::Create(
          {shard.get(), replicate.get(), data.get()},
          {{"a", {{.name = "a", .shape = {4}, .init = fsdp::Constant(1)}}, 0}}));
    }
    Rank place(*replicate);
    const View value = place.Put({1});
    Must(SumOver(place, *replicate, value));
    if (rank == 1 && in_mesh) return;
    // In the mesh, no peer will ever join this one.
    auto sum = replicate->AllReduceInPlace(place.stream(), value, ReduceOp::kSum);
    shard->Abort(absl::InternalError("the disk is full"));
    const absl::Status status = place.Complete(std::move(sum));
    in_mesh ? ExpectError(status, {"the disk is full"}) : Must(status);
    Expect(data->status().ok() != in_mesh);
  });
}

TEST_CASE("A borrowed communicator is not revoked during a call, and leaves no stream waiting") {
  sim::SetProcessPerGpu();
  const bool splits = GENERATE(false, true);
  const bool after_stuck_work = GENERATE(false, true);
  OnOwnCommunicators(2, [&](Device& device, ncclComm_t all, int rank) {
    const auto group = Must(comm::nccl::Borrow(device, all, {back_end::ShortTimeout()}));
    Rank place(*group);
    const View small = place.Put({1}), large = place.Put(Floats(kLargeCount));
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

TEST_CASE("A borrowed communicator sends nothing but its messages, so a peer can use NCCL itself") {
  sim::SetProcessPerGpu();
  OnOwnCommunicators(2, [](Device& device, ncclComm_t all, int rank) {
    const auto group = Must(comm::nccl::Borrow(device, all, {.timeout = kLongTimeout}));
    Rank place(*group);
    const View data = place.Put({rank == 0 ? 7.0F : 0.0F});
    if (rank == 0) {
      Must(place.Complete(group->Send(place.stream(), data, comm::Rank(1))));
    } else {
      ncclRecv(data.data, data.bytes(), ncclUint8, 0, all, cuda::NativeStream(place.stream()));
      PollToSuccess(all);
    }
    // The send may be buffered, so its rank must not abort the communicator before this.
    Must(SumOver(place, *group, place.Put({1})));
    ExpectEqual(place.Get(data), {7});
  });
}

TEST_CASE(
    "Checking mode names first transfers of a borrowed communicator that differ in grouping") {
  sim::SetProcessPerGpu();
  const bool alike = GENERATE(true, false);
  const bool checks = GENERATE(true, false);
  CAPTURE(alike, checks);
  OnOwnCommunicators(2, [&](Device& device, ncclComm_t all, int rank) {
    const auto group = Must(comm::nccl::Borrow(device, all, {kLongTimeout, checks}));
    Rank place(*group);
    const comm::Rank peer(1 - rank);
    const View in = place.Put({0});
    std::vector<comm::Message> messages = {{comm::Message::Direction::kReceive, in, peer}};
    if (alike || rank == 0) {
      messages.push_back({comm::Message::Direction::kSend, place.Put({7}), peer});
    }
    const absl::Status status = place.Complete(group->Exchange(place.stream(), messages));
    if (alike) {
      Must(status);
      ExpectEqual(place.Get(in), {7});
    } else if (checks) {
      ExpectError(status, {"rank 0 sends and receives", "rank 1 receives"});
    } else {
      ExpectError(status, {"Message truncated", "set check_collectives"});
    }
  });
}

}  // namespace
}  // namespace shard8::testing

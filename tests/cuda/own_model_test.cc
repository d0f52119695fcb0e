// A model that is not a Llama, on public headers only. Its owner brings the stream, the allocator,
// the kernel and the NCCL communicator, and runs an all-reduce of their own between the two units:
//
//   h = sum over ranks of (x * a);  y = h * b;  loss = sum(y * y) / 2

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <memory>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/generators/catch_generators_range.hpp"
#include "comm/nccl/nccl_communicator.h"
#include "device/cuda/cuda_device.h"
#include "fsdp/shard_manager.h"
#include "tests/cuda/on_gpus.h"
#include "tests/cuda/own_kernels.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

constexpr int kWidth = 100;

class CountingAllocator final : public Allocator {
 public:
  absl::StatusOr<void*> Allocate(int64_t bytes) override {
    void* data = nullptr;
    if (cudaMalloc(&data, bytes) != cudaSuccess) return absl::ResourceExhaustedError("full");
    ++live;
    return data;
  }
  void Free(void* data, int64_t /*bytes*/) override {
    live -= cudaFree(data) == cudaSuccess ? 1 : 0;
  }

  std::atomic<int> live = 0;
};

Floats Input(int rank) { return Random(kWidth, rank); }

// Two steps, between which nothing changes. Checks this rank's slices of both gradients.
void Train(comm::Communicator& group, cudaStream_t own_stream, ncclComm_t own_comm,
           std::barrier<>& own_barrier) {
  Device& device = group.device();
  const int rank = group.rank().value();
  const int ranks = group.size();
  const auto stream = Must(cuda::BorrowStream(device, own_stream));
  // Our collectives share the owner's stream, which puts theirs and ours in one order.
  const auto shards = Must(fsdp::ShardManager::Create(
      {.shard = &group},
      {{"first", {{.name = "a", .shape = {kWidth}, .init = fsdp::Constant(2)}}, 0},
       {"second", {{.name = "b", .shape = {kWidth}, .init = fsdp::Constant(3)}}}},
      {.gather_stream = stream.get(), .reduce_stream = stream.get()}));
  Bench memory(device);
  const View x = memory.Put(Input(rank));
  const View h = memory.New(DType::kF32, kWidth);
  const View y = memory.New(DType::kF32, kWidth);
  const auto multiply = [&](View a, View b, View out) {
    Expect(Multiply(own_stream, a.as<float>(), b.as<float>(), out.as<float>(), kWidth) ==
           cudaSuccess);
  };
  const auto sum_over_ranks = [&](View data) {
    own_barrier.arrive_and_wait();
    Expect(ncclAllReduce(data.data, data.data, kWidth, ncclFloat32, ncclSum, own_comm,
                         own_stream) == ncclSuccess);
    own_barrier.arrive_and_wait();
  };
  const fsdp::UnitId first(0);
  const fsdp::UnitId second(1);
  const fsdp::MicrobatchId microbatch(rank);
  for (int repeat = 0; repeat < 2; ++repeat) {
    fsdp::Step step = Must(shards->BeginStep({.global_microbatches = ranks}));
    multiply(x, Must(step.Forward(first, microbatch, *stream)).param(0), h);
    sum_over_ranks(h);
    multiply(h, Must(step.Forward(second, microbatch, *stream)).param(0), y);

    fsdp::Pass pass = Must(step.Backward(second, microbatch, *stream));
    multiply(y, h, pass.grad(0).view);
    multiply(y, pass.param(0), h);
    Must(pass.GradReady(0));
    Must(pass.InputGradReady(0));
    Must(pass.Close());
    sum_over_ranks(h);
    pass = Must(step.Backward(first, microbatch, *stream));
    multiply(h, x, pass.grad(0).view);
    Must(pass.GradReady(0));
    Must(step.Finish(*stream));
  }

  // With s the sum of the inputs, the loss is (a b s)^2 / 2.
  Floats squares(kWidth);
  for (int i = 0; i < kWidth; ++i) {
    for (int other = 0; other < ranks; ++other) squares[i] += Input(other)[i];
    squares[i] *= squares[i];
  }
  for (const auto& [param, factor] : {std::pair(0, 2.0F * 3 * 3), {1, 2.0F * 2 * 3}}) {
    const fsdp::ParamShard& shard = shards->params()[param];
    const auto slice = squares.begin() + shard.offset;
    ExpectClose(memory.Get(shard.gradients), Scaled({slice, slice + shard.gradients.count}, factor),
                1e-5);
  }
}

TEST_CASE("A model trains with its own kernel, stream, allocator and NCCL communicator") {
  CAPTURE(GENERATE(range(0, 4)));
  const int ranks = std::min(2, Must(cuda::CountDevices()));
  const ncclUniqueId id = Must(comm::nccl::CreateId());
  const auto allocator = std::make_shared<CountingAllocator>();
  std::vector<cudaStream_t> streams(ranks);
  std::vector<ncclComm_t> comms(ranks);
  std::vector<std::unique_ptr<Device>> gpus(ranks);
  std::vector<Device*> devices(ranks);
  OnGpus(ranks, [&](int rank) {
    Expect(cudaStreamCreateWithFlags(&streams[rank], cudaStreamNonBlocking) == cudaSuccess);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    Expect(ncclCommInitRankConfig(&comms[rank], ranks, id, rank, &config) == ncclSuccess);
    gpus[rank] = Must(cuda::CreateDevice({.ordinal = rank, .allocator = allocator}));
    devices[rank] = gpus[rank].get();
  });
  auto groups = Must(comm::nccl::BorrowAll(devices, comms));
  std::barrier barrier(ranks);
  OnGpus(ranks, [&](int rank) {
    // So that a rank which fails does not leave the other at the barrier.
    const absl::Cleanup leave = [&] { barrier.arrive_and_drop(); };
    Train(*groups[rank], streams[rank], comms[rank], barrier);
  });
  groups.clear();
  CHECK(allocator->live > 0);
  gpus.clear();

  // All that was lent is back, and alive.
  CHECK(allocator->live == 0);
  OnGpus(ranks, [&](int rank) {
    int size = 0;
    Expect(ncclCommCount(comms[rank], &size) == ncclSuccess && size == ranks);
    Expect(cudaStreamDestroy(streams[rank]) == cudaSuccess &&
           ncclCommDestroy(comms[rank]) == ncclSuccess);
  });
}

TEST_CASE("NCCL connects by an id, and refuses ranks on one GPU and ranks that never come") {
  const auto device = Must(cuda::CreateDevice());
  const auto alone =
      Must(comm::nccl::Connect(*device, Must(comm::nccl::CreateId()), comm::Rank(0), 1));
  CHECK(alone->size() == 1);
  ExpectError(comm::nccl::CreateCommunicators({device.get(), device.get()}).status(),
              {"a GPU for each rank"});
  ExpectError(comm::nccl::Connect(*device, Must(comm::nccl::CreateId()), comm::Rank(0), 2,
                                  {.timeout = absl::Milliseconds(200)})
                  .status(),
              {"rank 0 waited 200ms in connecting"});
}

TEST_CASE(
    "A deadline frees a stream that waits in a borrowed communicator, and leaves that alive") {
  if (Must(cuda::CountDevices()) < 2) SKIP("needs two GPUs");
  const int blocking = GENERATE(1, 0);
  const ncclUniqueId id = Must(comm::nccl::CreateId());
  std::vector<ncclComm_t> comms(2);
  // The threads play processes, so they allocate and free only while no NCCL kernel is queued.
  std::barrier barrier(2);
  OnGpus(2, [&](int rank) {
    const absl::Cleanup leave = [&] { barrier.arrive_and_drop(); };
    ncclComm_t& comm = comms[rank];
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    ncclResult_t state = ncclCommInitRankConfig(&comm, 2, id, rank, &config);
    while (state == ncclInProgress) Expect(ncclCommGetAsyncError(comm, &state) == ncclSuccess);
    Expect(state == ncclSuccess);
    const auto device = Must(cuda::CreateDevice({.ordinal = rank}));
    const auto group = Must(comm::nccl::Borrow(*device, comm, {back_end::ShortTimeout()}));
    Rank place(*group);
    const View data = place.Put({1});
    const auto reduce = [&] {
      return place.Complete(group->AllReduceInPlace(place.stream(), data, comm::ReduceOp::kSum));
    };
    barrier.arrive_and_wait();
    Must(reduce());  // NCCL makes its connections in the first call.
    if (rank == 0) Expect(absl::IsDeadlineExceeded(reduce()));
    barrier.arrive_and_wait();
  });
  CHECK(ncclCommAbort(comms[1]) == ncclSuccess);
  CHECK(ncclCommDestroy(comms[0]) == ncclSuccess);
}

TEST_CASE("BorrowAll refuses communicators that are not all ranks in order") {
  const auto device = Must(cuda::CreateDevice());
  ExpectError(comm::nccl::BorrowAll({device.get()}, {}).status(), {"as many", "not 0"});
  ExpectError(comm::nccl::BorrowAll({device.get()}, {nullptr}).status(), {"not a ready one"});
  if (Must(cuda::CountDevices()) < 2) return;
  const ncclUniqueId id = Must(comm::nccl::CreateId());
  std::vector<ncclComm_t> comms(2);
  OnGpus(2, [&](int rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    Expect(ncclCommInitRankConfig(&comms[rank], 2, id, rank, &config) == ncclSuccess);
  });
  ExpectError(comm::nccl::BorrowAll({device.get()}, {comms[0]}).status(), {"is rank 0 of 2"});
  OnGpus(2, [&](int rank) { Expect(ncclCommDestroy(comms[rank]) == ncclSuccess); });
}

TEST_CASE("Released memory is reused, but not while queued work touches it") {
  Bench bench;
  constexpr int64_t kLarge = 64 << 20;
  const View out = bench.New(DType::kF32, 1);
  Buffer buffer = Must(bench.device().Allocate(DType::kU8, kLarge, Purpose::kWorkspace));
  const View first = buffer.view().Reinterpret(DType::kF32).First(1);
  bench.Set(first, {5});
  Bench other(bench.device());
  Must(other.stream().Copy(first, out));
  buffer = {};
  buffer = Must(bench.device().Allocate(DType::kU8, kLarge, Purpose::kWorkspace));
  CHECK(buffer.view().data == first.data);
  bench.Set(first, {6});
  CHECK(other.Get(out) == Floats{5});
}

}  // namespace
}  // namespace shard8::testing

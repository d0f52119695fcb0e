// A user's program for two processes under mpirun. Its argument says what it does.

#include <iostream>
#include <string>
#include <vector>

#include "comm/mpi/mpi_communicator.h"
#include "device/cpu/cpu_device.h"
#include "fsdp/shard_manager.h"
#include "tests/support/expect.h"
#include "tools/train/launch/local_ranks.h"

namespace shard8::testing {
namespace {

// Rank 1 strays: to another unit of the same size, a longer one, or another kind of collective.
void Stray(std::string_view how, comm::Communicator& ranks, Stream& stream) {
  std::vector<fsdp::UnitSpec> units;
  for (const auto& [name, count] : {std::pair("plain", 64), {"alike", 64}, {"longer", 640}}) {
    units.push_back({name, {{.name = name, .shape = {count}, .init = fsdp::Constant(1)}}});
  }
  const auto shards = Must(fsdp::ShardManager::Create({&ranks}, units, {.prefetch_depth = 0}));
  fsdp::Step step = Must(shards->BeginStep({.global_microbatches = 2}));
  const std::string_view own = ranks.rank() == comm::Rank(1) ? how : "";
  float value = 0;
  if (own == "kind") {
    Must(
        Must(ranks.AllReduce(stream, {&value, DType::kF32, 1}, comm::ReduceOp::kSum)).Wait(stream));
  }
  Must(shards->Evaluate(fsdp::UnitId(own == "unit" ? 1 : own == "size" ? 2 : 0), stream).status());
  Must(step.Finish(stream).status());
  std::cout << "reached the optimizer\n";
}

void StrayTransfer(comm::Communicator& ranks, Stream& stream) {
  float value = 0;
  const View data = {&value, DType::kF32, 1};
  Must(Must(ranks.rank() == comm::Rank(0) ? ranks.Send(stream, data, comm::Rank(1), "A")
                                          : ranks.Receive(stream, data, comm::Rank(0), "B"))
           .Wait(stream));
  Must(ranks.CheckAgreement({}));
}

// Only the marked pages of a sender's memory are touched, and so only those are ever allocated.
void MoveHugeData(comm::Communicator& ranks, Stream& stream) {
  constexpr int64_t kCount = (int64_t{1} << 31) + 5;
  const std::vector<int64_t> marks = {0, (int64_t{1} << 31) - 1, int64_t{1} << 31, kCount - 1};
  const int rank = ranks.rank().value();
  const Buffer memory = Must(ranks.device().Allocate(DType::kU8, 2 * kCount, Purpose::kWorkspace));
  const auto piece = [&](int index) { return memory.view().Slice(index * kCount, kCount); };
  for (const int64_t at : marks) piece(rank).as<uint8_t>()[at] = 1 + rank + at % 101;
  Must(Must(ranks.AllGather(stream, piece(rank), memory.view())).Wait(stream));
  for (const int64_t at : marks) Expect(piece(1 - rank).as<uint8_t>()[at] == 2 - rank + at % 101);

  for (const int64_t at : marks) piece(rank).as<uint8_t>()[at] = 200 + rank;
  const comm::Rank peer(1 - rank);
  Must(Must(ranks.Exchange(stream, {{comm::Message::Direction::kSend, piece(rank), peer},
                                    {comm::Message::Direction::kReceive, piece(1 - rank), peer}}))
           .Wait(stream));
  for (const int64_t at : marks) Expect(piece(1 - rank).as<uint8_t>()[at] == 201 - rank);
}

void Run(std::string_view task, bool check) {
  if (task == "share") {
    const train::Launcher launcher = Must(train::Launcher::Detect("cpu")).value();
    Expect(Must(train::ShareAtLaunch({}, launcher, launcher.rank == 0 ? "id" : "")) == "id");
    return;
  }
  const auto device = Must(cpu::CreateDevice());
  const auto stream = Must(device->CreateStream());
  const comm::Options options = {.timeout = absl::Seconds(task == "huge" ? 300 : 4),
                                 .check_collectives = check};
  ExpectError(comm::mpi::Borrow(*device, MPI_COMM_WORLD).status(), {"MPI is not running"});
  const auto ranks = Must(comm::mpi::Connect(*device, options));
  ExpectError(comm::mpi::Connect(*device).status(), {"mpi::Borrow"});
  ExpectError(comm::mpi::Borrow(*device, MPI_COMM_NULL).status(), {"null"});
  if (task == "huge") return MoveHugeData(*ranks, *stream);
  if (task == "transfer") return StrayTransfer(*ranks, *stream);
  Stray(task, *ranks, *stream);
}

}  // namespace
}  // namespace shard8::testing

int main(int argc, char** argv) try {
  shard8::testing::Run(argv[1], /*check=*/argc > 2);
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}

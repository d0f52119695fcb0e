// Times collectives by message size: on threads, and then on as many MPI processes. Started by
// mpirun, it times only those processes.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "comm/mpi/mpi_communicator.h"
#include "comm/run_ranks.h"
#include "comm/threads/threads.h"
#include "device/cpu/cpu_device.h"

#ifndef SHARD8_MPIRUN
#define SHARD8_MPIRUN "mpirun"
#endif

ABSL_FLAG(int, ranks, 2, "Threads, and then processes");
ABSL_FLAG(int, max_shard_kib, 16384, "Shards go from 1 KiB up to this, by factors of 4");
ABSL_FLAG(int, rounds, 21, "Each time is the median of this many, and of the slowest rank");

namespace shard8::bench {
namespace {

using comm::Communicator;
using comm::ReduceOp;

enum Column : uint8_t { kCopy, kAllGather, kReduceScatter, kAllReduce, kAllToAll, kColumns };

absl::StatusOr<comm::Future> Issue(Column column, Communicator& ranks, Stream& stream, View from,
                                   View to) {
  const int64_t shard = from.count / ranks.size();
  switch (column) {
    case kAllGather:
      return ranks.AllGather(stream, from.First(shard), to);
    case kReduceScatter:
      return ranks.ReduceScatter(stream, from, to.First(shard), ReduceOp::kSum);
    case kAllReduce:
      return ranks.AllReduceInPlace(stream, to, ReduceOp::kSum);
    case kAllToAll:
      return ranks.AllToAll(stream, from, to);
    default:
      std::memcpy(to.data, from.data, from.bytes());
      return comm::Future();
  }
}

absl::Status Maximum(Communicator& ranks, Stream& stream, float& value) {
  ABSL_ASSIGN_OR_RETURN(comm::Future future,
                        ranks.AllReduceInPlace(stream, {&value, DType::kF32, 1}, ReduceOp::kMax));
  return future.Wait(stream);
}

// In microseconds. The columns take turns, so that a busy machine slows them alike.
absl::StatusOr<std::array<float, kColumns>> Measure(Communicator& ranks, int64_t shard_bytes) {
  Device& device = ranks.device();
  const int64_t count = shard_bytes / SizeOf(DType::kF32) * ranks.size();
  ABSL_ASSIGN_OR_RETURN(const auto stream, device.CreateStream());
  ABSL_ASSIGN_OR_RETURN(const Buffer from,
                        device.Allocate(DType::kF32, count, Purpose::kWorkspace));
  ABSL_ASSIGN_OR_RETURN(const Buffer to, device.Allocate(DType::kF32, count, Purpose::kWorkspace));
  std::fill_n(from.view().as<float>(), count, 1.0F);
  std::array<std::vector<float>, kColumns> times;
  for (int round = -1; round < absl::GetFlag(FLAGS_rounds); ++round) {
    for (int column = 0; column < kColumns; ++column) {
      float time = 0;
      ABSL_RETURN_IF_ERROR(Maximum(ranks, *stream, time));  // All start together.
      const auto start = std::chrono::steady_clock::now();
      ABSL_ASSIGN_OR_RETURN(comm::Future future, Issue(static_cast<Column>(column), ranks, *stream,
                                                       from.view(), to.view()));
      ABSL_RETURN_IF_ERROR(future.Wait(*stream));
      time = std::chrono::duration<float, std::micro>(std::chrono::steady_clock::now() - start)
                 .count();
      ABSL_RETURN_IF_ERROR(Maximum(ranks, *stream, time));
      if (round >= 0) times[column].push_back(time);
    }
  }
  std::array<float, kColumns> medians = {};
  for (int column = 0; column < kColumns; ++column) {
    std::ranges::sort(times[column]);
    medians[column] = times[column][times[column].size() / 2];
  }
  return medians;
}

absl::Status PrintTable(Communicator& ranks, std::string_view kind) {
  std::string table = absl::StrFormat(
      "%d %s, in microseconds. The copy has the size of all shards.\n"
      "      shard       copy  all-gather  reduce-scatter  all-reduce  all-to-all  "
      "scatter/gather\n",
      ranks.size(), kind);
  for (int64_t kib = 1; kib <= absl::GetFlag(FLAGS_max_shard_kib); kib *= 4) {
    ABSL_ASSIGN_OR_RETURN(const auto time, Measure(ranks, kib << 10));
    absl::StrAppendFormat(&table, "%7d KiB %10.1f %11.1f %15.1f %11.1f %11.1f %15.2f\n", kib,
                          time[kCopy], time[kAllGather], time[kReduceScatter], time[kAllReduce],
                          time[kAllToAll], time[kReduceScatter] / time[kAllGather]);
  }
  if (ranks.rank() == comm::Rank(0)) std::cout << table << '\n' << std::flush;
  return absl::OkStatus();
}

absl::Status TimeThreads(int count) {
  std::vector<std::unique_ptr<Device>> devices(count);
  std::vector<Device*> pointers;
  for (auto& device : devices) {
    ABSL_ASSIGN_OR_RETURN(device, cpu::CreateDevice());
    pointers.push_back(device.get());
  }
  ABSL_ASSIGN_OR_RETURN(auto communicators, comm::threads::CreateCommunicators(pointers));
  return comm::RunRanks(std::move(communicators),
                        [](Communicator& ranks) { return PrintTable(ranks, "threads"); });
}

absl::Status Run(int argc, char** argv) {
  const std::vector<std::string> flags(argv + 1, argv + argc);
  const bool only_flags = absl::ParseCommandLine(argc, argv).size() == 1;
  const int count = absl::GetFlag(FLAGS_ranks);
  if (!only_flags || count < 1 || count > comm::threads::kMaxRanks ||
      absl::GetFlag(FLAGS_rounds) < 1) {
    return absl::InvalidArgumentError(
        "the flags are --ranks, from 1 to 256; --rounds, from 1; and --max_shard_kib");
  }
  if (std::getenv("PMIX_RANK") != nullptr) {
    ABSL_ASSIGN_OR_RETURN(const auto device, cpu::CreateDevice());
    ABSL_ASSIGN_OR_RETURN(const auto ranks, comm::mpi::Connect(*device));
    absl::Status status = PrintTable(*ranks, "MPI processes");
    if (!status.ok()) ranks->Abort(status);
    return status;
  }
  ABSL_RETURN_IF_ERROR(TimeThreads(count));
  std::vector<std::string> words = {
      SHARD8_MPIRUN, "--allow-run-as-root", "--oversubscribe",
      "-np",         std::to_string(count), std::filesystem::read_symlink("/proc/self/exe")};
  words.insert(words.end(), flags.begin(), flags.end());
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  execvp(arguments[0], arguments.data());
  return absl::ErrnoToStatus(errno, "cannot run " + words[0]);
}

}  // namespace
}  // namespace shard8::bench

int main(int argc, char** argv) {
  const absl::Status status = shard8::bench::Run(argc, argv);
  if (!status.ok()) std::cerr << "collectives: " << status.message() << '\n';
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

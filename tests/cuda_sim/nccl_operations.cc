#include "tests/cuda_sim/nccl_operations.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <list>
#include <optional>
#include <string>
#include <utility>

#include "tests/cuda_sim/machine.h"
#include "tests/cuda_sim/sim.h"
#include "tests/support/reference.h"

namespace shard8::sim {

// The calls of all ranks that belong together. A transfer is a broadcast from its first call.
struct Match {
  std::vector<Call> calls;
  size_t issued = 0;
  size_t started = 0;
  bool done = false;
  bool broken = false;
  std::optional<std::string> buffered;  // What a send left for a receive that had not started.
};

namespace {

// Real buffers hold 8 sends too, but of up to several MiB. Small tests need to meet both cases.
constexpr int kBufferSlots = 8;
constexpr size_t kMaxBufferedBytes = 1024;

struct Kernel {
  std::shared_ptr<Member> member;
  std::vector<std::shared_ptr<Match>> matches;
};

// A call that the driver holds up.
struct HeldCall {
  int gpu;
  std::vector<std::shared_ptr<Kernel>> awaited;
};

std::list<std::shared_ptr<Kernel>> unfinished;
std::list<HeldCall> held_calls;
std::map<int, std::shared_ptr<Kernel>> running;  // By GPU.
std::map<int, int> operations_until_failure;

// Sums in FP8, and the types that shard8 has no use for, are left out.
const std::map<ncclDataType_t, DType> kTypes = {
    {ncclUint8, DType::kU8},    {ncclUint32, DType::kU32},  {ncclUint64, DType::kU64},
    {ncclFloat32, DType::kF32}, {ncclFloat16, DType::kF16}, {ncclBfloat16, DType::kBF16}};

size_t PieceBytes(const Call& call) { return call.count * SizeOf(kTypes.at(call.type)); }

size_t SendBytes(const Call& call) {
  const bool whole = call.kind == Kind::kReduceScatter || call.kind == Kind::kAllToAll;
  return call.kind == Kind::kReceive ? 0
                                     : PieceBytes(call) * (whole ? call.member->clique->size : 1);
}

size_t ReceiveBytes(const Call& call) {
  const bool whole = call.kind == Kind::kAllGather || call.kind == Kind::kAllToAll;
  return call.kind == Kind::kSend ? 0 : PieceBytes(call) * (whole ? call.member->clique->size : 1);
}

// Rounds at every step, as a ring does. A float maximum drops NaN.
uint64_t Combine(const Call& call, uint64_t a, uint64_t b) {
  const DType dtype = kTypes.at(call.type);
  if (!IsWideFloat(dtype)) return call.op == ncclSum ? a + b : std::max(a, b);
  const float x = testing::Decode(dtype, a);
  const float y = testing::Decode(dtype, b);
  return testing::Encode(dtype, call.op == ncclSum ? x + y : std::fmax(x, y));
}

std::string Sent(const Call& call) {
  return {call.send == nullptr ? "" : static_cast<const char*>(call.send), SendBytes(call)};
}

void Execute(const std::vector<Call>& calls) {
  std::vector<std::string> sent;
  sent.reserve(calls.size());
  for (const Call& call : calls) sent.push_back(Sent(call));
  const Call& first = calls.front();
  const size_t width = SizeOf(kTypes.at(first.type));
  const size_t piece = PieceBytes(first);
  std::string reduced = sent.front();
  const bool reduces = first.kind == Kind::kAllReduce || first.kind == Kind::kReduceScatter;
  for (size_t rank = 1; reduces && rank < calls.size(); ++rank) {
    for (size_t at = 0; at < reduced.size(); at += width) {
      uint64_t total = 0;
      uint64_t value = 0;
      std::memcpy(&total, &reduced[at], width);
      std::memcpy(&value, &sent[rank][at], width);
      total = Combine(first, total, value);
      std::memcpy(&reduced[at], &total, width);
    }
  }
  for (size_t rank = 0; rank < calls.size(); ++rank) {
    std::string result = first.kind == Kind::kBroadcast ? sent[first.peer] : reduced;
    if (first.kind == Kind::kReduceScatter) result = reduced.substr(rank * piece, piece);
    if (first.kind == Kind::kAllGather || first.kind == Kind::kAllToAll) {
      result.clear();
      for (const std::string& from : sent) {
        result += from.substr(first.kind == Kind::kAllToAll ? rank * piece : 0, piece);
      }
    }
    result.copy(static_cast<char*>(calls[rank].receive), ReceiveBytes(calls[rank]));
  }
}

void Break(Match& match, const std::string& why) {
  Fault(why);
  match.broken = true;
  for (const Call& call : match.calls) call.member->error = ncclInvalidUsage;
}

std::shared_ptr<Match> Join(const Call& call) {
  Member& member = *call.member;
  const bool transfer = IsTransfer(call);
  const int seat = transfer ? (call.kind == Kind::kSend ? 0 : 1) : member.rank;
  std::pair<int, int> channel = {-1, -1};
  if (transfer) {
    channel = seat == 0 ? std::pair(member.rank, call.peer) : std::pair(call.peer, member.rank);
  }
  const std::tuple key = {channel.first, channel.second, member.issued[channel]++};
  std::shared_ptr<Match>& waiting = member.clique->unmatched[key];
  if (waiting == nullptr) {
    waiting = std::make_shared<Match>(std::vector<Call>(transfer ? 2 : member.clique->size));
  }
  std::shared_ptr<Match> match = waiting;
  match->calls[seat] = call;
  if (++match->issued < match->calls.size()) return match;
  member.clique->unmatched.erase(key);
  for (const Call& other : match->calls) {
    if (other.count == call.count && other.type == call.type &&
        (transfer || (other.kind == call.kind && other.op == call.op && other.peer == call.peer))) {
      continue;
    }
    Break(*match, "NCCL calls that belong together differ");
    break;
  }
  return match;
}

// Does what can be done for a match, and returns whether that completes the member's call in it.
bool Progress(Match& match, const Member& member) {
  if (match.done) return true;
  const Call& first = match.calls.front();
  const bool sends = first.kind == Kind::kSend && first.member.get() == &member;
  if (sends && match.buffered.has_value()) return true;
  if (match.broken) return false;
  if (match.started < match.calls.size()) {
    if (!sends || SendBytes(first) > kMaxBufferedBytes) return false;
    int& slots_used = member.clique->buffered_sends[{member.rank, first.peer}];
    if (slots_used == kBufferSlots) return false;
    ++slots_used;
    match.buffered = Sent(first);
    return true;
  }
  if (match.buffered.has_value()) {
    --member.clique->buffered_sends[{first.member->rank, first.peer}];
    match.buffered->copy(static_cast<char*>(match.calls.back().receive), SendBytes(first));
  } else {
    Execute(match.calls);
  }
  return match.done = true;
}

bool Step(const std::shared_ptr<Kernel>& kernel) {
  std::shared_ptr<Kernel>& current = running[kernel->member->gpu];
  if (kernel->member->stopped) {
    for (const auto& match : kernel->matches) match->broken = true;
    if (current == kernel) current = nullptr;
    return true;
  }
  if (current == nullptr) {
    current = kernel;
    for (const auto& match : kernel->matches) ++match->started;
    const auto countdown = operations_until_failure.find(kernel->member->gpu);
    if (countdown != operations_until_failure.end() && countdown->second-- == 0) {
      operations_until_failure.erase(countdown);
      for (const auto& match : kernel->matches) match->broken = true;
      kernel->member->error = ncclRemoteError;
    }
  }
  if (current != kernel) return false;
  bool complete = true;
  for (const auto& match : kernel->matches) complete &= Progress(*match, *kernel->member);
  if (complete) current = nullptr;
  return complete;
}

bool ShareDriver(int gpu, int other) { return gpu == other || !machine.process_per_gpu; }

// Whether a kernel cannot end until the thread of this GPU issues a call.
bool NeedsCallFrom(const Kernel& kernel, int gpu) {
  const Member& member = *kernel.member;
  return !member.stopped && std::ranges::any_of(kernel.matches, [&](const auto& match) {
    if (match->issued == match->calls.size()) return false;
    const Call& own = *std::ranges::find(match->calls, kernel.member, &Call::member);
    if (IsTransfer(own)) {
      const bool may_buffer = own.kind == Kind::kSend && SendBytes(own) <= kMaxBufferedBytes;
      return !may_buffer && member.clique->gpus.at(own.peer) == gpu;
    }
    return std::ranges::any_of(member.clique->gpus, [&](const auto& place) {
      return place.second == gpu && match->calls[place.first].member == nullptr;
    });
  });
}

// A call that waits for a kernel on its own GPU does so with the lock of the whole process.
bool LocksOut(const HeldCall& call, int gpu) {
  return call.gpu != gpu && ShareDriver(call.gpu, gpu) &&
         std::ranges::any_of(call.awaited,
                             [&](const auto& kernel) { return kernel->member->gpu == call.gpu; });
}

bool IsDeadlocked(const HeldCall& call) {
  for (int gpu = 0; gpu < machine.gpus; ++gpu) {
    if (gpu != call.gpu && !LocksOut(call, gpu)) continue;
    for (const auto& kernel : call.awaited) {
      if (NeedsCallFrom(*kernel, gpu) && (gpu == call.gpu || kernel->member->gpu == call.gpu)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

void FailNcclOperation(int gpu, int skipped) {
  const Lock lock;
  operations_until_failure[gpu] = skipped;
}

bool IsValid(const Call& call) {
  const Member& member = *call.member;
  if (!kTypes.contains(call.type) || (call.op != ncclSum && call.op != ncclMax) || call.peer < 0 ||
      call.peer >= member.clique->size) {
    return false;
  }
  const auto* send = static_cast<const char*>(call.send);
  const auto* receive = static_cast<const char*>(call.receive);
  if ((SendBytes(call) > 0 && !OnGpu(send, SendBytes(call), member.gpu)) ||
      (ReceiveBytes(call) > 0 && !OnGpu(receive, ReceiveBytes(call), member.gpu))) {
    return false;
  }
  if (SendBytes(call) == 0 || ReceiveBytes(call) == 0 || send + SendBytes(call) <= receive ||
      receive + ReceiveBytes(call) <= send) {
    return true;
  }
  const size_t own = member.rank * PieceBytes(call);
  if (call.kind == Kind::kAllGather) return send == receive + own;
  if (call.kind == Kind::kReduceScatter) return receive == send + own;
  return call.kind != Kind::kAllToAll && send == receive;
}

cudaError_t QueueKernel(const std::vector<Call>& calls) {
  const auto kernel = std::make_shared<Kernel>(calls.front().member);
  for (const Call& call : calls) kernel->matches.push_back(Join(call));
  const cudaError_t result = Enqueue(calls.front().stream, [kernel] {
    if (!Step(kernel)) return false;
    unfinished.remove(kernel);
    for (HeldCall& call : held_calls) std::erase(call.awaited, kernel);
    return true;
  });
  if (result == cudaSuccess) unfinished.push_back(kernel);
  return result;
}

bool DriverIsLocked(int gpu) {
  return std::ranges::any_of(held_calls, [&](const HeldCall& call) { return LocksOut(call, gpu); });
}

// After reporting a deadlock the call goes on, so that the test can end.
void WaitForNccl(Lock& lock, std::string_view call) {
  const auto held = held_calls.insert(held_calls.end(), {CurrentGpu()});
  for (const auto& kernel : unfinished) {
    if (ShareDriver(kernel->member->gpu, held->gpu)) held->awaited.push_back(kernel);
  }
  if (IsDeadlocked(*held)) {
    Fault("deadlock: " + std::string(call) + " waits for an NCCL kernel, and holds up its peer");
  } else {
    lock.RunUntil([&] { return held->awaited.empty(); });
  }
  held_calls.erase(held);
}

// If every kernel that holds a GPU waits for calls that have all been issued, no host can free
// them.
bool ReportNcclDeadlock() {
  std::vector<Match*> stuck;
  for (const auto& [gpu, kernel] : running) {
    if (kernel == nullptr) continue;
    for (const auto& match : kernel->matches) {
      if (match->done || match->buffered.has_value()) continue;
      const auto stopped = [](const Call& call) { return call.member->stopped; };
      if (match->issued < match->calls.size() || match->broken ||
          std::ranges::any_of(match->calls, stopped)) {
        return false;
      }
      stuck.push_back(match.get());
    }
  }
  for (Match* match : stuck) {
    Break(*match, "deadlock: GPUs run NCCL operations in different orders");
  }
  return !stuck.empty();
}

}  // namespace shard8::sim

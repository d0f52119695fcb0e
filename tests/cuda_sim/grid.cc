#include "tests/cuda_sim/grid.h"

#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "tests/cuda_sim/machine.h"

uint3 threadIdx, blockIdx;
dim3 gridDim;

// Saves the callee-saved registers and the stack pointer, and resumes those at `to`. This is what
// swapcontext does, without its system call, which would take most of the simulator's time.
extern "C" void Shard8SwitchStack(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl Shard8SwitchStack
Shard8SwitchStack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

namespace shard8::sim {
namespace {

constexpr size_t kWarp = 32;
constexpr size_t kMaxThreads = 1024;

enum class State : uint8_t { kRunnable, kInShuffle, kAtBarrier, kDone };

struct Context {
  void* saved = nullptr;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  void* fake_stack = nullptr;  // AddressSanitizer's. As a local it would itself need one.
};

// A fiber runs one thread of every block, for as long as the process lives.
struct Fiber {
  Context context;
  State state = State::kDone;
  uint64_t offered = 0;
};

// The odd size keeps the tops of the stacks in different cache sets.
alignas(64) std::array<std::array<void*, 4096 + 40>, kMaxThreads> stacks;
std::array<Fiber, kMaxThreads> fibers;
Context scheduler;
std::array<uint64_t, kWarp> shared_in_warp;
const std::function<void()>* running_kernel = nullptr;
Context* came_from = nullptr;
// Of the warp that is running: how many lanes come after this one, and what leads to the next.
size_t lanes_left = 0;
int lane_step = 1;

// AddressSanitizer has to be told of both ends of a switch.
void Arrive(void* fake_stack) {
  if (__sanitizer_finish_switch_fiber == nullptr) return;
  __sanitizer_finish_switch_fiber(fake_stack, &came_from->stack, &came_from->stack_bytes);
}

void Switch(Context& from, Context& to) {
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&from.fake_stack, to.stack, to.stack_bytes);
  }
  came_from = &from;
  Shard8SwitchStack(&from.saved, to.saved);
  Arrive(from.fake_stack);
}

// Goes straight to the next lane. That one waits at the same call, so returns stay predictable.
void Yield(State state) {
  Fiber& own = fibers[threadIdx.x];
  own.state = state;
  if (lanes_left == 0) return Switch(own.context, scheduler);
  --lanes_left;
  threadIdx.x += lane_step;
  Switch(own.context, fibers[threadIdx.x].context);
}

[[noreturn]] void FiberMain() {
  Arrive(nullptr);
  while (true) {
    (*running_kernel)();
    Yield(State::kDone);
  }
}

void Restart(size_t thread) {
  auto& stack = stacks[thread];
  ASAN_UNPOISON_MEMORY_REGION(stack.data(), sizeof(stack));
  // Six registers, the entry point, and a null return address, which aligns the stack as a call
  // does.
  stack[stack.size() - 2] = reinterpret_cast<void*>(FiberMain);
  fibers[thread].context = {&stack[stack.size() - 8], stack.data(), sizeof(stack)};
}

// Runs a warp until all its lanes are at a barrier or done. Returns false if they cannot be.
bool RunWarp(size_t first, bool reversed) {
  const std::span<Fiber> lanes(&fibers[first], kWarp);
  while (true) {
    lanes_left = kWarp - 1;
    lane_step = reversed ? -1 : 1;
    threadIdx.x = reversed ? first + kWarp - 1 : first;
    Switch(scheduler, fibers[threadIdx.x].context);
    const size_t in_shuffle = std::ranges::count(lanes, State::kInShuffle, &Fiber::state);
    if (in_shuffle != kWarp) return in_shuffle == 0;
    for (size_t lane = 0; lane < kWarp; ++lane) {
      shared_in_warp[lane] = lanes[lane].offered;
      lanes[lane].state = State::kRunnable;
    }
  }
}

bool RunBlock(size_t threads, bool reversed) {
  const std::span<Fiber> block(fibers.data(), threads);
  for (size_t thread = 0; thread < threads; ++thread) {
    if (block[thread].context.saved == nullptr || block[thread].state != State::kDone) {
      Restart(thread);
    }
  }
  while (true) {
    for (Fiber& fiber : block) fiber.state = State::kRunnable;
    for (size_t first = 0; first < threads; first += kWarp) {
      if (!RunWarp(reversed ? threads - kWarp - first : first, reversed)) return false;
    }
    const size_t done = std::ranges::count(block, State::kDone, &Fiber::state);
    if (done > 0) return done == threads;
  }
}

}  // namespace

cudaError_t LaunchGrid(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
  Lock lock;
  LoadKernel(lock, kernel.target_type().name());
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (grid.x == 0 || block.x == 0 || block.x > kMaxThreads || block.x % kWarp != 0 ||
      grid.y * grid.z * block.y * block.z != 1) {
    return cudaErrorInvalidConfiguration;
  }
  return EnqueueLaunch(config.stream, [grid, block, kernel = std::move(kernel)] {
    running_kernel = &kernel;
    gridDim = grid;
    const bool reversed = Random() % 2 == 0;
    for (unsigned i = 0; i < grid.x; ++i) {
      blockIdx.x = reversed ? grid.x - 1 - i : i;
      if (!RunBlock(block.x, reversed)) Fault("some threads missed a shuffle or a barrier");
    }
    return true;
  });
}

void SyncBlock() { Yield(State::kAtBarrier); }

const std::array<uint64_t, 32>& ShareInWarp(unsigned mask, uint64_t value) {
  if (mask != 0xFFFFFFFF) Fault("only shuffles of whole warps are simulated");
  fibers[threadIdx.x].offered = value;
  Yield(State::kInShuffle);
  return shared_in_warp;
}

}  // namespace shard8::sim

// All device memory is one mapping, whose pages are accessible only while streams run.

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>

#include "tests/cuda_sim/machine.h"

namespace shard8::sim {
namespace {

constexpr size_t kCapacity = size_t{4} << 30;
constexpr size_t kGap = 256;
// Protection changes at every wait, and takes time for each page. So the pages are huge ones.
constexpr size_t kPage = 2 << 20;
// Poisoning a whole workspace, which nothing reads, would take longer than most tests.
constexpr size_t kMaxPoisoned = 2 << 20;

struct Block {
  size_t bytes;
  int gpu;
};

std::map<const char*, Block> blocks;
size_t used = 0;

char* Base() {
  static char* const kBase = [] {
    size_t bytes = kCapacity + kPage;
    void* data =
        mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    madvise(data, bytes, MADV_HUGEPAGE);
    return static_cast<char*>(std::align(kPage, kCapacity, data, bytes));
  }();
  return kBase;
}

void Protect(const char* data, size_t bytes, bool accessible) {
  const size_t begin = (data - Base()) / kPage * kPage;
  const size_t end = (data - Base() + bytes + kPage - 1) / kPage * kPage;
  mprotect(Base() + begin, end - begin, accessible ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void Poison(char* data, size_t bytes) {
  Protect(data, bytes, true);
  std::memset(data, 0xFF, std::min(bytes, kMaxPoisoned));
  Protect(data, bytes, false);
}

}  // namespace

void* AllocateOnGpu(size_t bytes, int gpu) {
  if (blocks.empty()) used = 0;
  if (bytes > kCapacity || used + bytes + 2 * kGap > kCapacity) return nullptr;
  char* data = Base() + used;
  const size_t taken = (bytes + 2 * kGap - 1) / kGap * kGap;
  used += taken;
  ASAN_POISON_MEMORY_REGION(data + bytes, taken - bytes);
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
  Poison(data, bytes);
  blocks[data] = {bytes, gpu};
  return data;
}

bool FreeOnGpu(void* data) {
  const auto block = blocks.extract(static_cast<char*>(data));
  if (block.empty()) return false;
  Poison(static_cast<char*>(data), block.mapped().bytes);
  ASAN_POISON_MEMORY_REGION(data, block.mapped().bytes);
  return true;
}

std::pair<size_t, size_t> GpuMemory() {
  return {kCapacity - (blocks.empty() ? 0 : used), kCapacity};
}

bool OnGpu(const void* data, size_t bytes, int gpu) {
  const auto* begin = static_cast<const char*>(data);
  auto block = blocks.upper_bound(begin);
  if (block == blocks.begin()) return false;
  --block;
  return block->second.gpu == gpu && begin + bytes <= block->first + block->second.bytes;
}

void SetGpuMemoryAccessible(bool accessible) { Protect(Base(), used, accessible); }

}  // namespace shard8::sim

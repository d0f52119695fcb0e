#include <atomic>
#include <cmath>
#include <string>
#include <thread>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "device/cpu/convert.h"
#include "device/cpu/cpu_device.h"
#include "device/cpu/workers.h"
#include "fsdp/kernels.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"
#include "tests/support/expect.h"
#include "tests/support/reference.h"

namespace shard8::testing {
namespace {

TEST_CASE("Every 16-bit code widens exactly, and every midpoint narrows to the even side") {
  Bench bench;
  const fsdp::Kernels* kernels = Must(fsdp::KernelsFor(bench.device()));
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    std::vector<uint16_t> codes;
    Floats values;
    Floats probes = {1e38F, -65520, 65519.996F, 1e-45F};
    for (uint32_t code = 0; code < 0x10000; ++code) {
      codes.push_back(code);
      values.push_back(Decode(dtype, code));
      const float midpoint = values.back() / 2 + Decode(dtype, (code + 1) & 0xFFFF) / 2;
      probes.insert(probes.end(), {values.back(), midpoint, std::nextafter(midpoint, 0.0F),
                                   std::nextafter(midpoint, 2 * midpoint)});
    }
    Floats widened(codes.size());
    cpu::Widen({codes.data(), dtype, std::ssize(codes)}, widened.data());
    ExpectEqual(widened, values);

    std::vector<uint16_t> narrowed(probes.size());
    std::vector<uint16_t> expected;
    for (const float probe : probes) expected.push_back(Encode(dtype, probe));
    Must(kernels->DivideAndCast(bench.stream(), {probes.data(), DType::kF32, std::ssize(probes)}, 1,
                                {narrowed.data(), dtype, std::ssize(narrowed)}));
    CHECK((narrowed == expected));
  }
}

TEST_CASE("A large copy moves exactly its bytes, at any alignment") {
  back_end::RepeatForEachVariant();
  const auto device = Must(back_end::CreateDevice(0, 1));
  constexpr int64_t kBytes = (4 << 20) + 77;
  std::string from(kBytes + 64, 0);
  for (size_t i = 0; i < from.size(); i += 7) from[i] = static_cast<char>(i % 251);
  for (const int offset : {0, 1, 63}) {
    std::string to(kBytes + 64, 'x');
    Must(Must(device->CreateStream())
             ->Copy({&from[5], DType::kU8, kBytes}, {&to[offset], DType::kU8, kBytes}));
    CHECK((to == std::string(kBytes + 64, 'x').replace(offset, kBytes, from, 5, kBytes)));
  }
}

TEST_CASE("Workers cover a loop exactly once, also for callers that compete") {
  const auto workers = Must(cpu::Workers::Create(3));
  std::atomic<int> wrong = 0;
  const auto loop = [&] {
    for (int count = 0; count < 300; ++count) {
      std::vector<int> visits(count);
      workers->For(count, 7, [&](cpu::Range range) {
        if (range.begin % 7 != 0 || range.part >= 3) ++wrong;
        for (int64_t i = range.begin; i < range.end; ++i) ++visits[i];
      });
      if (visits != std::vector<int>(count, 1)) ++wrong;
    }
  };
  {
    const std::jthread rival(loop);
    loop();
  }
  CHECK(wrong == 0);
}

TEST_CASE("A CPU device refuses bad thread counts, and memory past its limit") {
  ExpectError(cpu::CreateDevice({.threads = 0}).status(), {"threads"});
  const auto device = Must(cpu::CreateDevice({.memory_limit = 1 << 20}));
  const Buffer most = Must(device->Allocate(DType::kU8, 1 << 19, Purpose::kActivations));
  ExpectError(device->Allocate(DType::kF32, 1 << 18, Purpose::kOptimizerState).status(),
              {"out of memory", "optimizer state", "limit is 1.0 MiB"});
  CHECK(device->Allocate(DType::kU8, 1 << 19, Purpose::kActivations).ok());
}

}  // namespace
}  // namespace shard8::testing

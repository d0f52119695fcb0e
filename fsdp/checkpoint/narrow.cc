#include "fsdp/checkpoint/narrow.h"

#include <algorithm>

namespace shard8::fsdp {
namespace {

template <typename Code>
void DecodeBlocks(const Stored& from, absl::Span<uint32_t> to) {
  for (size_t i = 0; i < to.size(); ++i) {
    to[i] = Code::Decode(from.values.as<uint8_t>()[i], from.bases.as<uint16_t>()[i / kMomentBlock]);
  }
}

template <typename Code>
void EncodeBlocks(absl::Span<const uint32_t> from, const Stored& to) {
  for (size_t first = 0; first < from.size(); first += kMomentBlock) {
    const absl::Span<const uint32_t> block = from.subspan(first, kMomentBlock);
    uint32_t largest = 0;
    for (const uint32_t bits : block)
      largest = std::max(largest, Code::Level(Code::RoundToNearest(bits)));
    const uint32_t base = to.bases.as<uint16_t>()[first / kMomentBlock] = Code::BaseFor(largest);
    std::ranges::transform(block, to.values.as<uint8_t>() + first, [&](uint32_t bits) {
      return Code::Encode(Code::RoundToNearest(bits), base);
    });
  }
}

}  // namespace

void WidenStored(StateTensor::Kind kind, const Stored& from, absl::Span<uint32_t> to) {
  if (kind == StateTensor::Kind::kNarrowSigned) return DecodeBlocks<MeanCode>(from, to);
  if (kind == StateTensor::Kind::kNarrowUnsigned) return DecodeBlocks<SquareCode>(from, to);
  for (size_t i = 0; i < to.size(); ++i) to[i] = uint32_t{from.values.as<uint16_t>()[i]} << 16;
}

void NarrowToStored(StateTensor::Kind kind, absl::Span<const uint32_t> from, const Stored& to) {
  if (kind == StateTensor::Kind::kNarrowSigned) return EncodeBlocks<MeanCode>(from, to);
  if (kind == StateTensor::Kind::kNarrowUnsigned) return EncodeBlocks<SquareCode>(from, to);
  std::ranges::transform(from, to.values.as<uint16_t>(),
                         [](uint32_t bits) { return Bf16Code::RoundToNearest(bits) >> 16; });
}

}  // namespace shard8::fsdp

#include "fsdp/checkpoint/narrow.h"

#include <algorithm>

namespace shard8::fsdp {
namespace {

template <typename Code>
void DecodeBlocks(const Stored& from, absl::Span<float> to) {
  for (size_t i = 0; i < to.size(); ++i) {
    to[i] = Code::Decode(from.values.as<uint8_t>()[i], from.bases.as<uint32_t>()[i / kMomentBlock]);
  }
}

template <typename Code>
void EncodeBlocks(absl::Span<const float> from, const Stored& to) {
  for (size_t first = 0; first < from.size(); first += kMomentBlock) {
    const absl::Span<const float> block = from.subspan(first, kMomentBlock);
    const uint32_t base =
        Code::BaseFor(fp8::MagnitudeBits(std::ranges::max(block, {}, fp8::MagnitudeBits)));
    to.bases.as<uint32_t>()[first / kMomentBlock] = base;
    std::ranges::transform(block, to.values.as<uint8_t>() + first,
                           [&](float value) { return Code::Encode(value, base, kHalfway); });
  }
}

}  // namespace

void WidenStored(StateTensor::Kind kind, const Stored& from, absl::Span<float> to) {
  if (kind == StateTensor::Kind::kNarrowSigned) return DecodeBlocks<MeanCode>(from, to);
  if (kind == StateTensor::Kind::kNarrowUnsigned) return DecodeBlocks<SquareCode>(from, to);
  for (size_t i = 0; i < to.size(); ++i) to[i] = Bf16Code::Decode(from.values.as<uint16_t>()[i]);
}

void NarrowToStored(StateTensor::Kind kind, absl::Span<const float> from, const Stored& to) {
  if (kind == StateTensor::Kind::kNarrowSigned) return EncodeBlocks<MeanCode>(from, to);
  if (kind == StateTensor::Kind::kNarrowUnsigned) return EncodeBlocks<SquareCode>(from, to);
  std::ranges::transform(from, to.values.as<uint16_t>(), Bf16Code::Nearest);
}

}  // namespace shard8::fsdp

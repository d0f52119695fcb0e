// What is wrong with a model's description, for a mesh and options.

#ifndef SHARD8_FSDP_SPEC_CHECKS_H_
#define SHARD8_FSDP_SPEC_CHECKS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "fsdp/layout.h"
#include "fsdp/options.h"
#include "fsdp/spec.h"

namespace shard8::fsdp {

inline constexpr int64_t kMaxUnitElements = int64_t{1} << 44;

absl::Status CheckUnits(absl::Span<const UnitSpec> units, const MeshPlace& mesh,
                        const Options& options);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_SPEC_CHECKS_H_

// That all ranks run one model, and issue the same collectives.

#ifndef SHARD8_FSDP_AGREEMENT_H_
#define SHARD8_FSDP_AGREEMENT_H_

#include <string_view>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "fsdp/groups.h"
#include "fsdp/layout.h"
#include "fsdp/options.h"

namespace shard8::fsdp {

// Collective. Returns this rank's `refusal` of the `subject`, or else quotes another rank's.
absl::Status ShareRefusal(comm::Communicator& world, std::string_view subject,
                          const absl::Status& refusal);

// Collective. Names the first difference between the ranks' meshes, units and options.
absl::Status CheckSameModel(const Groups& groups, const Layout& layout, const Options& options);

// Collective. Names a parameter that only some of its holders freeze. This rank's `params` exist.
absl::Status CheckSameFrozen(const Groups& groups, const Layout& layout, const Options& options,
                             absl::Span<const int> params);

inline constexpr int kHashTerms = 16;

struct Divisors {
  float late = 1;   // Of dense units. It is 1 where the reductions divide, and so compare it.
  float given = 1;  // For the step.
  float terms = 0;  // The sum of those that the host added.
};

// Writes this rank's terms of sums over the mesh, which are all zero if the ranks of each group
// have issued the same collectives, and agree on the divisors that they share. So the
// comparison needs no collective of its own.
void WriteHashTerms(const Groups& groups, const Divisors& divisors, absl::Span<float> terms);

// Collective. The error for sums that are not zero.
absl::Status ExplainMismatch(const Groups& groups);

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_AGREEMENT_H_

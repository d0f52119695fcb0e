#ifndef SHARD8_FSDP_TRIGGER_H_
#define SHARD8_FSDP_TRIGGER_H_

#include <cstdint>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "fsdp/layout.h"

namespace shard8::fsdp {

// The counter of one unit and microbatch. Its target is fixed when it is made. It fires on the last
// expected arrival, whatever the order.
class ReshardTrigger {
 public:
  // Expects each parameter that trains `uses[i]` times, or as its spec says if `uses` is empty.
  ReshardTrigger(const UnitLayout& unit, absl::Span<const int> uses, int inputs);

  // An unknown or surplus arrival is an error, and counts for nothing.
  absl::Status ParamArrived(int param);
  absl::Status InputArrived(int input);

  bool fired() const { return remaining_ == 0; }
  int arrivals(int param) const { return counts_[param].arrived; }

  // As in "2 gradients missing (mlp.up_proj.weight, input 0)".
  std::string DescribeMissing() const;

 private:
  struct Count {
    int expected = 1;
    int arrived = 0;
  };

  int params() const { return static_cast<int>(unit_->params.size()); }
  std::string NameOf(int index) const;
  absl::Status Arrive(int index);

  const UnitLayout* unit_;
  absl::InlinedVector<Count, 12> counts_;  // Parameters, then inputs.
  int64_t remaining_ = 0;
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_TRIGGER_H_

#ifndef SHARD8_FSDP_CUT_H_
#define SHARD8_FSDP_CUT_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>

#include "absl/status/status.h"
#include "absl/types/span.h"

namespace shard8::fsdp {

// A tensor that is cut along one dimension into equal parts has two orders of its elements. In
// *part order* the parts follow each other, and in row-major order their runs take turns. The
// default value stands for every tensor whose two orders are the same.
struct Cut {
  // `parts` divides the size of the dimension.
  static Cut Of(absl::Span<const int64_t> shape, std::optional<int> dim, int64_t parts) {
    if (!dim.has_value() || parts == 1) return {};
    const auto part_from = [&](int first) {
      return std::reduce(shape.begin() + first, shape.end(), int64_t{1}, std::multiplies()) / parts;
    };
    const Cut cut = {*dim, parts, part_from(0), part_from(*dim)};
    return cut.run == cut.part_count ? Cut() : cut;
  }

  bool reorders() const { return parts > 1; }

  int64_t ToRowMajor(int64_t index) const {
    if (!reorders()) return index;
    return (index % part_count / run * parts + index / part_count) * run + index % run;
  }

  int64_t ToPartOrder(int64_t index) const {
    if (!reorders()) return index;
    return index / run % parts * part_count + index / run / parts * run + index % run;
  }

  // Calls `visit(first, count)` for each piece of a range, in either order, that is consecutive in
  // the other order too.
  template <typename Visit>
  absl::Status ForEachRun(int64_t first, int64_t count, const Visit& visit) const {
    absl::Status status;
    for (const int64_t end = first + count; first < end && status.ok(); first += count) {
      count = reorders() ? std::min(end - first, run - first % run) : end - first;
      status = visit(first, count);
    }
    return status;
  }

  friend bool operator==(const Cut&, const Cut&) = default;

  int dim = 0;
  int64_t parts = 1;
  int64_t part_count = 0;  // The elements of a part.
  int64_t run = 0;         // How many of those are consecutive in the whole.
};

}  // namespace shard8::fsdp

#endif  // SHARD8_FSDP_CUT_H_

#ifndef SHARD8_MODELS_SHARED_ROWS_H_
#define SHARD8_MODELS_SHARED_ROWS_H_

#include <cstdint>
#include <numeric>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "models/kernels.h"

namespace shard8::models {

// Where the results of layers that read one input lie in one buffer. If one product computes them
// all, they are `joined`: each row has a part of every layer. Otherwise one matrix follows another.
class SharedRows {
 public:
  using Widths = absl::InlinedVector<int64_t, 3>;

  SharedRows(Widths widths, int64_t max_rows, bool joined = false)
      : widths_(std::move(widths)), max_rows_(max_rows), joined_(joined) {}

  bool joined() const { return joined_; }
  int64_t width() const { return std::reduce(widths_.begin(), widths_.end()); }
  // Elements, which are enough either way.
  int64_t count() const { return Offset(widths_.size(), /*joined=*/false); }

  // With an empty `buffer`, the result has only its shape.
  Rows Part(View buffer, size_t index, int64_t rows) const {
    return {buffer.empty() ? nullptr : buffer.Slice(Offset(index, joined_), 0).data, buffer.dtype,
            rows, widths_[index], joined_ ? width() : widths_[index]};
  }

  Qkv AsQkv(View buffer, int64_t rows) const {
    return {Part(buffer, 0, rows), Part(buffer, 1, rows), Part(buffer, 2, rows)};
  }

 private:
  int64_t Offset(size_t index, bool joined) const {
    int64_t offset = 0;
    for (size_t i = 0; i < index; ++i) {
      offset += joined ? widths_[i] : RoundUp(max_rows_ * widths_[i], kAlignment);
    }
    return offset;
  }

  Widths widths_;
  int64_t max_rows_;
  bool joined_;
};

inline SharedRows QkvRows(const AttentionShape& shape, bool joined) {
  const int64_t keys = shape.key_heads * shape.head_dim;
  return {{shape.heads * shape.head_dim, keys, keys}, shape.sequences * shape.length, joined};
}

}  // namespace shard8::models

#endif  // SHARD8_MODELS_SHARED_ROWS_H_

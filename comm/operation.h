#ifndef SHARD8_COMM_OPERATION_H_
#define SHARD8_COMM_OPERATION_H_

#include <cstdint>
#include <optional>
#include <string>

#include "device/dtype.h"

namespace shard8::comm {

// A collective or a transfer that one rank has issued, as a plain value.
struct Operation {
  // As in `operation 57 of group "world", all-gather of 512 bf16 for "layers.3", microbatch 2`.
  std::string Describe() const;
  // What ranks must agree on: `all-gather of 512 bf16 for "layers.3"`.
  std::string Signature() const;

  std::string group;
  // From 0. Collectives have one count in a group, so a number means the same on all of
  // its ranks. Transfers have a count of their own.
  int64_t sequence = 0;
  bool is_transfer = false;
  std::string name;  // As in "all-reduce (sum)" or "send to rank 1".
  std::string label;
  std::optional<int> microbatch;
  std::optional<DType> dtype;  // None for a split, a text or a comparison.
  int64_t count = 0;           // Of what this rank puts in, or of a transfer.
  float divisor = 1;           // Of a dividing reduce-scatter.
  // Among threads, an operation counts as complete once all its ranks have issued it.
  bool complete = false;
  // Of an all-to-all-v: `dtype` and `count` may differ between ranks, and are not in the signature.
  bool size_varies = false;
};

}  // namespace shard8::comm

#endif  // SHARD8_COMM_OPERATION_H_

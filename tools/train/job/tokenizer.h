// A model's own tokenizer, by way of the `tokenize` tool.

#ifndef SHARD8_TOOLS_TRAIN_JOB_TOKENIZER_H_
#define SHARD8_TOOLS_TRAIN_JOB_TOKENIZER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace shard8::train {

// `model` is the value of --model.
bool HasTokenizer(const std::string& model);

// What to type to see these tokens as text.
std::string DecodeCommand(const std::string& model, absl::Span<const uint32_t> tokens);

// These two run the tool, whose messages go to standard error. With `as_question`, the text is a
// user's turn in the model's chat template.
absl::StatusOr<std::vector<uint32_t>> Encode(const std::string& model, const std::string& text,
                                             bool as_question);
absl::StatusOr<std::string> Decode(const std::string& model, absl::Span<const uint32_t> tokens);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_JOB_TOKENIZER_H_

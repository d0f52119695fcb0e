#ifndef SHARD8_TOOLS_TRAIN_BUILT_IN_TEXT_H_
#define SHARD8_TOOLS_TRAIN_BUILT_IN_TEXT_H_

#include <string_view>

namespace shard8::train {

// The project's docs and sources as they were at build time, so that a run needs no data file.
std::string_view BuiltInText();

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_BUILT_IN_TEXT_H_

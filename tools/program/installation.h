// Which shard8 this program belongs to, and where its companions are.

#ifndef SHARD8_TOOLS_PROGRAM_INSTALLATION_H_
#define SHARD8_TOOLS_PROGRAM_INSTALLATION_H_

#include <filesystem>
#include <string>
#include <string_view>

namespace shard8::program {

inline constexpr std::string_view kVersion = "0.2.0";

// Of the running program, past any links. Empty if the system does not say.
std::filesystem::path OwnPath();

// For advice: what to type before the flags of another tool, in the archive or in a checkout.
std::string CommandFor(std::string_view tool);

// For advice: one word of a command, which a shell takes as it is.
std::string ShellQuoted(std::string_view word);

}  // namespace shard8::program

#endif  // SHARD8_TOOLS_PROGRAM_INSTALLATION_H_

#include "tools/train/job/tokenizer.h"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "io/input_file.h"
#include "models/llama_config.h"
#include "tools/program/installation.h"

namespace shard8::train {
namespace {

using program::ShellQuoted;

std::string DecodeFlags(const std::string& model, absl::Span<const uint32_t> tokens) {
  return absl::StrCat(" --model=", ShellQuoted(model), " --decode ", absl::StrJoin(tokens, " "));
}

// Beside this program in the archive, or else in the checkout whose `bazel run` started it.
absl::StatusOr<std::filesystem::path> FindTool() {
  std::filesystem::path tool = program::OwnPath().replace_filename("tokenize");
  if (const char* checkout = std::getenv("BUILD_WORKSPACE_DIRECTORY");
      checkout != nullptr && !io::Exists(tool)) {
    tool = std::filesystem::path(checkout) / "tools/tokenize/tokenize.sh";
  }
  if (io::Exists(tool)) return tool;
  return absl::NotFoundError(
      "the model's tokenizer needs the tokenize tool; start train from the archive's bin/, or with "
      "tools/bazel run");
}

absl::StatusOr<std::string> RunTool(const std::string& flags) {
  ABSL_ASSIGN_OR_RETURN(const std::filesystem::path tool, FindTool());
  // NOLINTNEXTLINE(bugprone-command-processor): every word of the user's is quoted.
  FILE* pipe = popen((ShellQuoted(tool.string()) + flags).c_str(), "re");
  if (pipe == nullptr) return absl::ErrnoToStatus(errno, "cannot start " + tool.string());
  std::string output;
  for (int byte = 0; (byte = std::fgetc(pipe)) != EOF;) output.push_back(static_cast<char>(byte));
  if (pclose(pipe) != 0) return absl::InvalidArgumentError("tokenize failed, as it says above");
  return std::string(absl::StripSuffix(output, "\n"));
}

}  // namespace

bool HasTokenizer(const std::string& model) {
  const auto has = [&](const char* name) {
    return io::Exists(std::filesystem::path(model) / name);
  };
  return !models::NamedConfig(model) && (has("tokenizer.json") || has("tokenizer.model") ||
                                         has("tokenizer_config.json") || has("vocab.json"));
}

std::string DecodeCommand(const std::string& model, absl::Span<const uint32_t> tokens) {
  return program::CommandFor("tokenize") + DecodeFlags(model, tokens);
}

absl::StatusOr<std::vector<uint32_t>> Encode(const std::string& model, const std::string& text,
                                             bool as_question) {
  ABSL_ASSIGN_OR_RETURN(const std::string output,
                        RunTool(absl::StrCat(" --model=", ShellQuoted(model), " --encode=",
                                             ShellQuoted(text), as_question ? " --chat" : "")));
  std::vector<uint32_t> tokens;
  for (const std::string_view word : absl::StrSplit(output, ' ')) {
    if (absl::SimpleAtoi(word, &tokens.emplace_back())) continue;
    return absl::InvalidArgumentError("the tokenizer gave no tokens for it");
  }
  return tokens;
}

absl::StatusOr<std::string> Decode(const std::string& model, absl::Span<const uint32_t> tokens) {
  return RunTool(DecodeFlags(model, tokens));
}

}  // namespace shard8::train

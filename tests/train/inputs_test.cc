#include <sys/mman.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "models/hugging_face/config.h"
#include "tests/train/run.h"
#include "tools/train/data/dataset.h"

namespace shard8::testing {
namespace {

using Tokens = std::vector<uint32_t>;
using train::Dataset;

constexpr std::string_view kLfsPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:";

std::string LittleEndian(uint32_t value, int bytes) {
  std::string text;
  for (int i = 0; i < bytes; ++i) text += static_cast<char>(value >> (8 * i));
  return text;
}

std::string Header(uint32_t magic, uint32_t version, uint32_t count) {
  return LittleEndian(magic, 4) + LittleEndian(version, 4) + LittleEndian(count, 4) +
         std::string(1012, '\0');
}

std::string Shard(const Tokens& tokens, int width = 2) {
  std::string file =
      width == 2 ? Header(20240520, 1, tokens.size()) : Header(20240801, 7, tokens.size());
  for (const uint32_t token : tokens) file += LittleEndian(token, width);
  return file;
}

void Overwrite(const std::string& path, int64_t offset, std::string_view bytes) {
  std::fstream(path, std::ios::in | std::ios::out | std::ios::binary).seekp(offset) << bytes;
}

// Its tokens, then its targets.
absl::StatusOr<Tokens> Sequence(const Dataset& data, int64_t index, int64_t seq_len) {
  Tokens both(2 * seq_len, 1);
  const absl::Status status = data.ReadSequence(index, both.data(), both.data() + seq_len);
  return status.ok() ? absl::StatusOr<Tokens>(both) : status;
}

TEST_CASE("Shards of either width are one stream, in the order of their names") {
  for (const auto& [width, top] : {std::pair(2, 65535U), {4, 128255U}}) {
    const TempFolder folder;
    std::filesystem::create_directory(folder.path() / "mes données");
    folder.Write("mes données/b", Shard({}, width));
    folder.Write("mes données/a", Shard({12}, width));
    folder.Write("mes données/é", Shard({13, top, 15, 16}, width));
    folder.Write("mes données/Z", Shard({10, 11}, width));
    const Dataset data = Must(Dataset::Read(folder.path() / "mes d*/*", 3, top + 1));
    CHECK(data.tokens() == 7);
    CHECK(Must(Sequence(data, 0, 3)) == Tokens{10, 11, 12, 11, 12, 13});
    CHECK(Must(Sequence(data, 1, 3)) == Tokens{13, top, 15, top, 15, 16});
    CHECK(Must(Sequence(data, 2, 3)) == Must(Sequence(data, 0, 3)));

    const auto hash = [&](const Tokens& tokens) {
      return Must(Dataset::Read(folder.Write("[one]", Shard(tokens, 4)), 3, top + 1)).Hash();
    };
    CHECK(hash({10, 11, 12, 13, top, 15, 16}) == data.Hash());
    CHECK(hash({10, 11, 12, 13, top, 15, 17}) != data.Hash());
  }
}

TEST_CASE("Shards train as PyTorch does on the same tokens, and shuffle alike at any rank count") {
  const TempFolder folder;
  train::Options options = FixtureOptions("llama3");
  const std::string text = ReadFile(options.data);
  folder.Write("0.bin", Shard({text.begin(), text.begin() + 101}));
  folder.Write("1.bin", Shard({text.begin() + 101, text.end()}));
  options.data = options.val_data = folder.path() / "*.bin";
  const Run run(options);
  ExpectSameCurve(run.Lines(), FixtureSteps("llama3"), 1e-4, 1e-4);
  CHECK(absl::StrContains(run.console(), absl::StrCat("Sample:\n", int{text[0]}, " ")));

  options.shuffle = options.reproducible = true;
  const std::vector<nlohmann::json> shuffled = Run(options).Lines();
  CHECK_THROWS(ExpectSameCurve(shuffled, run.Lines(), 1e-4, 1));
  options.ranks = 1;
  ExpectSameCurve(Run(options).Lines(), shuffled, 0, 0);
}

// The files are sparse.
TEST_CASE("Of six billion tokens, each is in its place and is checked when it is read") {
  constexpr int64_t kCount = INT32_MAX;
  const TempFolder folder;
  std::string last;
  for (const char* name : {"0.bin", "1.bin", "2.bin"}) {
    last = folder.Write(name, Header(20240801, 7, kCount));
    std::filesystem::resize_file(last, 1024 + 4 * kCount);
  }
  const auto open = [&] { return Must(Dataset::Read(folder.path() / "*", 1, 100)); };
  const std::string blank = open().Hash();
  CHECK(blank.starts_with("crc32c-sampled:"));
  Overwrite(last, 1024 + 4 * (kCount - 2), LittleEndian(98, 4) + LittleEndian(99, 4));
  constexpr int64_t kUnsurveyed = kCount - 1'000'000;
  Overwrite(last, 1024 + 4 * kUnsurveyed, LittleEndian(100, 4));
  const Dataset data = open();
  CHECK(data.tokens() == 3 * kCount);
  CHECK(data.Hash() != blank);
  CHECK(Must(Sequence(data, 3 * kCount - 2, 1)) == Tokens{98, 99});
  for (const int64_t index : {2 * kCount + kUnsurveyed - 1, 2 * kCount + kUnsurveyed}) {
    ExpectError(Sequence(data, index, 1).status(),
                {absl::StrCat("2.bin has token 100 at offset ", kUnsurveyed), "vocabulary of 100"});
  }
}

TEST_CASE("A shard that shrinks during a run is an error, not a signal") {
  if (madvise(nullptr, 0, /*MADV_POPULATE_READ*/ 22) != 0) SKIP("This needs Linux 5.14");
  const TempFolder folder;
  const std::string path = folder.Write("a.bin", Shard(Tokens(100'000, 1)));
  const Dataset data = Must(Dataset::Read(path, 1, 2));
  std::filesystem::resize_file(path, 1024);
  ExpectError(Sequence(data, 99'000, 1).status(), {"a.bin", "shrank"});
}

TEST_CASE("Damaged shards are refused by name and cause, and never taken for text") {
  const TempFolder folder;
  const auto refused = [&](std::string_view name, std::string_view file, std::string_view reason) {
    ExpectError(Dataset::Read(folder.Write(name, file), 2, 256).status(), {name, reason});
  };
  const std::string good = Shard({1, 2, 3});
  refused("short", good.substr(0, 1029), "cut short: it has 1029 bytes, but the 3 tokens");
  refused("long", good + "xx", "too long");
  refused("header", good.substr(0, 100), "header takes 1024");
  refused("magic", Header(20240521, 1, 3) + "aabbcc", "magic number is 20240521");
  refused("version", Header(20240801, 1, 3) + "aabbcc", "goes with version 7");
  refused("negative", Header(20240520, 1, -512), "negative token count");
  refused("tail", std::string(good).replace(1023, 1, "x"), "does not end in zeros");
  refused("none", Shard({}), "is empty");
  refused("few", Shard({1, 2}), "shorter than one sequence");
  refused("high", Shard({1, 2, 0xFFFFFFFF}, 4), "token 4294967295 at offset 2, beyond");
  refused("headerless.bin", std::string(2000, 'a'), "not an llm.c token shard");
  refused("pointer.bin", kLfsPointer, "Git LFS pointer");
  refused("pointer.txt", kLfsPointer, "Git LFS pointer");

  const auto glob = [&](const char* pattern) {
    return Dataset::Read(folder.path() / pattern, 2, 256).status();
  };
  ExpectError(glob("absent/*.bin"), {"no file matches", "absent/*.bin"});
  ExpectError(glob("pointer.*"), {"pointer.bin is a Git LFS pointer"});
  folder.Write("mixed0", good);
  folder.Write("mixed1", Shard({1}, 4));
  ExpectError(glob("mixed?"), {"mixed1 has 32-bit tokens", "mixed0 has 16-bit"});
}

TEST_CASE("Raw text is refused for a model with its own tokenizer, with the command to run") {
  const TempFolder folder;
  train::Options options = FixtureOptions("llama3");
  for (const char* name : {"config.json", "model.safetensors"}) {
    folder.Write(name, ReadFile(std::filesystem::path(options.model) / name));
  }
  folder.Write("tokenizer.model", "");
  options.model = folder.path();
  ExpectError(Run(options).status(), {"--data: ", "//tools/tokenize", options.model, options.data});
  options.val_data = std::exchange(options.data, folder.Write("a.bin", Shard(Tokens(99, 1))));
  ExpectError(Run(options).status(), {"--val_data=val_data_tokens"});
  options.data = "";
  ExpectError(Run(options).status(), {"the built-in text is raw text"});
}

// One to three edits, each of which begins in the first `reach` bytes.
std::string Mutate(std::string file, size_t reach, std::mt19937& random) {
  static constexpr std::array kWords = {"null", "-", "0",  "1e999", "9999999999", ".5", "[]",
                                        "{}",   "[", "\"", "true",  ",",          "\\", "\xFF"};
  for (int edits = 1 + static_cast<int>(random() % 3); edits > 0 && !file.empty(); --edits) {
    const size_t at = random() % std::min(reach, file.size());
    const char* word = kWords[random() % kWords.size()];
    const size_t value = std::min(file.find(": ", at), file.size() - 1) + 1;
    switch (random() % 8) {
      case 0:
        file.resize(at);
        break;
      case 1:
        file.erase(at, random() % 8);
        break;
      case 2:
        file.insert(at, word);
        break;
      case 3:
      case 4:
        file[at] = static_cast<char>(file[at] ^ (1 << random() % 8));
        break;
      default:  // Another JSON value, so that the damage gets past the syntax.
        file.replace(value, file.find_first_of(",\n", value) - value, word);
    }
  }
  return file;
}

TEST_CASE("A mutated config is refused, or is a valid one that is written and read back") {
  const std::string good = ReadFile(FixtureOptions("llama3").model + "/config.json");
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int accepted = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const absl::StatusOr<models::LlamaConfig> config =
        models::ParseConfig(Mutate(good, good.size(), random));
    if (!config.ok()) {
      Expect(absl::IsInvalidArgument(config.status()));
      continue;
    }
    ++accepted;
    Expect(config->parameter_count() > 0);
    Expect(Must(models::ParseConfig(models::ConfigText(*config))) == *config);
  }
  CHECK((accepted > 100 && accepted < 1000));
}

TEST_CASE("A mutated shard is refused by name, or gives just the tokens in the file") {
  const TempFolder folder;
  Tokens tokens(600);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  int accepted = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const int width = trial % 2 == 0 ? 2 : 4;
    const std::string file = Mutate(Shard(tokens, width), trial % 4 < 2 ? 12 : 4096, random);
    std::filesystem::remove(folder.path() / "mutant.bin");  // Rewriting it would wait for the disk.
    const absl::StatusOr<Dataset> data = Dataset::Read(folder.Write("mutant.bin", file), 1, 1000);
    if (!data.ok()) {
      ExpectError(data.status(), {"mutant.bin"});
      continue;
    }
    ++accepted;
    Tokens read(data->tokens());
    Must(data->ReadTokens(0, absl::MakeSpan(read)));
    Expect(Shard(read, width) == file && std::ranges::max(read) < 1000);
  }
  CHECK((accepted > 10 && accepted < 500));
}

}  // namespace
}  // namespace shard8::testing

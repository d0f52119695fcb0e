// Training on conversations, where only the answers count.

#include <array>
#include <filesystem>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "models/kernels.h"
#include "tests/support/mutate.h"
#include "tests/train/run.h"
#include "tools/train/data/dataset.h"

namespace shard8::testing {
namespace {

using train::Dataset;

template <typename T>
std::string Raw(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// In a conversation, a capital letter is a token that counts. Returns the mask's path.
std::string WriteChat(const TempFolder& folder, const std::string& stem,
                      const std::vector<std::string>& conversations) {
  std::vector<uint16_t> tokens;
  std::vector<int32_t> ends;
  std::string mask;
  for (const std::string& conversation : conversations) {
    for (const char letter : conversation) {
      tokens.push_back(letter);
      mask.push_back(letter < 'a' ? 1 : 0);
    }
    ends.push_back(static_cast<int32_t>(tokens.size()));
  }
  std::vector<int32_t> header = {20240520, 1, ends.back()};
  header.resize(256);
  folder.Write(stem + ".bin", Raw(header) + Raw(tokens));
  header = {20261231, 1, ends.back(), static_cast<int32_t>(ends.size())};
  return folder.Write(stem + ".mask", Raw(header) + Raw(ends) + mask);
}

// As in "abC. -C--": the tokens with dots for padding, and the targets with dashes for none.
std::string RowOf(const Dataset& data, int64_t sequence) {
  std::array<uint32_t, 4> tokens = {}, targets = {};
  Must(data.ReadSequence(sequence, tokens.data(), targets.data()));
  std::string row;
  for (const uint32_t token : tokens) row += token == 0 ? '.' : static_cast<char>(token);
  row += ' ';
  for (const uint32_t token : targets) {
    row += token == models::kNoTarget ? '-' : static_cast<char>(token);
  }
  return row;
}

TEST_CASE("Conversations match transformers at any microbatch size and rank count") {
  train::Options options = FineTuningOptions("qwen2", "chat");
  std::tie(options.microbatch_size, options.ranks) =
      GENERATE(std::pair(2, 1), std::pair(1, 4), std::pair(3, 2), std::pair(2, 2));
  if (options.microbatch_size == 2 && options.ranks == 2) options.pipeline_ranks = 2;
  CAPTURE(options.microbatch_size, options.ranks);
  const Run run(options);
  ExpectSameCurve(run.Lines(), FixtureSteps("qwen2", "chat"), 1e-4, 1e-4);
  ExpectSaid(run, {"in 23 conversations, of which 6 are cut to fit --seq_len"});
}

TEST_CASE("Steps with nothing to count change nothing, and do not end a run") {
  const TempFolder plain, gappy;
  const std::string first = "abCDeF", second = "ghijKL";
  WriteChat(plain, "0", {first, second});
  std::vector<std::string> conversations(15, "question");
  conversations[1] = first;
  conversations[13] = second;
  WriteChat(gappy, "0", conversations);

  train::Options options = FixtureOptions("qwen2");
  options.precision = GENERATE("fp32", "fp8");
  options.fp8_recipe = "current";  // A history would have the amaxes of the empty steps.
  options.seq_len = 8;
  options.global_batch = 1;
  options.data = options.val_data = plain.path();
  options.steps = 2;
  const std::vector<nlohmann::json> expected = CurveOf(Run(options));
  options.data = gappy.path();
  options.steps = 15;
  const Run run(options);
  const std::vector<nlohmann::json> lines = CurveOf(run);
  CHECK(lines[13]["loss"] == expected[1]["loss"]);
  CHECK(lines[14]["val_loss"] == expected[1]["val_loss"]);
  CHECK((lines[1]["counted_tokens"] == 3 && lines[2]["counted_tokens"] == 0));
  CHECK((lines[2]["loss"] == 0 && lines[2]["grad_norm"] == 0 && lines[2]["skipped"] == false));
  ExpectSaid(run, {"no token counts"});
}

TEST_CASE("A resumed run goes on at the same conversation, also with another --seq_len", "[cpu]") {
  const TempFolder out;
  train::Options options = FineTuningOptions("qwen2", "chat");
  options.seq_len = 64;
  options.steps = 3;
  const nlohmann::json expected = Run(options).Lines().back();
  options.out = out.path();
  options.checkpoint_every = options.steps = 2;
  Must(Run(options).status());
  options.resume = true;
  options.steps = 3;
  options.seq_len = 48;
  ExpectSameCurve({Run(options).Lines().back()}, {expected}, 1e-5, 1e-5);
}

TEST_CASE("Each conversation is one row, cut or padded, wherever the shards end", "[cpu]") {
  const TempFolder folder, joined;
  WriteChat(folder, "0", {"abCD", "e"});
  WriteChat(folder, "1", {"fGhIJ", "klmnOP"});
  const Dataset data = Must(Dataset::Read(folder.path(), 4, 128));
  CHECK(RowOf(data, 0) == "abC. -CD-");
  CHECK(RowOf(data, 1) == ".... ----");
  CHECK(RowOf(data, 2) == "fGhI G-IJ");
  CHECK(RowOf(data, 7) == "klmn ---O");
  CHECK((data.sequences() == 4 && data.CountCut() == 1 && Must(data.CountTargets(2)) == 3));
  CHECK(Must(data.Opening()) == std::vector<uint32_t>{'a', 'b'});

  const std::string path = WriteChat(joined, "0", {"abCD", "e", "fGhIJ", "klmnOP"});
  const auto hash = [&] { return Must(Dataset::Read(joined.path(), 2, 128)).Hash(); };
  CHECK(hash() == data.Hash());
  std::string mask = ReadFile(path);
  mask.back() = 0;
  joined.Write("0.mask", mask);
  CHECK(hash() != data.Hash());
  WriteChat(joined, "0", {"abCDe", "fGhIJ", "klmnOP"});
  CHECK(hash() != data.Hash());
}

TEST_CASE("Masks that are damaged, missing or useless are refused by name", "[cpu]") {
  const TempFolder folder;
  const std::string good = ReadFile(WriteChat(folder, "a", {"abCD", "efG"}));
  const auto status = [&](int64_t seq_len = 4) {
    return Dataset::Read(folder.path(), seq_len, 128).status();
  };
  ExpectError(status(1), {"reaches an answer within --seq_len=1"});
  const auto refused = [&](size_t at, char byte, std::string_view reason) {
    folder.Write("a.mask", std::string(good).replace(at, 1, 1, byte));
    ExpectError(status(), {"a.mask", reason});
  };
  refused(0, 0, "not a mask");
  refused(4, 2, "unknown version 2");
  refused(8, 9, "is for 9 tokens, but its shard has 7");
  refused(12, 3, "does not fit its header");
  refused(16, 7, "do not rise");
  refused(20, 8, "do not rise");
  refused(good.size() - 1, 2, "neither 0 nor 1");
  for (int round = 0; round < 300; ++round) {
    std::filesystem::remove(folder.path() / "a.mask");
    folder.Write("a.mask", Mutate(good, round));
    const absl::StatusOr<Dataset> data = Dataset::Read(folder.path(), 4, 128);
    if (!data.ok()) ExpectError(data.status(), {folder.path().string()});
    for (int64_t row = 0; data.ok() && row < data->sequences(); ++row) RowOf(*data, row);
  }
  folder.Write("a.mask", good);
  std::filesystem::remove(WriteChat(folder, "b", {"aB"}));
  ExpectError(status(), {"a.mask but no", "b.mask"});

  const TempFolder late;
  WriteChat(late, "0", {"abc", "deF"});
  train::Options options = FixtureOptions("qwen2");
  options.val_data = late.path();
  options.eval_sequences = 1;
  ExpectError(Run(options).status(), {"none of the first 1 conversations"});
}

}  // namespace
}  // namespace shard8::testing

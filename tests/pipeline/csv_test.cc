#include "pipeline/csv.h"

#include <sys/stat.h>

#include <algorithm>
#include <random>
#include <string>

#include "absl/strings/ascii.h"
#include "catch2/catch_test_macros.hpp"
#include "pipeline/generators.h"
#include "tests/pipeline/random_schedule.h"
#include "tests/support/expect.h"
#include "tests/support/files.h"

namespace shard8::pipeline {
namespace {

using enum Action::Kind;
using testing::ExpectError;
using testing::Must;

TEST_CASE("Every kind of cell is read and written") {
  const std::string text =
      "12F34,1B2,1I2,1W2\n1SEND_F2,1RECV_F2,1SEND_B2,1RECV_B2\n3UNSHARD,3RESHARD,3REDUCE_GRAD\n";
  const Schedule schedule = {{
      {{kForward, 12, 34}, {kBackward, 1, 2}, {kInputGradients, 1, 2}, {kWeightGradients, 1, 2}},
      {{kSendForward, 1, 2},
       {kReceiveForward, 1, 2},
       {kSendBackward, 1, 2},
       {kReceiveBackward, 1, 2}},
      {{kUnshard, 3}, {kReshard, 3}, {kReduceGradients, 3}},
  }};
  CHECK(Must(ParseCsv(text)) == schedule);
  CHECK(ToCsv(schedule) == text);
}

TEST_CASE("Random schedules survive a round trip, lowered or not") {
  for (int i = 0; i < 30; ++i) {
    std::mt19937 random(i);
    const Schedule schedule = testing::RandomSchedule(random, 1 + i % 4, 4 + i % 9, 1 + i % 12);
    CHECK(Must(ParseCsv(ToCsv(schedule))) == schedule);
    const Schedule lowered = Must(Lower(schedule));
    CHECK(Must(ParseCsv(ToCsv(lowered))) == lowered);
  }
}

TEST_CASE("Files saved from spreadsheets give the same schedule") {
  for (const char* text : {
           "0F0,,(0F1;0B0)OVERLAP_F_B\n,1F0,1B0",
           "\xEF\xBB\xBF\"0F0\",,(0F1;0B0)OVERLAP_F_B\r\n,1F0,1B0\r\n",
           "0F0,,(0F1;0B0)OVERLAP_F_B\r,1F0,1B0\r",
           "0F0;;\"(0F1;0B0)OVERLAP_F_B\"\n;1F0;1B0\n",
           "0F0;(0F1;0B0)OVERLAP_F_B;\n;1F0;1B0\n;;\n",
           "\"0F0\",\"\", \" (0F1;0B0)OVERLAP_F_B\n\" \n\"1F0\",\"1B0\"\n\"\",\"\"\n",
           " 0F0\xC2\xA0,\t, ( 0F1 ; 0B0 ) OVERLAP_F_B \n 1F0 , 1B0 \n \n",
           "0f0,(0f1;0b0)overlap_f_b,,,\n1f0,1b0,,,\n,,,,\n\n\n",
       }) {
    CAPTURE(text);
    CHECK(ToCsv(Must(ParseCsv(text))) == "0F0,0F1,0B0\n1F0,1B0\n");
  }
}

TEST_CASE("Any other cell is an error with its row and column") {
  const std::pair<std::string, const char*> cases[] = {
      {"F0", "not an action"},
      {"7", "not an action"},
      {"-1F0", "not an action"},
      {"1F0.5", "not an action"},
      {"1 0F0", "not an action"},
      {"1F0\t1B0", "not an action"},
      {"\"1F0,1B0\"", "not an action"},
      {"\"1F0\"1", "not an action"},
      {"1X0", "no known kind"},
      {"1F", "needs a microbatch"},
      {"1SEND_B", "needs a microbatch"},
      {"1UNSHARD0", "takes no microbatch"},
      {"1F262144", "too large"},
      {"99999999999999999999F0", "too large"},
      {"\"1F0", "not closed"},
      {"(1F0;1B0", "not an overlap"},
      {"(1F0;1B0)", "not an overlap"},
      {"(1F0)OVERLAP_F_B", "not an overlap"},
      {"(1F0;)OVERLAP_F_B", "not an action"},
      {"(1F0;1B0;1B1)OVERLAP_F_B", "not an action"},
      {"(1F0;1F1)OVERLAP_F_B", "must pair"},
      {"(1F0;1UNSHARD)OVERLAP_F_B", "must pair"},
      {"\x1b[2J", "\"\\x1b[2J\""},
      {std::string(1000, 'x'), "xxx...\""},
  };
  for (const auto& [cell, reason] : cases) {
    CAPTURE(cell);
    ExpectError(ParseCsv("0F0\r\n(1F0;1B0)OVERLAP_F_B,," + cell + ",1B0\n").status(),
                {"row 2, column 3: ", reason});
  }
  ExpectError(ParseCsv("").status(), {"empty"});
  ExpectError(ParseCsv(",,\n\n").status(), {"empty"});
  ExpectError(ParseCsv("\xFF\xFE").status(), {"is not UTF-8 text"});
  ExpectError(ParseCsv(std::string(kMaxStageMicrobatches, '\n') + "0F0").status(), {"many rows"});
}

TEST_CASE("Load generates a named schedule, or reads and validates a file") {
  const testing::TempFolder folder;
  CHECK(Must(LoadSchedule("1f1b", 3, 5)) == Must(Generate("1f1b", 3, 5)));
  CHECK(ToCsv(Must(LoadSchedule(folder.Write("good.csv", "0F0,0B0"), 0, 0))) == "0F0,0B0\n");
  const auto error = [](const std::string& path) { return LoadSchedule(path, 2, 2).status(); };
  ExpectError(error(folder.Write("a.csv", "0F0,0B")), {"a.csv: row 1, column 2"});
  ExpectError(error(folder.Write("b.csv", "0F0,0B0\n\n1F0,1B0")), {"b.csv: rank 1 (row 2)"});
  ExpectError(error("é\x1b\xC2\x9B"), {"é\\x1b\\xc2\\x9b", "neither a file nor one of gpipe"});
  ExpectError(error(""), {"neither a file"});
  ExpectError(error(folder.path()), {"folder"});

  const std::string pipe = folder.path() / "pipe";
  REQUIRE(mkfifo(pipe.c_str(), 0600) == 0);
  ExpectError(error(pipe), {"not a regular file"});
  const std::string huge = folder.Write("huge.csv", "");
  std::filesystem::resize_file(huge, kMaxCsvBytes + 1);
  ExpectError(error(huge), {"huge.csv", "the limit is 33554432"});
}

TEST_CASE("Mutated text is refused in plain words, or is a schedule that can be written again") {
  const std::string original =
      "0UNSHARD,0F0,\"0F1\",,0I0,0W0,0B1,0REDUCE_GRAD\r\n1F0;(1F1;1B0)OVERLAP_F_B;1B1\n";
  const std::string letters = "0129FBIW_,;()\" \r\n";
  int refused = 0;
  int valid = 0;
  for (int i = 0; i < 5000; ++i) {
    std::mt19937 random(i);
    std::string text = original;
    for (int edit = 0; edit <= i % 3; ++edit) {
      const size_t at = random() % text.size();
      text.erase(at, random() % 3);
      const char letter = letters[random() % letters.size()];
      text.insert(at, random() % 2, i % 5 == 0 ? static_cast<char>(random()) : letter);
    }
    CAPTURE(text);
    const absl::StatusOr<Schedule> schedule = ParseCsv(text);
    if (!schedule.ok()) {
      ++refused;
      // A stray byte is the only fault that has no cell.
      if (schedule.status().message() == "the schedule is not UTF-8 text") {
        REQUIRE(std::ranges::any_of(text, [](char byte) { return byte <= 0; }));
        continue;
      }
      ExpectError(schedule.status(), {"row ", ", column "});
      REQUIRE(std::ranges::all_of(schedule.status().message(), absl::ascii_isprint));
      continue;
    }
    REQUIRE(Must(ParseCsv(ToCsv(*schedule))) == *schedule);
    valid += Lower(*schedule).ok();
  }
  CHECK(refused > 1000);
  CHECK(valid > 100);
}

}  // namespace
}  // namespace shard8::pipeline

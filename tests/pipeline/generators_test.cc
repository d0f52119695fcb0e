#include "pipeline/generators.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "pipeline/csv.h"
#include "tests/support/expect.h"
#include "tools/schedule/report.h"

namespace shard8::pipeline {
namespace {

using schedule::Costs;
using schedule::Measure;
using testing::ExpectError;
using testing::Must;

TEST_CASE("Generators give the usual orders") {
  CHECK(ToCsv(Must(Generate("gpipe", 2, 2))) == "0F0,0F1,0B0,0B1\n1F0,1F1,1B0,1B1\n");
  CHECK(ToCsv(Must(Generate("1f1b", 2, 3))) ==
        "0F0,0F1,0B0,0F2,0B1,0B2\n1F0,1B0,1F1,1B1,1F2,1B2\n");
  CHECK(ToCsv(Must(Generate("interleaved", 2, 2))) ==
        "0F0,0F1,2F0,2F1,2B0,2B1,0B0,0B1\n1F0,1F1,3F0,3B0,3F1,3B1,1B0,1B1\n");
  CHECK(ToCsv(Must(Generate("zero_bubble", 2, 2))) ==
        "0F0,0F1,0I0,0W0,0I1,0W1\n1F0,1I0,1F1,1I1,1W0,1W1\n");
  CHECK(ToCsv(Must(Generate("zero_bubble_v", 1, 2))) ==
        "0F0,1F0,1I0,1W0,0F1,0I0,0W0,1F1,1I1,0I1,1W1,0W1\n");
  CHECK(ToCsv(Must(Generate("dualpipe_v", 1, 2))) ==
        "0F0,1F0,0F1,1B0,1F1,0I0,1I1,0I1,0W0,1W1,0W1\n");
}

TEST_CASE("Generators are valid for any counts, and place stages in a round or a V",
          "[unsanitized]") {
  for (const std::string_view name : kScheduleNames) {
    for (int ranks = 1; ranks <= 9; ++ranks) {
      for (int microbatches = 1; microbatches <= 3 * ranks + 2; ++microbatches) {
        CAPTURE(name, ranks, microbatches);
        const bool in_v = name.ends_with("_v");
        Shape expected = {microbatches,
                          std::vector<int>(ranks * (in_v || name == "interleaved" ? 2 : 1))};
        for (int i = 0; i < std::ssize(expected.rank_of_stage); ++i) {
          expected.rank_of_stage[i] = in_v ? std::min(i, 2 * ranks - 1 - i) : i % ranks;
        }
        const Shape shape = Must(Validate(Must(Generate(name, ranks, microbatches))));
        CHECK(shape.microbatches == expected.microbatches);
        CHECK(shape.rank_of_stage == expected.rank_of_stage);
      }
    }
  }
}

TEST_CASE("Generators reach the textbook idle shares and live microbatches") {
  for (int p = 1; p <= 6; ++p) {
    for (int m = 1; m <= 3 * p + 1; ++m) {
      CAPTURE(p, m);
      const auto measure = [&](const char* name) {
        return Must(Measure(Must(pipeline::LoadCheckedSchedule(name, p, m))));
      };
      // The bubble is that of 1F1B divided by `shrink`.
      const auto has_bubble = [&](const Costs& costs, double shrink) {
        return std::abs(costs.idle_share - (p - 1) / (shrink * m + p - 1)) < 1e-12;
      };
      const Costs gpipe = measure("gpipe");
      const Costs one_f_one_b = measure("1f1b");
      const Costs interleaved = measure("interleaved");
      const Costs zero_bubble = measure("zero_bubble");
      CHECK(has_bubble(gpipe, 1));
      CHECK(has_bubble(one_f_one_b, 1));
      if (m >= p) {
        CHECK(has_bubble(interleaved, 2));
        CHECK(has_bubble(zero_bubble, 3));
      }
      for (int rank = 0; rank < p; ++rank) {
        CHECK(gpipe.ranks[rank].peak_live == m);
        CHECK(one_f_one_b.ranks[rank].peak_live == std::min(m, p - rank));
        CHECK(zero_bubble.ranks[rank].peak_live == std::min(m, p));
        if (m % p == 0) {
          CHECK(interleaved.ranks[rank].peak_live == std::min(2 * m, 3 * p - 2 * rank - 1));
        }
        CHECK(one_f_one_b.ranks[rank].peak_gathered == 1);
        CHECK(interleaved.ranks[rank].peak_gathered == 2);
      }
    }
  }
}

// The forms of PyTorch 2.14's ScheduleZBVZeroBubble and ScheduleDualPipeV were measured with
// //tools/schedule, on up to 16 ranks. They have the same peaks, and take max(6m+p-1, 4m+4p-2)
// units of time. Its DualPipeV needs m >= 2p.
TEST_CASE("The V schedules are no longer than PyTorch's, and hold no more microbatches",
          "[unsanitized]") {
  for (const bool paired : {false, true}) {
    for (const int p : {1, 2, 3, 4, 5, 6, 7, 8, 16}) {
      for (int m = 1; m <= 3 * p + 2; ++m) {
        CAPTURE(paired, p, m);
        const Costs costs =
            Must(Measure(Must(LoadCheckedSchedule(paired ? "dualpipe_v" : "zero_bubble_v", p, m))));
        CHECK(costs.length == std::max(6 * m + p - 1, 3 * m + 4 * p - 2));
        for (int rank = 0; rank < p; ++rank) {
          CHECK(costs.ranks[rank].peak_live == std::min({2 * p + paired, 2 * m, m + rank + 1}));
        }
      }
    }
  }
}

TEST_CASE("In its steady state, DualPipeV follows a forward by the other stage's whole backward") {
  constexpr int kRanks = 4, kMicrobatches = 20;
  const Schedule schedule = Must(Generate("dualpipe_v", kRanks, kMicrobatches));
  for (const std::vector<Action>& row : schedule.ranks) {
    int pairs = 0;
    for (size_t i = 1; i < row.size(); ++i) {
      pairs += row[i].kind == Action::Kind::kBackward &&
               row[i - 1].kind == Action::Kind::kForward && row[i].stage != row[i - 1].stage;
    }
    CHECK(pairs >= 2 * (kMicrobatches - 2 * kRanks + 1));
  }
}

TEST_CASE("Written reshards lower the peak of gathered stages") {
  const auto peak = [](const char* csv) {
    return Must(Measure(Must(pipeline::CheckedSchedule::Create(Must(ParseCsv(csv))))))
        .ranks[0]
        .peak_gathered;
  };
  CHECK(peak("0F0,1F0,1B0,0B0") == 2);
  CHECK(peak("0F0,0RESHARD,1UNSHARD,1F0,1B0,0UNSHARD,0B0") == 1);
}

TEST_CASE("Generators refuse unknown names and impossible counts") {
  ExpectError(Generate("1f\x1b", 2, 2).status(), {"1f\\x1b", "gpipe, 1f1b"});
  ExpectError(Generate("gpipe", 0, 2).status(), {"at least 1"});
  ExpectError(Generate("gpipe", 2, -1).status(), {"at least 1"});
  ExpectError(Generate("interleaved", INT_MAX, INT_MAX).status(), {"the limit is 262144"});
  ExpectError(Generate("dualpipe_v", 512, 257).status(), {"1024 stages"});
  ExpectError(Generate("interleaved", 512, 257).status(), {"the limit is 262144"});
}

}  // namespace
}  // namespace shard8::pipeline

#include "pipeline/generators.h"

#include <algorithm>
#include <climits>
#include <cmath>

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
}

TEST_CASE("Generators are valid for any counts, and place stages in a round") {
  for (const std::string_view name : kScheduleNames) {
    for (int ranks = 1; ranks <= 9; ++ranks) {
      for (int microbatches = 1; microbatches <= 3 * ranks + 2; ++microbatches) {
        CAPTURE(name, ranks, microbatches);
        Shape expected = {microbatches, std::vector<int>(ranks * (name == "interleaved" ? 2 : 1))};
        for (int i = 0; i < std::ssize(expected.rank_of_stage); ++i) {
          expected.rank_of_stage[i] = i % ranks;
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
  ExpectError(Generate("interleaved", 512, 257).status(), {"the limit is 262144"});
}

}  // namespace
}  // namespace shard8::pipeline

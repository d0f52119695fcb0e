#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "tests/train/run.h"

namespace shard8::testing {
namespace {

using nlohmann::json;

// Times are rounded to nanoseconds, and a GPU reports them as floats.
constexpr double kSlack = 1;

double EndOf(const json& span) { return span["ts"].get<double>() + span["dur"].get<double>(); }

std::vector<json> Named(const json& trace, int pid, std::string_view name) {
  std::vector<json> found;
  for (const json& event : trace) {
    if (event["pid"] == pid && event["name"] == name) found.push_back(event);
  }
  return found;
}

void ExpectNested(const json& trace) {
  std::map<int, std::vector<json>> tracks;
  for (const json& event : trace) {
    if (event["ph"] == "X") tracks[event["tid"]].push_back(event);
  }
  for (const auto& [track, spans] : tracks) {
    for (const json& a : spans) {
      for (const json& b : spans) {
        const double begin = b["ts"];
        Expect(!(a["ts"] < begin && begin + kSlack < EndOf(a) && EndOf(a) + kSlack < EndOf(b)));
      }
    }
  }
}

TEST_CASE("A trace shows each rank's streams, in the order of cause and effect") {
  const TempFolder folder;
  train::Options options = FixtureOptions("even");
  options.steps = 2;
  options.global_batch = 2 * options.microbatch_size;
  const Run plain(options);
  options.trace = true;
  options.out = folder.path();
  ExpectSameCurve(Run(options).Lines(), plain.Lines(), 0, 0);

  const json trace = json::parse(ReadFile(folder.path() / "trace.json"));
  ExpectNested(trace);
  for (const int rank : {0, 1}) {
    const int pid = rank + 1;
    CHECK(Named(trace, pid, "process_name").at(0)["args"]["name"] ==
          "rank " + std::to_string(rank));
    std::map<std::string, int> tracks;
    for (const json& track : Named(trace, pid, "thread_name")) {
      tracks[track["args"]["name"]] = track["tid"];
    }
    CHECK(tracks.size() == 3);

    const std::vector<json> gathers = Named(trace, pid, "gather layers.0");
    REQUIRE(gathers.size() == 4);
    for (const int step : {0, 1}) {
      const json forward = Named(trace, pid, "forward layers.0").at(step);
      const json backward = Named(trace, pid, "backward layers.0").at(step);
      const json trigger = Named(trace, pid, "trigger layers.0").at(step);
      const json reduce = Named(trace, pid, "reduce layers.0").at(step);
      CHECK(gathers[2 * step]["tid"] == tracks.at("gathers"));
      CHECK(forward["tid"] == tracks.at("compute"));
      CHECK(reduce["tid"] == tracks.at("reductions"));
      CHECK(backward["args"]["microbatch"] == rank);
      CHECK(EndOf(gathers[2 * step]) <= forward["ts"].get<double>() + kSlack);
      CHECK(EndOf(forward) <= backward["ts"].get<double>() + kSlack);
      CHECK(backward["ts"] < trigger["ts"]);
      CHECK(trigger["ts"] <= EndOf(backward) + kSlack);
      CHECK(trigger["ts"] <= reduce["ts"].get<double>() + kSlack);
    }
    std::vector<int64_t> bytes;
    for (const json& count : Named(trace, pid, "gathered bytes")) {
      bytes.push_back(count["args"]["value"]);
    }
    CHECK(std::ranges::max(bytes) > 0);
    CHECK(bytes.back() == 0);
  }
}

}  // namespace
}  // namespace shard8::testing

#include "tools/schedule/report.h"

#include <algorithm>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeline/timeline.h"

namespace shard8::schedule {
namespace {

using pipeline::Action;
using pipeline::TimedAction;
using enum Action::Kind;

// Ranks times units of time. A deep pipeline's picture grows with the square of its ranks.
constexpr int64_t kMaxCellsDrawn = 100'000;

std::string Padded(std::string text, int width, char fill = ' ') {
  text.resize(width, fill);
  return text;
}

std::string Draw(const std::vector<TimedAction>& timeline, int ranks, int width) {
  const int length = timeline.back().end;
  if (int64_t{ranks} * length > kMaxCellsDrawn) {
    return absl::StrCat("The timeline has more than ", kMaxCellsDrawn,
                        " cells and is not drawn.\n");
  }
  int cell = std::ssize(absl::StrCat(length - 1)) + 1;
  for (const TimedAction& timed : timeline) {
    cell = std::max<int>(cell, std::ssize(Name(timed.action)) + 1);
  }
  std::vector<std::string> lines(ranks + 1);  // The times, then the ranks.
  for (int time = 0; time < length; ++time) {
    lines[0] += Padded(absl::StrCat(time), cell);
    for (int rank = 0; rank < ranks; ++rank) lines[rank + 1] += Padded(".", cell);
  }
  for (const TimedAction& timed : timeline) {
    const int letters = (timed.end - timed.start) * cell - 1;
    const char fill = timed.action.kind == kBackward ? '=' : ' ';
    lines[timed.rank + 1].replace(timed.start * cell, letters,
                                  Padded(Name(timed.action), letters, fill));
  }

  const int margin = std::ssize(absl::StrCat("rank ", ranks - 1)) + 2;
  const int per_line = std::max(1, (width - margin) / cell);
  std::string picture;
  for (int time = 0; time < length; time += per_line) {
    for (int line = 0; line <= ranks; ++line) {
      picture += Padded(line == 0 ? "time" : absl::StrCat("rank ", line - 1), margin);
      picture += lines[line].substr(time * cell, per_line * cell);
      absl::StripTrailingAsciiWhitespace(&picture);
      picture += '\n';
    }
    picture += '\n';
  }
  return picture +
         "A cell is stage, kind and microbatch, and a dot is idle time.\n"
         "F: forward, B: backward, I: input gradients, W: weight gradients.\n";
}

}  // namespace

absl::StatusOr<Costs> Measure(const pipeline::CheckedSchedule& schedule) {
  const pipeline::Shape& shape = schedule.shape();
  ABSL_ASSIGN_OR_RETURN(const auto timeline, Simulate(schedule.written(), shape));
  const pipeline::Schedule& lowered = schedule.lowered();
  Costs costs = {.length = timeline.back().end};
  for (const std::vector<Action>& actions : lowered.ranks) {
    Costs::Rank& rank = costs.ranks.emplace_back();
    int live = 0;
    int gathered = 0;
    for (const Action& action : actions) {
      live += action.kind == kForward;
      live -= action.kind == kBackward || action.kind == kWeightGradients;
      gathered += (action.kind == kUnshard) - (action.kind == kReshard);
      rank.peak_live = std::max(rank.peak_live, live);
      rank.peak_gathered = std::max(rank.peak_gathered, gathered);
    }
  }
  for (const int rank : shape.rank_of_stage) ++costs.ranks[rank].stages;
  double busy = 0;
  for (const TimedAction& timed : timeline) {
    costs.ranks[timed.rank].busy += timed.end - timed.start;
    busy += timed.end - timed.start;
  }
  costs.idle_share = 1 - busy / costs.length / costs.ranks.size();
  return costs;
}

absl::StatusOr<std::string> Report(const pipeline::CheckedSchedule& schedule,
                                   const ReportOptions& options) {
  const pipeline::Shape& shape = schedule.shape();
  ABSL_ASSIGN_OR_RETURN(const auto timeline, Simulate(schedule.written(), shape));
  ABSL_ASSIGN_OR_RETURN(const Costs costs, Measure(schedule));
  const int ranks = std::ssize(costs.ranks);
  std::string report = absl::StrFormat(
      "Valid schedule. Ranks: %d, stages: %d, microbatches: %d.\n\n%s\n"
      "Idle share: %.1f%% of %d units of time (F=1, I=1, W=1, B=2, communication=0).\n\n"
      "rank  stages    idle  peak live microbatches  peak gathered units\n",
      ranks, shape.rank_of_stage.size(), shape.microbatches, Draw(timeline, ranks, options.width),
      100 * costs.idle_share, costs.length);
  for (int i = 0; i < ranks; ++i) {
    const Costs::Rank& rank = costs.ranks[i];
    absl::StrAppendFormat(&report, "%4d  %6d  %5.1f%%  %22d  %19d\n", i, rank.stages,
                          100.0 * (costs.length - rank.busy) / costs.length, rank.peak_live,
                          int64_t{rank.peak_gathered} * options.units_per_stage);
  }
  if (std::ssize(shape.rank_of_stage) > ranks) {
    report += "\nA microbatch counts once for each stage that holds its activations.\n";
  }
  return report;
}

}  // namespace shard8::schedule

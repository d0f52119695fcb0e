#include "tools/plan/verdict.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "io/json.h"
#include "tools/plan/changes.h"

namespace shard8::plan {
namespace {

using train::SizeText;

// Of those with one number of ranks.
constexpr size_t kMostAlternatives = 3;

absl::StatusOr<Candidate> PlanWith(train::Options options, absl::Span<const Change> changes,
                                   bool on_mpi) {
  Candidate candidate;
  for (const Change& change : changes) {
    change.apply(options);
    candidate.flags.insert(candidate.flags.end(), change.flags.begin(), change.flags.end());
  }
  ABSL_ASSIGN_OR_RETURN(candidate.plan, train::PlanRun(options, on_mpi));
  candidate.needed_bytes = NeededBytes(options, candidate.plan) + ReservedBytes(options);
  return candidate;
}

// How far up each ladder to go, where 0 leaves its flag alone.
struct Combination {
  bool Includes(const Combination& other) const {
    return std::ranges::equal(rungs, other.rungs, std::greater_equal());
  }

  std::vector<size_t> rungs;
  int cost = 0;
};

// Every one, the least costly first.
std::vector<Combination> CombinationsOf(absl::Span<const Ladder> ladders) {
  std::vector<Combination> all(1);
  for (const Ladder& ladder : ladders) {
    for (const Combination& start : std::exchange(all, {})) {
      for (size_t rung = 0; rung <= ladder.size(); ++rung) {
        all.push_back(start);
        all.back().rungs.push_back(rung);
        all.back().cost += rung == 0 ? 0 : ladder[rung - 1].cost;
      }
    }
  }
  std::ranges::stable_sort(all, {}, &Combination::cost);
  return all;
}

class Search {
 public:
  Search(const train::Options& options, int64_t device_bytes, bool on_mpi)
      : options_(options), device_bytes_(device_bytes), on_mpi_(on_mpi) {}

  // The cheapest changes at the fewest ranks where any fit, and then more ranks with no other
  // change.
  std::vector<Candidate> Run() const {
    std::vector<Candidate> found;
    // Ranks that are threads share their host's memory, so more of them have less each.
    const int most = options_.device == "cpu" && !on_mpi_ ? options_.ranks : train::kMaxRanks;
    for (int ranks = options_.ranks; ranks <= most; ranks *= 2) {
      std::vector<Change> start;
      if (ranks != options_.ranks) start.push_back(WithRanks(ranks));
      const absl::StatusOr<Candidate> plain = PlanWith(options_, start, on_mpi_);
      if (!plain.ok()) continue;
      if (plain->needed_bytes <= device_bytes_) {
        found.push_back(*plain);
        break;
      }
      if (found.empty()) found = Cheapest(start, plain->needed_bytes);
    }
    return found;
  }

 private:
  std::optional<Candidate> Within(int64_t bytes, absl::Span<const Change> changes) const {
    absl::StatusOr<Candidate> candidate = PlanWith(options_, changes, on_mpi_);
    if (!candidate.ok() || candidate->needed_bytes > bytes) return std::nullopt;
    return *std::move(candidate);
  }

  // For a run that needs `needed_bytes` with the changes of `start`.
  std::vector<Candidate> Cheapest(const std::vector<Change>& start, int64_t needed_bytes) const {
    std::vector<Ladder> ladders = LaddersFor(options_);
    for (Ladder& ladder : ladders) {
      std::erase_if(ladder, [&](const Change& change) {
        std::vector<Change> changes = start;
        changes.push_back(change);
        return !Within(needed_bytes - 1, changes).has_value();
      });
    }
    const auto try_out = [&](const Combination& combination) {
      std::vector<Change> changes = start;
      for (size_t i = 0; i < ladders.size(); ++i) {
        if (combination.rungs[i] > 0) changes.push_back(ladders[i][combination.rungs[i] - 1]);
      }
      return Within(device_bytes_, changes);
    };
    const std::vector<Combination> combinations = CombinationsOf(ladders);
    if (!try_out(combinations.back()).has_value()) return {};
    std::vector<Candidate> found;
    std::vector<Combination> fitting;
    for (const Combination& combination : combinations) {
      if (std::ranges::any_of(fitting, std::bind_front(&Combination::Includes, &combination))) {
        continue;
      }
      std::optional<Candidate> candidate = try_out(combination);
      if (!candidate.has_value()) continue;
      found.push_back(*std::move(candidate));
      fitting.push_back(combination);
      if (found.size() == kMostAlternatives) break;
    }
    return found;
  }

  const train::Options& options_;
  const int64_t device_bytes_;
  const bool on_mpi_;
};

}  // namespace

absl::StatusOr<Verdict> Judge(const train::Options& options, int64_t device_bytes, bool on_mpi) {
  Verdict verdict = {options.device != "cpu", device_bytes, ReservedBytes(options)};
  ABSL_ASSIGN_OR_RETURN(verdict.given, PlanWith(options, {}, on_mpi));
  if (!verdict.fits()) verdict.alternatives = Search(options, device_bytes, on_mpi).Run();
  return verdict;
}

absl::StatusOr<int64_t> ParseSize(std::string_view text) {
  constexpr auto kUnits = std::to_array<std::pair<std::string_view, double>>(
      {{"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}, {"MB", 1e6}, {"GB", 1e9}, {"TB", 1e12}});
  const std::string_view size = absl::StripAsciiWhitespace(text);
  for (const auto& [unit, bytes] : kUnits) {
    double number = 0;
    if (absl::EndsWithIgnoreCase(size, unit) &&
        absl::SimpleAtod(size.substr(0, size.size() - unit.size()), &number) &&
        number * bytes >= 1 && number * bytes <= 0x1p60) {
      return static_cast<int64_t>(number * bytes);
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--device_memory must be a positive number of MiB, GiB, TiB, MB, GB or TB, as "
                   "in 80GiB, and at most 2^60 bytes; it is ",
                   io::Quoted(text)));
}

std::string AsText(const Verdict& verdict) {
  std::string text =
      absl::StrFormat("%s%s: a rank needs %s of %s, %s.\n", AsTable(verdict.given.plan),
                      verdict.fits() ? "It fits" : "It does not fit",
                      SizeText(verdict.given.needed_bytes), SizeText(verdict.device_bytes),
                      verdict.on_gpu ? absl::StrCat("allowing ", SizeText(verdict.reserved_bytes),
                                                    " of the GPU for CUDA and NCCL")
                                     : "counting its host memory, since it is a CPU");
  if (verdict.fits()) return text;
  if (verdict.alternatives.empty()) {
    return text +
           "No combination of the flags that save memory fits. It needs more memory, a smaller "
           "--seq_len or a smaller model.\n";
  }
  text += "Each of these changes fits, the least costly first:\n";
  for (const Candidate& candidate : verdict.alternatives) {
    const int64_t host = verdict.on_gpu ? candidate.plan.host_memory_bytes() : 0;
    absl::StrAppendFormat(
        &text, "  %10s  %s%s\n", SizeText(candidate.needed_bytes),
        absl::StrJoin(candidate.flags, " "),
        host == 0 ? "" : absl::StrCat("  (and ", SizeText(host), " of host memory)"));
    if (const std::string& note = candidate.plan.note; !note.empty()) {
      absl::StrAppendFormat(&text, "%14sNote: %s\n", "", note);
    }
  }
  return text;
}

nlohmann::ordered_json AsJson(const Verdict& verdict) {
  nlohmann::ordered_json json = AsJson(verdict.given.plan);
  json["fits"] = verdict.fits();
  json["device_memory_bytes"] = verdict.device_bytes;
  json["reserved_bytes"] = verdict.reserved_bytes;
  json["needed_bytes"] = verdict.given.needed_bytes;
  json["alternatives"] = nlohmann::ordered_json::array();
  for (const Candidate& candidate : verdict.alternatives) {
    json["alternatives"].push_back({{"flags", candidate.flags},
                                    {"needed_bytes", candidate.needed_bytes},
                                    {"host_memory_bytes", candidate.plan.host_memory_bytes()}});
    if (!candidate.plan.note.empty()) json["alternatives"].back()["note"] = candidate.plan.note;
  }
  return json;
}

}  // namespace shard8::plan

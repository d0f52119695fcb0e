#include "pipeline/schedule.h"

#include <algorithm>
#include <climits>
#include <functional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "pipeline/csv.h"
#include "pipeline/generators.h"
#include "tests/pipeline/random_schedule.h"
#include "tests/support/expect.h"

namespace shard8::pipeline {
namespace {

using enum Action::Kind;
using Actions = std::vector<Action>;
using testing::Expect;
using testing::ExpectError;
using testing::Must;

bool Computes(const Action& action) { return action.kind <= kWeightGradients; }
bool Sends(const Action& a) { return a.kind == kSendForward || a.kind == kSendBackward; }
bool Receives(const Action& a) { return a.kind == kReceiveForward || a.kind == kReceiveBackward; }

Schedule ComputeOnly(Schedule schedule) {
  for (Actions& actions : schedule.ranks) std::erase_if(actions, std::not_fn(Computes));
  return schedule;
}

// Whether a rank that has done `past` holds the data that `action` needs.
bool HasInput(const Action& action, const Actions& past, int stages) {
  const auto did = [&](Action::Kind kind, int offset = 0) {
    return std::ranges::count(past, Action{kind, action.stage + offset, action.microbatch}) > 0;
  };
  switch (action.kind) {
    case kForward:
      return action.stage == 0 || did(kReceiveForward) || did(kForward, -1);
    case kBackward:
    case kInputGradients:
      return did(kForward) && (action.stage == stages - 1 || did(kReceiveBackward) ||
                               did(kBackward, 1) || did(kInputGradients, 1));
    case kWeightGradients:
      return did(kInputGradients);
    case kSendForward:
      return did(kForward);
    case kSendBackward:
      return did(kBackward) || did(kInputGradients);
    default:
      return true;
  }
}

// Runs the lists as written, one action at a time, with a send and its receive waiting for each
// other. If all ranks finish, the order in which this ran them is a global one.
bool FinishesUnbuffered(const Schedule& schedule, int stages) {
  const int ranks = std::ssize(schedule.ranks);
  Schedule past = {std::vector<Actions>(ranks)};
  const auto next = [&](int rank) {
    const size_t done = past.ranks[rank].size();
    return done < schedule.ranks[rank].size() ? &schedule.ranks[rank][done] : nullptr;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int rank = 0; rank < ranks; ++rank) {
      const Action* action = next(rank);
      if (!action || Receives(*action) || !HasInput(*action, past.ranks[rank], stages)) continue;
      if (Sends(*action)) {
        const Action receive =
            action->kind == kSendForward
                ? Action{kReceiveForward, action->stage + 1, action->microbatch}
                : Action{kReceiveBackward, action->stage - 1, action->microbatch};
        int peer = 0;
        while (peer < ranks && !(next(peer) && *next(peer) == receive)) ++peer;
        if (peer == ranks) continue;
        past.ranks[peer].push_back(receive);
      }
      past.ranks[rank].push_back(*action);
      moved = true;
    }
  }
  return past == schedule;
}

void ExpectGatheredAndReducedOnce(const Actions& actions, int stage) {
  bool gathered = false;
  int paused = 0;
  int reductions = 0;
  for (const Action& action : actions) {
    if (action.stage != stage) continue;
    if (Computes(action)) Expect(gathered && reductions == 0);
    if (action.kind == kUnshard) Expect(!std::exchange(gathered, true));
    if (action.kind == kReshard) Expect(std::exchange(gathered, false) && paused == 0);
    paused += (action.kind == kInputGradients) - (action.kind == kWeightGradients);
    reductions += action.kind == kReduceGradients;
  }
  Expect(!gathered && reductions == 1);
}

void ExpectLoweringKeepsItsContract(const Schedule& schedule) {
  const std::vector<int> rank_of_stage = Must(Validate(schedule)).rank_of_stage;
  const Schedule lowered = Must(Lower(schedule));
  REQUIRE(ComputeOnly(lowered) == ComputeOnly(schedule));
  REQUIRE(Must(Lower(lowered)) == lowered);
  REQUIRE(FinishesUnbuffered(lowered, rank_of_stage.size()));
  for (int stage = 0; stage < std::ssize(rank_of_stage); ++stage) {
    ExpectGatheredAndReducedOnce(lowered.ranks[rank_of_stage[stage]], stage);
  }
  for (const Actions& actions : lowered.ranks) {
    for (size_t i = 0; i < actions.size(); ++i) {
      if (!Sends(actions[i])) continue;
      const Action& producer = actions.at(i - 1);
      Expect(Computes(producer) && producer.stage == actions[i].stage &&
             producer.microbatch == actions[i].microbatch);
    }
  }
}

Schedule Random(std::mt19937& random) {
  const int ranks = 1 + random() % 4;
  const int stages = ranks + random() % 5;
  return testing::RandomSchedule(random, ranks, stages, 1 + random() % 5);
}

std::string Lowered(const char* csv) { return ToCsv(Must(Lower(Must(ParseCsv(csv))))); }

TEST_CASE("Lowering keeps its contract on random and generated schedules") {
  for (int seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    ExpectLoweringKeepsItsContract(Random(random));
  }
  for (const auto name : kScheduleNames) ExpectLoweringKeepsItsContract(Must(Generate(name, 4, 9)));
}

TEST_CASE("PyTorch's deferred receives deadlock as written, and not once lowered") {
  const Schedule written = Must(ReadCsv("tests/pipeline/deferred_receives.csv"));
  CHECK_FALSE(FinishesUnbuffered(written, Must(Validate(written)).rank_of_stage.size()));
  ExpectLoweringKeepsItsContract(written);
}

TEST_CASE("A receive is posted before the compute that it can overlap") {
  CHECK(Lowered("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1") ==
        "0UNSHARD,0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1,0REDUCE_GRAD,0RESHARD\n"
        "1UNSHARD,1RECV_F0,1RECV_F1,1F0,1B0,1SEND_B0,1F1,1B1,1SEND_B1,1REDUCE_GRAD,1RESHARD\n");
}

TEST_CASE("A stage is gathered one compute action ahead, and written sharding stays") {
  CHECK(Lowered("0F0,1F0,2F0,2B0,1B0,0B0") ==
        "0UNSHARD,1UNSHARD,0F0,2UNSHARD,1F0,2F0,2B0,2REDUCE_GRAD,2RESHARD,"
        "1B0,1REDUCE_GRAD,1RESHARD,0B0,0REDUCE_GRAD,0RESHARD\n");
  CHECK(Lowered("0F0,0RESHARD,0UNSHARD,0I0,0RESHARD,0UNSHARD,0W0,0RESHARD,0REDUCE_GRAD") ==
        "0UNSHARD,0F0,0RESHARD,0UNSHARD,0I0,0W0,0RESHARD,0REDUCE_GRAD\n");
}

TEST_CASE("Errors name the rank, the action and the cause") {
  const std::pair<const char*, const char*> cases[] = {
      {"0F0,0B0\n\n1F0,1B0", "rank 1 (row 2) has no actions"},
      {"0F0\n0B0", "rank 1 (row 2): 0B0 puts stage 0 on two ranks, since rank 0 (row 1) has 0F0"},
      {"0F0,0B0\n2F0,2B0", "2F0 needs stage 1, which is missing"},
      {"0F0,0B0\n1F0,1B70",
       "0F1 is missing; every stage runs every microbatch, up to that of 1B70"},
      {"0F0,0B0\n1F0", "rank 1 (row 2): 1B0 is missing"},
      {"0F0,0I0", "0W0 is missing"},
      {"0F0,0W0", "0I0 is missing"},
      {"0F0,0B0,0W0", "write either it, or 0I0 and 0W0"},
      {"0F0,0F0,0B0", "0F0 is repeated"},
      {"0B0,0F0", "0B0 comes before 0F0"},
      {"0F0,0W0,0I0", "0W0 comes before 0I0"},
      {"0F0,0SEND_F0,0B0\n1RECV_F0,1F0,1B0", "0RECV_B0 is missing, though 0SEND_F0"},
      {"0RECV_F0,0F0,0B0", "0RECV_F0 has no partner"},
      {"0F0,0SEND_F0,1F0,1B0,0B0", "0SEND_F0 has no partner"},
      {"0F0,0RESHARD,0B0", "0B0 comes after 0RESHARD"},
      {"0F0,0UNSHARD,0B0", "0UNSHARD comes after 0F0"},
      {"0UNSHARD,0UNSHARD,0F0,0B0", "0UNSHARD comes after 0UNSHARD"},
      {"0RESHARD,0UNSHARD,0F0,0B0", "0RESHARD comes first"},
      {"0F0,0B0,0RESHARD,0RESHARD", "0RESHARD is repeated"},
      {"0F0,0I0,0REDUCE_GRAD,0W0", "0REDUCE_GRAD comes before 0W0"},
      {"0F0,0B0,0REDUCE_GRAD,0REDUCE_GRAD", "0REDUCE_GRAD is repeated"},
      {"1000F0,0F1000", "0F1000 makes 1001 stages times 1001 microbatches"},
      {"1F0,0F0,1B0,0B0", "rank 0 (row 1) waits at 1F0 for 0F0, which rank 0 runs after 1F0"},
      {"0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n2F0,2F1,2I0,2W0,2B1",
       "deadlock: rank 1 (row 2) waits at 1B0 for 2I0, which rank 2 runs after 2F1; "
       "rank 2 (row 3) waits at 2F1 for 1F1, which rank 1 runs after 1B0; move"},
  };
  for (const auto& [csv, message] : cases) {
    CAPTURE(csv);
    ExpectError(Lower(Must(ParseCsv(csv))).status(), {message});
  }
  const auto error = [](Action action) { return Validate({{Actions{action}}}).status(); };
  ExpectError(Validate({}).status(), {"no ranks"});
  ExpectError(error({kForward, -1, 0}), {"negative"});
  ExpectError(error({kForward, INT_MAX, INT_MAX}), {"the limit"});
  ExpectError(error({kUnshard, 0, 1}), {"takes no microbatch"});
  ExpectError(error({static_cast<Action::Kind>(99)}), {"no known kind"});
}

TEST_CASE("Dropping, repeating, renumbering or moving an action to another rank is refused") {
  for (int seed = 0; seed < 600; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Schedule schedule = Must(Lower(Random(random)));
    const size_t rank = random() % schedule.ranks.size();
    Actions& actions = schedule.ranks[rank];
    auto at = actions.begin() + random() % actions.size();
    // These may be left out, so take another.
    while (at->kind >= kUnshard) at = actions.begin() + random() % actions.size();
    const Action action = *at;
    switch (seed % 4) {
      case 0:
        actions.erase(at);
        break;
      case 1:
        actions.insert(actions.begin() + random() % actions.size(), action);
        break;
      case 2:
        ++at->microbatch;
        break;
      default:
        actions.erase(at);
        schedule.ranks.resize(std::max(schedule.ranks.size(), rank + 2));
        schedule.ranks[rank + 1].push_back(action);
    }
    REQUIRE_FALSE(Validate(schedule).ok());
  }
}

TEST_CASE("A reordered schedule is valid exactly if its actions can all run") {
  int refused = 0;
  for (int seed = 0; seed < 400; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Schedule schedule = ComputeOnly(Random(random));
    const int stages = std::ssize(Must(Validate(schedule)).rank_of_stage);
    Actions& actions = schedule.ranks[random() % schedule.ranks.size()];
    const size_t at = random() % actions.size();
    std::swap(actions[at], actions[std::min<size_t>(at + 1 + random() % 3, actions.size() - 1)]);

    Actions done;  // By any rank, as if data moved freely.
    Schedule left = schedule;
    for (bool moved = true; std::exchange(moved, false);) {
      for (Actions& list : left.ranks) {
        for (; !list.empty() && HasInput(list[0], done, stages); moved = true) {
          done.push_back(list[0]);
          list.erase(list.begin());
        }
      }
    }
    const bool finishes = std::ranges::all_of(left.ranks, &Actions::empty);
    REQUIRE(Validate(schedule).ok() == finishes);
    refused += !finishes;
  }
  CHECK(refused > 50);
  CHECK(refused < 350);
}

}  // namespace
}  // namespace shard8::pipeline

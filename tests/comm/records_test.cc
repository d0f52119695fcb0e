// How ranks find out what the others did, on every back end.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "comm/communicator.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

using comm::ReduceOp;

absl::Status Sum(Rank& rank, comm::Communicator& group, View data, comm::Label label) {
  return rank.Complete(group.AllReduceInPlace(rank.stream(), data, ReduceOp::kSum, label));
}

TEST_CASE("A text of any length reaches all ranks") {
  OnRanks(GENERATE(1, 3), [](Rank& rank) {
    const comm::Rank root(rank.size() - 1);
    for (const std::string& text :
         {std::string("a\0b", 3), std::string(), std::string(9001, 'x')}) {
      const bool sends = rank.ranks().rank() == root;
      Expect(Must(rank.ranks().BroadcastText(sends ? text : "other", root)) == text);
    }
    ExpectError(rank.ranks().BroadcastText("", comm::Rank(3)).status(), {"no rank 3"});
  });
}

TEST_CASE("All ranks learn the first fact on which two of them differ") {
  OnRanks(3, [](Rank& rank) {
    const bool odd = rank.index() == 2;
    comm::Communicator& ranks = rank.ranks();
    ExpectError(ranks.CheckAgreement({{"a", "1"}, {"b", odd ? "3" : "2"}, {"c", odd ? "5" : "4"}}),
                {"ranks disagree on b: rank 0 has 2, but rank 2 has 3"});
    std::vector<comm::Fact> facts = {{"a", "1"}};
    Must(ranks.CheckAgreement(facts));
    if (odd) facts.push_back({"extra", "7"});
    ExpectError(ranks.CheckAgreement(facts), {"extra: rank 0 has none, but rank 2 has 7"});
  });
}

TEST_CASE("Checking names both sides of a difference before any data moves") {
  const int difference = GENERATE(0, 1, 2, 3);
  OnRanks(3,
          [&](Rank& rank) {
            const auto reversed = Must(rank.ranks().Split(0, -rank.index(), "reversed"));
            const int own = rank.index() == 0 ? difference : -1;
            const View data = rank.Put(Floats(own == 0 ? 3 : 2, 1));
            Must(Sum(rank, *reversed, rank.Put({1}), "alike"));
            absl::Status status;
            if (own == 1) {
              status = rank.Complete(reversed->Broadcast(rank.stream(), data, comm::Rank(0), "A"));
            } else {
              status = own == 2 ? reversed->Split(0).status()
                                : Sum(rank, *reversed, data, own == 3 ? "B" : "A");
            }
            const std::vector<std::string_view> others = {"all-reduce (sum) of 3 fp32", "broadcast",
                                                          "split",
                                                          "all-reduce (sum) of 2 fp32 for \"B\""};
            ExpectError(status, {"operation 1 of group \"world.0/reversed 0\"",
                                 "rank 2 issued all-reduce (sum) of 2 fp32 for \"A\"",
                                 absl::StrCat("rank 0 issued ", others[difference])});
            ExpectEqual(rank.Get(data), Floats(data.count, 1));
          },
          {.timeout = kLongTimeout, .check_collectives = true});
}

TEST_CASE("Hashes are equal while ranks are in step, whatever their microbatches and transfers") {
  OnRanks(3, [](Rank& rank) {
    comm::Communicator& ranks = rank.ranks();
    const View data = rank.Put({1});
    const uint64_t before = ranks.hash();
    Must(Sum(rank, ranks, data, {"A", rank.index()}));
    if (rank.index() == 0) Must(rank.Complete(ranks.Send(rank.stream(), data, comm::Rank(1))));
    if (rank.index() == 1) Must(rank.Complete(ranks.Receive(rank.stream(), data, comm::Rank(0))));
    Expect(ranks.hash() != before);
    Must(ranks.CheckAgreement({{"the hash", absl::StrCat(ranks.hash())}}));
    Must(ranks.FindMismatch());
  });
}

TEST_CASE("The ring holds the latest operations of all related groups, and shows the stuck one",
          "[deadline]") {
  OnRanks(2,
          [](Rank& rank) {
            comm::Communicator& ranks = rank.ranks();
            const auto pair = Must(ranks.Split(4, 0, "pair"));
            const View data = rank.Put({1, 2});
            Must(Sum(rank, ranks, data, "fine"));
            Must(ranks.BroadcastText("", comm::Rank(1), "a note"));
            if (rank.index() == 1) return rank.AwaitFailure();
            // NCCL waits for the peer in this call already, and the others only later.
            const absl::StatusOr<comm::Future> first =
                pair->AllReduceInPlace(rank.stream(), data, ReduceOp::kMax, {"lonely", 7});
            Expect(!rank.Complete(ranks.Send(rank.stream(), rank.Put({1}), comm::Rank(1))).ok());

            std::string seen;
            for (const comm::Operation& operation : pair->RecentOperations()) {
              absl::StrAppend(&seen, operation.complete ? "\n+ " : "\n- ", operation.Describe());
            }
            Expect(seen == R"(
+ operation 0 of group "world", split
+ operation 1 of group "world", all-reduce (sum) of 2 fp32 for "fine"
+ operation 2 of group "world", text from rank 1 for "a note"
- operation 0 of group "world.0/pair 4", all-reduce (max) of 2 fp32 for "lonely", microbatch 7
- transfer 0 of group "world", send to rank 1 of 1 fp32)");
          },
          {.timeout = back_end::ShortTimeout()});
}

TEST_CASE("The ring does not grow") {
  OnRanks(1, [](Rank& rank) {
    const View data = rank.Put({1});
    const auto all_complete = [&] {
      return std::ranges::all_of(rank.ranks().RecentOperations(), &comm::Operation::complete);
    };
    for (int i = 0; i < 1100; ++i) Must(Sum(rank, rank.ranks(), data, ""));
    Await(all_complete);  // NCCL's are noted by another thread.
    Must(Sum(rank, rank.ranks(), data, ""));
    const std::vector<comm::Operation> recent = rank.ranks().RecentOperations();
    Expect(recent.size() == 1024 && recent.back().sequence == 1100);
  });
}

}  // namespace
}  // namespace shard8::testing

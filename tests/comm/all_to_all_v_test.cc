// The all-to-all with a size for each peer, on every back end.

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "comm/communicator.h"
#include "device/split_mix.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

using Counts = std::vector<int64_t>;

constexpr int64_t kMostInPiece = 3000;
constexpr float kUntouched = 200;

// What `from` sends `to`. Round 0 has nothing at all, and later ones empty, short and long pieces.
Floats PieceInRound(int round, int from, int to) {
  const uint64_t random = SplitMix(SplitMix(round, from), to);
  const uint64_t most = random % 3 == 1 ? 9 : kMostInPiece;
  Floats piece(round == 0 || random % 3 == 0 ? 0 : 1 + (random >> 8) % most);
  for (size_t i = 0; i < piece.size(); ++i) {
    piece[i] = static_cast<float>(SplitMix(random, i) % 128);
  }
  return piece;
}

// One rank's side of a round, worked out serially.
struct RoundOfPieces {
  RoundOfPieces(int round, const Rank& rank) {
    for (int peer = 0; peer < rank.size(); ++peer) {
      const Floats out = PieceInRound(round, rank.index(), peer);
      const Floats in = PieceInRound(round, peer, rank.index());
      send_counts.push_back(std::ssize(out));
      receive_counts.push_back(std::ssize(in));
      sent.insert(sent.end(), out.begin(), out.end());
      received.insert(received.end(), in.begin(), in.end());
    }
  }

  Counts send_counts, receive_counts;
  Floats sent, received;
};

// Whether ranks meet in shared memory or over MPI, and not on NCCL.
bool IsThreadsOrMpi() { return back_end::ComparesCalls(2) || back_end::IsMpi(); }

TEST_CASE("An all-to-all-v of random counts fills the front of a buffer, and allocates nothing") {
  const int ranks = GENERATE(1, 2, 4);
  const bool checks = GENERATE(false, true);
  const auto body = [](Rank& rank) {
    comm::Communicator& group = rank.ranks();
    const int64_t capacity = kMostInPiece * rank.size();
    int64_t bytes_sent = 0;
    int calls = 0;
    for (const DType dtype : {DType::kU8, DType::kBF16, DType::kF32}) {
      const View out = rank.New(dtype, capacity), in = rank.New(dtype, capacity);
      for (int round = 0; round < 6; ++round) {
        RoundOfPieces own(calls++, rank);
        rank.Set(out.First(std::ssize(own.sent)), own.sent);
        rank.Set(in, Floats(capacity, kUntouched));
        const int64_t allocations = rank.device().memory_stats().allocations;
        comm::Future future = Must(group.AllToAllV(rank.stream(), out, Counts(own.send_counts), in,
                                                   Counts(own.receive_counts)));
        Must(future.Wait(rank.stream()));
        Expect(calls == 1 || rank.device().memory_stats().allocations == allocations);
        ExpectEqual(rank.Get(future.result()), own.received);
        own.received.resize(capacity, kUntouched);
        ExpectEqual(rank.Get(in), own.received);
        bytes_sent += (std::ssize(own.sent) - own.send_counts[rank.index()]) * SizeOf(dtype);
      }
    }
    Expect(group.traffic().all_to_alls == calls && group.traffic().bytes_sent == bytes_sent);
  };
  OnRanks(ranks, body, {.timeout = kLongTimeout, .check_collectives = checks});
}

TEST_CASE("All-to-all-vs in flight end in any order") {
  OnRanks(3, [](Rank& rank) {
    constexpr int kRounds = 5;
    std::vector<comm::Future> futures;
    futures.reserve(kRounds);
    for (int round = 0; round < kRounds; ++round) {
      const RoundOfPieces own(round, rank);
      futures.push_back(Must(rank.ranks().AllToAllV(
          rank.stream(), rank.Put(own.sent), own.send_counts,
          rank.New(DType::kF32, std::ssize(own.received)), own.receive_counts)));
    }
    for (int i = 0; i < kRounds; ++i) {
      const int round = (2 * i + rank.index()) % kRounds;
      Must(futures[round].Wait(rank.stream()));
      ExpectEqual(rank.Get(futures[round].result()), RoundOfPieces(round, rank).received);
    }
  });
}

TEST_CASE("Ranks of an all-to-all-v are in step though their counts differ and views are null") {
  const auto body = [](Rank& rank) {
    comm::Communicator& ranks = rank.ranks();
    const bool sends = rank.index() == 0, receives = rank.index() == 2;
    const View data = rank.Put({sends ? 3.0F : 0.0F, 4}, DType::kBF16);
    const uint64_t before = ranks.hash();
    Must(rank.Complete(ranks.AllToAllV(rank.stream(), sends ? data : View{}, {0, 0, sends ? 2 : 0},
                                       receives ? data : View{}, {receives ? 2 : 0, 0, 0},
                                       "tokens")));
    ExpectEqual(rank.Get(data), {sends || receives ? 3.0F : 0.0F, 4});
    const comm::Operation last = ranks.RecentOperations().back();
    Expect(last.Describe() == R"(operation 0 of group "world", all-to-all-v for "tokens")");
    Expect(last.count == (sends ? 2 : 0) && ranks.hash() != before);
    Must(ranks.CheckAgreement({{"the hash", absl::StrCat(ranks.hash())}}));
    Must(ranks.FindMismatch());
  };
  OnRanks(3, body, {.timeout = kLongTimeout, .check_collectives = GENERATE(false, true)});
}

// On NCCL only a small send between processes can be in flight; tests/cuda_sim has that case.
TEST_CASE("An all-to-all-v passes a send or a receive that is in flight") {
  if (!IsThreadsOrMpi()) return;
  const int early = GENERATE(0, 1);
  OnRanks(2, [&](Rank& rank) {
    comm::Communicator& ranks = rank.ranks();
    const View message = rank.Put({rank.index() == 0 ? 7.0F : 0.0F}), in = rank.New(DType::kF32, 2);
    const auto transfer = [&] {
      return Must(rank.index() == 0 ? ranks.Send(rank.stream(), message, comm::Rank(1))
                                    : ranks.Receive(rank.stream(), message, comm::Rank(0)));
    };
    comm::Future future = rank.index() == early ? transfer() : comm::Future();
    Must(rank.Complete(ranks.AllToAllV(rank.stream(), rank.Put({1, 1}), {1, 1}, in, {1, 1})));
    Must(rank.Complete(rank.index() == early ? std::move(future) : transfer()));
    ExpectEqual(rank.Get(in), {1, 1});
    ExpectEqual(rank.Get(message), {7});
  });
}

TEST_CASE("Two ranks that differ on a piece are named, and the piece is not written") {
  struct Case {
    int64_t sent, expected;
    DType dtype;  // The receiver's.
    std::string_view words;
  };
  const Case wrong = GENERATE(Case{3, 2, DType::kBF16, "3 bf16 to rank 0, which expects 2 bf16"},
                              Case{2, 3, DType::kBF16, "2 bf16 to rank 0, which expects 3 bf16"},
                              Case{3, 0, DType::kBF16, "3 bf16 to rank 0, which expects nothing"},
                              Case{0, 3, DType::kBF16, "nothing to rank 0, which expects 3 bf16"},
                              Case{3, 3, DType::kF16, "3 bf16 to rank 0, which expects 3 fp16"});
  const bool checks = GENERATE(true, false);
  if (!checks && !IsThreadsOrMpi()) return;
  const auto body = [&](Rank& rank) {
    comm::Communicator& ranks = rank.ranks();
    const bool sends = rank.index() == 2, receives = rank.index() == 0;
    const View out = sends ? rank.Put({1, 2, 3}, DType::kBF16) : View{};
    const View in = receives ? rank.Put(Floats(3, kUntouched), wrong.dtype) : View{};
    const absl::Status status =
        rank.Complete(ranks.AllToAllV(rank.stream(), out, {sends ? wrong.sent : 0, 0, 0}, in,
                                      {0, 0, receives ? wrong.expected : 0}, "tokens"));
    if (receives) ExpectEqual(rank.Get(in), Floats(3, kUntouched));
    // Under MPI, a rank whose own pieces are right may learn of it only in its next call.
    const absl::Status next =
        rank.Complete(ranks.AllToAllV(rank.stream(), {}, {0, 0, 0}, {}, {0, 0, 0}));
    for (const absl::Status& error : {sends || receives ? status : next, next}) {
      ExpectError(error,
                  {"all-to-all-v for \"tokens\"", "rank 2 of that group sends", wrong.words});
    }
  };
  OnRanks(3, body, {.timeout = kLongTimeout, .check_collectives = checks});
}

TEST_CASE("Bad arguments of an all-to-all-v are refused before anything is sent") {
  OnRanks(2, [](Rank& rank) {
    const View out = rank.Put({1, 1, 3, 4}), in = rank.New(DType::kF32, 4);
    const auto call = [&](View send, const Counts& sent, View receive, const Counts& expected) {
      return rank.Complete(rank.ranks().AllToAllV(rank.stream(), send, sent, receive, expected));
    };
    constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
    ExpectError(call(out, {1}, in, {1, 1}),
                {"all-to-all-v", "one send count for each rank, not 1"});
    ExpectError(call(out, {1, 1}, in, {1, 1, 1}), {"one receive count for each rank, not 3"});
    ExpectError(call(out, {1, -1}, in, {1, 1}), {"send count for rank 1 is -1"});
    ExpectError(call(out, {2, 2}, in.First(3), {2, 2}), {"receive count for rank 1", "0 to 1"});
    ExpectError(call(out, {1, kHuge}, in, {1, 1}), {"send count for rank 1", "4 elements"});
    ExpectError(call({nullptr, DType::kF32, 4}, {1, 1}, in, {1, 1}), {"send view is null"});
    ExpectError(call(out, {1, 1}, in, {2, 2}), {"for itself differ"});
    ExpectError(call(out, {1, 1}, in.Reinterpret(DType::kU32), {1, 1}), {"differ in type"});
    ExpectError(call(out, {1, 1}, out.Slice(1, 2), {1, 1}), {"overlap"});
    Must(call(out, {1, 1}, out.Slice(2, 2), {1, 1}));
    ExpectEqual(rank.Get(out), {1, 1, 1, 1});
    Expect(rank.ranks().traffic().all_to_alls == 1);
  });
}

}  // namespace
}  // namespace shard8::testing

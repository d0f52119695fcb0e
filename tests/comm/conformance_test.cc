// What every communicator back end must do.

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "comm/communicator.h"
#include "tests/support/back_end.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

using comm::ReduceOp;
using Direction = comm::Message::Direction;

// Small whole numbers, whose sums over ranks are exact in every type.
Floats DataOf(int rank, int64_t count) {
  Floats values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = static_cast<float>((i * 7 + int64_t{rank} * 11) % 31);
  }
  return values;
}

Floats Piece(const Floats& whole, int64_t index, int64_t count) {
  return {whole.begin() + index * count, whole.begin() + (index + 1) * count};
}

Floats Reduced(int ranks, int64_t count, ReduceOp op) {
  Floats total(count);
  for (int rank = 0; rank < ranks; ++rank) {
    const Floats values = DataOf(rank, count);
    for (int64_t i = 0; i < count; ++i) {
      total[i] = op == ReduceOp::kSum ? total[i] + values[i] : std::max(total[i], values[i]);
    }
  }
  return total;
}

void ForEachReduction(const std::function<void(DType, ReduceOp, int64_t)>& body) {
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16, DType::kU32, DType::kU64}) {
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMax}) {
      for (const int64_t count : {0, 1, 1031}) body(dtype, op, count);
    }
  }
}

TEST_CASE("All-gather puts each rank's piece in its place, also in place") {
  OnRanks(GENERATE(1, 2, 3), [](Rank& rank) {
    for (const DType dtype : {DType::kU8, DType::kBF16, DType::kF32}) {
      for (const bool in_place : {false, true}) {
        constexpr int64_t kCount = 45;
        const View whole = rank.New(dtype, kCount * rank.size());
        const View piece =
            in_place ? whole.Slice(kCount * rank.index(), kCount) : rank.New(dtype, kCount);
        rank.Set(piece, DataOf(rank.index(), kCount));
        Must(rank.Complete(rank.ranks().AllGather(rank.stream(), piece, whole)));
        for (int peer = 0; peer < rank.size(); ++peer) {
          ExpectEqual(Piece(rank.Get(whole), peer, kCount), DataOf(peer, kCount));
        }
      }
    }
  });
}

TEST_CASE("Reduce-scatter gives each rank its piece of the reduction, also in place") {
  OnRanks(GENERATE(1, 2, 3), [](Rank& rank) {
    ForEachReduction([&](DType dtype, ReduceOp op, int64_t count) {
      const int64_t total = count * rank.size();
      const View whole = rank.Put(DataOf(rank.index(), total), dtype);
      for (const View piece : {rank.New(dtype, count), whole.Slice(count * rank.index(), count)}) {
        Must(rank.Complete(rank.ranks().ReduceScatter(rank.stream(), whole, piece, op)));
        ExpectEqual(rank.Get(piece), Piece(Reduced(rank.size(), total, op), rank.index(), count));
      }
    });
  });
}

TEST_CASE("A dividing reduce-scatter divides each term before it adds, also in place") {
  OnRanks(GENERATE(1, 2, 3), [](Rank& rank) {
    // Two of the first would overflow. 10 / 6 is not 10 times the float nearest to 1 / 6.
    const Floats piece = {3e38F, 10, -6, 0, 12};
    Floats all;
    Floats expected(piece.size());
    for (int peer = 0; peer < rank.size(); ++peer) {
      for (size_t i = 0; i < piece.size(); ++i) {
        all.push_back(piece[(i + peer) % piece.size()]);
        expected[i] += piece[(i + rank.index()) % piece.size()] / 6;
      }
    }
    const int64_t count = std::ssize(piece);
    for (const bool in_place : {false, true}) {
      const View whole = rank.Put(all);
      const View own =
          in_place ? whole.Slice(count * rank.index(), count) : rank.New(DType::kF32, count);
      Must(rank.Complete(rank.ranks().DivideAndReduceScatter(rank.stream(), whole, own, 6)));
      ExpectEqual(rank.Get(own), expected);
    }
    ExpectError(rank.ranks()
                    .DivideAndReduceScatter(rank.stream(), rank.Put(all, DType::kBF16),
                                            rank.New(DType::kBF16, count), 6)
                    .status(),
                {"only fp32"});
  });
}

TEST_CASE("The functional all-reduce leaves its input alone, and the other works in place") {
  OnRanks(GENERATE(1, 2, 3), [](Rank& rank) {
    ForEachReduction([&](DType dtype, ReduceOp op, int64_t count) {
      const View data = rank.Put(DataOf(rank.index(), count), dtype);
      comm::Future future = Must(rank.ranks().AllReduce(rank.stream(), data, op));
      Must(future.Wait(rank.stream()));
      ExpectEqual(rank.Get(future.result()), Reduced(rank.size(), count, op));
      ExpectEqual(rank.Get(data), DataOf(rank.index(), count));
      Must(rank.Complete(rank.ranks().AllReduceInPlace(rank.stream(), data, op)));
      ExpectEqual(rank.Get(data), Reduced(rank.size(), count, op));
    });
  });
}

TEST_CASE("Large all-reduces in flight end in any order, around other operations", "[cpu]") {
  OnRanks(GENERATE(2, 3), [](Rank& rank) {
    // For two MPI ranks: a part of a round, exactly one, and three whose last leaves a rank no
    // piece.
    const std::vector<int64_t> counts = {19001, 131072, 262145};
    std::vector<comm::Future> sums;
    for (const int64_t count : counts) {
      const View data = rank.Put(DataOf(rank.index(), count));
      sums.push_back(Must(rank.ranks().AllReduceInPlace(rank.stream(), data, ReduceOp::kSum)));
    }
    const View one = rank.Put({1});
    comm::Future small = Must(rank.ranks().AllReduceInPlace(rank.stream(), one, ReduceOp::kSum));
    if (rank.index() == 0) Must(small.Wait(rank.stream()));
    for (size_t i = 0; i < counts.size(); ++i) {
      const size_t next = (i + rank.index()) % counts.size();
      Must(sums[next].Wait(rank.stream()));
      ExpectEqual(rank.Get(sums[next].result()),
                  Reduced(rank.size(), counts[next], ReduceOp::kSum));
    }
    Must(small.Wait(rank.stream()));
    ExpectEqual(rank.Get(one), {static_cast<float>(rank.size())});
  });
}

TEST_CASE("A large all-reduce adds in rank order", "[cpu]") {
  OnRanks(3, [](Rank& rank) {
    constexpr int64_t kCount = int64_t{3} * 4096;
    const View data = rank.Put(Floats(kCount, Floats{1e8F, -1e8F, 1}[rank.index()]));
    Must(rank.Complete(rank.ranks().AllReduceInPlace(rank.stream(), data, ReduceOp::kSum)));
    ExpectEqual(rank.Get(data), Floats(kCount, 1));
  });
}

TEST_CASE("Functional results in flight are distinct, and are recycled afterwards") {
  OnRanks(2, [](Rank& rank) {
    const View one = rank.Put({1});
    const View ten = rank.Put({10});
    int64_t allocations = 0;
    for (int round = 0; round < 3; ++round) {
      comm::Future first = Must(rank.ranks().AllReduce(rank.stream(), one, ReduceOp::kSum));
      comm::Future second = Must(rank.ranks().AllReduce(rank.stream(), ten, ReduceOp::kSum));
      Must(second.Wait(rank.stream()));
      Must(first.Wait(rank.stream()));
      ExpectEqual(rank.Get(first.result()), {2});
      ExpectEqual(rank.Get(second.result()), {20});
      if (round == 0) allocations = rank.device().memory_stats().allocations;
    }
    Expect(rank.device().memory_stats().allocations == allocations);
  });
}

TEST_CASE("A MAX of magnitudes as bits keeps NaN from any rank") {
  OnRanks(3, [](Rank& rank) {
    std::vector<uint32_t> bits(3, 0x7F800000);
    bits[rank.index()] = 0x7FC00000;
    const View data = rank.PutRaw(bits, DType::kU32);
    Must(rank.Complete(rank.ranks().AllReduceInPlace(rank.stream(), data, ReduceOp::kMax)));
    Expect(rank.GetRaw<uint32_t>(data) == std::vector<uint32_t>(3, 0x7FC00000));
  });
}

TEST_CASE("Integers are reduced as unsigned") {
  OnRanks(2, [](Rank& rank) {
    const std::vector<uint64_t> top(40, uint64_t{1} << 63 | uint64_t{1} << 31);
    for (const DType dtype : {DType::kU32, DType::kU64}) {
      const View data =
          rank.PutRaw(rank.index() == 0 ? top : std::vector<uint64_t>(40, 1), DType::kU64);
      Must(rank.Complete(
          rank.ranks().AllReduceInPlace(rank.stream(), data.Reinterpret(dtype), ReduceOp::kMax)));
      Expect(rank.GetRaw<uint64_t>(data) == top);
    }
  });
}

TEST_CASE("Broadcast copies from any root, and all-to-all swaps pieces") {
  OnRanks(GENERATE(1, 3), [](Rank& rank) {
    const int64_t total = int64_t{5} * rank.size();
    for (int root = 0; root < rank.size(); ++root) {
      const View data = rank.Put(DataOf(rank.index(), total));
      Must(rank.Complete(rank.ranks().Broadcast(rank.stream(), data, comm::Rank(root))));
      ExpectEqual(rank.Get(data), DataOf(root, total));
    }
    const View out = rank.New(DType::kF32, total);
    Must(rank.Complete(
        rank.ranks().AllToAll(rank.stream(), rank.Put(DataOf(rank.index(), total)), out)));
    for (int peer = 0; peer < rank.size(); ++peer) {
      ExpectEqual(Piece(rank.Get(out), peer, 5), Piece(DataOf(peer, total), rank.index(), 5));
    }
  });
}

TEST_CASE("Transfers arrive in order, and an exchange goes round a ring") {
  OnRanks(3, [](Rank& rank) {
    const View in = rank.New(DType::kF32, 9);
    for (int message = 0; message < 2 && rank.index() != 1; ++message) {
      if (rank.index() == 2) {
        Must(rank.Complete(
            rank.ranks().Send(rank.stream(), rank.Put(DataOf(message, 9)), comm::Rank(0))));
      } else {
        Must(rank.Complete(rank.ranks().Receive(rank.stream(), in, comm::Rank(2))));
        ExpectEqual(rank.Get(in), DataOf(message, 9));
      }
    }
    const int before = (rank.index() + 2) % 3;
    Must(rank.Complete(rank.ranks().Exchange(
        rank.stream(),
        {{Direction::kSend, rank.Put(DataOf(rank.index(), 9)), comm::Rank((rank.index() + 1) % 3)},
         {Direction::kReceive, in, comm::Rank(before)}})));
    ExpectEqual(rank.Get(in), DataOf(before, 9));
  });
}

TEST_CASE("A first exchange works though the peer groups its messages differently") {
  const bool receives_first = GENERATE(true, false);
  OnRanks(2, [&](Rank& rank) {
    const comm::Rank peer(1 - rank.index());
    const View in = rank.New(DType::kF32, 999);
    std::vector<comm::Message> both = {
        {Direction::kSend, rank.Put(DataOf(rank.index(), 999)), peer},
        {Direction::kReceive, in, peer}};
    if (receives_first) std::swap(both[0], both[1]);
    if (rank.index() == 0) {
      Must(rank.Complete(rank.ranks().Exchange(rank.stream(), both)));
    } else {
      for (const auto& one : both) Must(rank.Complete(rank.ranks().Exchange(rank.stream(), {one})));
    }
    ExpectEqual(rank.Get(in), DataOf(peer.value(), 999));
  });
}

TEST_CASE("A future orders any stream, and one that is dropped still completes") {
  OnRanks(2, [](Rank& rank) {
    const View data = rank.Put({1, 2});
    Bench other(rank.device());
    {
      comm::Future future =
          Must(rank.ranks().AllReduceInPlace(rank.stream(), data, ReduceOp::kSum));
      Must(future.Wait(other.stream()));
      ExpectEqual(other.Get(data), {2, 4});
    }
    Must(rank.ranks().AllReduceInPlace(rank.stream(), data, ReduceOp::kSum).status());
    ExpectEqual(rank.Get(data), {4, 8});
  });
}

TEST_CASE("Split groups ranks by color and orders them by key") {
  OnRanks(4, [](Rank& rank) {
    const std::optional<int> color =
        rank.index() == 1 ? std::nullopt : std::optional(rank.index() % 2);
    const auto group = Must(rank.ranks().Split(color, -rank.index()));
    Expect((group == nullptr) == (rank.index() == 1));
    if (group == nullptr) return;
    const View all = rank.New(DType::kF32, group->size());
    Must(rank.Complete(
        group->AllGather(rank.stream(), rank.Put({static_cast<float>(rank.index())}), all)));
    ExpectEqual(rank.Get(all), color == 0 ? Floats{2, 0} : Floats{3});
  });
}

TEST_CASE("Bad arguments are refused before anything is sent") {
  OnRanks(2, [](Rank& rank) {
    comm::Communicator& ranks = rank.ranks();
    Stream& stream = rank.stream();
    const View data = rank.Put({1, 2, 3, 4, 5});
    ExpectError(ranks.AllGather(stream, data.First(2), data).status(), {"one piece for each rank"});
    ExpectError(ranks.AllGather(stream, data.Slice(1, 2), data.First(4)).status(), {"overlap"});
    ExpectError(ranks.AllToAll(stream, data.First(2), data.First(2)).status(), {"overlap"});
    ExpectError(ranks.AllReduce(stream, data.Reinterpret(DType::kE4M3), ReduceOp::kSum).status(),
                {"8-bit"});
    ExpectError(ranks.Broadcast(stream, data, comm::Rank(2)).status(), {"no such rank"});
    ExpectError(ranks.Send(stream, data, ranks.rank()).status(), {"another rank"});
    ExpectError(ranks.Split(-1).status(), {"negative"});
    Must(rank.Complete(ranks.AllReduceInPlace(stream, data, ReduceOp::kSum)));
  });
}

TEST_CASE("A rank that waits in vain gets an error at the deadline, and stays failed",
          "[deadline]") {
  OnRanks(2,
          [&](Rank& rank) {
            if (rank.index() == 1) return rank.AwaitFailure();
            const View data = rank.Put({1});
            const auto reduce = [&] {
              return rank.Complete(
                  rank.ranks().AllReduceInPlace(rank.stream(), data, ReduceOp::kSum, "lonely"));
            };
            const absl::Status status = reduce();
            Expect(absl::IsDeadlineExceeded(status));
            ExpectError(status, {"rank 0", "all-reduce (sum) of 1 fp32 for \"lonely\""});
            Expect(!reduce().ok());
          },
          {.timeout = back_end::ShortTimeout()});
}

// Only NCCL between processes buffers a small send. If the others did, they would hide deadlocks.
TEST_CASE("Two ranks that both send first fail", "[deadline]") {
  OnRanks(2,
          [](Rank& rank) {
            const comm::Rank peer(1 - rank.index());
            Expect(!rank.Complete(rank.ranks().Send(rank.stream(), rank.Put({1}), peer)).ok());
          },
          {.timeout = back_end::ShortTimeout()});
}

TEST_CASE("An abort reaches ranks that wait in a related communicator") {
  OnRanks(3, [&](Rank& rank) {
    const auto group = Must(rank.ranks().Split(0));
    const View data = rank.Put({1});
    // Rank 2 aborts once the others have left the split, which may still fail their sends.
    if (rank.index() == 2) {
      for (const int peer : {0, 1}) {
        Must(rank.Complete(rank.ranks().Receive(rank.stream(), data, comm::Rank(peer))));
      }
      return rank.ranks().Abort(absl::InternalError("the disk is full"));
    }
    rank.Complete(rank.ranks().Send(rank.stream(), data, comm::Rank(2))).IgnoreError();
    ExpectError(rank.Complete(group->AllReduceInPlace(rank.stream(), data, ReduceOp::kSum)),
                {"rank 2 failed: the disk is full"});
  });
}

}  // namespace
}  // namespace shard8::testing

#include "tests/cuda_sim/nccl_connections.h"

#include <map>
#include <set>

#include "tests/cuda_sim/machine.h"

namespace shard8::sim {
namespace {

// NCCL chooses the algorithm by the size, so a later call can be a first one too.
Algorithm AlgorithmOf(const Call& call) {
  return call.kind == Kind::kAllReduce && call.count < 1024 ? Algorithm::kTree : Algorithm::kRing;
}

// By peer.
std::map<int, Directions> MissingDirections(const std::vector<Call>& calls) {
  const Member& member = *calls.front().member;
  std::map<int, Directions> missing;
  const auto need = [&](int peer, bool sends) {
    if (peer == member.rank || member.connected.contains({peer, sends})) return;
    (sends ? missing[peer].send : missing[peer].receive) = true;
  };
  for (const Call& call : calls) {
    if (IsTransfer(call)) need(call.peer, call.kind == Kind::kSend);
    if (call.kind != Kind::kAllToAll || call.count == 0) continue;
    for (int peer = 0; peer < member.clique->size; ++peer) {
      for (const bool sends : {false, true}) need(peer, sends);
    }
  }
  return missing;
}

bool Refuse(Member& member, ncclResult_t error, const char* warning) {
  member.error = error;
  member.warning = warning;
  return true;
}

}  // namespace

std::function<bool()> StartConnecting(const std::vector<Call>& calls) {
  const std::shared_ptr<Member> member = calls.front().member;
  Clique& clique = *member->clique;
  std::set<Algorithm> algorithms;
  for (const Call& call : calls) {
    if (IsTransfer(call) || call.kind == Kind::kAllToAll || call.count == 0) continue;
    algorithms.insert(AlgorithmOf(call));
    clique.users[AlgorithmOf(call)].insert(member->rank);
  }
  const std::map<int, Directions> missing = MissingDirections(calls);
  for (const auto& [peer, directions] : missing) {
    clique.offers[{member->rank, peer}].push_back(directions);
  }
  return [=, &clique] {
    if (clique.size > 1 && machine.peers_hidden) {
      return Refuse(*member, ncclUnhandledCudaError, "Cuda failure 101 'invalid device ordinal'");
    }
    for (const Algorithm algorithm : algorithms) {
      if (std::ssize(clique.users[algorithm]) < clique.size) return false;
    }
    for (const auto& [peer, own] : missing) {
      const size_t round = clique.offers[{member->rank, peer}].size();
      const std::vector<Directions>& answers = clique.offers[{peer, member->rank}];
      if (answers.size() < round) return false;
      if (answers[round - 1].send != own.receive || answers[round - 1].receive != own.send) {
        return Refuse(*member, ncclInternalError, "Message truncated");
      }
      if (own.send) member->connected.emplace(peer, true);
      if (own.receive) member->connected.emplace(peer, false);
    }
    return true;
  };
}

}  // namespace shard8::sim

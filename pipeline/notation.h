// How actions, ranks and a user's text are written in files and errors. Thread-safe.

#ifndef SHARD8_PIPELINE_NOTATION_H_
#define SHARD8_PIPELINE_NOTATION_H_

#include <array>
#include <string>
#include <string_view>

#include "pipeline/schedule.h"

namespace shard8::pipeline {

// In the order of `Action::Kind`, on which the three predicates also rely.
inline constexpr std::array<std::string_view, 11> kKindNames = {
    "F",      "B",      "I",       "W",       "SEND_F",     "RECV_F",
    "SEND_B", "RECV_B", "UNSHARD", "RESHARD", "REDUCE_GRAD"};

constexpr bool IsCompute(Action::Kind kind) { return kind <= Action::Kind::kWeightGradients; }
constexpr bool HasMicrobatch(Action::Kind kind) { return kind < Action::Kind::kUnshard; }
constexpr bool IsTransfer(Action::Kind kind) { return HasMicrobatch(kind) && !IsCompute(kind); }

// "rank 0 (row 1)", since editors and spreadsheets count rows from 1.
std::string RankAndRow(int rank);

// With control characters escaped, so that a terminal shows it as text.
std::string Escaped(std::string_view text);

}  // namespace shard8::pipeline

#endif  // SHARD8_PIPELINE_NOTATION_H_

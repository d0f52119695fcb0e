#include "pipeline/csv.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "device/within.h"
#include "io/input_file.h"
#include "io/json.h"
#include "pipeline/generators.h"
#include "pipeline/notation.h"

namespace shard8::pipeline {
namespace {

using enum Action::Kind;

constexpr size_t kMaxBytesEchoed = 40;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kNoBreakSpace = "\xC2\xA0";

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Escapes all but ASCII, which also shows letters that only look like those of an action.
std::string Quoted(std::string_view cell) {
  return absl::StrCat("\"", absl::CHexEscape(cell.substr(0, kMaxBytesEchoed)),
                      cell.size() > kMaxBytesEchoed ? "...\"" : "\"");
}

std::string_view Trimmed(std::string_view text) {
  do {
    text = absl::StripAsciiWhitespace(text);
  } while (absl::ConsumePrefix(&text, kNoBreakSpace) || absl::ConsumeSuffix(&text, kNoBreakSpace));
  return text;
}

// Removes and returns the longest prefix whose characters all pass.
template <typename Predicate>
std::string_view TakeWhile(std::string_view& text, Predicate passes) {
  const std::string_view taken(text.begin(), std::ranges::find_if_not(text, passes));
  text.remove_prefix(taken.size());
  return taken;
}

absl::StatusOr<Action> ParseAction(std::string_view cell) {
  std::string_view rest = cell;
  const std::string_view stage = TakeWhile(rest, absl::ascii_isdigit);
  const std::string_view word =
      TakeWhile(rest, [](char c) { return absl::ascii_isalpha(c) || c == '_'; });
  const std::string_view microbatch = TakeWhile(rest, absl::ascii_isdigit);
  if (stage.empty() || word.empty() || !rest.empty()) {
    return Invalid(Quoted(cell), " is not an action; write one per cell, as in 2F7 or 0UNSHARD, ",
                   "with commas or semicolons between cells");
  }
  const auto found = std::ranges::find_if(
      kKindNames, [&](std::string_view name) { return absl::EqualsIgnoreCase(name, word); });
  if (found == kKindNames.end()) {
    return Invalid(Quoted(cell), " is of no known kind; use one of ",
                   absl::StrJoin(kKindNames, ", "));
  }
  Action action = {static_cast<Action::Kind>(found - kKindNames.begin())};
  if (HasMicrobatch(action.kind) == microbatch.empty()) {
    return Invalid(Quoted(cell), microbatch.empty() ? " needs a" : " takes no", " microbatch");
  }
  const auto parse = [](std::string_view digits, int& number) {
    return digits.empty() || (absl::SimpleAtoi(digits, &number) && number < kMaxStageMicrobatches);
  };
  if (!parse(stage, action.stage) || !parse(microbatch, action.microbatch)) {
    return Invalid(Quoted(cell), " has too large a number; the limit on stages times microbatches ",
                   "is ", kMaxStageMicrobatches);
  }
  return action;
}

absl::Status ParseOverlap(std::string_view cell, std::vector<Action>& actions) {
  const size_t middle = cell.find(';');
  const size_t end = cell.find(')');
  if (end == cell.npos || middle > end ||
      !absl::EqualsIgnoreCase(Trimmed(cell.substr(end + 1)), "OVERLAP_F_B")) {
    return Invalid(Quoted(cell), " is not an overlap; write it as in (0F7;7B3)OVERLAP_F_B");
  }
  int forwards = 0;
  int backwards = 0;
  for (const auto part : {cell.substr(1, middle - 1), cell.substr(middle + 1, end - middle - 1)}) {
    ABSL_ASSIGN_OR_RETURN(const Action action, ParseAction(Trimmed(part)));
    forwards += action.kind == kForward;
    backwards += action.kind == kBackward || action.kind == kInputGradients;
    actions.push_back(action);
  }
  if (forwards == 1 && backwards == 1) return absl::OkStatus();
  return Invalid(Quoted(cell), " must pair an F with a B or an I");
}

// Removes a cell from `text`, up to its separator, and returns it without quotes and padding.
absl::StatusOr<std::string_view> TakeCell(std::string_view& text) {
  bool in_quotes = false;
  bool in_parentheses = false;  // An overlap's semicolon does not end the cell.
  const std::string_view cell = Trimmed(TakeWhile(text, [&](char c) {
    if (c == '"') in_quotes = !in_quotes;
    if (c == '(' || c == ')') in_parentheses = c == '(';
    return in_quotes || (c == ';' ? in_parentheses : c != ',' && c != '\r' && c != '\n');
  }));
  if (in_quotes) return Invalid(Quoted(cell), " opens a quote that is not closed");
  if (!cell.starts_with('"') || !cell.ends_with('"')) return cell;
  return Trimmed(cell.substr(1, cell.size() - 2));
}

// Removes a cell from `text`, and adds its actions to the list of `rank`.
absl::Status ParseCell(std::string_view& text, int rank, Schedule& schedule) {
  ABSL_ASSIGN_OR_RETURN(const std::string_view cell, TakeCell(text));
  if (cell.empty()) return absl::OkStatus();
  if (rank >= kMaxStageMicrobatches) {
    return Invalid("too many rows; the limit is ", kMaxStageMicrobatches);
  }
  // Only here, so that empty rows at the end are no ranks.
  schedule.ranks.resize(rank + 1);
  if (cell.starts_with('(')) return ParseOverlap(cell, schedule.ranks.back());
  ABSL_ASSIGN_OR_RETURN(const Action action, ParseAction(cell));
  schedule.ranks.back().push_back(action);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Schedule> ParseCsv(std::string_view text) {
  if (std::ssize(text) > kMaxCsvBytes) {
    return Invalid("the schedule has ", text.size(), " bytes; the limit is ", kMaxCsvBytes);
  }
  if (!io::IsUtf8Text(text)) return Invalid("the schedule ", io::kNotUtf8);
  absl::ConsumePrefix(&text, kByteOrderMark);
  Schedule schedule;
  for (int rank = 0, column = 1; !text.empty();) {
    if (const absl::Status status = ParseCell(text, rank, schedule); !status.ok()) {
      return Within(absl::StrCat("row ", rank + 1, ", column ", column), status);
    }
    if (absl::ConsumePrefix(&text, ",") || absl::ConsumePrefix(&text, ";")) {
      ++column;
      continue;
    }
    absl::ConsumePrefix(&text, "\r");
    absl::ConsumePrefix(&text, "\n");
    ++rank;
    column = 1;
  }
  if (schedule.ranks.empty()) return Invalid("row 1, column 1: the schedule is empty");
  return schedule;
}

absl::StatusOr<Schedule> ReadCsv(const std::filesystem::path& path) {
  const absl::StatusOr<std::string> text = io::ReadWholeFile(path, kMaxCsvBytes);
  if (!text.ok()) return absl::Status(text.status().code(), Escaped(text.status().message()));
  absl::StatusOr<Schedule> schedule = ParseCsv(*text);
  if (!schedule.ok()) return Within(Escaped(path.string()), schedule.status());
  return schedule;
}

std::string ToCsv(const Schedule& schedule) {
  std::string text;
  for (const std::vector<Action>& actions : schedule.ranks) {
    text += absl::StrJoin(actions, ",", [](std::string* to, const Action& a) { *to += Name(a); });
    text += '\n';
  }
  return text;
}

absl::StatusOr<Schedule> LoadSchedule(std::string_view name_or_path, int ranks, int microbatches) {
  ABSL_ASSIGN_OR_RETURN(const auto checked, LoadCheckedSchedule(name_or_path, ranks, microbatches));
  return checked.written();
}

absl::StatusOr<CheckedSchedule> LoadCheckedSchedule(std::string_view name_or_path, int ranks,
                                                    int microbatches) {
  const absl::StatusOr<Schedule> schedule = std::ranges::count(kScheduleNames, name_or_path) > 0
                                                ? Generate(name_or_path, ranks, microbatches)
                                                : ReadCsv(name_or_path);
  if (absl::IsNotFound(schedule.status())) {
    return absl::NotFoundError(absl::StrCat("the schedule \"", Escaped(name_or_path),
                                            "\" is neither a file nor one of ",
                                            absl::StrJoin(kScheduleNames, ", ")));
  }
  ABSL_RETURN_IF_ERROR(schedule.status());
  absl::StatusOr<CheckedSchedule> checked = CheckedSchedule::Create(*schedule);
  if (!checked.ok()) return Within(Escaped(name_or_path), checked.status());
  return checked;
}

}  // namespace shard8::pipeline

#include "device/trace.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "nlohmann/json.hpp"

namespace shard8 {
namespace {

// An entry whose times are known, in nanoseconds.
struct Timed {
  char phase = 'X';
  int track = 0;
  Trace::Note note;
  int64_t value = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

std::string Quoted(std::string_view text) {
  using nlohmann::json;
  return json(text).dump(-1, ' ', /*ensure_ascii=*/false, json::error_handler_t::replace);
}

// The format needs the spans of a track to be nested or apart.
void Nest(std::vector<Timed>& events) {
  std::ranges::stable_sort(events, {}, [](const Timed& e) { return std::pair(e.begin, -e.end); });
  std::map<int, std::vector<const Timed*>> open;
  for (Timed& span : events) {
    if (span.phase != 'X') continue;
    std::vector<const Timed*>& around = open[span.track];
    for (; !around.empty() && around.back()->end < span.end; around.pop_back()) {
      span.begin = std::max(span.begin, around.back()->end);
    }
    if (!around.empty()) span.begin = std::max(span.begin, around.back()->begin);
    span.end = std::max(span.begin, span.end);
    around.push_back(&span);
  }
}

// Threads of different processes need different ids.
std::string Head(char phase, int rank, int track, std::string_view name) {
  return absl::StrFormat(R"({"ph":"%c","pid":%d,"tid":%d,"name":%s)", phase, rank + 1,
                         (rank + 1) * 1000 + track, Quoted(name));
}

std::string ToJson(const Timed& event, int rank) {
  std::string text = Head(event.phase, rank, event.track, event.note.name);
  absl::StrAppendFormat(&text, R"(,"ts":%.3f)", static_cast<double>(event.begin) / 1e3);
  if (event.phase == 'C') return absl::StrCat(text, R"(,"args":{"value":)", event.value, "}}");
  if (event.phase == 'X') {
    absl::StrAppendFormat(&text, R"(,"dur":%.3f)",
                          static_cast<double>(event.end - event.begin) / 1e3);
  }
  if (event.note.microbatch.has_value()) {
    absl::StrAppend(&text, R"(,"args":{"microbatch":)", *event.note.microbatch, "}");
  }
  return absl::StrCat(text, R"(,"cat":)", Quoted(event.note.category), "}");
}

}  // namespace

int Trace::TrackOf(const Stream& stream) {
  const auto [track, is_new] = tracks_.emplace(&stream, tracks_.size());
  if (is_new) new_tracks_[track->second] = "compute";
  return track->second;
}

void Trace::NameTrack(const Stream& stream, std::string_view name) {
  new_tracks_[TrackOf(stream)] = name;
}

std::unique_ptr<Event> Trace::Now(Stream& stream) {
  absl::StatusOr<std::unique_ptr<Event>> event = device_.CreateTimedEvent();
  status_.Update(event.ok() ? stream.Record(**event) : event.status());
  return status_.ok() ? *std::move(event) : nullptr;
}

Trace::SpanId Trace::Begin(Stream& stream, Note note) {
  entries_[next_] = {'X', TrackOf(stream), std::move(note), 0, Now(stream)};
  return next_++;
}

void Trace::End(Stream& stream, SpanId span) {
  if (const auto entry = entries_.find(span); entry != entries_.end() && !entry->second.end) {
    entry->second.end = Now(stream);
  }
}

void Trace::Mark(Stream& stream, Note note) {
  entries_[next_++] = {'i', TrackOf(stream), std::move(note), 0, Now(stream)};
}

void Trace::Count(Stream& stream, std::string_view name, int64_t value) {
  entries_[next_++] = {'C', TrackOf(stream), {.name = std::string(name)}, value, Now(stream)};
}

absl::StatusOr<std::string> Trace::TakeJson(int rank) {
  std::vector<std::string> lines;
  if (clock_ == nullptr) {
    ABSL_ASSIGN_OR_RETURN(clock_, device_.CreateStream());
    lines.push_back(absl::StrFormat(R"(%s,"args":{"name":"rank %d"}})",
                                    Head('M', rank, 0, "process_name"), rank));
  }
  for (const auto& [track, name] : std::exchange(new_tracks_, {})) {
    lines.push_back(absl::StrFormat(R"(%s,"args":{"name":%s}})",
                                    Head('M', rank, track, "thread_name"), Quoted(name)));
  }
  // An event whose wall time is known. A new one each time keeps a GPU's clock from drifting.
  const std::unique_ptr<Event> anchor = Now(*clock_);
  ABSL_RETURN_IF_ERROR(status_);
  ABSL_RETURN_IF_ERROR(clock_->Synchronize());
  const absl::Duration now = absl::Now() - start_;
  const auto time_of = [&](const Event& event) {
    const absl::StatusOr<absl::Duration> before = device_.TimeBetween(event, *anchor);
    status_.Update(before.status());
    return absl::ToInt64Nanoseconds(now - before.value_or(now));
  };

  std::vector<Timed> events;
  std::erase_if(entries_, [&](const auto& item) {
    const auto& [phase, track, note, value, begin, end] = item.second;
    if (phase == 'X' && end == nullptr) return false;
    const int64_t time = time_of(*begin);
    events.push_back({phase, track, note, value, time, end == nullptr ? time : time_of(*end)});
    return true;
  });
  ABSL_RETURN_IF_ERROR(status_);
  Nest(events);
  for (const Timed& event : events) lines.push_back(ToJson(event, rank));
  return absl::StrJoin(lines, ",\n");
}

}  // namespace shard8

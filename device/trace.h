#ifndef SHARD8_DEVICE_TRACE_H_
#define SHARD8_DEVICE_TRACE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "device/device.h"

namespace shard8 {

// Not thread-safe. The device must outlive it.
//
// A timeline of one device, with a track for each stream. Things happen when the stream reaches
// them, not when the host queues them. An error in recording is kept for `TakeJson`.
class Trace {
 public:
  struct Note {
    std::string category;
    std::string name;
    std::optional<int> microbatch;
  };
  using SpanId = int64_t;

  // Times are shown from `start`, by the wall clock. Give all ranks the same one.
  Trace(Device& device, absl::Time start) : device_(device), start_(start) {}

  // Names the stream's track, which is otherwise "compute".
  void NameTrack(const Stream& stream, std::string_view name);

  // A span is on the track of the stream that begins it; any stream can end it, once. One that
  // begins within another and outlasts it is shown from that one's end.
  SpanId Begin(Stream& stream, Note note);
  void End(Stream& stream, SpanId span);
  void Mark(Stream& stream, Note note);
  void Count(Stream& stream, std::string_view name, int64_t value);

  // Removes all but the spans that are still open, and returns it as events of the Trace Event
  // format in process `rank`, separated by commas. Perfetto opens such lists in `[` and `]`. It
  // waits for the streams, so call it when none is waiting for a collective.
  absl::StatusOr<std::string> TakeJson(int rank);

 private:
  struct Entry {
    char phase = 'X';
    int track = 0;
    Note note;
    int64_t value = 0;
    std::unique_ptr<Event> begin, end;
  };

  int TrackOf(const Stream& stream);
  std::unique_ptr<Event> Now(Stream& stream);

  Device& device_;
  const absl::Time start_;
  std::unique_ptr<Stream> clock_;
  std::map<const Stream*, int> tracks_;
  std::map<int, std::string> new_tracks_;
  std::map<SpanId, Entry> entries_;
  SpanId next_ = 0;
  absl::Status status_;
};

}  // namespace shard8

#endif  // SHARD8_DEVICE_TRACE_H_

// What each pipeline rank does in a step, as plain data. All functions here are thread-safe.

#ifndef SHARD8_PIPELINE_SCHEDULE_H_
#define SHARD8_PIPELINE_SCHEDULE_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace shard8::pipeline {

// The limit on stages times microbatches. It bounds the time and memory of every function here.
inline constexpr int kMaxStageMicrobatches = 1 << 18;

struct Action {
  enum class Kind : uint8_t {
    kForward,
    kBackward,  // The next two at once.
    kInputGradients,
    kWeightGradients,
    kSendForward,      // The stage's output.
    kReceiveForward,   // Its input.
    kSendBackward,     // The gradient of its input.
    kReceiveBackward,  // The gradient of its output.
    kUnshard,          // These three have no microbatch, and leave it at 0.
    kReshard,
    kReduceGradients,
  };

  Kind kind = Kind::kForward;
  int stage = 0;
  int microbatch = 0;

  friend bool operator==(const Action&, const Action&) = default;
};

// As in a CSV cell: "2F7" or "0UNSHARD".
std::string Name(const Action& action);

struct Schedule {
  std::vector<std::vector<Action>> ranks;  // What each pipeline rank does, in order.

  friend bool operator==(const Schedule&, const Schedule&) = default;
};

// Stages and microbatches count from 0, up to the largest that an action names.
struct Shape {
  int microbatches = 0;
  std::vector<int> rank_of_stage;
};

// Names the first action that is missing, repeated or misordered, or a deadlock. The compute
// actions are F, B, I and W. In a valid schedule:
// - Each stage is on one rank, any one, and each rank has a stage.
// - Each stage runs, for each microbatch, F and later B, or F, later I and later W.
// - All ranks finish, given that F waits for the previous stage's F, and B or I for the next
//   stage's B or I.
// - Sends and receives are absent, or are exactly those between stages on different ranks. Their
//   positions in a rank's list do not matter.
// - A stage's UNSHARD and RESHARD alternate, and it does not compute between a RESHARD and the next
//   UNSHARD. The first UNSHARD and the last RESHARD may be left out.
// - A stage has at most one REDUCE_GRAD, after its last B or W.
absl::StatusOr<Shape> Validate(const Schedule& schedule);

// Validates a schedule, and returns it with all its communication written out. The result is valid,
// keeps each rank's compute order, and is unchanged by lowering it again.
// - Sends and receives are placed afresh, between stages on different ranks only. Every rank's list
//   follows one global order of all transfers and compute actions, so nothing deadlocks even if a
//   rank runs one action at a time and each send and receive blocks until its partner is reached.
// - A send directly follows the action that produces its data. Its receive comes before whatever
//   the other rank would be computing at that moment, so that the two can overlap.
// - Every compute action, and every span from an I to its W, lies between an UNSHARD and a RESHARD
//   of its stage, and every stage ends resharded. Written ones stay, except for a RESHARD inside
//   such a span and the UNSHARD that undoes it. A missing UNSHARD goes one compute action ahead of
//   the stage's first, and a missing RESHARD after the stage's last action.
// - Each stage has one REDUCE_GRAD: where it was written, or else after its last B or W. A written
//   one may come after the stage's last RESHARD.
absl::StatusOr<Schedule> Lower(const Schedule& schedule);

// A schedule with the results of `Validate` and `Lower`, so that its users need not repeat them.
class CheckedSchedule {
 public:
  static absl::StatusOr<CheckedSchedule> Create(const Schedule& schedule);

  const Schedule& written() const { return written_; }
  const Schedule& lowered() const { return lowered_; }
  const Shape& shape() const { return shape_; }

 private:
  explicit CheckedSchedule(Schedule written, Schedule lowered, Shape shape)
      : written_(std::move(written)), lowered_(std::move(lowered)), shape_(std::move(shape)) {}

  Schedule written_, lowered_;
  Shape shape_;
};

}  // namespace shard8::pipeline

#endif  // SHARD8_PIPELINE_SCHEDULE_H_

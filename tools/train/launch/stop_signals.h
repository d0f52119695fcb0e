#ifndef SHARD8_TOOLS_TRAIN_LAUNCH_STOP_SIGNALS_H_
#define SHARD8_TOOLS_TRAIN_LAUNCH_STOP_SIGNALS_H_

namespace shard8::train {

// Thread-safe. For a program's `Options::should_stop`, since signals belong to the whole process.
//
// Whether SIGINT, SIGTERM, SIGUSR1 or SIGHUP has arrived since the first call. Until then they end
// the process as usual, and so does a SIGINT that comes a second or more after the first signal. A
// SIGHUP that was ignored stays so.
bool StopSignalArrived();

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LAUNCH_STOP_SIGNALS_H_

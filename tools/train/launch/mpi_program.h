#ifndef SHARD8_TOOLS_TRAIN_LAUNCH_MPI_PROGRAM_H_
#define SHARD8_TOOLS_TRAIN_LAUNCH_MPI_PROGRAM_H_

namespace shard8::train {

// Loading MPI's libraries takes time and changes the process, so a program can leave that to a twin
// that links them: a file beside it, whose name has "_mpi" added. If the launcher offers MPI and
// this program has none, this replaces the process by that twin. It returns if there is none.
void SwitchToMpiProgram(char** argv);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LAUNCH_MPI_PROGRAM_H_

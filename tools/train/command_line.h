#ifndef SHARD8_TOOLS_TRAIN_COMMAND_LINE_H_
#define SHARD8_TOOLS_TRAIN_COMMAND_LINE_H_

#include <memory>

#include "fp8/recipe.h"

namespace shard8::train {

// The whole training binary, with all its flags, for a `main` to return. A
// `custom_recipe` takes over from `delayed` in every layer that would use it. Call it once, from
// the main thread.
//
// To run under mpirun, link //tools/train:mpi too: into this program, or into a twin beside it
// whose name has "_mpi" added. A failed rank under a launcher, or one that hangs, ends the process
// from here. It handles SIGINT, SIGTERM, SIGUSR1 and SIGHUP.
int Main(int argc, char** argv, std::shared_ptr<const fp8::CustomRecipe> custom_recipe = nullptr);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_COMMAND_LINE_H_

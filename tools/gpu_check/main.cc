#include "tools/gpu_check/command_line.h"

int main(int argc, char** argv) { return shard8::gpu_check::Main(argc, argv, {}); }

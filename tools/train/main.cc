#include "tools/train/command_line.h"

int main(int argc, char** argv) { return shard8::train::Main(argc, argv); }

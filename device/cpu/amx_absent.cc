#include "device/cpu/amx.h"

namespace shard8::cpu {

PairMultiplier FindAmx() { return nullptr; }

}  // namespace shard8::cpu

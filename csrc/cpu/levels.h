// A format of our own, which holds exactly the GGUF types that have no kernel.
//
// In each of those, a run of 16 weights is one scale times integers, of which the type has at most
// 16. A block here is two such runs: their float scales, and then each weight's place among those
// levels. The low four bits of its 16 bytes are the first run's.
#pragma once

#include <cstdint>

namespace pyuqfast::cpu {

// Packs `blocks` times 32 values. Returns false if a run is no multiple of the levels.
bool pack_levels(const float* values, int64_t blocks, const int8_t* levels, uint8_t* packed);

}  // namespace pyuqfast::cpu

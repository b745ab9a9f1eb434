// Single numbers of each dtype, as floats.
#pragma once

#include <cstring>

#include "core/types.h"

namespace pyuqfast::cpu {

PYUQFAST_INLINE float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

PYUQFAST_INLINE float to_float(float x) { return x; }
PYUQFAST_INLINE float to_float(BFloat16 x) { return from_bits(uint32_t{x.bits} << 16); }
PYUQFAST_INLINE float to_float(Float16 x) {
  const uint32_t magnitude = x.bits & 0x7fff, normal = (magnitude << 13) + (112u << 23);
  const float size = magnitude < 0x400
                         ? magnitude * 0x1p-24f
                         : from_bits(magnitude < 0x7c00 ? normal : normal | 0x7f800000);
  return x.bits & 0x8000 ? -size : size;
}

}  // namespace pyuqfast::cpu

// As much of CUDA as the kernels use, on top of the simulator.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __grid_constant__
#define __shared__ static  // blocks run one after another, so this starts with a block's leavings

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {

// Runs `body(closure)` in every thread of a grid. Throws if a thread faults or a block deadlocks.
void launch(dim3 grid, int threads, void (*body)(const void*), const void* closure, size_t size);
void barrier();
uint64_t shuffle_xor(unsigned mask, uint64_t value, int distance);
void check_access(const void* address, size_t size, size_t alignment);

}  // namespace simt

inline void __syncthreads() { simt::barrier(); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = simt::shuffle_xor(mask, bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint4 __ldg(const uint4* address) {
  simt::check_access(address, 16, 16);
  return *address;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((uint64_t{high} << 32 | low) >> (shift & 31));
}

inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline uint16_t __ushort_as_half(uint16_t bits) { return bits; }

inline uint16_t __half_as_ushort(uint16_t bits) { return bits; }

inline uint16_t __float2half_rn(float value) {
  const float magnitude = fabsf(value);
  const int sign = __float_as_uint(value) >> 16 & 0x8000;
  if (!(magnitude < 65520)) return sign | (value == value ? 0x7c00 : 0x7e00);
  const int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
  return sign | (((exponent + 14) << 10) + lrintf(ldexpf(magnitude, 10 - exponent)));
}

inline float __half2float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                          : exponent == 0 ? ldexpf(fraction, -24)
                                          : ldexpf(1024 + fraction, exponent - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

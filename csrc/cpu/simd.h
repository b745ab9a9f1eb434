// A vector of floats, in GCC's and Clang's vector extensions. Intrinsics stand only where the
// compilers' own code for the portable line is slow.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "core/softmax_state.h"
#include "core/types.h"
#include "cpu/scalars.h"

#if PYUQFAST_LANES == 16 && defined(__AVX512F__)
#define PYUQFAST_X86(name) _mm512_##name
#elif PYUQFAST_LANES == 8 && defined(__AVX2__)
#define PYUQFAST_X86(name) _mm256_##name
#endif

#ifdef PYUQFAST_X86
// GCC 12 warns of the deliberately undefined operands in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define PYUQFAST_INLINE_LAMBDA __attribute__((always_inline))

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kLanes = PYUQFAST_LANES;
using Vec = float __attribute__((vector_size(4 * kLanes), may_alias));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes), may_alias));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class V>
PYUQFAST_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Has the compiler hold a value in a register at this point. It can then neither load the value
// again at each use, nor regroup a chain of sums into a tree, for which it lacks registers.
PYUQFAST_INLINE Bits in_register(Bits value) {
#ifdef PYUQFAST_X86
  asm("" : "+v"(value));
#endif
  return value;
}

// Calls `body` with the lesser of `count` and kMost as a constant.
template <int kMost, class Body>
PYUQFAST_INLINE void with_count(int64_t count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

PYUQFAST_INLINE Vec splat(float x) { return x - Vec{}; }

PYUQFAST_INLINE Ints lane_numbers() {
  constexpr int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

// Gives `b` where either is NaN.
PYUQFAST_INLINE Vec max(Vec a, Vec b) {
#ifdef PYUQFAST_X86
  return PYUQFAST_X86(max_ps)(a, b);
#else
  return a > b ? a : b;
#endif
}

// Lanes of `a` and `b` in turn, from lane kFrom on.
template <int kFrom, int... kLane>
PYUQFAST_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Bits{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

template <int kFrom>
PYUQFAST_INLINE Vec zip(Vec a, Vec b) {
  return zip<kFrom>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Lane i takes the value of lane i ^ kDistance.
template <int kDistance, int... kLane>
PYUQFAST_INLINE Vec swapped(Vec v, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(v, Bits{(kLane ^ kDistance)...});
#endif
}

template <int kDistance>
PYUQFAST_INLINE Vec swapped(Vec v) {
  return swapped<kDistance>(v, std::make_integer_sequence<int, kLanes>{});
}

// Every lane gets all the lanes, combined.
template <int kDistance = kLanes / 2, class Combine>
PYUQFAST_INLINE Vec across_lanes(Vec v, Combine combine) {
  v = combine(v, swapped<kDistance>(v));
  if constexpr (kDistance > 1) return across_lanes<kDistance / 2>(v, combine);
  return v;
}

// Lane i gets the lanes of `some[i]`, combined. Those vectors are used up.
template <class Combine>
PYUQFAST_INLINE Vec across_each(Vec* some, Combine combine) {
#pragma GCC unroll 4
  for (int n = kLanes / 2; n > 0; n /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < n; ++i)
      some[i] = combine(zip<0>(some[i], some[i + n]), zip<kLanes / 2>(some[i], some[i + n]));
  }
  return some[0];
}

PYUQFAST_INLINE float sum_of(Vec v) {
  return across_lanes(v, [](Vec a, Vec b) { return a + b; })[0];
}

PYUQFAST_INLINE Vec sums_of(Vec* some) {
  return across_each(some, [](Vec a, Vec b) { return a + b; });
}

PYUQFAST_INLINE float max_of(Vec v) {
  return across_lanes(v, [](Vec a, Vec b) { return max(a, b); })[0];
}

PYUQFAST_INLINE bool any_above(Vec a, Vec b) {
#if defined(PYUQFAST_X86) && PYUQFAST_LANES == 16
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0;
#elif defined(PYUQFAST_X86)
  return _mm256_movemask_ps((Vec)(a > b)) != 0;
#else
  return max_of(a > b ? splat(1) : Vec{}) > 0;
#endif
}

PYUQFAST_INLINE void transpose(Vec (&square)[kLanes]) {
#pragma GCC unroll 4
  for (int n = kLanes; n > 1; n /= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = zip<kLanes / 2>(square[i], square[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

#ifdef PYUQFAST_X86
using HalfRegister = long long __attribute__((vector_size(2 * kLanes)));
#endif

PYUQFAST_INLINE Bits widen(const void* halves) {
#ifdef PYUQFAST_X86
  return (Bits)PYUQFAST_X86(cvtepu16_epi32)(read<HalfRegister>(halves));
#else
  return __builtin_convertvector(read<Halves>(halves), Bits);
#endif
}

PYUQFAST_INLINE Vec load(const float* from) { return read<Vec>(from); }
PYUQFAST_INLINE Vec load(const BFloat16* from) { return (Vec)(widen(from) << 16); }
PYUQFAST_INLINE Vec load(const Float16* from) {
#ifdef PYUQFAST_X86
  return PYUQFAST_X86(cvtph_ps)(read<HalfRegister>(from));
#else
  const Bits half = widen(from), magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits subnormal = (Bits)((Vec)(normal + (1u << 23)) - 0x1p-14f);
  const Bits finite = magnitude < 0x400 ? subnormal : normal;
  return (Vec)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
}

// The nearest bfloat16, in the upper half of each lane.
PYUQFAST_INLINE Bits round_to_bfloat16(Vec v) {
  const Bits bits = (Bits)v;
  return (v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000;
}

PYUQFAST_INLINE void store_halves(void* to, Bits bits) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

PYUQFAST_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }
PYUQFAST_INLINE void store(BFloat16* to, Vec v) {
#if PYUQFAST_LANES == 16 && defined(__AVX512BF16__)  // which takes subnormals for 0
  const auto halves = _mm512_cvtneps_pbh(v);
  std::memcpy(to, &halves, sizeof halves);
#else
  store_halves(to, round_to_bfloat16(v) >> 16);
#endif
}
PYUQFAST_INLINE void store(Float16* to, Vec v) {
  const Bits bits = (Bits)v, magnitude = bits & 0x7fffffff;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) & 0x7ff;  // the addition does the rounding
  const Bits finite = magnitude < (113u << 23) ? subnormal : normal;
  const Bits beyond = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  store_halves(to, (magnitude >= (143u << 23) ? beyond : finite) | (bits >> 16 & 0x8000));
}

// Reads at most `count` elements, `step` apart. The other lanes hold `fill`.
template <class T>
PYUQFAST_INLINE Vec load(const T* from, int64_t count, float fill = 0, int64_t step = 1) {
  if (count >= kLanes && step == 1) return load(from);
  T lanes[kLanes];
  store(lanes, splat(fill));
  for (int64_t i = 0; i < lesser<int64_t>(count, kLanes); ++i) lanes[i] = from[i * step];
  return load(lanes);
}

template <class T>
PYUQFAST_INLINE void store(T* to, Vec v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  T lanes[kLanes];
  store(lanes, v);
  std::memcpy(to, lanes, count * sizeof(T));
}

template <class T>
PYUQFAST_INLINE float scalar(const T* from) {
#ifdef PYUQFAST_X86
  if constexpr (std::is_same_v<T, Float16>) return _cvtsh_ss(read<uint16_t>(from));
#endif
  return to_float(read<T>(from));
}

// 2^x for x <= 0, to a relative 2e-7, or to 8e-5 if `kRough`. Exactly 0 for -inf, and NaN for NaN.
template <bool kRough>
PYUQFAST_INLINE Vec power_of_two(Vec x) {
  const auto polynomial = [](Vec f) __attribute__((always_inline)) {  // minimax on [-0.5, 0.5]
    if (kRough) return ((f * 0.0551716685f + 0.242611125f) * f + 0.693260968f) * f + 0.999928057f;
    const Vec high = (f * 0.00132647291f + 0.00967151264f) * f + 0.0555073374f;
    return ((high * f + 0.240222421f) * f + 0.693146978f) * f + 1;
  };
#if PYUQFAST_LANES == 16 && defined(__AVX512DQ__)
  const Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  // Masked, since a subnormal result is slow on some processors.
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-126), _CMP_NLT_UQ), polynomial(f),
                                x - f);
#else
  constexpr float kRound = 0x1.8p23f + 127;  // see Exp::split
  x = max(splat(-127), x);
  const Vec rounded = x + kRound;
  return polynomial(x - (rounded - kRound)) * (Vec)((Bits)rounded << 23);
#endif
}

// exp(d / temperature) for d <= 0. Exactly 0 for -inf, and NaN for NaN.
class Exp {
 public:
  PYUQFAST_INLINE explicit Exp(double inverse_temperature)
      : scale_(splat(static_cast<float>(inverse_temperature * kLog2E))), floor_(-127.f / scale_) {}

  // To a relative 2e-7, and exactly 1 at 0. Both polynomials are minimax for 2^f on [-0.5, 0.5].
  PYUQFAST_INLINE Vec operator()(Vec d) const {
    const auto [argument, f, power] = split(d);
    const Vec high = (f * 0.00132647291f + 0.00967151264f) * f + 0.0555073374f;
    return (((high * f + 0.240222421f) * f + 0.693146978f) * f + 1) * power;
  }

  struct Parts {
    Vec argument, fraction, power;
  };

  // kFactor * mantissa(fraction) * power is the result to a relative 3e-6, with three
  // multiplications fewer. A sum applies the constant once.
  static constexpr float kFactor = 0.00957010191f;
  static PYUQFAST_INLINE Vec mantissa(Vec f) {
    return (((f + 5.84297439f) * f + 25.1039593f) * f + 72.4257507f) * f + 104.492018f;
  }

  // The clamped d, then f and 2^n such that the result is 2^(n + f).
  PYUQFAST_INLINE Parts split(Vec d) const {
    // Adding this rounds to an integer and leaves it, with float's bias, in the low bits.
    constexpr float kRound = 0x1.8p23f + 127;
    d = max(floor_, d);
    const Vec rounded = d * scale_ + kRound;
    return {d, d * scale_ - (rounded - kRound), (Vec)((Bits)rounded << 23)};
  }

 private:
  Vec scale_, floor_;
};

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

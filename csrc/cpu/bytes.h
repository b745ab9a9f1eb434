// Vectors of bytes: a look-up in a table, and the dot product of the four bytes in each lane.
#pragma once

#include "cpu/simd.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace pyuqfast::cpu::PYUQFAST_ISA {

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using SignedBytes = int8_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using SignedShorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Register = long long __attribute__((vector_size(4 * kLanes)));

PYUQFAST_INLINE Vec floats(Ints x) { return __builtin_convertvector(x, Vec); }
PYUQFAST_INLINE Vec floats(Bits x) { return floats((Ints)x); }

// Stores the low byte of each lane.
PYUQFAST_INLINE void store_low_bytes(void* to, Bits lanes) {
#if defined(PYUQFAST_X86) && PYUQFAST_LANES == 16
  const __m128i bytes = _mm512_cvtepi32_epi8((Register)lanes);
#elif defined(PYUQFAST_X86)
  const Register in_each_half = _mm256_shuffle_epi8((Register)lanes, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(in_each_half),
                                           _mm256_extracti128_si256(in_each_half, 1));
#else
  using LowBytes = uint8_t __attribute__((vector_size(kLanes)));
  const LowBytes bytes = __builtin_convertvector(lanes, LowBytes);
#endif
  std::memcpy(to, &bytes, kLanes);
}

// Each byte is replaced by the table's entry at that place, which must be below 16.
PYUQFAST_INLINE Bytes look_up(const int8_t (&table)[16], Bytes places) {
#if defined(PYUQFAST_X86) && PYUQFAST_LANES == 16
  return (Bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (Register)places);
#elif defined(PYUQFAST_X86)
  return (Bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)),
                                    (Register)places);
#elif defined(__aarch64__)
  return (Bytes)vqtbl1q_u8(read<uint8x16_t>(table), (uint8x16_t)places);
#else
  for (int i = 0; i < 4 * kLanes; ++i) places[i] = table[places[i] & 15];
  return places;
#endif
}

// A whole number below 2^15, in two forms. x86 can multiply by the second as it widens a sum.
struct Multiple {
  float number;
  uint32_t in_each_half;
};

constexpr Multiple kOnce = {1, 0x10001};

// A `ByteDot<kCentre>` sums (code - kCentre) * value, over unsigned codes and signed values of at
// most 127 in size. A sum goes through `start`, `add` for each four codes, and `finish`,
// which multiplies it.
//
// The centre is taken off in advance: `start` is given the sum of the values that will follow, as
// `ByteDot<0>` adds them up with codes of 1.

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)

template <int kCentre>
struct ByteDot {
#ifdef __ARM_FEATURE_DOTPROD
  // Arm's product takes signed codes, so those of eight bits are centred as they come.
  static constexpr bool kCentresCodes = kCentre == 128;
#else
  static constexpr bool kCentresCodes = false;
#endif

  static PYUQFAST_INLINE Bits start(Bits sum_of_values) {
    return kCentresCodes ? Bits{} : -sum_of_values * kCentre;
  }

  static PYUQFAST_INLINE Bits add(Bits sum, Bits codes, Bits values) {
#ifdef __ARM_FEATURE_DOTPROD
    const Bits signed_codes = kCentresCodes ? codes ^ 0x80808080 : codes;
    return (Bits)vdotq_s32((int32x4_t)sum, (int8x16_t)signed_codes, (int8x16_t)values);
#elif defined(__AVX512VNNI__)
    return (Bits)_mm512_dpbusd_epi32((Register)sum, (Register)codes, (Register)values);
#else
    return (Bits)_mm256_dpbusd_avx_epi32((Register)sum, (Register)codes, (Register)values);
#endif
  }

  static PYUQFAST_INLINE Vec finish(Bits sum, const Multiple& by) {
    return floats(sum) * by.number;
  }
};

#else

// Each 16 bits get the sum of two products. x86 saturates that sum, so no code may be above 128.
PYUQFAST_INLINE Shorts pair_products(Bits codes, Bits values) {
#ifdef PYUQFAST_X86
  return (Shorts)PYUQFAST_X86(maddubs_epi16)((Register)codes, (Register)values);
#else
  const Shorts even_values = (Shorts)((SignedShorts)((Shorts)values << 8) >> 8);
  const Shorts odd_values = (Shorts)((SignedShorts)values >> 8);
  return ((Shorts)codes & 255) * even_values + ((Shorts)codes >> 8) * odd_values;
#endif
}

// Adds the two signed halves of each lane, and multiplies that.
PYUQFAST_INLINE Bits sum_of_halves(Shorts halves, const Multiple& by) {
#ifdef PYUQFAST_X86
  return (Bits)PYUQFAST_X86(madd_epi16)((Register)halves, (Register)(Bits{} + by.in_each_half));
#else
  const Ints sums = ((Ints)((Bits)halves << 16) >> 16) + ((Ints)halves >> 16);
  return (Bits)sums * (by.in_each_half >> 16);
#endif
}

// Codes of up to six bits are summed in 16 bits, which halves the multiplications. Such a sum may
// wrap around on its way, but it ends in range: 32 codes of five bits, or 16 codes of six, put at
// most 16 * 16 * 127 in each half.
template <int kCentre>
struct ByteDot {
  static PYUQFAST_INLINE Bits start(Bits sum_of_values) {
    return (Bits)(-(Shorts)sum_of_values * uint16_t{kCentre});
  }

  static PYUQFAST_INLINE Bits add(Bits sum, Bits codes, Bits values) {
    return in_register((Bits)((Shorts)sum + pair_products(codes, values)));
  }

  static PYUQFAST_INLINE Vec finish(Bits sum, const Multiple& by) {
    return floats(sum_of_halves((Shorts)sum, by));
  }
};

// Codes of eight bits would saturate. So they are centred, and give their signs to the values.
template <>
struct ByteDot<128> {
  static PYUQFAST_INLINE Bits start(Bits) { return Bits{}; }

  static PYUQFAST_INLINE Bits add(Bits sum, Bits codes, Bits values) {
    const SignedBytes centred = (SignedBytes)(codes ^ 0x80808080);
#if defined(PYUQFAST_X86) && PYUQFAST_LANES == 8
    const Bits sizes = (Bits)_mm256_abs_epi8((Register)centred);
    const Bits turned = (Bits)_mm256_sign_epi8((Register)values, (Register)centred);
#else
    const Bits sizes = (Bits)(centred < 0 ? -(Bytes)centred : (Bytes)centred);
    const Bits turned = (Bits)(centred < 0 ? -(Bytes)values : (Bytes)values);
#endif
    return in_register(sum + sum_of_halves(pair_products(sizes, turned), kOnce));
  }

  static PYUQFAST_INLINE Vec finish(Bits sum, const Multiple& by) {
    return floats(sum) * by.number;
  }
};

#endif

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

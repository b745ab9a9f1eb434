// Expands quantised weights, a few rows at a time, into the words that the products take.
//
// A format is a function that reads one block. It hands over 32 values at a time, as a function
// from a place among them to the vector that starts there.
#pragma once

#include "cpu/elementwise.h"
#include "cpu/product.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

// A byte in each lane, with its sign if `Byte` has one.
template <class Byte = uint8_t>
PYUQFAST_INLINE Ints bytes(const void* from) {
#ifdef PYUQFAST_X86
  __m128i some = {};
  std::memcpy(&some, from, kLanes);
  return (Ints)(std::is_signed_v<Byte> ? PYUQFAST_X86(cvtepi8_epi32)(some)
                                       : PYUQFAST_X86(cvtepu8_epi32)(some));
#else
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = static_cast<const Byte*>(from)[i];
  return lanes;
#endif
}

PYUQFAST_INLINE Vec floats(Ints x) { return __builtin_convertvector(x, Vec); }
PYUQFAST_INLINE float half(const uint8_t* from) {
  return scalar(reinterpret_cast<const Float16*>(from));
}

constexpr float kCounting[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
constexpr float kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                  1,    13,   25,  38,  53,  69,  89,  113};

// scale * levels[the low four bits of `codes`] + offset
PYUQFAST_INLINE Vec level(const float (&levels)[16], Ints codes, float scale, float offset) {
#if defined(PYUQFAST_X86) && PYUQFAST_LANES == 16
  return _mm512_permutexvar_ps((__m512i)codes, load(levels) * scale + offset);
#else
  Vec picked = floats(codes & 15);
  if (&levels != &kCounting) {
#ifdef PYUQFAST_X86
    picked = _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(levels), (__m256i)codes),
                              _mm256_permutevar8x32_ps(load(levels + 8), (__m256i)codes),
                              (Vec)(codes << 28));
#else
    for (int i = 0; i < kLanes; ++i) picked[i] = levels[codes[i] & 15];
#endif
  }
  return picked * scale + offset;
#endif
}

// Of 32 codes in 16 bytes, the first half are in the low four bits.
PYUQFAST_INLINE Ints nibbles(const uint8_t* codes, int i) {
  return bytes(codes + i % 16) >> i / 16 * 4;
}

// With a fifth bit each, from a word.
PYUQFAST_INLINE Vec five_bits(const uint8_t* fifths, const uint8_t* codes, int i) {
  const Ints bit = (Ints{} + 1) << (__builtin_convertvector(load(kCounting), Ints) + i);
  const Vec low = level(kCounting, nibbles(codes, i), 1, 0);
  return (bit & read<int32_t>(fifths)) != 0 ? low + 16 : low;
}

// Sixteen factors: Q6_K's scales, or the eight scales and eight offsets of Q4_K and Q5_K.
template <Format kFormat>
PYUQFAST_INLINE void k_scales(const uint8_t* block, Vec* to) {
  using Quad = uint32_t __attribute__((vector_size(16)));
  const Quad w =
      read<Quad>(block);  // the block's own two factors, and twelve bytes of six bits each
  const Quad low = Quad{w[1], w[3], w[2], w[3]} >> Quad{0, 0, 0, 4} &
                   Quad{0x3f3f3f3f, 0x0f0f0f0f, 0x3f3f3f3f, 0x0f0f0f0f};
  const Quad all = low | (Quad{w[1], w[1], w[2], w[2]} >> 2 & Quad{0, 0x30303030, 0, 0x30303030});
#pragma GCC unroll 4
  for (int i = 0; i < 16; i += kLanes) {
    if constexpr (kFormat == Format::kQ6_K) {
      to[i / kLanes] = floats(bytes<int8_t>(block + 192 + i)) * half(block + 208);
      continue;
    }
#if defined(PYUQFAST_X86) && PYUQFAST_LANES == 16
    const __m128i both = _mm_set1_epi32(read<uint32_t>(block) ^ 0x80000000);
    const Vec factor = _mm512_cvtph_ps(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(both),
                            _mm256_set_m128i(_mm_set1_epi16(0x0302), _mm_set1_epi16(0x0100))));
#else
    const Vec factor = load(kCounting + i) < 8 ? splat(half(block)) : splat(-half(block + 2));
#endif
    to[i / kLanes] = floats(bytes(reinterpret_cast<const uint8_t*>(&all) + i)) * factor;
  }
}

// In memory, from where a broadcast costs less than from a register.
template <Format kFormat>
PYUQFAST_INLINE void k_scales_in_memory(const uint8_t* block, float (&to)[16]) {
  k_scales<kFormat>(block, reinterpret_cast<Vec*>(to));
  asm("" : "+m"(to));
}

#ifdef __AVX512BF16__
// Looks up 32 bfloat16 values at once, in a table of two groups' levels.
PYUQFAST_INLINE void q4_k_pairs(const uint8_t* block, Vec* words) {
  alignas(64) float scales[16];
  k_scales_in_memory<Format::kQ4_K>(block, scales);
#pragma GCC unroll 4
  for (int n = 0; n < 8; n += 2) {
    const Bits codes = (Bits)_mm512_cvtepu8_epi16(read<__m256i>(block + 16 + 16 * n));
    const Vec levels[2] = {load(kCounting) * scales[n] + scales[8 + n],
                           load(kCounting) * scales[n + 1] + scales[9 + n]};
    const auto table = (__m512i)PairWords::from_floats(levels);
    words[n] = (Vec)_mm512_permutexvar_epi16((__m512i)(codes & 0xf000f), table);
    words[n + 1] = (Vec)_mm512_permutexvar_epi16((__m512i)(codes >> 4 | 0x100010), table);
  }
}
#endif

#define PYUQFAST_VALUES(i) [&](int i) __attribute__((always_inline))

template <Format kFormat, class Put>
PYUQFAST_INLINE void decode(const uint8_t* block, float fp8_scale, Put put) {
  if constexpr (kFormat == Format::kFp8) {
    // In float16's fields, its bits are 2^-8 of its value, the subnormal ones too.
    using Shorts = uint16_t __attribute__((vector_size(64)));
    using Chars = int8_t __attribute__((vector_size(32)));
    const Shorts halves = (__builtin_convertvector(read<Chars>(block), Shorts) << 7) & 0xbfff;
    put(PYUQFAST_VALUES(i) {
      return load(reinterpret_cast<const Float16*>(&halves) + i) * (256 * fp8_scale);
    });
  } else if constexpr (kFormat == Format::kQ4_0) {
    put(PYUQFAST_VALUES(i) {
      return level(kCounting, nibbles(block + 2, i), half(block), -8 * half(block));
    });
  } else if constexpr (kFormat == Format::kQ4_1) {
    put(PYUQFAST_VALUES(i) {
      return level(kCounting, nibbles(block + 4, i), half(block), half(block + 2));
    });
  } else if constexpr (kFormat == Format::kQ5_0) {
    put(PYUQFAST_VALUES(i) { return (five_bits(block + 2, block + 6, i) - 16) * half(block); });
  } else if constexpr (kFormat == Format::kQ5_1) {
    put(PYUQFAST_VALUES(i) {
      return five_bits(block + 4, block + 8, i) * half(block) + half(block + 2);
    });
  } else if constexpr (kFormat == Format::kQ8_0) {
    put(PYUQFAST_VALUES(i) { return floats(bytes<int8_t>(block + 2 + i)) * half(block); });
  } else if constexpr (kFormat == Format::kIq4Nl) {
    put(PYUQFAST_VALUES(i) { return level(kIq4Levels, nibbles(block + 2, i), half(block), 0); });
  } else if constexpr (kFormat == Format::kIq4Xs) {
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) {
      const int code =
          (block[4 + n / 2] >> n % 2 * 4 & 15) | (read<uint16_t>(block + 2) >> 2 * n & 3) << 4;
      const float scale = half(block) * (code - 32);
      put(PYUQFAST_VALUES(i) {
        return level(kIq4Levels, nibbles(block + 8 + 16 * n, i), scale, 0);
      });
    }
  } else if constexpr (kFormat == Format::kQ6_K) {
    using Chars = uint8_t __attribute__((vector_size(32)));
    using Shorts = uint16_t __attribute__((vector_size(32)));
    alignas(64) float scales[16];
    alignas(64) Chars codes[8];
    k_scales_in_memory<kFormat>(block, scales);
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) {
      const Shorts low = read<Shorts>(block + n / 4 * 64 + n % 2 * 32) >> n % 4 / 2 * 4;
      const Shorts two = read<Shorts>(block + 128 + n / 4 * 32),
                   high = n % 4 == 3 ? two >> 2 : two << (4 - n % 4 * 2);
      codes[n] = (Chars)((low & 0x0f0f) | (high & 0x3030)) - 32;
    }
    asm("" : "+m"(codes));
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) {
      put(PYUQFAST_VALUES(i) {
        return floats(bytes<int8_t>(reinterpret_cast<const uint8_t*>(codes + n) + i)) *
               scales[2 * n + i / 16];
      });
    }
  } else {
    alignas(64) float scales[16];
    k_scales_in_memory<kFormat>(block, scales);
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) {
      const uint8_t* codes = block + (kFormat == Format::kQ4_K ? 16 : 48) + n / 2 * 32;
      put(PYUQFAST_VALUES(i) {
        const Vec low = level(kCounting, bytes(codes + i) >> n % 2 * 4, scales[n], scales[8 + n]);
        if constexpr (kFormat == Format::kQ4_K) return low;
        return (bytes(block + 16 + i) & 1 << n) != 0 ? low + 16 * scales[n] : low;
      });
    }
  }
}

#undef PYUQFAST_VALUES

// Columns [first, first + size) of some rows. Both are multiples of the format's block.
struct Piece {
  int64_t first_row, rows, first, size;
};

// Row r goes to `to[r]`. While it works, it fetches as many bytes as it reads from `ahead` on,
// unless that is 0. Returns where that has got to.
template <class Words, Format kFormat>
uintptr_t expand_as(const Matrix& given, Piece piece, Columns to, uintptr_t ahead) {
  constexpr BlockShape kBlock = kBlockShapes[static_cast<int>(kFormat)];
  const Matrix matrix = given;  // which no store can change
  for (int64_t r = 0; r < piece.rows; ++r) {
    const uint8_t* block =
        matrix.row(piece.first_row + r) + piece.first / kBlock.size * kBlock.bytes;
    Vec* words = to[r];
    const auto put = [&](auto values) __attribute__((always_inline)) {
      Vec all[32 / kLanes];
#pragma GCC unroll 8
      for (int i = 0; i < 32 / kLanes; ++i) all[i] = values(i * kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < 32 / kLanes; i += Words::kElements)
        *words++ = Words::from_floats(all + i);
    };
    for (int64_t k = piece.first, end = k + piece.size; k < end;) {
      int64_t stop = end;
      float scale = 0;
      if constexpr (kFormat == Format::kFp8) {
        const uint32_t number =
            static_cast<uint32_t>(k) / static_cast<uint32_t>(matrix.scale_width);
        scale = matrix.scales[(piece.first_row + r) * matrix.scales_per_row + number];
        stop = lesser(end, (number + 1) * matrix.scale_width);
      }
      for (; k < stop; k += kBlock.size, block += kBlock.bytes) {
        if (ahead) {
#pragma GCC unroll 4
          for (int at = 0; at < kBlock.bytes; at += 64)
            __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, 2);
          ahead += kBlock.bytes;
        }
#ifdef __AVX512BF16__
        if constexpr (kFormat == Format::kQ4_K && Words::kElements == 2) {
          q4_k_pairs(block, std::exchange(words, words + 8));
          continue;
        }
#endif
        decode<kFormat>(block, scale, put);
      }
    }
  }
  return ahead;
}

template <class Words, int... kNumber>
PYUQFAST_INLINE auto expander(Format format, std::integer_sequence<int, kNumber...>) {
  static constexpr decltype(&expand_as<Words, Format::kFp8>) kAll[] = {
      expand_as<Words, Format(kNumber + 1)>...};
  return kAll[static_cast<int>(format) - 1];
}

template <class Words>
PYUQFAST_INLINE uintptr_t expand_piece(const Matrix& matrix, Piece piece, Columns to,
                                       uintptr_t ahead = 0) {
  constexpr int kFormats = sizeof kBlockShapes / sizeof *kBlockShapes - 1;
  return expander<Words>(matrix.format, std::make_integer_sequence<int, kFormats>{})(matrix, piece,
                                                                                     to, ahead);
}

inline void expand(const ExpandCall& call) {
  const int64_t size = call.matrix.columns;
  with_dtype(call.dtype, [&](auto type) {
    for_each_row(call.count, size, [&](int64_t i) {
      Vec* values = static_cast<Vec*>(scratch(Slot::kTask, size * sizeof(float)));
      expand_piece<FloatWords>(call.matrix, {call.rows[i], 1, 0, size}, {values, 0});
      auto* output = static_cast<decltype(type)*>(call.output) + i * size;
      for (int64_t k = 0; k < size; k += kLanes) store(output + k, values[k / kLanes]);
    });
  });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

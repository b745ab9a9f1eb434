// The product of Q4_K, Q5_K or Q6_K weights and very few tokens, for which expanding the weights
// would cost more than multiplying them. It multiplies the codes, four in each lane, and scales the
// lanes' sums.
#pragma once

#include "cpu/quantised.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kMostCodeTokens = kLanes / 2;
constexpr int kCodeBlock = 256,
              kSpan = 4 * kLanes;  // elements of a block, and of a vector of codes

inline bool has_code_product(const Matrix& weight) {
  return weight.format == Format::kQ4_K || weight.format == Format::kQ5_K ||
         weight.format == Format::kQ6_K;
}

// A token's inputs to one block.
template <class Words>
struct CodeInputs {
  Vec words[kCodeBlock / kSpan][4 / Words::kElements];  // in the order of `code_words`
  Vec sums[16 / kLanes];                                // of each 16 inputs
};

template <class Words, class T>
void pack_for_codes(const T* input, int64_t size, CodeInputs<Words>* to) {
  constexpr int kWords = 4 / Words::kElements;
  for (; size > 0; size -= kCodeBlock, input += kCodeBlock, ++to) {
    for (int i = 0; i < kCodeBlock / kSpan * kWords; ++i) {
      T picked[kSpan / kWords];
      for (int j = 0; j < kSpan / kWords; ++j)
        picked[j] = input[i / kWords * kSpan + i % kWords + j * kWords];
      to->words[i / kWords][i % kWords] = Words::load_words(picked, kSpan / kWords);
    }
    Vec groups[16] = {};
    for (int k = 0; k < kCodeBlock; k += kLanes) groups[k / 16] += load(input + k);
    for (int i = 0; i < 16; i += kLanes) to->sums[i / kLanes] = sums_of(groups + i);
  }
}

// A code in the mantissa of bfloat16's 128 is the number 128 + code.
template <class Words>
constexpr float kCodeBias = Words::kElements == 2 ? 128 : 0;

template <class Words>
PYUQFAST_INLINE Vec code_words(Bits codes, uint32_t mask, int i) {
  if constexpr (Words::kElements == 2) return (Vec)((codes >> 8 * i & mask * 0x10001) | 0x43004300);
  return floats((Ints)(codes >> 8 * i & mask));
}

// Lane i has `values[first + i / share]`. They all lie in one of the vectors.
PYUQFAST_INLINE Vec spread(const Vec* values, int first, int share) {
  const Ints places = __builtin_convertvector(load(kCounting), Ints) / share + first % kLanes;
#ifdef __clang__
  Vec picked;
  for (int i = 0; i < kLanes; ++i) picked[i] = values[first / kLanes][places[i]];
  return picked;
#else
  return __builtin_shuffle(values[first / kLanes], places);
#endif
}

// A vector's worth of 32 bytes, from byte `first` on, and round again.
PYUQFAST_INLINE Bits repeated(const uint8_t* from, int first) {
  if constexpr (kLanes < 16) return read<Bits>(from + first % 32);
#if defined(PYUQFAST_X86) && PYUQFAST_LANES == 16
  return (Bits)_mm512_broadcast_i64x4(read<__m256i>(from));
#else
  Bits both;
  for (int i = 0; i < kLanes; ++i) both[i] = read<uint32_t>(from + i % 8 * 4);
  return both;
#endif
}

// A byte for each element of a block from `first` on. Q4_K's have other bits above the code.
template <Format kFormat>
PYUQFAST_INLINE Bits codes_at(const uint8_t* block, int first) {
  const Bits n = (__builtin_convertvector(load(kCounting), Bits) * 4 + first) / 32;
  if constexpr (kFormat == Format::kQ6_K) {
    const Bits low = read<Bits>(block + first / 128 * 64 + first % 64) >> first % 128 / 64 * 4;
    const Bits high = repeated(block + 128 + first / 128 * 32, first) >> n % 4 * 2 << 4;
    return (low & 0x0f0f0f0f) | (high & 0xf0f0f0f0);
  }
  const Bits low =
      repeated(block + (kFormat == Format::kQ4_K ? 16 : 48) + first / 64 * 32, first) >> n % 2 * 4;
  if constexpr (kFormat == Format::kQ4_K) return low;
  return (low & 0x0f0f0f0f) | (repeated(block + 16, first) >> n << 4 & 0xf0f0f0f0);
}

// sums[t * kLanes + r] = rows[r] * tokens[t], lane by lane, while as many bytes are fetched from
// `ahead` on.
template <class Words, Format kFormat, int kTokens>
void code_tile(const uint8_t* first_row, const uint8_t* second_row, const CodeInputs<Words>* tokens,
               int64_t blocks, Vec* sums, uintptr_t ahead) {
  constexpr int kBytes = kBlockShapes[static_cast<int>(kFormat)].bytes;
  constexpr int kGroup = kFormat == Format::kQ6_K ? 16 : 32;  // elements that share a scale
  constexpr uint32_t kMask = kFormat == Format::kQ4_K ? 15 : kFormat == Format::kQ5_K ? 31 : 63;
  Vec totals[2][kTokens] = {};
  for (int64_t b = 0; b < blocks; ++b, ahead += 2 * kBytes) {
#pragma GCC unroll 8
    for (int at = 0; at < 2 * kBytes; at += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, 3);
    const uint8_t* const block[2] = {first_row + b * kBytes, second_row + b * kBytes};
    Vec scales[2][16 / kLanes];
#pragma GCC unroll 2
    for (int r = 0; r < 2; ++r) {
      k_scales<kFormat>(block[r], scales[r]);
#pragma GCC unroll 4
      for (int i = 0; i < 16; i += kLanes) {
        const Vec offsets = kGroup == 16 ? scales[r][i / kLanes] * -(32 + kCodeBias<Words>)
                                         : spread(scales[r], 8 + i / 2, 2) -
                                               kCodeBias<Words> * spread(scales[r], i / 2, 2);
#pragma GCC unroll 4
        for (int t = 0; t < kTokens; ++t)
          totals[r][t] += offsets * tokens[t * blocks + b].sums[i / kLanes];
      }
    }
#pragma GCC unroll 16
    for (int first = 0; first < kCodeBlock; first += kSpan) {
#pragma GCC unroll 2
      for (int r = 0; r < 2; ++r) {
        const Bits codes = codes_at<kFormat>(block[r], first);
        const Vec scale = spread(scales[r], first / kGroup, kGroup / 4);
#pragma GCC unroll 4
        for (int t = 0; t < kTokens; ++t) {
          Vec sum = {};
#pragma GCC unroll 4
          for (int i = 0; i < 4 / Words::kElements; ++i) {
            sum = Words::multiply_add(sum, code_words<Words>(codes, kMask, i),
                                      tokens[t * blocks + b].words[first / kSpan][i]);
          }
          totals[r][t] += sum * scale;
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < 2 * kTokens; ++i) sums[i / 2 * kLanes + i % 2] = totals[i % 2][i / 2];
}

template <class Words, Format kFormat>
constexpr decltype(&code_tile<Words, kFormat, 1>) kCodeTiles[] = {
    code_tile<Words, kFormat, 1>, code_tile<Words, kFormat, 2>, code_tile<Words, kFormat, 3>,
    code_tile<Words, kFormat, 4>};

// As `thin_product`.
template <class Words>
void code_product(const Matrix& weight, const void* next, const CodeInputs<Words>* tokens,
                  int64_t count, Columns results) {
  constexpr int kRowsAhead = 4;
  const auto* tiles = weight.format == Format::kQ4_K   ? kCodeTiles<Words, Format::kQ4_K>
                      : weight.format == Format::kQ5_K ? kCodeTiles<Words, Format::kQ5_K>
                                                       : kCodeTiles<Words, Format::kQ6_K>;
  const int64_t blocks = weight.columns / kCodeBlock, last = weight.rows - 1;
  Vec sums[kMostCodeTokens][kLanes];
  for (int64_t row = 0; row < round_up(weight.rows, kLanes); row += 2) {
    const int64_t beyond = row + kRowsAhead - weight.rows;
    const uintptr_t ahead = beyond < 0
                                ? reinterpret_cast<uintptr_t>(weight.row(row + kRowsAhead))
                                : reinterpret_cast<uintptr_t>(next) + beyond * weight.row_bytes;
    for (int64_t t = 0; t < count; t += 4) {
      tiles[lesser<int64_t>(count - t, 4) - 1](
          weight.row(lesser(row, last)), weight.row(lesser(row + 1, last)), tokens + t * blocks,
          blocks, sums[t] + row % kLanes, ahead);
    }
    for (int64_t t = 0; (row + 2) % kLanes == 0 && t < count; ++t)
      results[t][row / kLanes] = sums_of(sums[t]);
  }
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

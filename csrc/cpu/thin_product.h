// The product for few tokens, which would leave most lanes of product.h's idle. Here the depth lies
// across the lanes, and they are summed at the end.
#pragma once

#include "cpu/quantised.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kMostThinTokens = kLanes * 3 / 4;
constexpr int kThinRows = kLanes == 16 ? 8 : 4;  // of the weight, in a tile
constexpr int kThinDepth = 512 / kLanes;         // vectors of a row that are expanded at once

// sums[t * kLanes + r] += weights[r] * tokens[t], lane by lane. It also fetches as many bytes as it
// reads of the weights from `ahead` on, unless that is 0.
template <class Words, int kTokens>
__attribute__((noinline)) void thin_tile(const uint8_t* weights, int64_t row_bytes, Columns tokens,
                                         int64_t depth, Vec* sums, bool add, uintptr_t ahead) {
  Vec own[kTokens][kThinRows];
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kThinRows; ++i) {
    own[i / kThinRows][i % kThinRows] = add ? sums[i / kThinRows * kLanes + i % kThinRows] : Vec{};
  }
  for (int64_t k = 0; k < depth; ++k, weights += sizeof(Vec)) {
    if (ahead) {
#pragma GCC unroll 8
      for (size_t at = 0; at < kThinRows * sizeof(Vec); at += 64, ahead += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kThinRows; ++r) {
      const Vec weight = read<Vec>(weights + r * row_bytes);
#pragma GCC unroll 3
      for (int t = 0; t < kTokens; ++t)
        own[t][r] = Words::multiply_add(own[t][r], weight, tokens[t][k]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kThinRows; ++i)
    sums[i / kThinRows * kLanes + i % kThinRows] = own[i / kThinRows][i % kThinRows];
}

// results[t][i] is a vector of token t's outputs, from output i * kLanes on. `tokens` are their
// words, padded with zeros. The weights at `next` are fetched at the end.
template <class T>
void thin_product(const Matrix& weight, const void* next, Columns tokens, int64_t count,
                  Columns results) {
  using Words = WordsOf<T>;
  constexpr int kStep = kLanes * Words::kElements;
  const bool is_plain = weight.format == Format::kPlain;
  const bool are_words =
      is_plain && sizeof(T) * Words::kElements == 4 && weight.columns % kStep == 0;
  Vec copy[kThinRows][kThinDepth], sums[kMostThinTokens][kLanes];
  for (int64_t row = 0; row < round_up(weight.rows, kLanes); row += kThinRows) {
    const int64_t rows = lesser<int64_t>(kThinRows, weight.rows - row);
    const bool in_place = are_words && rows == kThinRows;
    const int64_t chunk = in_place ? weight.columns : kThinDepth * kStep;
    auto ahead = reinterpret_cast<uintptr_t>(
        row + kThinRows < weight.rows ? weight.row(row + kThinRows) : next);
    if (rows < kThinRows) std::memset(copy, 0, sizeof copy);
    for (int64_t k = 0; k < weight.columns; k += chunk) {
      const int64_t size = lesser(chunk, weight.columns - k);
      if (!is_plain)
        ahead = expand_piece<Words>(weight, {row, rows, k, size}, {copy[0], kThinDepth}, ahead);
      for (int64_t r = 0; is_plain && !in_place && r < rows; ++r) {
        copy_words<Words>(reinterpret_cast<const T*>(weight.row(row + r)) + k, size, copy[r]);
      }
      for (int64_t t = 0; t < count; t += 3) {
        const auto tile = count - t == 1   ? thin_tile<Words, 1>
                          : count - t == 2 ? thin_tile<Words, 2>
                                           : thin_tile<Words, 3>;
        tile(in_place ? weight.row(row) : reinterpret_cast<const uint8_t*>(copy),
             in_place ? weight.row_bytes : sizeof *copy, tokens.from(t, k / kStep),
             ceil_div(size, kStep), sums[t] + row % kLanes, k > 0, in_place && t == 0 ? ahead : 0);
      }
    }
    for (int64_t t = 0; (row + kThinRows) % kLanes == 0 && t < count; ++t)
      results[t][row / kLanes] = sums_of(sums[t]);
  }
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

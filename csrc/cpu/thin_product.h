// The product of plain weights and very few tokens, with the depth across the lanes. It reads
// memory the fastest of all, since it transposes nothing. But its sums run in an order of their
// own.
#pragma once

#include "cpu/matrix.h"
#include "cpu/product.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kMostThinTokens = kLanes * 3 / 4;
constexpr int kThinRows = kLanes == 16 ? 8 : 4;  // of the weight, in a tile
constexpr int kThinTokens = 3;                   // in a tile

template <class Words>
bool fits_thin_product(const Matrix& weight) {
  return weight.format == Format::kPlain && !weight.transposed && weight.rows % kLanes == 0 &&
         weight.columns % (kLanes * Words::kElements) == 0;
}

// sums[t * kLanes + r] = weights[r] * tokens[t], lane by lane. Meanwhile it fetches as many bytes
// as it reads, from `upcoming` on.
template <class Words, int kTokens, class T>
__attribute__((noinline)) void thin_tile(const T* weights, int64_t columns, Columns tokens,
                                         Vec* sums, NextWeights upcoming) {
  constexpr int kStep = kLanes * Words::kElements;
  Vec own[kTokens][kThinRows] = {};
  for (int64_t k = 0; k < columns / kStep; ++k, weights += kStep) {
    upcoming.on_lines(ceil_div(kThinRows * kStep * sizeof(T), 64));
#pragma GCC unroll 8
    for (int r = 0; r < kThinRows; ++r) {
      const Vec weight = Words::load_words(weights + r * columns, kStep);
#pragma GCC unroll 3
      for (int t = 0; t < kTokens; ++t)
        own[t][r] = Words::multiply_add(own[t][r], weight, tokens[t][k]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kThinRows; ++i)
    sums[i / kThinRows * kLanes + i % kThinRows] = own[i / kThinRows][i % kThinRows];
}

// As `word_product`, for weights of type T.
template <class Words, class T>
void thin_product(const Matrix& weight, const void* next, Columns tokens, int64_t count,
                  Columns totals) {
  Vec sums[kMostThinTokens][kLanes];
  for (int64_t row = 0; row < weight.rows; row += kThinRows) {
    const T* weights = reinterpret_cast<const T*>(weight.row(row));
    const void* ahead = row + kThinRows < weight.rows ? weight.row(row + kThinRows) : next;
    for (int64_t t = 0; t < count; t += kThinTokens) {
      const NextWeights upcoming = {reinterpret_cast<uintptr_t>(ahead), t == 0 ? 64 : 0};
      with_count<kThinTokens>(count - t, [&](auto tile) {
        thin_tile<Words, tile.value>(weights, weight.columns, tokens.from(t),
                                     sums[t] + row % kLanes, upcoming);
      });
    }
    if ((row + kThinRows) % kLanes != 0) continue;
    for (int64_t t = 0; t < count; ++t) totals[row / kLanes][t] = sums_of(sums[t]);
  }
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

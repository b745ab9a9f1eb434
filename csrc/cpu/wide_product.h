// The product of plain weights and many tokens, which lie across the lanes.
#pragma once

#include "cpu/matrix.h"
#include "cpu/product.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kBlockDepth = 288;  // words of a block that is copied at once, to the L1 cache

struct NextWeightsAndOutputs : NextWeights {
  NextOutputs* outputs;
  int64_t rows_per_tile;

  PYUQFAST_INLINE void on_tile() { outputs->fetch(rows_per_tile); }
};

// Copies `size` inputs of a transposed block, from input `first` on, as words [inputs, outputs].
// Its pieces lie `stride` apart, so the same pieces of the block at `next` are fetched by hand.
template <class Words, class T>
void copy_transposed(const Matrix& block, int64_t stride, const T* next, int64_t first,
                     int64_t size, Vec* to) {
  for (int64_t k = first; k < first + size; k += Words::kElements) {
    for (int64_t r = 0; r < kRowMultiple; r += kLanes) {
      const auto piece = [&](int64_t input) {
        if (input >= first + size || r >= block.rows) return Vec{};
        __builtin_prefetch(next + input * stride + r + kLanes - 1, 0, 2);
        return load(static_cast<const T*>(block.data) + input * stride + r, block.rows - r);
      };
      *to++ = Words::kElements == 2 ? PairWords::pair(piece(k), piece(k + 1)) : piece(k);
    }
  }
}

// sums = block @ packed, while the weights at `next` and the `outputs` are fetched. T is the
// weights' type, and `all_outputs` counts the rows of the matrix that the block is from.
template <class Words, class T>
void wide_product(const Matrix& block, int64_t all_outputs, const T* next, Columns packed,
                  int64_t columns, Columns sums, NextOutputs outputs) {
  const T* weights = static_cast<const T*>(block.data);
  const int64_t inputs = block.columns;
  const bool in_place = !block.transposed && sizeof(T) * Words::kElements == 4 &&
                        block.rows == kRowMultiple && inputs % Words::kElements == 0;
  constexpr int64_t kTurnBytes = kRowMultiple * kTurnWords * Words::kElements * sizeof(T);
  const int64_t step =
      block.transposed ? 0 : ceil_div(kTurnBytes, line_count(kRowMultiple, columns));
  NextWeightsAndOutputs upcoming = {{reinterpret_cast<uintptr_t>(next), step},
                                    &outputs,
                                    ceil_div(outputs.rows, tile_count(kRowMultiple, columns))};
  Vec copy[kRowMultiple][kBlockDepth / kLanes];
  const int64_t chunk = in_place ? inputs : kBlockDepth * Words::kElements;
  for (int64_t k = 0; k < inputs; k += chunk) {
    const int64_t size = lesser(chunk, inputs - k);
    Broadcast words = {copy, kBlockDepth, 1};
    if (in_place) {
      words = {weights, inputs / Words::kElements, 1};
    } else if (block.transposed) {
      copy_transposed<Words>(block, all_outputs, next, k, size, reinterpret_cast<Vec*>(copy));
      words = {copy, 1, kRowMultiple};
    } else {
      for (int64_t r = 0; r < kRowMultiple; ++r)
        copy_words<Words>(weights + lesser(r, block.rows - 1) * inputs + k, size, copy[r]);
    }
    const auto product = block.transposed ? multiply<Words, false, NextWeightsAndOutputs>
                                          : multiply<Words, true, NextWeightsAndOutputs>;
    product(words, kRowMultiple, packed.from(0, k / Words::kElements), columns,
            ceil_div(size, Words::kElements), sums, k > 0, upcoming);
  }
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

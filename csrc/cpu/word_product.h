// The floating-point product with weights across the lanes, for few tokens and for quantised
// weights in float32. Its sums run in the same order as those of product.h, so the two agree to the
// bit.
#pragma once

#include "cpu/elementwise.h"
#include "cpu/fp8.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kPieceWords = 64;  // of a stripe, which are made ready at once

template <class Words>
constexpr int kPieceColumns = kPieceWords * Words::kElements;

// Gives `size` columns of plain weights as words, from column `first` on.
template <class Words, class T>
void transpose_plain(Panel& panel, int number, int64_t first, int64_t size, Vec* to) {
  // Rows that lie a power of two apart share a cache set, so with 16 of them a line is read once.
  constexpr int kCount = kLanes == 16 ? 16 : 4;
  constexpr int kStepBytes = 4 * kCount;
  const auto put = [&](Stripe& stripe, int64_t at) PYUQFAST_INLINE_LAMBDA {
    Bits words[kCount];
    stripe.read_words(at, words);
#pragma GCC unroll 16
    for (const Bits word : words) {
      if constexpr (sizeof(T) * Words::kElements == 4) {
        *to++ = (Vec)word;
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        *to++ = (Vec)(word << 16);
        *to++ = (Vec)(word & 0xffff0000);
      } else {
        *to++ = low_float16(word);
        *to++ = low_float16(word >> 16);
      }
    }
  };
  panel.read_stripe(number, [&](Stripe& stripe) PYUQFAST_INLINE_LAMBDA {
    const int64_t end = (first + size) * sizeof(T);
    int64_t at = first * sizeof(T);
    for (; at + kStepBytes <= end; at += kStepBytes) put(stripe, at);
    if (at == end) return;
    uint8_t ends[kLanes][kStepBytes] = {};
    for (int i = 0; i < kLanes; ++i)
      std::memcpy(ends[i], stripe.first_row + i * stripe.row_bytes + at, end - at);
    Stripe padded = {ends[0], kStepBytes, stripe.upcoming};
    put(padded, 0);
  });
}

// Reads a panel of any format as words, one piece after another from its first column on.
template <class Words>
class PanelWords {
 public:
  PYUQFAST_INLINE explicit PanelWords(Panel& panel) : panel_(panel) {}

  PYUQFAST_INLINE Columns words() { return {words_[0], kPieceWords}; }

  void read(int stripe, int64_t first, int64_t size) {
    const Matrix& matrix = panel_.matrix;
    Vec* to = words_[stripe];
    if constexpr (Words::kElements == 2) {
      transpose_plain<Words, BFloat16>(panel_, stripe, first, size, to);
    } else if (matrix.format == Format::kPlain) {
      with_dtype(matrix.dtype, [&](auto type) {
        transpose_plain<Words, decltype(type)>(panel_, stripe, first, size, to);
      });
    } else if (matrix.format == Format::kFp8) {
      expand_fp8(panel_, stripe, first, size, to);
    } else {
      with_quantised_format(
          matrix.format, [&](auto format) { expand_codes<format.value>(stripe, first, size, to); });
    }
  }

 private:
  template <Format kFormat>
  void expand_codes(int stripe, int64_t first, int64_t size, Vec* __restrict to) {
    Codes& codes = codes_[stripe];
    const uint32_t start = first % kChunk;
    if (start == 0) {
      const int64_t chunk = lesser<int64_t>(kChunk, panel_.matrix.columns - first);
      unpack_as<kFormat>(panel_, stripe, first, chunk, codes);
    }
    for (uint32_t run = start / 16; run < (start + size) / 16; ++run) {
#pragma GCC unroll 16
      for (uint32_t i = 0; i < 16; ++i)
        *to++ = codes.weight(shape_of(kFormat).coding, 16 * run + i);
    }
  }

  Panel& panel_;
  Vec words_[kStripes][kPieceWords];
  Codes codes_[kStripes];
};

template <class Words, int kTokens>
__attribute__((noinline)) void word_tile(Broadcast tokens, Columns weights, int64_t depth,
                                         Columns totals, bool add, Panel& panel) {
  NextWeights upcoming = panel.upcoming;
  multiply_tile<Words, kTokens, kStripes, true>(tokens, weights, depth, totals, add, upcoming);
  panel.upcoming = upcoming;
}

// totals[s][t] gets token t's outputs for stripe s. `tokens[t]` are its words, padded with zeros.
// Meanwhile the panel at `next` is fetched.
template <class Words>
void word_product(const Matrix& weight, const void* next, Columns tokens, int64_t count,
                  Columns totals) {
  constexpr int kTile = tile_rows(kStripes);
  constexpr int kPiece = kPieceColumns<Words>;
  const int64_t turns = weight.columns / Words::kElements / kTurnWords;
  const int64_t turn_lines_of_all = count / kTile * turn_lines(kTile) + turn_lines(count % kTile);
  Panel panel(weight, next, turns * turn_lines_of_all);
  PanelWords<Words> pieces(panel);
  for (int64_t first = 0; first < weight.columns; first += kPiece) {
    const int64_t size = lesser<int64_t>(kPiece, weight.columns - first);
    for (int stripe = 0; stripe < kStripes; ++stripe) pieces.read(stripe, first, size);
    for (int64_t t = 0; t < count; t += kTile) {
      const Broadcast some = {tokens[t] + first / Words::kElements / kLanes, tokens.stride * kLanes,
                              1};
      with_count<kTile>(count - t, [&](auto tile) {
        word_tile<Words, tile.value>(some, pieces.words(), ceil_div(size, Words::kElements),
                                     totals.from(0, t), first > 0, panel);
      });
    }
  }
}

inline void expand(const ExpandCall& call) {
  constexpr int kPiece = kPieceColumns<FloatWords>;
  const int64_t columns = call.matrix.columns;
  with_dtype(call.dtype, [&](auto type) {
    for_each_row(
        ceil_div(call.matrix.rows, kRowMultiple), kRowMultiple * columns, [&](int64_t number) {
          const int64_t first_row = number * kRowMultiple;
          const int64_t rows = lesser<int64_t>(kRowMultiple, call.matrix.rows - first_row);
          auto* output = static_cast<decltype(type)*>(call.output) + first_row * columns;
          const Matrix block = call.matrix.slice(first_row, rows);
          Panel panel(block, block.data, 0);
          PanelWords<FloatWords> pieces(panel);
          for (int64_t first = 0; first < columns; first += kPiece) {
            const int64_t size = lesser<int64_t>(kPiece, columns - first);
            for (int stripe = 0; stripe * kLanes < rows; ++stripe) pieces.read(stripe, first, size);
            unpack_columns(pieces.words(), rows, size, [&](int64_t row, int64_t k, Vec values) {
              store(output + row * columns + first + k, values);
            });
          }
        });
  });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

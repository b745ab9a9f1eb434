// The matrix product under the linear and attention kernels.
//
// Tokens lie across the lanes of a vector, and the other operand (weights, keys or values) is
// broadcast one word at a time. So only the small operand is ever transposed, and the large one is
// read in the layout that it already has.
#pragma once

#include <type_traits>

#include "cpu/simd.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

// A word is 32 bits of an operand: one float, or a pair for the bfloat16 dot product.
struct FloatWords {
  static constexpr int kElements = 1;

  template <class T>
  static PYUQFAST_INLINE Vec load_words(const T* from, int64_t count) {
    return load(from, count);
  }

  static PYUQFAST_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }
};

struct PairWords {
  static constexpr int kElements = 2;

  static PYUQFAST_INLINE Vec load_words(const BFloat16* from, int64_t count) {
    if (count >= 2 * kLanes) return read<Vec>(from);
    Vec words = {};
    std::memcpy(&words, from, count * sizeof(BFloat16));
    return words;
  }

  static PYUQFAST_INLINE Vec load_words(const float* from, int64_t count) {
    const Vec first = load(from, count);
    const Vec second = count > kLanes ? load(from + kLanes, count - kLanes) : Vec{};
#ifdef __AVX512BF16__
    return (Vec)_mm512_cvtne2ps_pbh(second, first);
#else
    BFloat16 halves[2 * kLanes];
    store(halves, first);
    store(halves + kLanes, second);
    return read<Vec>(halves);
#endif
  }

  static PYUQFAST_INLINE Vec pair(Vec even, Vec odd) {
    return (Vec)(round_to_bfloat16(even) >> 16 | round_to_bfloat16(odd));
  }

  // For values of at most 1 that are not NaN, or whose NaN shows elsewhere.
  static PYUQFAST_INLINE Vec pair_of_weights(Vec even, Vec odd) {
    return (Vec)(((Bits)even + 0x8000) >> 16 | (((Bits)odd + 0x8000) & 0xffff0000));
  }

  static PYUQFAST_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else  // the instruction's definition, for the emulated build
    sum += (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000);
    return sum + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
#endif
  }
};

#ifdef PYUQFAST_BF16_DOT
template <class T>
using WordsOf = std::conditional_t<std::is_same_v<T, BFloat16>, PairWords, FloatWords>;
#else
template <class T>
using WordsOf = FloatWords;
#endif

// `multiply` rounds its row count up to a divisor of this. Buffers are padded to match.
constexpr int kRowMultiple = kLanes == 16 ? 48 : 24;

struct Broadcast {  // word k of row r is at words + r * row_stride + k * step
  const void* words;
  int64_t row_stride, step;
};

struct Columns {  // entry i of column c is at vectors[c * stride + i]
  Vec* vectors;
  int64_t stride;

  PYUQFAST_INLINE Vec* operator[](int64_t column) const { return vectors + column * stride; }
  PYUQFAST_INLINE Columns from(int64_t column, int64_t entry = 0) const {
    return {(*this)[column] + entry, stride};
  }
};

constexpr int kTurnWords = 4;  // of depth, in one turn of the inner loop

constexpr int turn_lines(int rows) { return ceil_div(rows * kTurnWords * 4, 64); }

// Keeps the compiler from deriving further pointers from this one, for which it lacks registers.
template <class T>
PYUQFAST_INLINE void opaque(T& value) {
  asm("" : "+r"(value));
}

// Fetches consecutive bytes, `step` further on for each line that it hears of.
struct NextWeights {
  uintptr_t address;
  int64_t step;

  PYUQFAST_INLINE void on_tile() {}
  PYUQFAST_INLINE void on_lines(int count) {
    for (int i = 0; i < count; ++i, opaque(address += step)) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
  }
};

// Fetches the outputs that a product will store, a few rows at a time. They lie a row apart, where
// the processor's own prefetcher does not find them.
struct NextOutputs {
  uintptr_t address;
  int64_t row_bytes, bytes, rows;

  PYUQFAST_INLINE void fetch(int64_t count) {
    for (; count > 0 && rows > 0; --count, --rows, address += row_bytes) {
      for (uintptr_t line = address & ~uintptr_t{63}; line < address + bytes; line += 64)
        __builtin_prefetch(reinterpret_cast<const void*>(line), 1, 2);
    }
  }
};

// `upcoming` fetches the memory that is needed next, bit by bit while the arithmetic runs: it hears
// of every tile, and of the cache lines that each turn uses up. If `kAlongRows`, a row's words are
// neighbours. Otherwise the rows are.
template <class Words, int kRows, int kColumns, bool kAlongRows, class Upcoming>
PYUQFAST_INLINE void multiply_tile(Broadcast a, Columns b, int64_t depth, Columns c, bool add,
                                   Upcoming& upcoming) {
  upcoming.on_tile();
  Vec sums[kColumns][kRows];
#pragma GCC unroll 24
  for (int i = 0; i < kColumns * kRows; ++i) {
    sums[i / kRows][i % kRows] = add ? c[i / kRows][i % kRows] : Vec{};
  }
  constexpr int kBases = kAlongRows ? ceil_div(kRows, 3) : 1;  // an address reaches three rows
  const int64_t row_bytes = kAlongRows ? 4 * a.row_stride : 4,
                word_bytes = kAlongRows ? 4 : 4 * a.step;
  const char* bases[kBases];
  const Vec* columns[kColumns];
  for (int i = 0; i < kBases; ++i) bases[i] = static_cast<const char*>(a.words) + 3 * i * row_bytes;
  for (int j = 0; j < kColumns; ++j) columns[j] = b[j];

  const auto turn = [&](auto count) __attribute__((always_inline)) {
    constexpr int words = count.value;
#pragma GCC unroll 8
    for (int k = 0; k < words; ++k) {
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const char* row = kAlongRows ? bases[r / 3] + r % 3 * row_bytes : bases[0] + 4 * r;
#ifdef __AVX512BF16__
        // The instruction can broadcast its own operand, which GCC does not know.
        if constexpr (kColumns == 1 && Words::kElements == 2) {
          using Word = uint32_t __attribute__((may_alias, aligned(1)));
          asm("vdpbf16ps %2%{1to16%}, %1, %0"
              : "+v"(sums[0][r])
              : "v"(columns[0][k]), "m"(*reinterpret_cast<const Word*>(row + k * word_bytes)));
          continue;
        }
#endif
        const Vec word = (Vec)(Bits{} + read<uint32_t>(row + k * word_bytes));
#pragma GCC unroll 4
        for (int j = 0; j < kColumns; ++j)
          sums[j][r] = Words::multiply_add(sums[j][r], columns[j][k], word);
      }
    }
#pragma GCC unroll 4
    for (auto& base : bases) opaque(base += words * word_bytes);
#pragma GCC unroll 4
    for (auto& column : columns) opaque(column += words);
  };
  for (; depth >= kTurnWords; depth -= kTurnWords) {
    upcoming.on_lines(turn_lines(kRows));
    turn(std::integral_constant<int, kTurnWords>{});
  }
  for (; depth > 0; --depth) turn(std::integral_constant<int, 1>{});
#pragma GCC unroll 24
  for (int i = 0; i < kColumns * kRows; ++i) c[i / kRows][i % kRows] = sums[i / kRows][i % kRows];
}

// The rows of a tile: its sums fill three quarters of the registers. But there are no more rows
// than the L1 cache has ways, since a power-of-two stride puts them all in one set.
constexpr int tile_rows(int columns) {
  return kLanes == 16 ? lesser(12, 24 / columns) : lesser(8, 12 / columns);
}

// Three columns at a time, but never one alone at the end.
constexpr int tile_columns(int64_t left) { return left == 4 ? 2 : lesser<int64_t>(left, 3); }

constexpr int64_t tile_count(int64_t rows, int64_t columns) {
  int64_t tiles = 0;
  for (; columns > 0; columns -= tile_columns(columns)) {
    tiles += ceil_div(rows, tile_rows(tile_columns(columns)));
  }
  return tiles;
}

// The cache lines that `upcoming` hears of in one turn of each tile.
constexpr int64_t line_count(int64_t rows, int64_t columns) {
  int64_t lines = 0;
  for (; columns > 0; columns -= tile_columns(columns)) {
    const int height = tile_rows(tile_columns(columns));
    lines += ceil_div(rows, height) * turn_lines(height);
  }
  return lines;
}

template <class Words, int kColumns, bool kAlongRows, class Upcoming>
__attribute__((noinline)) Upcoming multiply_panel(Broadcast a, int64_t rows, Columns b,
                                                  int64_t depth, Columns c, bool add,
                                                  Upcoming upcoming) {
  constexpr int kRows = tile_rows(kColumns);
  for (int64_t r = 0; r < rows; r += kRows) {
    const Broadcast part = {static_cast<const char*>(a.words) + 4 * r * a.row_stride, a.row_stride,
                            a.step};
    multiply_tile<Words, kRows, kColumns, kAlongRows>(part, b, depth, c.from(0, r), add, upcoming);
  }
  return upcoming;
}

// c[j][r] = sum over k of a(r, k) * b[j][k], added to what `c` holds if `add` is set. The sum runs
// in the order of k whatever the shapes are, so a token's result does not depend on its batch.
template <class Words, bool kAlongRows, class Upcoming>
void multiply(Broadcast a, int64_t rows, Columns b, int64_t columns, int64_t depth, Columns c,
              bool add, Upcoming& upcoming) {
  for (int64_t j = 0; j < columns;) {
    const int width = tile_columns(columns - j);
    const auto panel = width == 1   ? multiply_panel<Words, 1, kAlongRows, Upcoming>
                       : width == 2 ? multiply_panel<Words, 2, kAlongRows, Upcoming>
                                    : multiply_panel<Words, 3, kAlongRows, Upcoming>;
    upcoming = panel(a, rows, b.from(j), depth, c.from(j), add, upcoming);
    j += width;
  }
}

// Transposes `count` rows of `size` elements into columns of words. `row_at(i)` finds a row.
// A column needs room for its words rounded up to kLanes.
template <class Words, class RowAt>
void pack_columns(RowAt row_at, int64_t count, int64_t size, Columns to) {
  for (int64_t first = 0; first < count; first += kLanes) {
    decltype(row_at(0)) rows[kLanes];
    // Spare lanes repeat the last row. Their results are never stored.
    for (int i = 0; i < kLanes; ++i) rows[i] = row_at(lesser(first + i, count - 1));
    for (int64_t k = 0; k < size; k += kLanes * Words::kElements) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = Words::load_words(rows[i] + k, size - k);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) to[first / kLanes][k / Words::kElements + i] = square[i];
    }
  }
}

// The reverse, from floats. `put(i, k, values)` takes the elements of row i from k on.
template <class Put>
void unpack_columns(Columns from, int64_t count, int64_t size, Put put) {
  for (int64_t first = 0; first < count; first += kLanes) {
    for (int64_t k = 0; k < size; k += kLanes) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = from[first / kLanes][k + i];
      transpose(square);
      for (int i = 0; i < kLanes && first + i < count; ++i) put(first + i, k, square[i]);
    }
  }
}

// Copies `size` elements as words, padded with zeros to a whole vector.
template <class Words, class T>
PYUQFAST_INLINE void copy_words(const T* from, int64_t size, Vec* to) {
  constexpr int kStep = kLanes * Words::kElements;
  int64_t k = 0;
  for (; k + kStep <= size; k += kStep) *to++ = Words::load_words(from + k, kStep);
  if (k < size) *to = Words::load_words(from + k, size - k);
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

// Weights with their rows across the lanes.
//
// A matrix is transposed piece by piece as it is read, into the L1 cache. A product can then
// broadcast its tokens, so that it wastes no lane whatever their number is.
#pragma once

#include "cpu/bytes.h"
#include "cpu/matrix.h"
#include "cpu/product.h"
#include "cpu/threads.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kStripes = kRowMultiple / kLanes;
constexpr int kLinesOfARead = kLanes / 4;  // cache lines' worth in four words of a stripe

// One row of bytes for each lane. As it is read, it fetches the weights that come next.
struct Stripe {
  const uint8_t* first_row;
  int64_t row_bytes;
  NextWeights upcoming;

  // Reads `kCount` words of every row, from byte `at` on. Each vector has one word of all the rows.
  template <int kCount>
  PYUQFAST_INLINE void read_words(int64_t at, Bits (&words)[kCount]) {
    if constexpr (kCount == kLanes && kLanes != 8) {
      Vec square[kLanes];
#pragma GCC unroll 4
      for (int first = 0; first < kLanes; first += 4) {
        const uint8_t* row = start_of(first, at);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) square[first + i] = read<Vec>(row + i * row_bytes);
        upcoming.on_lines(kLinesOfARead);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) words[i] = (Bits)square[i];
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < kCount; i += 4) {
        read_four_words(at + 4 * i, words + i);
        upcoming.on_lines(kLinesOfARead);
      }
    }
  }

 private:
  // An address reaches four rows. The compiler would keep one for each row, and spill them.
  PYUQFAST_INLINE const uint8_t* start_of(int row, int64_t at) const {
    const uint8_t* start = first_row + at;
    opaque(start);
    for (int i = 0; i < row; i += 4) opaque(start += 4 * row_bytes);
    return start;
  }

#ifdef PYUQFAST_X86
  // The loads move words between the 128-bit parts of a vector, and so the shuffles need not.
  PYUQFAST_INLINE void read_four_words(int64_t at, Bits* words) {
    Register parts[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const auto piece = [&](int first) PYUQFAST_INLINE_LAMBDA {
        return read<__m128i>(start_of(first, at) + i * row_bytes);
      };
#if PYUQFAST_LANES == 16
      parts[i] = _mm512_inserti32x4(_mm512_castsi128_si512(piece(0)), piece(4), 1);
      parts[i] = _mm512_inserti32x4(parts[i], piece(8), 2);
      parts[i] = _mm512_inserti32x4(parts[i], piece(12), 3);
#else
      parts[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(piece(0)), piece(4), 1);
#endif
    }
    const Register first_lows = PYUQFAST_X86(unpacklo_epi32)(parts[0], parts[1]);
    const Register first_highs = PYUQFAST_X86(unpackhi_epi32)(parts[0], parts[1]);
    const Register second_lows = PYUQFAST_X86(unpacklo_epi32)(parts[2], parts[3]);
    const Register second_highs = PYUQFAST_X86(unpackhi_epi32)(parts[2], parts[3]);
    words[0] = (Bits)PYUQFAST_X86(unpacklo_epi64)(first_lows, second_lows);
    words[1] = (Bits)PYUQFAST_X86(unpackhi_epi64)(first_lows, second_lows);
    words[2] = (Bits)PYUQFAST_X86(unpacklo_epi64)(first_highs, second_highs);
    words[3] = (Bits)PYUQFAST_X86(unpackhi_epi64)(first_highs, second_highs);
  }
#else
  PYUQFAST_INLINE void read_four_words(int64_t at, Bits* words) {
    Bits found[4] = {};
    if constexpr (kLanes == 4) {
      read_words(at, found);
    } else {
      for (int i = 0; i < 4 * kLanes; ++i)
        found[i % 4][i / 4] = read<uint32_t>(first_row + i / 4 * row_bytes + at + i % 4 * 4);
    }
    std::memcpy(words, found, sizeof found);
  }
#endif
};

// Up to kRowMultiple rows of a matrix, as stripes. Spare lanes repeat other rows.
class Panel {
 public:
  const Matrix& matrix;

  // The weights that come next are fetched a line at a time, evenly over this panel's work, since
  // a processor drops prefetches that come in a burst. That work is the reading of the stripes, and
  // `other_lines` more calls for a line.
  PYUQFAST_INLINE Panel(const Matrix& block, const void* next, int64_t other_lines)
      : matrix(block) {
    const BlockShape shape = shape_of(block.format);
    const int64_t reads = block.format == Format::kPlain
                              ? ceil_div(block.row_bytes, 16)
                              : block.columns / shape.size * ceil_div(shape.bytes, 16);
    const int64_t lines = reads * kStripes * kLinesOfARead + other_lines;
    upcoming = {reinterpret_cast<uintptr_t>(next), ceil_div(kRowMultiple * block.row_bytes, lines)};
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      const int64_t rows = block.rows - stripe * kLanes;
      if (rows >= kLanes) {
        starts_[stripe] = block.row(stripe * kLanes);
      } else if (rows > 0) {
        starts_[stripe] = padded(stripe * kLanes, rows);
      } else {
        starts_[stripe] = starts_[0];
      }
    }
  }

  // Calls `body` with a stripe, which lives in registers meanwhile.
  template <class Body>
  PYUQFAST_INLINE void read_stripe(int number, Body body) {
    Stripe stripe = {starts_[number], matrix.row_bytes, upcoming};
    body(stripe);
    upcoming = stripe.upcoming;
  }

  NextWeights upcoming;

 private:
  const uint8_t* padded(int64_t first, int64_t rows) const {
    auto* copy = static_cast<uint8_t*>(scratch(Slot::kStripe, kLanes * matrix.row_bytes));
    for (int64_t i = 0; i < kLanes; ++i)
      std::memcpy(copy + i * matrix.row_bytes, matrix.row(first + i % rows), matrix.row_bytes);
    return copy;
  }

  const uint8_t* starts_[kStripes];
};

// The float16 in the low half of each lane.
PYUQFAST_INLINE Vec low_float16(Bits words) {
  Float16 halves[kLanes];
  store_halves(halves, words);
  return load(halves);
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

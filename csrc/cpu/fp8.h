// Weights in FP8 (E4M3): a sign, four bits of exponent and three of mantissa.
#pragma once

#include "cpu/formats.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

// The scales of a stripe's rows, for columns that are asked for in rising order.
class Fp8Scales {
 public:
  PYUQFAST_INLINE Fp8Scales(const Panel& panel, int stripe)
      : matrix_(panel.matrix), first_row_(stripe * kLanes) {}

  PYUQFAST_INLINE Vec at(int64_t column) {
    if (column < end_) return scales_;
    const int64_t number = column / matrix_.scale_width;
    for (int i = 0; i < kLanes; ++i) {
      const int64_t row = lesser(first_row_ + i, matrix_.rows - 1);
      scales_[i] = matrix_.apart_of<float>(row)[number];
    }
    end_ = (number + 1) * matrix_.scale_width;
    return scales_;
  }

 private:
  const Matrix& matrix_;
  int64_t first_row_;
  Vec scales_ = {};
  int64_t end_ = 0;  // of the columns that have those scales
};

// Gives `size` columns of a stripe exactly, from column `first` on.
inline void expand_fp8(Panel& panel, int stripe, int64_t first, int64_t size, Vec* to) {
  Fp8Scales scales(panel, stripe);
  for (int64_t column = first; column < first + size; column += 16) {
    const Vec scale = 256 * scales.at(column);
    Bits words[4];
    panel.read_stripe(stripe,
                      [&](Stripe& rows) PYUQFAST_INLINE_LAMBDA { rows.read_words(column, words); });
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      // In float16's fields, a weight's bits are 2^-8 of its value, the subnormal ones too.
      const Bits bits = (Bits)signed_byte_of(words[i / 4], i % 4) << 7 & 0xbfff;
      *to++ = low_float16(bits) * scale;
    }
  }
}

// Without its sign, a weight's byte counts up through the values that FP8 has, with eight steps in
// each power of two. Subnormal values are fewer, and this says where they would stand in that
// count.
constexpr int8_t kSubnormalSteps[16] = {-100, -16, -8, -4, 0, 2, 4, 6};

// The integer for a weight that is so many steps below the top of its group's power of two.
constexpr int8_t kFp8Levels[4][16] = {
    {120, 112, 104, 96, 88, 80, 72, 64, 60, 56, 52, 48, 44, 40, 36, 32},
    {30, 28, 26, 24, 22, 20, 18, 16, 15, 14, 13, 12, 11, 10, 9, 8},
    {8, 7, 6, 6, 6, 5, 4, 4, 4, 4, 3, 3, 3, 2, 2, 2},
    {2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0}};

// FP8's values span 17 bits, so each group is put on a grid of integers that fits its largest
// weight. That weight's power of two and the next three below it are exact, and the rest round.
template <>
inline void unpack_as<Format::kFp8>(Panel& panel, int stripe, int64_t first, int64_t size,
                                    Codes& to) {
  const auto larger = [](Bytes a, Bytes b) PYUQFAST_INLINE_LAMBDA { return a > b ? a : b; };
  Fp8Scales scales(panel, stripe);
  for (int group = 0; group < size / kGroup; ++group) {
    const int64_t column = first + group * kGroup;
    Bits words[8];
    panel.read_stripe(stripe,
                      [&](Stripe& rows) PYUQFAST_INLINE_LAMBDA { rows.read_words(column, words); });
    Bytes top = Bytes{} + 7;
#pragma GCC unroll 8
    for (const Bits word : words) top = larger(top, (Bytes)word & 127);
    top = larger(top, (Bytes)((Bits)top >> 16 | (Bits)top << 16));
    top = larger(top, (Bytes)((Bits)top >> 8 | (Bits)top << 24)) | 7;
    const Bits exponent = (Bits)top >> 3 & 15;
    to.scales[group] = (Vec)((exponent + 127 - 13) << 23) * scales.at(column);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const Bytes magnitude = (Bytes)words[i] & 127;
      const Bytes step = magnitude < 8 ? look_up(kSubnormalSteps, magnitude & 7) : magnitude;
      const Bytes below = top - step;
      Bytes level = {};
#pragma GCC unroll 4
      for (uint8_t part = 0; part < 4; ++part) {
        const uint8_t first_step = 16 * part;
        level = (below & 0xf0) == first_step ? look_up(kFp8Levels[part], below & 15) : level;
      }
      to.words[8 * group + i] = (Bits)((SignedBytes)words[i] < 0 ? 128 - level : 128 + level);
    }
  }
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

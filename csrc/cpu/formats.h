// Unpacks each quantised format into one form, which all the products read: a byte for each weight,
// and float scales. docs/models.md lists the formats, and the gguf package defines their layouts.
#pragma once

#include "cpu/panel.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kChunk = 256;  // columns that are unpacked at once: whole blocks of every format
constexpr int kGroup = 32;   // columns that share a token's scale, and in most formats a weight's

// A chunk of one stripe. A weight is scale * (code - centre) + offset, as its format's `Coding`
// says.
struct Codes {
  Bits words[kChunk / 4];  // of four codes
  Vec scales[kChunk / 16];
  Vec offsets[kChunk / 16];

  PYUQFAST_INLINE Vec weight(Coding coding, uint32_t column) const {
    // A read that starts within a word puts the column's code in the low byte of each lane.
    const Bits codes = read<Bits>(reinterpret_cast<const char*>(words + column / 4) + column % 4);
    const Vec scaled = floats((codes & 255) - coding.centre) * scales[column / coding.scale_width];
    return coding.has_offsets ? scaled + offsets[column / coding.scale_width] : scaled;
  }
};

constexpr uint32_t kEachByte = 0x01010101;

// `kCount` bits of every byte, from bit `first` on.
template <int kCount>
PYUQFAST_INLINE Bits field(Bits bytes, int first) {
  return bytes >> first & ((1 << kCount) - 1) * kEachByte;
}

PYUQFAST_INLINE Bits byte_of(Bits words, int number) { return words >> 8 * number & 255; }

PYUQFAST_INLINE Ints signed_byte_of(Bits words, int number) {
  return (Ints)(words << (24 - 8 * number)) >> 24;
}

// Reads 32 codes from 16 bytes, whose low four bits are the first half of them.
PYUQFAST_INLINE void read_nibbles(Stripe& stripe, int64_t at, Bits* to) {
  Bits packed[4];
  stripe.read_words(at, packed);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    to[i] = field<4>(packed[i], 0);
    to[4 + i] = field<4>(packed[i], 4);
  }
}

// Gives each of 32 codes its bit of `fifths` as a fifth bit.
PYUQFAST_INLINE void add_fifth_bits(Bits fifths, Bits* words) {
  constexpr uint32_t kSpread = 0x00204081 << 4;  // moves bit i to bit 4 of byte i
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) words[i] |= (fifths >> 4 * i & 15) * kSpread & 0x10 * kEachByte;
}

// Replaces each of 32 codes by the level that it stands for, about the format's centre.
template <Format kFormat>
PYUQFAST_INLINE void look_up_levels(const int8_t (&levels)[16], Bits* words) {
  constexpr uint8_t kCentre = shape_of(kFormat).coding.centre;
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) words[i] = (Bits)(look_up(levels, (Bytes)words[i]) + kCentre);
}

constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};

constexpr int8_t kDoubledFp4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// MXFP4's scale is a power of two. This is half of it, to go with the doubled levels.
PYUQFAST_INLINE Vec halved_power(Bits exponent) {
  return (Vec)(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
}

// A block of 32 weights, which becomes group `group` of the chunk.
template <Format kFormat>
PYUQFAST_INLINE void unpack_small_block(Stripe& stripe, int64_t at, int group, Codes& to) {
  Bits header[4], words[8];
  stripe.read_words(at, header);
  const Vec scale =
      kFormat == Format::kMxfp4 ? halved_power(header[0] & 255) : low_float16(header[0]);
  to.scales[group] = scale;
  if constexpr (kFormat == Format::kQ8_0) {
    stripe.read_words(at + 2, words);
#pragma GCC unroll 8
    for (Bits& word : words) word ^= 0x80 * kEachByte;
  } else {
    read_nibbles(stripe, at + shape_of(kFormat).bytes - 16, words);
  }
  if constexpr (kFormat == Format::kQ4_1) to.offsets[group] = low_float16(header[0] >> 16);
  if constexpr (kFormat == Format::kQ5_0) add_fifth_bits(header[0] >> 16 | header[1] << 16, words);
  if constexpr (kFormat == Format::kQ5_1) {
    add_fifth_bits(header[1], words);
    to.offsets[group] = low_float16(header[0] >> 16) + 16 * scale;
  }
  if constexpr (kFormat == Format::kIq4Nl) look_up_levels<kFormat>(kIq4Levels, words);
  if constexpr (kFormat == Format::kMxfp4) look_up_levels<kFormat>(kDoubledFp4Levels, words);
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) to.words[8 * group + i] = words[i];
}

// Q4_K and Q5_K begin with two factors, and then eight scales and eight minima of six bits each.
template <Format kFormat>
PYUQFAST_INLINE void unpack_q4_k_or_q5_k(Stripe& stripe, int64_t at, Codes& to) {
  constexpr bool kHasFifths = kFormat == Format::kQ5_K;
  Bits header[4];
  stripe.read_words(at, header);
  const Vec scale_factor = low_float16(header[0]);
  const Vec minimum_factor = -low_float16(header[0] >> 16);
  const Bits scales[2] = {field<6>(header[1], 0), field<4>(header[3], 0) | field<2>(header[1], 6)
                                                                               << 4};
  const Bits minima[2] = {field<6>(header[2], 0), field<4>(header[3], 4) | field<2>(header[2], 6)
                                                                               << 4};
#pragma GCC unroll 8
  for (int group = 0; group < 8; ++group) {
    const Vec scale = floats(byte_of(scales[group / 4], group % 4)) * scale_factor;
    const Vec offset = floats(byte_of(minima[group / 4], group % 4)) * minimum_factor;
    to.scales[group] = scale;
    to.offsets[group] = kHasFifths ? offset + 16 * scale : offset;
  }
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {  // of every group
    Bits fifths[4] = {};
    if constexpr (kHasFifths) stripe.read_words(at + 16 + 16 * half, fifths);
#pragma GCC unroll 4
    for (int group = 0; group < 8; group += 2) {
      Bits packed[4];
      stripe.read_words(at + (kHasFifths ? 48 : 16) + 16 * (group + half), packed);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        Bits* word = to.words + 8 * group + 4 * half + i;
        word[0] = field<4>(packed[i], 0) | field<1>(fifths[i], group) << 4;
        word[8] = field<4>(packed[i], 4) | field<1>(fifths[i], group + 1) << 4;
      }
    }
  }
}

// Q6_K has 128 bytes of low bits, 64 of high bits, a signed scale for each 16 weights, and a
// factor.
PYUQFAST_INLINE void unpack_q6_k(Stripe& stripe, int64_t at, Codes& to) {
  Bits scales[4], last[4];
  stripe.read_words(at + 192, scales);
  stripe.read_words(at + 194, last);
  const Vec factor = low_float16(last[3] >> 16);
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) to.scales[i] = floats(signed_byte_of(scales[i / 4], i % 4)) * factor;
#pragma GCC unroll 4
  for (int quarter = 0; quarter < 4; ++quarter) {  // one half of each of four groups
    const int first_group = quarter / 2 * 4;
    const int half = quarter % 2;
    Bits highs[4];
    stripe.read_words(at + 128 + 16 * quarter, highs);
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; ++odd) {
      Bits lows[4];
      stripe.read_words(at + 16 * first_group + 32 * odd + 16 * half, lows);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        Bits* word = to.words + 8 * (first_group + odd) + 4 * half + i;
        word[0] = field<4>(lows[i], 0) | (highs[i] << (4 - 2 * odd) & 0x30 * kEachByte);
        word[16] = field<4>(lows[i], 4) | (highs[i] >> 2 * odd & 0x30 * kEachByte);
      }
    }
  }
}

// Q2_K and Q3_K keep two bits of each code in 64 bytes, of which each 32 serve four groups.
// `finish(group, half, i, codes)` completes word `i` of that half of a group.
template <class Finish>
PYUQFAST_INLINE void unpack_two_bits(Stripe& stripe, int64_t at, Codes& to, Finish finish) {
#pragma GCC unroll 4
  for (int quarter = 0; quarter < 4; ++quarter) {
    const int half = quarter % 2;
    Bits packed[4];
    stripe.read_words(at + 16 * quarter, packed);
#pragma GCC unroll 4
    for (int place = 0; place < 4; ++place) {
      const int group = quarter / 2 * 4 + place;
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i)
        to.words[8 * group + 4 * half + i] = finish(group, half, i, field<2>(packed[i], 2 * place));
    }
  }
}

// Q2_K has a scale and a minimum of four bits for each 16 weights, the codes, and two factors.
PYUQFAST_INLINE void unpack_q2_k(Stripe& stripe, int64_t at, Codes& to) {
  Bits header[4], last[4];
  stripe.read_words(at, header);
  stripe.read_words(at + 68, last);
  const Vec scale_factor = low_float16(last[3]);
  const Vec minimum_factor = -low_float16(last[3] >> 16);
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    const Bits both = byte_of(header[i / 4], i % 4);
    to.scales[i] = floats(both & 15) * scale_factor;
    to.offsets[i] = floats(both >> 4) * minimum_factor;
  }
  unpack_two_bits(stripe, at + 16, to,
                  [](int, int, int, Bits codes) PYUQFAST_INLINE_LAMBDA { return codes; });
}

// Q3_K has 32 bytes of third bits, the low bits, a scale of six bits for each 16 weights, and a
// factor.
PYUQFAST_INLINE void unpack_q3_k(Stripe& stripe, int64_t at, Codes& to) {
  Bits last[4], header[3];
  stripe.read_words(at + 94, last);
#pragma GCC unroll 3
  for (int i = 0; i < 3; ++i) header[i] = last[i] >> 16 | last[i + 1] << 16;
  const Vec factor = low_float16(last[3] >> 16);
#pragma GCC unroll 4
  for (int word = 0; word < 4; ++word) {
    const Bits scales = field<4>(header[word % 2], word / 2 * 4) | field<2>(header[2], 2 * word)
                                                                       << 4;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) to.scales[4 * word + i] = floats(byte_of(scales, i) - 32) * factor;
  }
  Bits thirds[2][4];
  stripe.read_words(at, thirds[0]);
  stripe.read_words(at + 16, thirds[1]);
  // Its own centre is 4. Moved to Q6_K's, it shares that format's kernels.
  unpack_two_bits(stripe, at + 32, to,
                  [&](int group, int half, int i, Bits codes) PYUQFAST_INLINE_LAMBDA {
                    return (codes | field<1>(thirds[half][i], group) << 2) + (32 - 4) * kEachByte;
                  });
}

// IQ4_XS begins with a factor, and then the high and the low bits of eight scales.
PYUQFAST_INLINE void unpack_iq4_xs(Stripe& stripe, int64_t at, Codes& to) {
  Bits header[4];
  stripe.read_words(at, header);
  const Vec factor = low_float16(header[0]);
  for (int group = 0; group < 8; ++group) {
    const Bits scale = (header[1] >> 4 * group & 15) | (header[0] >> (16 + 2 * group) & 3) << 4;
    to.scales[group] = floats(scale - 32) * factor;
    read_nibbles(stripe, at + 8 + 16 * group, to.words + 8 * group);
    look_up_levels<Format::kIq4Xs>(kIq4Levels, to.words + 8 * group);
  }
}

// Unpacks `size` columns of a stripe, from column `first` on. Both are multiples of the block.
template <Format kFormat>
void unpack_as(Panel& panel, int number, int64_t first, int64_t size, Codes& to) {
  constexpr BlockShape kBlock = shape_of(kFormat);
  const int64_t at = first / kBlock.size * kBlock.bytes;
  panel.read_stripe(number, [&](Stripe& stripe) PYUQFAST_INLINE_LAMBDA {
    if constexpr (kBlock.size == kGroup) {
      for (int group = 0; group < size / kGroup; ++group)
        unpack_small_block<kFormat>(stripe, at + group * kBlock.bytes, group, to);
    } else if constexpr (kFormat == Format::kQ2_K) {
      unpack_q2_k(stripe, at, to);
    } else if constexpr (kFormat == Format::kQ3_K) {
      unpack_q3_k(stripe, at, to);
    } else if constexpr (kFormat == Format::kQ6_K) {
      unpack_q6_k(stripe, at, to);
    } else if constexpr (kFormat == Format::kIq4Xs) {
      unpack_iq4_xs(stripe, at, to);
    } else {
      unpack_q4_k_or_q5_k<kFormat>(stripe, at, to);
    }
  });
}

// Gives each of the four codes in the low half of a word a byte of its own.
PYUQFAST_INLINE Bits spread_nibbles(Bits words) {
  const Bits pairs = (words & 0xff) | (words & 0xff00) << 8;
  return (pairs | pairs << 4) & 15 * kEachByte;
}

// Here a byte holds two neighbouring codes, and the exponents are a matrix of their own.
template <>
inline void unpack_as<Format::kMxfp4Apart>(Panel& panel, int number, int64_t first, int64_t size,
                                           Codes& to) {
  constexpr int kGroups = kChunk / kGroup;
  uint32_t exponents[kGroups / 4][kLanes];
  for (int i = 0; i < kLanes; ++i) {
    const int64_t row = lesser<int64_t>(number * kLanes + i, panel.matrix.rows - 1);
    const uint8_t* own = panel.matrix.apart_of<uint8_t>(row) + first / kGroup;
    uint32_t words[kGroups / 4] = {};
    if (size == kChunk) {
      std::memcpy(words, own, kGroups);
    } else {
      std::memcpy(words, own, size / kGroup);
    }
    for (int word = 0; word < kGroups / 4; ++word) exponents[word][i] = words[word];
  }
  panel.read_stripe(number, [&](Stripe& stripe) PYUQFAST_INLINE_LAMBDA {
    for (int group = 0; group < size / kGroup; ++group) {
      to.scales[group] = halved_power(byte_of(read<Bits>(exponents[group / 4]), group % 4));
      Bits packed[4];
      stripe.read_words(first / 2 + 16 * group, packed);
      Bits* words = to.words + 8 * group;
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) words[i] = spread_nibbles(packed[i / 2] >> i % 2 * 16);
      look_up_levels<Format::kMxfp4Apart>(kDoubledFp4Levels, words);
    }
  });
}

template <>
inline void unpack_as<Format::kLevels>(Panel& panel, int number, int64_t first, int64_t size,
                                       Codes& to) {
  constexpr int kBytes = shape_of(Format::kLevels).bytes;
  int8_t levels[16];
  std::memcpy(levels, panel.matrix.apart, sizeof levels);
  panel.read_stripe(number, [&](Stripe& stripe) PYUQFAST_INLINE_LAMBDA {
    for (int group = 0; group < size / kGroup; ++group) {
      const int64_t at = (first / kGroup + group) * kBytes;
      Bits header[4];
      stripe.read_words(at, header);
      to.scales[2 * group] = (Vec)header[0];
      to.scales[2 * group + 1] = (Vec)header[1];
      read_nibbles(stripe, at + kBytes - 16, to.words + 8 * group);
      look_up_levels<Format::kLevels>(levels, to.words + 8 * group);
    }
  });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

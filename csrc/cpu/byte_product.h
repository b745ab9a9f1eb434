// The product of quantised weights and 8-bit activations, for any number of tokens.
//
// A chunk of a panel is unpacked once, and every token of the band is then broadcast against it.
// Each group's codes are multiplied as integers, and that sum is scaled and added as a float.
#pragma once

#include "cpu/byte_tokens.h"
#include "cpu/fp8.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

// With 32 registers, a tile's integer sums and its totals both stay in them.
#if PYUQFAST_LANES == 16 || defined(__aarch64__)
constexpr int kByteTile = 4;
#else
constexpr int kByteTile = 3;
#endif

// One token alone would leave the multipliers waiting for each other's results.
PYUQFAST_INLINE constexpr int tile_width(int64_t left) {
  return left == kByteTile + 1 ? left / 2 : lesser<int64_t>(left, kByteTile);
}

// The cache lines that a tile fetches as it multiplies word `k` of each four.
PYUQFAST_INLINE constexpr int fetched_lines(int tokens, int k) {
  const int of_four_words = (4 + tokens) * kLanes / 16;
  return of_four_words * (k % 4 + 1) / 4 - of_four_words * (k % 4) / 4;
}

// The tokens that one task multiplies.
struct ByteBand {
  ByteTokens tokens;
  int64_t first, count;
  const int32_t* rows;  // which rows of `tokens`, if they are not in order

  PYUQFAST_INLINE const TokenChunk* chunk(int64_t number, int64_t token) const {
    return tokens.chunks + number * tokens.rows + (rows ? rows[first + token] : first + token);
  }
};

// Formats with the same coding share these functions.
template <int kCentre, int kScaleWidth, bool kHasOffsets>
struct ByteKernels {
  using Dot = ByteDot<kCentre>;
  static_assert(kCentre == 0 || kCentre == 128 || kScaleWidth == (kCentre == 32 ? 16 : kGroup),
                "see `TokenChunk::starts`");

  // Adds the first `size` columns of a chunk to the totals of kTokens tokens.
  template <int kTokens>
  static PYUQFAST_INLINE void tile(const Codes* weights, const TokenChunk* const* token_chunks,
                                   int64_t size, Columns totals, Panel& panel) {
    constexpr int kSums = kTokens * kStripes;
    constexpr int kWords = kScaleWidth / 4;
    const TokenChunk* tokens[kTokens];
    Vec own[kSums] = {};
    NextWeights upcoming = panel.upcoming;
#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t) tokens[t] = token_chunks[t];

    for (uint64_t run = 0; run < static_cast<uint64_t>(size) / kScaleWidth; ++run) {
      const uint64_t entry = run * (kScaleWidth / 16);
      Bits sums[kSums] = {};
      if constexpr (kCentre == 128 && kScaleWidth == 16) {
        // A token has no starts for this coding. Where they are not 0, they follow from those
        // of 32.
        constexpr int kPlace = place_of_centre(32);
#pragma GCC unroll 12
        for (int i = 0; i < kSums; ++i) {
          const auto about_32 = static_cast<int32_t>(tokens[i / kStripes]->starts[kPlace][entry]);
          sums[i] = Dot::start(Bits{} + static_cast<uint32_t>(about_32 / -32));
        }
      } else if constexpr (kCentre != 0) {
        constexpr int kPlace = place_of_centre(kCentre);
#pragma GCC unroll 12
        for (int i = 0; i < kSums; ++i) sums[i] += tokens[i / kStripes]->starts[kPlace][entry];
      }
#pragma GCC unroll 8
      for (int k = 0; k < kWords; ++k) {
        const int64_t word = run * kWords + k;
        upcoming.on_lines(fetched_lines(kTokens, k));
        Bits codes[kStripes];
#pragma GCC unroll 3
        for (int s = 0; s < kStripes; ++s) codes[s] = in_register(weights[s].words[word]);
#pragma GCC unroll 12
        for (int i = 0; i < kSums; ++i) {
          const Bits values = Bits{} + read<uint32_t>(tokens[i / kStripes]->codes + 4 * word);
          sums[i] = Dot::add(sums[i], codes[i % kStripes], values);
        }
      }
#pragma GCC unroll 12
      for (int i = 0; i < kSums; ++i) {
        const TokenChunk& token = *tokens[i / kStripes];
        const Codes& stripe = weights[i % kStripes];
        own[i] += Dot::finish(sums[i], token.scales[entry]) * stripe.scales[run];
        const float* value_sums = kScaleWidth == 16 ? token.run_sums : token.group_sums;
        if (kHasOffsets) own[i] += stripe.offsets[run] * value_sums[entry];
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kSums; ++i)
      own[i] = own[i] * tokens[i / kStripes]->unit + totals[i % kStripes][i / kStripes];
    // The outliers' share of the offsets was in their groups' sums.
#pragma GCC unroll 4
    for (int number = 0; number < kOutliers; ++number) {
#pragma GCC unroll 12
      for (int i = 0; i < kSums; ++i) {
        const TokenChunk::Outlier& outlier = tokens[i / kStripes]->outliers[number];
        const Codes& stripe = weights[i % kStripes];
        const Bits mask = in_register(Bits{} + outlier.mask);
        const Bits codes = stripe.words[outlier.column / 4] & mask;
        const Vec centred = floats(codes - (mask & kCentre * kEachByte));
        own[i] += centred * stripe.scales[outlier.column / kScaleWidth] * outlier.factor;
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kSums; ++i) totals[i % kStripes][i / kStripes] = own[i];
    panel.upcoming = upcoming;
  }

  template <class Unpack>
  static void multiply(const Matrix& weight, Unpack unpack, const void* next, const ByteBand& band,
                       Columns totals, NextOutputs outputs) {
    const int64_t count = band.count;
    const int64_t chunks = ceil_div(weight.columns, kChunk);
    int64_t lines_of_tiles = 0;  // for each 16 columns
    for (int64_t left = count; left > 0; left -= tile_width(left)) {
      for (int k = 0; k < 4; ++k) lines_of_tiles += fetched_lines(tile_width(left), k);
    }
    Panel panel(weight, next, lines_of_tiles * weight.columns / 16);
    Codes codes[kStripes];
    for (int s = 0; s < kStripes; ++s) std::memset(totals[s], 0, count * sizeof(Vec));
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t size = lesser<int64_t>(kChunk, weight.columns - chunk * kChunk);
      for (int s = 0; s < kStripes; ++s) unpack(panel, s, chunk * kChunk, size, codes[s]);
      for (int64_t t = 0; t < count;) {
        const int64_t width = tile_width(count - t);
        const TokenChunk* tokens[kByteTile];
        for (int64_t i = 0; i < width; ++i) tokens[i] = band.chunk(chunk, t + i);
        with_count<kByteTile>(width, [&](auto tokens_in_tile) {
          tile<tokens_in_tile.value>(codes, tokens, size, totals.from(0, t), panel);
        });
        if (chunk + 2 >= chunks) outputs.fetch(ceil_div(width, lesser<int64_t>(chunks, 2)));
        t += width;
      }
    }
  }
};

// totals[s][t] gets token t's outputs for stripe s. Meanwhile the panel at `next` and the `outputs`
// are fetched.
inline void byte_product(const Matrix& weight, const void* next, const ByteBand& band,
                         Columns totals, NextOutputs outputs) {
  with_quantised_format(weight.format, [&](auto format) {
    constexpr Coding kCoding = shape_of(format.value).coding;
    using Kernels = ByteKernels<kCoding.centre, kCoding.scale_width, kCoding.has_offsets>;
    Kernels::multiply(weight, unpack_as<format.value>, next, band, totals, outputs);
  });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

// Activations in eight bits.
//
// A few of a token's values are far larger than the rest, and would make their groups' steps
// coarse. So the largest in each chunk are taken out, and multiplied as floats. Each token chooses
// its own, which keeps its result independent of its batch.
#pragma once

#include "cpu/formats.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

// With fewer, SmolLM2-1.7B's log-probabilities are less exact than with bfloat16 throughout.
constexpr int kOutliers = 4;
constexpr int kRuns = kChunk / 16;

// The formats' centres other than 0. Weights about 32 have a scale for each run, not each group.
constexpr int kCentres[] = {8, 16, 32, 128};

constexpr int place_of_centre(int centre) {
  int place = 0;
  while (kCentres[place] != centre) ++place;
  return place;
}

// A chunk of one token. A value is its code times its group's scale, or else it is an outlier.
// The scales are whole multiples of one unit.
struct alignas(64) TokenChunk {
  int8_t codes[kChunk];
  // Each of these has an entry for each run of 16 codes. Both runs of a group have the group's own.
  Multiple scales[kRuns];
  // These sums of the values multiply the offsets. A group's outliers count in its first entry.
  float group_sums[kRuns], run_sums[kRuns];
  uint32_t starts[std::size(kCentres)][kRuns];  // what a `ByteDot` starts from, for each centre

  // A product masks the column's byte in its word of codes, and leaves it in its place. So the
  // factor is the value, divided by that place's power of 256.
  struct Outlier {
    uint32_t column, mask;
    float factor;
  } outliers[kOutliers];
  float unit;  // of the scales and of the sums
};

// A matrix of activations.
struct ByteTokens {
  int64_t rows;
  TokenChunk* chunks;  // [chunks, rows]
};

PYUQFAST_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }
PYUQFAST_INLINE Ints smaller(Ints a, Ints b) { return a > b ? b : a; }

// Without their signs, floats sort as their bits do, with NaN above infinity.
struct LargerBits {
  PYUQFAST_INLINE Vec operator()(Vec a, Vec b) const { return (Vec)larger((Ints)a, (Ints)b); }
};

// Keys sort as the sizes of the values do, and end in their columns, so that no two are equal.
PYUQFAST_INLINE Ints keys_of(Vec values, int first_column) {
  return ((Ints)values & (INT32_MAX - (kChunk - 1))) | (lane_numbers() + first_column);
}

// Notes the largest of a chunk's first `size` values as its outliers, and returns the least key.
PYUQFAST_INLINE Ints find_outliers(const float* values, int size, TokenChunk& chunk) {
  Ints ranked[kOutliers] = {};  // each lane's largest keys, in falling order
  for (int column = 0; column < size; column += kLanes) {
    Ints keys = keys_of(load(values + column), column);
#pragma GCC unroll 8
    for (Ints& held : ranked) keys = smaller(std::exchange(held, larger(held, keys)), keys);
  }
  Ints top = {};
#pragma GCC unroll 8
  for (TokenChunk::Outlier& outlier : chunk.outliers) {
    top = (Ints)across_lanes((Vec)ranked[0], LargerBits{});
    const Ints is_taken = ranked[0] == top;
#pragma GCC unroll 8
    for (int i = 0; i + 1 < kOutliers; ++i) ranked[i] = is_taken ? ranked[i + 1] : ranked[i];
    const uint32_t column = top[0] & (kChunk - 1);
    constexpr float kPlaceFactors[] = {1, 0x1p-8f, 0x1p-16f, 0x1p-24f};
    outlier = {column, 255u << column % 4 * 8, values[column] * kPlaceFactors[column % 4]};
  }
  return top;
}

// Sets the values whose keys reach `least_outlier` to zero. Gives each run the largest size that is
// left in its group.
PYUQFAST_INLINE void find_sizes(float* values, Ints least_outlier,
                                Vec (&of_groups)[kRuns / kLanes]) {
  for (int first = 0; first < kRuns; first += kLanes) {
    Vec sizes[kLanes] = {};
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      const int column = 16 * first + i * kLanes;
      const Vec all = load(values + column);
      const Vec rest = keys_of(all, column) < least_outlier ? all : Vec{};
      store(values + column, rest);
      Vec& size = sizes[i * kLanes / 16];
      size = LargerBits{}(size, (Vec)((Ints)rest & INT32_MAX));
    }
    const Vec of_runs = across_each(sizes, LargerBits{});
    of_groups[first / kLanes] = LargerBits{}(of_runs, swapped<1>(of_runs));
  }
}

// Chooses the chunk's unit and scales. It gives them as floats too, with the factors that turn
// values into codes. A size that is not finite leaves no result finite.
PYUQFAST_INLINE void find_scales(const Vec (&sizes)[kRuns / kLanes], float largest_outlier,
                                 TokenChunk& chunk, float* scales, float* inverses) {
  constexpr float kMostUnits = 1 << 14;
  // These floors keep the inverses finite, and the outliers too when they are counted in units.
  Vec largest = LargerBits{}(splat(0x1p-90f), splat(__builtin_fabsf(largest_outlier) * 0x1p-60f));
  for (const Vec some : sizes) largest = LargerBits{}(largest, some);
  largest = across_lanes(largest, LargerBits{});
  chunk.unit = largest[0] * (1 / (127 * kMostUnits));
  for (int first = 0; first < kRuns; first += kLanes) {
    const Vec share = sizes[first / kLanes] / largest * kMostUnits;
    const Bits nearest = (Bits)(share + 0x1.8p23f) & 0x7fff;
    const Bits units = floats(nearest) < share || nearest == 0 ? nearest + 1 : nearest;
    const Vec numbers = floats(units);
    const Vec halves = (Vec)(units | units << 16);
    float* pairs = &chunk.scales[first].number;
    store(pairs, zip<0>(numbers, halves));
    store(pairs + kLanes, zip<kLanes / 2>(numbers, halves));
    store(scales + first, numbers);
    store(inverses + first, 127 * kMostUnits / (numbers * largest));
  }
}

// Fills in a chunk's sums, with each 16 of its codes in a lane.
PYUQFAST_INLINE void add_up_codes(TokenChunk& chunk, const float* scales) {
  using Dot = ByteDot<0>;
#pragma GCC unroll 4
  for (int first = 0; first < kRuns; first += kLanes) {
    const auto* codes = reinterpret_cast<const uint8_t*>(chunk.codes) + 16 * first;
    Stripe runs = {codes, 16, {reinterpret_cast<uintptr_t>(codes), 0}};
    Bits words[4], of_16 = {};
    runs.read_words(0, words);
#pragma GCC unroll 4
    for (const Bits word : words) of_16 = Dot::add(of_16, Bits{} + kEachByte, word);
    Bits of_32 = of_16;
#pragma GCC unroll 4
    for (const Bits word : words)
      of_32 = Dot::add(of_32, Bits{} + kEachByte, (Bits)swapped<1>((Vec)word));
    store(chunk.group_sums + first, Dot::finish(of_32, kOnce) * load(scales + first));
    store(chunk.run_sums + first, Dot::finish(of_16, kOnce) * load(scales + first));
    const auto put = [&](int centre, Bits starts) PYUQFAST_INLINE_LAMBDA {
      std::memcpy(chunk.starts[place_of_centre(centre)] + first, &starts, sizeof starts);
    };
    put(8, ByteDot<8>::start(of_32));
    put(16, ByteDot<16>::start(of_32));
    put(32, ByteDot<32>::start(of_16));
    put(128, ByteDot<128>::start(of_32));
  }
}

// `size` is a multiple of kGroup, and at most kChunk.
template <class T>
void quantise_chunk(const T* input, int size, TokenChunk& chunk) {
  alignas(64) float values[kChunk], scales[kRuns], inverses[kRuns];
  for (int i = 0; i < kChunk; i += kLanes) store(values + i, i < size ? load(input + i) : Vec{});
  Vec sizes[kRuns / kLanes];
  find_sizes(values, find_outliers(values, size, chunk), sizes);
  find_scales(sizes, scalar(input + chunk.outliers[0].column), chunk, scales, inverses);
#pragma GCC unroll 4
  for (int i = 0; i < kChunk; i += kLanes) {
    // Adding this rounds to an integer, and leaves that in the low bits.
    const Vec rounded = load(values + i) * inverses[i / 16] + 0x1.8p23f;
    store_low_bytes(chunk.codes + i, (Bits)rounded);
  }
  add_up_codes(chunk, scales);
  for (const TokenChunk::Outlier& outlier : chunk.outliers) {
    const float in_units = scalar(input + outlier.column) / chunk.unit;
    chunk.group_sums[outlier.column / kGroup * 2] += in_units;
    chunk.run_sums[outlier.column / 16] += in_units;
  }
}

template <class T>
void quantise_token(const T* input, int64_t size, const ByteTokens& to, int64_t row) {
  for (int64_t first = 0; first < size; first += kChunk) {
    quantise_chunk(input + first, lesser<int64_t>(kChunk, size - first),
                   to.chunks[first / kChunk * to.rows + row]);
  }
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

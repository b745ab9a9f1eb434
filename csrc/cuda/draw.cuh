// Draws tokens with temperature, top-k and top-p. A block takes one draw, and nothing is sorted.
//
// The least logit to keep is found four bits at a time, as in a radix select, and the token by
// narrowing the range that holds its quantile. Sums run in a fixed order, with no atomics, so a
// draw is the same in every batch.
#pragma once

#include <type_traits>

#include "core/draw.h"
#include "cuda/slice.cuh"

namespace pyuqfast::cuda {

constexpr int kDrawThreads = 1024;
constexpr int kDigitBits = 4, kDigits = 1 << kDigitBits;
constexpr int kDrawLoads = 8;  // for each thread, all issued before the first is used

// An integer that sorts as the logit does. Adding 0 makes -0 tie with 0.
__device__ __forceinline__ unsigned sort_key(float logit) {
  const unsigned bits = __float_as_uint(logit + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

template <class T>
struct DrawRow {
  // The leading bits of a key that tell two values of T apart.
  static constexpr int kKeyBits = sizeof(T) == 4 ? 32 : std::is_same_v<T, BFloat16> ? 16 : 20;

  const T* logits;
  int64_t step;
  int vocab;
  float top, scale;
  unsigned least;  // the least key that is kept

  // Calls `visit` with logits first, first + stride and so on below `end`, and with some -inf.
  template <class Visit>
  __device__ __forceinline__ void for_each(int first, int end, int stride, Visit visit) const {
    for (; first < end; first += kDrawLoads * stride) {
      float x[kDrawLoads];
#pragma unroll
      for (int i = 0; i < kDrawLoads; ++i) {
        const int token = first + i * stride;
        x[i] = token < end ? to_float(logits[token * step]) : -INFINITY;
      }
#pragma unroll
      for (int i = 0; i < kDrawLoads; ++i) visit(x[i]);
    }
  }

  __device__ __forceinline__ float weight(float logit) const {
    return sort_key(logit) >= least ? exp2f((logit - top) * scale) : 0;
  }
};

__device__ __forceinline__ float warp_sum(float value) {
  return across_lanes(value, [](float a, float b) { return a + b; });
}

// The largest logit, or +inf if there is a NaN.
template <class T>
__device__ __forceinline__ float largest(const DrawRow<T>& row) {
  __shared__ float tops[kWarp];
  float top = -INFINITY;
  row.for_each(threadIdx.x, row.vocab, blockDim.x,
               [&](float x) { top = x != x ? INFINITY : fmaxf(top, x); });
  top = across_lanes(top, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x % kWarp == 0) tops[threadIdx.x / kWarp] = top;
  __syncthreads();  // every thread reads every warp's maximum
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) top = fmaxf(top, tops[warp]);
  return top;
}

// The largest key such that the tokens at or above it are `wanted` in number (kByCount), or hold
// that share of the weight.
template <bool kByCount, class T>
__device__ __forceinline__ unsigned least_kept(const DrawRow<T>& row, double wanted) {
  __shared__ float warp_bins[kWarp][kDigits];
  __shared__ double block_bins[kDigits];
  unsigned prefix = 0;
  for (int known = 0; known < row.kKeyBits; known += kDigitBits) {
    const int shift = 32 - known - kDigitBits;
    float bins[kDigits] = {};
    row.for_each(threadIdx.x, row.vocab, blockDim.x, [&](float x) {
      const unsigned digit = (sort_key(x) ^ prefix) >> shift;
      if (digit >= kDigits || x == -INFINITY) return;  // its leading digits are not `prefix`
      const float amount = kByCount ? 1 : row.weight(x);
      // Selects, because a run-time index would put the array in local memory.
#pragma unroll
      for (unsigned d = 0; d < kDigits; ++d) bins[d] += d == digit ? amount : 0;
    });
#pragma unroll
    for (int d = 0; d < kDigits; ++d) {
      const float sum = warp_sum(bins[d]);
      if (threadIdx.x % kWarp == 0) warp_bins[threadIdx.x / kWarp][d] = sum;
    }
    __syncthreads();  // the first threads read every warp's bins
    if (threadIdx.x < kDigits) {
      double sum = 0;
      for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp)
        sum += warp_bins[warp][threadIdx.x];
      block_bins[threadIdx.x] = sum;
    }
    __syncthreads();  // and every thread reads their totals
    if (!kByCount && known == 0) {
      double total = 0;
      for (int d = 0; d < kDigits; ++d) total += block_bins[d];
      wanted *= total;
    }
    // If all the bins together fall short, through rounding or too large a k, all are kept.
    unsigned digit = kDigits - 1;
    for (; digit > 0 && block_bins[digit] < wanted; --digit) wanted -= block_bins[digit];
    prefix |= digit << shift;
  }
  return prefix;
}

// The token at which the running total of the weights passes `quantile` of their sum.
template <class T>
__device__ __forceinline__ int invert(const DrawRow<T>& row, double quantile) {
  __shared__ float masses[kWarp];
  const int warps = blockDim.x / kWarp;
  int first = 0, end = row.vocab;
  for (bool whole = true; end - first > 1; whole = false) {
    const int part = static_cast<int>(ceil_div(end - first, warps));
    const int own = first + threadIdx.x / kWarp * part;
    float mass = 0;
    row.for_each(own + threadIdx.x % kWarp, lesser(own + part, end), kWarp,
                 [&](float x) { mass += row.weight(x); });
    mass = warp_sum(mass);
    __syncthreads();  // a slower warp may still be reading the last round's masses
    if (threadIdx.x % kWarp == 0) masses[threadIdx.x / kWarp] = mass;
    __syncthreads();  // every thread reads every warp's mass
    if (whole) {
      double total = 0;
      for (int warp = 0; warp < warps; ++warp) total += masses[warp];
      quantile *= total;
    }
    // Rounding may leave a little over at the end: it goes to the last part that has weight.
    int chosen = 0;
    double left = quantile;
    for (int warp = 0; warp < warps && left >= 0; left -= masses[warp++]) {
      if (masses[warp] > 0) chosen = warp, quantile = left;
    }
    first += chosen * part;
    end = lesser(first + part, end);
  }
  return first;
}

// A block has at least two warps. Every branch here is taken by the whole block alike.
template <class T>
__global__ void __launch_bounds__(kDrawThreads) draw_tokens(const __grid_constant__ DrawCall call) {
  const int64_t index = call.rows[blockIdx.x];
  int token = -1;
  if (index >= 0 && index < call.logits.rows) {
    const bool greedy = call.temperature == 0;
    DrawRow<T> row = {
        call.logits.row<T>(index),
        call.logits.step,
        static_cast<int>(call.logits.vocab),
        0,
        greedy ? 1 : static_cast<float>(kLog2E) / static_cast<float>(call.temperature),
        0};
    row.top = largest(row);
    if (row.top > -INFINITY && row.top < INFINITY) {
      if (greedy) row.least = sort_key(row.top);
      if (!greedy && call.top_k) row.least = least_kept<true>(row, static_cast<double>(call.top_k));
      if (!greedy && call.top_p < 1) {
        const unsigned nucleus = least_kept<false>(row, call.top_p);
        row.least = nucleus > row.least ? nucleus : row.least;
      }
      token = invert(row, greedy ? 0 : call.uniforms[blockIdx.x]);
    }
  }
  if (threadIdx.x == 0) call.tokens[blockIdx.x] = token;
}

}  // namespace pyuqfast::cuda

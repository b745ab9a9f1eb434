// Draws tokens with temperature, top-k and top-p, by inverting the cumulative distribution. Nothing
// is sorted, and the logits are read once.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kRunVectors = 32;  // a float sums this many vectors; a double sums the runs

// The total of one run's weights that are at least `least`.
PYUQFAST_INLINE float run_mass(const Vec* run, float least) {
  Vec sums[4] = {};
  for (int i = 0; i < kRunVectors; ++i) sums[i % 4] += run[i] < least ? Vec{} : run[i];
  return sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
}

inline double mass(const Vec* weights, int64_t runs, float least) {
  double total = 0;
  for (int64_t run = 0; run < runs; ++run) total += run_mass(weights + run * kRunVectors, least);
  return total;
}

// The largest weight, from `least` up, that `is_enough` accepts as the smallest to keep. Positive
// floats sort as their bits do, so bisect on those.
template <class IsEnough>
float least_kept(float least, IsEnough is_enough) {
  uint32_t enough = read<uint32_t>(&least), too_few = 0x40000000;  // 2
  while (too_few - enough > 1) {
    const uint32_t middle = enough + (too_few - enough) / 2;
    (is_enough(read<float>(&middle)) ? enough : too_few) = middle;
  }
  return read<float>(&enough);
}

inline int64_t count_from(const Vec* weights, int64_t vectors, float least) {
  Vec counts = {};
  for (int64_t i = 0; i < vectors; ++i) counts += weights[i] < least ? Vec{} : splat(1);
  return static_cast<int64_t>(sum_of(counts));
}

// The token at which the running total of the kept weights passes `quantile`.
inline int64_t invert(const Vec* weights, int64_t runs, float least, double quantile) {
  int64_t run = 0;
  double left = quantile;
  for (int64_t next = 0; next < runs && quantile >= 0; ++next) {
    const float run_total = run_mass(weights + next * kRunVectors, least);
    if (run_total == 0) continue;
    run = next;
    left = quantile;
    quantile -= run_total;
  }
  // Rounding may leave a little over at the end of the run: it goes to the last kept token.
  int64_t token = -1;
  for (int64_t i = run * kRunVectors * kLanes; i < (run + 1) * kRunVectors * kLanes; ++i) {
    const float weight = weights[i / kLanes][i % kLanes];
    if (weight < least || weight == 0) continue;
    token = i;
    if ((left -= weight) < 0) break;
  }
  return token;
}

template <class T>
int64_t draw_token(const DrawCall& call, const T* row, double uniform) {
  const int64_t vocab = call.logits.vocab, step = call.logits.step;
  const int64_t runs = ceil_div(vocab, kRunVectors * kLanes), vectors = runs * kRunVectors;
  Vec* weights = static_cast<Vec*>(scratch(Slot::kTask, vectors * sizeof(Vec)));
  Vec tops = splat(-INFINITY);
  for (int64_t i = 0; i < vectors; ++i) {
    const int64_t left = vocab - i * kLanes;
    weights[i] = left > 0 ? load(row + i * kLanes * step, left, -INFINITY, step) : splat(-INFINITY);
    tops = max(weights[i], tops);
  }
  const float top = max_of(tops);
  const bool greedy = call.temperature == 0;
  const Exp exp(greedy ? 1e30 : 1 / call.temperature);
  for (int64_t i = 0; i < vectors; ++i) weights[i] = exp(weights[i] - top);

  double total = mass(weights, runs, 0);
  if (!(total > 0)) return -1;
  float least = 0;
  if (call.top_k) {
    least = least_kept(0, [&](float x) { return count_from(weights, vectors, x) >= call.top_k; });
    total = mass(weights, runs, least);
  }
  if (call.top_p < 1) {
    least =
        least_kept(least, [&](float x) { return mass(weights, runs, x) >= call.top_p * total; });
    total = mass(weights, runs, least);
  }
  return invert(weights, runs, least, greedy ? 0 : uniform * total);
}

inline void draw(const DrawCall& call) {
  with_dtype(call.logits.dtype, [&](auto type) {
    parallel_for(call.count, [&](int64_t i) {
      const auto* row = call.logits.row<decltype(type)>(call.rows[i]);
      call.tokens[i] = draw_token(call, row, call.uniforms[i]);
    });
  });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

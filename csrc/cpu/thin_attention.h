// Attention of a single head of one query, for keys that too few queries see to fill a vector: a
// path's own tokens, and all of them where there is one path. A head's elements lie across the
// lanes.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

// cap * tanh(x / cap)
PYUQFAST_INLINE Vec soft_cap(Vec x, float cap) {
  const Vec y = x / cap, square = y * y;
  const Vec series = y + y * square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315)));
  const Vec e = Exp(2)(y > 0 ? -y : y), far = (1 - e) / (1 + e);
  return cap * (square < 0.0625f ? series : y > 0 ? far : -far);  // 1 - e cancels near 0
}

// A running softmax. Its maximum is an exponent of two, and the sums are relative to that power.
template <class T>
class ThinQuery {
 public:
  ThinQuery() = default;

  // `memory` has room for a key and a value in float. Both are whole vectors.
  template <class Input>
  PYUQFAST_INLINE ThinQuery(const AttentionCall& call, const Input* query, float max, Vec* memory)
      : call_(&call), query_(memory), sums_(memory + call.key.size / kLanes), max_(max) {
    for (int64_t d = 0; d < call.key.size; d += kLanes) query_[d / kLanes] = load(query + d);
    std::memset(sums_, 0, call.value.size * sizeof(float));
  }

  // Attends to the first `count` of these slots. The rest must be readable too. It fetches the
  // slots that are `ahead` as it goes.
  PYUQFAST_INLINE void attend(const T* const (&slots)[kLanes], int64_t count,
                              const T* const (&ahead)[kLanes]) {
    const auto part = [&](int i, int64_t d) PYUQFAST_INLINE_LAMBDA {
      // Each step of d fetches for other slots, so that the prefetches are evenly spread.
      if ((d / kLanes + i) % kVectorsInALine == 0) __builtin_prefetch(ahead[i] + d, 0, 2);
      return load(slots[i] + d);
    };
    const int64_t key_size = call_->key.size;
    Vec products[kLanes] = {};
    for (int64_t d = 0; d < key_size; d += kLanes) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) products[i] += query_[d / kLanes] * part(i, d);
    }
    Vec scores = sums_of(products) * call_->scale;
    if (call_->softcap != 0) scores = soft_cap(scores, call_->softcap);
    scores = lane_numbers() < static_cast<int32_t>(count) ? scores * static_cast<float>(kLog2E)
                                                          : splat(-INFINITY);
    const Vec top = max(splat(max_of(scores)), splat(max_));
    const Vec shrink = power_of_two<false>(max_ - top);
    alignas(64) float weights[kLanes];
    store(weights, power_of_two<false>(scores - top));
    max_ = top[0];
    totals_ = totals_ * shrink + load(weights);
    asm("" : "+m"(weights));  // A broadcast costs less from memory than from a register.
    for (int64_t d = 0; d < call_->value.size; d += kLanes) {
      Vec halves[2] = {sums_[d / kLanes] * shrink, {}};
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) halves[i % 2] += weights[i] * part(i, key_size + d);
      sums_[d / kLanes] = halves[0] + halves[1];
    }
  }

  PYUQFAST_INLINE float max_score() const { return max_; }
  PYUQFAST_INLINE float total() const { return sum_of(totals_); }
  PYUQFAST_INLINE float sum(int64_t d) const { return sums_[d / kLanes][d % kLanes]; }

 private:
  static constexpr int kVectorsInALine = 64 / (kLanes * sizeof(T));

  const AttentionCall* call_ = nullptr;
  Vec* query_ = nullptr;
  Vec* sums_ = nullptr;
  Vec totals_ = {};
  float max_ = 0;
};

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

// A short causal convolution over the token tree. A token's window is its last few ancestors.
#pragma once

#include "cpu/elementwise.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kConvolvedChannels = 512, kConvolvedTokens = 128;  // by one task

template <class T>
void convolve_some(const ConvolveCall& call, int64_t first, int64_t first_token) {
  const HistoryPlan plan = call.plan;
  const int width = plan.window + 1;
  const int64_t count = lesser<int64_t>(kConvolvedChannels, call.channels - first);
  alignas(64) float weights[ConvolveCall::kMaxWidth][kConvolvedChannels];  // nearest token first
  const T* stored = static_cast<const T*>(call.weight) + first * width;
  for (int64_t c = 0; c < round_up(count, kLanes); ++c) {
    for (int w = 0; w < width; ++w)
      weights[w][c] = c < count ? scalar(stored + (c + 1) * width - 1 - w) : 0;
  }
  const T* bias = call.bias ? static_cast<const T*>(call.bias) + first : nullptr;
  const auto kept = [&](int64_t slot) {
    return static_cast<T*>(call.windows) + slot * call.channels + first;
  };

  for (int64_t t = first_token; t < lesser<int64_t>(first_token + kConvolvedTokens, plan.rows());
       ++t) {
    const T* inputs[ConvolveCall::kMaxWidth] = {call.input.at<T>(t) + first};
    int seen = 1;
    for (int32_t source; seen < width && (source = plan.row(t)[seen - 1]) != -1; ++seen) {
      inputs[seen] = source < 0 ? call.input.at<T>(plan.flip(source)) + first : kept(source);
    }
    T* output = static_cast<T*>(call.output) + t * call.channels + first;
    for (int64_t c = 0, left = count; left > 0; c += kLanes, left -= kLanes) {
      Vec sum = bias ? load(bias + c, left) : Vec{};
      for (int w = 0; w < seen; ++w) sum += load(weights[w] + c) * load(inputs[w] + c, left);
      store(output + c, activate(call.activation, sum), left);
    }
    if (plan.window_slot(t) >= 0)
      std::memcpy(kept(plan.window_slot(t)), inputs[0], count * sizeof(T));
  }
}

inline void convolve(const ConvolveCall& call) {
  const int64_t parts = ceil_div(call.channels, kConvolvedChannels);
  with_dtype(call.dtype, [&](auto type) {
    parallel_for(parts * ceil_div(call.plan.rows(), kConvolvedTokens), [&](int64_t task) {
      convolve_some<decltype(type)>(call, task % parts * kConvolvedChannels,
                                    task / parts * kConvolvedTokens);
    });
  });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

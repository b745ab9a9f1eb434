// The gradient of the logits. A row is read twice, the second time from the cache.
#pragma once

#include "core/gradient.h"
#include "cpu/logprobs.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

template <class T>
void row_gradient(const GradientCall& call, int64_t row) {
  const Logits& logits = call.forward.logits;
  const int64_t vocab = logits.vocab, step = logits.step;
  T* output = static_cast<T*>(call.logit_grads) + row * vocab;
  if (call.is_idle(row)) {
    std::memset(output, 0, vocab * sizeof(T));
    return;
  }
  const double scale = call.forward.inverse_temperature;
  const T* input = logits.row<T>(row);
  const auto reduce = call.entropy_grads ? reduce_row<true, T> : reduce_row<false, T>;
  const RowGradient gradient = call.of_row(row, reduce(input, vocab, step, scale));

  // In floats until the targets are in, since a likely target's two terms nearly cancel.
  auto* floats = static_cast<float*>(scratch(Slot::kTask, round_up(vocab, kLanes) * sizeof(float)));
  const Exp exp(scale);
  for (int64_t i = 0; i < vocab; i += kLanes) {
    const Vec d = load(input + i * step, vocab - i, -INFINITY, step) - gradient.max;
    store(floats + i, exp(d) * (gradient.level + gradient.slope * exp.split(d).argument));
  }
  for (int64_t i = call.first_target(row); i < call.first_target(row + 1); ++i) {
    if (call.target_grad(i) == 0) continue;
    floats[call.forward.targets[i]] += static_cast<float>(call.target_grad(i) * scale);
  }
  for (int64_t i = 0; i < vocab; i += kLanes) store(output + i, load(floats + i), vocab - i);
}

inline void gradient(const GradientCall& call) {
  const Logits& logits = call.forward.logits;
  const int64_t per_task = ceil_div(1 << 19, logits.vocab);  // so threads fill different pages
  with_dtype(logits.dtype, [&](auto type) {
    parallel_for(ceil_div(logits.rows, per_task), [&](int64_t task) {
      const int64_t end = lesser((task + 1) * per_task, logits.rows);
      for (int64_t row = task * per_task; row < end; ++row) row_gradient<decltype(type)>(call, row);
    });
  });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

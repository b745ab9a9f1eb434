// The backward pass of the log-probability ops, and the steps that CPU and GPU share.
//
// A row's softmax state is found again, and not saved. A saved logsumexp would be rounded to a
// float, which spoils the probabilities of large logits.
#pragma once

#include "core/logprobs.h"

namespace pyuqfast {

// With d = logit - max, a logit's gradient is exp(d / temperature) * (level + slope * d). A target
// adds its own gradient, divided by the temperature.
struct RowGradient {
  float max, level, slope;
};

struct GradientCall {
  LogprobCall forward;  // its logits, temperature and targets; it has no outputs

  const float* logprob_grads;                    // [n_targets]
  const float *entropy_grads, *logsumexp_grads;  // [rows] each, or null
  void* logit_grads;                             // [rows, V], contiguous, of the logits' type

  PYUQFAST_INLINE int64_t first_target(int64_t row) const { return row * forward.targets_per_row; }

  // 0 for a target that is ignored, and NaN for one that is out of range.
  PYUQFAST_INLINE float target_grad(int64_t i) const {
    const int64_t target = forward.targets[i];
    if (target == forward.ignore_index) return 0;
    return target >= 0 && target < forward.logits.vocab ? logprob_grads[i] : NAN;
  }

  // Nothing depends on this row, so its gradient is 0 even if it is undefined.
  PYUQFAST_INLINE bool is_idle(int64_t row) const {
    for (int64_t i = first_target(row); i < first_target(row + 1); ++i) {
      if (target_grad(i) != 0) return false;
    }
    return !(entropy_grads && entropy_grads[row] != 0) &&
           !(logsumexp_grads && logsumexp_grads[row] != 0);
  }

  template <class Real>
  PYUQFAST_INLINE RowGradient of_row(int64_t row, const SoftmaxState<Real>& state) const {
    const Real scale = static_cast<Real>(forward.inverse_temperature);
    Real level = logsumexp_grads ? logsumexp_grads[row] : 0, slope = 0;
    for (int64_t i = first_target(row); i < first_target(row + 1); ++i) level -= target_grad(i);
    if (entropy_grads) {  // its derivative is -p * (log p + entropy)
      level += entropy_grads[row] * state.weighted / (1 + state.rest);
      slope = -entropy_grads[row] * scale;
    }
    const Real factor = state.defined() ? scale / (1 + state.rest) : Real(NAN);
    return {static_cast<float>(state.max), static_cast<float>(level * factor),
            static_cast<float>(slope * factor)};
  }
};

}  // namespace pyuqfast

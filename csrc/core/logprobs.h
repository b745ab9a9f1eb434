// One description for every log-probability op, and the steps that CPU and GPU share.
#pragma once

#include "core/ensemble.h"
#include "core/softmax_state.h"
#include "core/types.h"

namespace pyuqfast {

// Targets read rows of logits; runs of targets add up to paths; runs of paths form ensembles.
struct LogprobCall {
  Logits logits;
  double inverse_temperature;

  const int64_t* targets;
  int64_t n_targets;
  int64_t ignore_index;
  const int64_t* target_rows;  // ragged form; else each row has `targets_per_row` in turn
  int64_t targets_per_row;
  float* logprobs;  // [n_targets]

  float* entropy;  // [rows] each; all three or none
  float* logsumexp;
  int64_t* argmax;
  bool every_row;  // is read, even if all its targets are ignored

  int64_t n_paths;
  const int64_t* path_offsets;  // ragged form, [n_paths + 1]; else each path has `path_length`
  int64_t path_length;
  float* paths;  // [n_paths], or null

  int64_t n_ensembles;
  int64_t ensemble_size;
  float* ensembles;  // [n_ensembles], or null

  PYUQFAST_INLINE int64_t row_of(int64_t target) const {
    return target_rows ? target_rows[target] : target / targets_per_row;
  }

  PYUQFAST_INLINE int64_t path_start(int64_t path) const {
    if (!path_offsets) return path * path_length;
    return path_offsets[path] < 0 ? 0 : lesser(path_offsets[path], n_targets);
  }

  // A row of padding is never read.
  PYUQFAST_INLINE bool needs_row(int64_t row) const {
    if (every_row) return true;
    for (int64_t i = row * targets_per_row; i < (row + 1) * targets_per_row; ++i) {
      if (targets[i] != ignore_index) return true;
    }
    return false;
  }

  // Whether target `i` names a logit that exists.
  PYUQFAST_INLINE bool in_range(int64_t i) const {
    const int64_t row = row_of(i);
    return targets[i] >= 0 && targets[i] < logits.vocab && row >= 0 && row < logits.rows;
  }

  template <class Real>
  PYUQFAST_INLINE void write_stats(int64_t row, const SoftmaxState<Real>& state) const {
    entropy[row] = static_cast<float>(state.entropy());
    logsumexp[row] = static_cast<float>(state.logsumexp(static_cast<Real>(inverse_temperature)));
    argmax[row] = state.defined() ? state.argmax : -1;
  }

  // Sums a path's finished `logprobs` into `paths`. Returns the sum, or kPadding.
  PYUQFAST_INLINE double write_path(int64_t path) const {
    double sum = 0;
    bool padding = true;
    for (int64_t i = path_start(path), end = path_start(path + 1); i < end; ++i) {
      sum += logprobs[i];
      padding = padding && targets[i] == ignore_index;
    }
    paths[path] = padding ? -INFINITY : static_cast<float>(sum);
    return padding ? kPadding : sum;
  }
};

}  // namespace pyuqfast

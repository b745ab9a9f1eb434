// From tensors to checked calls, for the kernels that run on a CPU and on a GPU.
#pragma once

#include <string>

#include "core/draw.h"
#include "core/gradient.h"
#include "core/logprobs.h"
#include "tensor.h"

namespace pyuqfast {

// All but the first three may be null. LogprobCall says what each means.
struct LogprobTensors {
  const Tensor *logits, *targets, *logprobs;
  const Tensor *entropy, *argmax, *logsumexp;
  const Tensor *target_rows, *path_offsets, *paths, *ensembles;
};

inline void require_temperature(double temperature) {
  require(temperature >= 1e-20 && temperature <= 1e20, "temperature is outside [1e-20, 1e20]");
}

// The inputs alone. Without `target_rows`, each row has as many targets.
inline LogprobCall logprob_inputs(const Tensor& logits, const Tensor& targets,
                                  const Tensor* target_rows, double temperature,
                                  int64_t ignore_index) {
  require_temperature(temperature);
  LogprobCall call = {};
  call.logits = logits.as_logits();
  call.inverse_temperature = 1 / temperature;
  call.n_targets = targets.count();
  call.targets = targets.array<int64_t>(call.n_targets, logits, "targets");
  call.ignore_index = ignore_index;
  if (const int64_t rows = call.logits.rows; target_rows) {
    call.target_rows = target_rows->array<int64_t>(call.n_targets, logits, "target_rows");
  } else {
    call.targets_per_row = rows ? call.n_targets / rows : 0;
    require(call.targets_per_row * rows == call.n_targets, "each row needs as many targets");
  }
  return call;
}

// Checks dtypes, shapes and devices, and reads no data.
inline LogprobCall logprob_call(const LogprobTensors& t, double temperature, int64_t ignore_index) {
  const Tensor& logits = *t.logits;
  LogprobCall call = logprob_inputs(logits, *t.targets, t.target_rows, temperature, ignore_index);
  const int64_t rows = call.logits.rows;
  call.logprobs = t.logprobs->array<float>(call.n_targets, logits, "logprobs");
  call.every_row = t.entropy || t.target_rows;
  if (t.entropy || t.argmax || t.logsumexp) {
    require(t.entropy && t.argmax && t.logsumexp && !t.paths, "give three statistics and no paths");
    call.entropy = t.entropy->array<float>(rows, logits, "entropy");
    call.argmax = t.argmax->array<int64_t>(rows, logits, "argmax");
    call.logsumexp = t.logsumexp->array<float>(rows, logits, "logsumexp");
  }
  require(!!t.paths == !!t.path_offsets + !!t.ensembles, "paths need path_offsets or ensembles");
  if (t.paths) {
    call.n_paths = t.paths->count();
    call.paths = t.paths->array<float>(call.n_paths, logits, "paths");
  }
  if (t.path_offsets) {
    call.path_offsets = t.path_offsets->array<int64_t>(call.n_paths + 1, logits, "path_offsets");
  }
  if (t.ensembles) {
    call.path_length = t.targets->last_size();
    require(t.targets->count(1) == call.n_paths, "paths has the wrong size");
    call.ensemble_size = t.paths->last_size();
    call.n_ensembles = t.paths->count(1);
    call.ensembles = t.ensembles->array<float>(call.n_ensembles, logits, "ensembles");
  }
  return call;
}

// The last two may be null.
struct GradientTensors {
  const Tensor *logits, *targets, *logit_grads, *logprob_grads;
  const Tensor *entropy_grads, *logsumexp_grads;
};

inline GradientCall gradient_call(const GradientTensors& t, double temperature,
                                  int64_t ignore_index) {
  const Tensor& logits = *t.logits;
  LogprobCall forward = logprob_inputs(logits, *t.targets, nullptr, temperature, ignore_index);
  forward.every_row = t.entropy_grads || t.logsumexp_grads;
  const auto of_rows = [&](const Tensor* grads) {
    return grads ? grads->array<float>(forward.logits.rows, logits, "a gradient") : nullptr;
  };
  return {forward, t.logprob_grads->array<float>(forward.n_targets, logits, "logprob_grads"),
          of_rows(t.entropy_grads), of_rows(t.logsumexp_grads),
          t.logit_grads->array_like(logits.count(), logits, "logit_grads")};
}

// On the CPU a bad target is an error. A GPU gives NaN, since looking would mean waiting for it.
inline void require_targets_in_range(const LogprobCall& call) {
  for (int64_t i = 0; i < call.n_targets; ++i) {
    if (call.targets[i] == call.ignore_index || call.in_range(i)) continue;
    require(call.row_of(i) >= 0 && call.row_of(i) < call.logits.rows, "a row is out of range");
    throw std::invalid_argument("target " + std::to_string(call.targets[i]) +
                                " is out of range for a vocabulary of " +
                                std::to_string(call.logits.vocab) + ".");
  }
}

inline DrawCall draw_call(const Tensor& logits, const Tensor& rows, const Tensor& uniforms,
                          const Tensor& tokens, double temperature, double top_p, int64_t top_k) {
  if (temperature != 0) require_temperature(temperature);
  require(top_p > 0 && top_p <= 1, "top_p is outside (0, 1]");
  require(top_k >= 0, "top_k is negative");
  const int64_t count = rows.count();
  return {logits.as_logits(),
          temperature,
          top_p,
          top_k,
          count,
          rows.array<int64_t>(count, logits, "rows"),
          uniforms.array<double>(count, logits, "uniforms"),
          tokens.array<int64_t>(count, logits, "tokens")};
}

}  // namespace pyuqfast

// The decoder's work between its products. A norm or a rotation takes torch seven operations, whose
// fixed costs add up to a fifth of a decode step.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

template <class Body>
void for_each_row(int64_t rows, int64_t row_size, Body body) {
  const int64_t per_task = ceil_div(1 << 15, row_size);
  parallel_for(ceil_div(rows, per_task), [&](int64_t task) {
    for (int64_t row = task * per_task; row < lesser((task + 1) * per_task, rows); ++row) body(row);
  });
}

// factor * sigmoid(y)
PYUQFAST_INLINE Vec times_sigmoid(Vec factor, Vec y) {
  const Vec e = Exp(1)(y > 0 ? -y : y);
  return (y > 0 ? factor : factor * e) / (1 + e);
}

// GELU is x * sigmoid(y) too, since (1 + tanh(z)) / 2 = sigmoid(2 z).
PYUQFAST_INLINE Vec activate(Activation activation, Vec x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kSquaredRelu) return x < 0 ? Vec{} : x * x;
  const Vec y = activation == Activation::kGeluTanh ? x * (1.59576912f + 0.0713548163f * x * x) : x;
  return times_sigmoid(activation == Activation::kSigmoid ? splat(1) : x, y);
}

PYUQFAST_INLINE Vec gated(Activation activation, Vec gate, Vec partner) {
  if (activation != Activation::kClampedSilu) return partner * activate(activation, gate);
  constexpr float kLimit = 7, kSlope = 1.702f;
  gate = gate > kLimit ? splat(kLimit) : gate;
  partner = partner > kLimit ? splat(kLimit) : partner < -kLimit ? splat(-kLimit) : partner;
  return (partner + 1) * times_sigmoid(gate, kSlope * gate);
}

template <class T>
PYUQFAST_INLINE float sum_of_squares(const T* input, int64_t size) {
  Vec squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec x = load(input + i, size - i);
    squares += x * x;
  }
  return sum_of(squares);
}

// T is the type of the norm's weight.
template <class T, class Input, class Output>
PYUQFAST_INLINE void norm_row(const Input* input, int64_t size, const Norm& norm,
                              const float* residual, Output* output) {
  const float scale = 1 / sqrtf(sum_of_squares(input, size) / size + norm.epsilon);
  for (int64_t i = 0; i < size; i += kLanes) {
    const auto part = [&](const auto* from) { return load(from + i, size - i); };
    const Vec y = part(input) * scale * (part(static_cast<const T*>(norm.weight)) + norm.offset);
    store(output + i, residual ? y + part(residual) : y, size - i);
  }
}

template <class T, class Input, class Output>
void norm_of(const NormCall& call) {
  for_each_row(call.rows, call.size, [&](int64_t row) {
    const int64_t at = row * call.size;
    Norm own = call.norm;
    if (call.groups > 1)
      own.weight = static_cast<const T*>(own.weight) + row % call.groups * call.size;
    norm_row<T>(static_cast<const Input*>(call.input) + at, call.size, own,
                call.residual ? call.residual + at : nullptr,
                static_cast<Output*>(call.output) + at);
  });
}

inline void norm(const NormCall& call) {
  with_dtype(call.dtype, [&](auto type) {
    using T = decltype(type);
    if (call.residual || call.has_float_output) return norm_of<T, float, float>(call);
    if (call.has_float_input) return norm_of<T, float, T>(call);
    norm_of<T, T, T>(call);
  });
}

inline void scale(const ScaleCall& call) {
  with_dtype(call.dtype, [&](auto type) {
    for_each_row(call.rows, call.size, [&](int64_t row) {
      const float* input = call.input + row * call.size;
      auto* output = static_cast<decltype(type)*>(call.output) + row * call.size;
      for (int64_t i = 0, left = call.size; left > 0; i += kLanes, left -= kLanes)
        store(output + i, load(input + i, left) * call.factor, left);
    });
  });
}

template <class T>
void interleaved_gate_of(const GateCall& call) {
  for_each_row(call.rows, call.size, [&](int64_t row) {
    const T* pairs = call.gate.at<T>(row);
    T* output = call.output.at<T>(row);
    for (int64_t i = 0, left = call.size; left > 0; i += kLanes, left -= kLanes) {
      alignas(64) float both[2 * kLanes] = {};
      store(both, load(pairs + 2 * i, 2 * left));
      if (2 * left > kLanes) store(both + kLanes, load(pairs + 2 * i + kLanes, 2 * left - kLanes));
      Vec gates = {}, partners = {};
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        gates[lane] = both[2 * lane];
        partners[lane] = both[2 * lane + 1];
      }
      store(output + i, gated(call.activation, gates, partners), left);
    }
  });
}

template <class T, class Gate>
void gate_of(const GateCall& call) {
  for_each_row(call.rows, call.size, [&](int64_t row) {
    const T* input = call.input.at<T>(row);
    const Gate* gates = call.gate.at<Gate>(row);
    T* output = call.output.at<T>(row);
    for (int64_t i = 0, left = call.size; left > 0; i += kLanes, left -= kLanes) {
      store(output + i, gated(call.activation, load(gates + i, left), load(input + i, left)), left);
    }
  });
}

inline void gate(const GateCall& call) {
  with_dtype(call.dtype, [&](auto type) {
    using T = decltype(type);
    if (call.is_interleaved) return interleaved_gate_of<T>(call);
    if (call.has_float_gate) return gate_of<T, float>(call);
    gate_of<T, T>(call);
  });
}

inline void mix(const MixCall& call) {
  with_dtype(call.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_row(call.tokens, call.size * call.picked, [&](int64_t token) {
      float* output = call.output + token * call.size;
      for (int64_t i = 0, left = call.size; left > 0; i += kLanes, left -= kLanes) {
        Vec sum = load(output + i, left);
        for (int64_t n = token * call.picked; n < (token + 1) * call.picked; ++n) {
          sum += call.weights[n] *
                 load(static_cast<const T*>(call.rows) + call.picks[n] * call.size + i, left);
        }
        store(output + i, sum, left);
      }
    });
  });
}

inline void rotate(const RotateCall& call) {
  with_dtype(call.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t pairs = call.pairs;
    for_each_row(call.tokens, call.heads.heads * call.heads.size, [&](int64_t token) {
      for (int64_t head = 0; call.norm.weight && head < call.heads.heads; ++head) {
        float* own = call.heads.at<float>(head, token);
        norm_row<T>(own, call.heads.size, call.norm, nullptr, own);
      }
      for (int64_t i = 0; i < pairs; i += kLanes) {
        const Vec cos = load(call.cos + token * pairs + i, pairs - i);
        const Vec sin = load(call.sin + token * pairs + i, pairs - i);
        for (int64_t head = 0; head < call.heads.heads; ++head) {
          float* low = call.heads.at<float>(head, token) + i;
          const Vec x = load(low, pairs - i), y = load(low + pairs, pairs - i);
          store(low, x * cos - y * sin, pairs - i);
          store(low + pairs, y * cos + x * sin, pairs - i);
        }
      }
    });
  });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

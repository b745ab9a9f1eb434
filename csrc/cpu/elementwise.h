// Norms and rotary embedding. Each takes torch seven operations, whose fixed costs add up to a
// fifth of a decode step.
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

inline void norm(const NormCall& call) {
  with_dtype(call.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t size = call.size;
    for_each_row(call.rows, size, [&](int64_t row) {
      const T* input = static_cast<const T*>(call.input) + row * size;
      const T* weight = static_cast<const T*>(call.weight);
      T* output = static_cast<T*>(call.output) + row * size;
      const T* bias = static_cast<const T*>(call.bias);
      Vec sums = {}, squares = {};
      for (int64_t i = 0; call.centred && i < size; i += kLanes) sums += load(input + i, size - i);
      const float mean = call.centred ? sum_of(sums) / size : 0;
      for (int64_t i = 0; i < size; i += kLanes) {
        Vec x = load(input + i, size - i) - mean;
        for (int64_t lane = size - i; lane < kLanes; ++lane) x[lane] = 0;  // past the row's end
        squares += x * x;
      }
      const float scale = 1 / sqrtf(sum_of(squares) / size + call.epsilon);
      for (int64_t i = 0; i < size; i += kLanes) {
        const auto part = [&](const T* from) { return load(from + i, size - i); };
        Vec y = (part(input) - mean) * scale * (part(weight) + call.offset);
        if (call.residual) y += part(static_cast<const T*>(call.residual) + row * size);
        store(output + i, bias ? y + part(bias) : y, size - i);
      }
    });
  });
}

inline void rotate(const RotateCall& call) {
  with_dtype(call.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t half = call.size / 2, unturned = call.input.size - call.size;
    for_each_row(call.tokens, call.input.heads * 2 * half, [&](int64_t token) {
      const T* cos = static_cast<const T*>(call.cos) + token * 2 * half;
      const T* sin = static_cast<const T*>(call.sin) + token * 2 * half;
      for (int64_t head = 0; head < call.input.heads; ++head) {
        const T* input = call.input.at<T>(head, token);
        T* output = call.output.at<T>(head, token);
        if (unturned) std::memmove(output + call.size, input + call.size, unturned * sizeof(T));
        for (int64_t i = 0; i < half; i += kLanes) {
          const auto low = [&](const T* from) { return load(from + i, half - i); };
          const auto high = [&](const T* from) { return low(from + half); };
          const Vec x = low(input), y = high(input);  // first, since the output may be the input
          store(output + i, x * low(cos) - y * low(sin), half - i);
          store(output + half + i, y * high(cos) + x * high(sin), half - i);
        }
      }
    });
  });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

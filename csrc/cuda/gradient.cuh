// The backward pass's second launch: each block writes the gradient of one slice of one row.
#pragma once

#include "core/gradient.h"
#include "cuda/finish.cuh"

namespace pyuqfast::cuda {

__device__ __forceinline__ void put(float* to, float x) { *to = x; }
__device__ __forceinline__ void put(Float16* to, float x) {
  to->bits = __half_as_ushort(__float2half_rn(x));
}
__device__ __forceinline__ void put(BFloat16* to, float x) {
  const unsigned bits = __float_as_uint(x);
  to->bits = static_cast<uint16_t>((x == x ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000) >> 16);
}

// The grid is that of `reduce_slices`. Neighbouring threads take neighbouring logits, so reads and
// writes coalesce at any alignment, and each logit has one owner, who adds its targets.
template <class T>
__global__ void __launch_bounds__(kSliceThreads)
    write_gradient(const __grid_constant__ GradientCall call, Slices slices) {
  constexpr int kShare = kSliceBytes / sizeof(T) / kSliceThreads;
  const Logits& logits = call.forward.logits;
  const int64_t row = blockIdx.x;
  const int first = blockIdx.y * kSliceThreads * kShare + threadIdx.x;
  const int vocab = static_cast<int>(logits.vocab);
  float x[kShare] = {};

  if (!call.is_idle(row)) {  // the whole block, so every lane takes part in the merge
    const T* input = logits.row<T>(row);
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int index = first + i * kSliceThreads;
      if (index < vocab) x[i] = to_float(input[index * logits.step]);
    }
    const float scale = static_cast<float>(call.forward.inverse_temperature);
    const RowGradient gradient = call.of_row(row, merge_row(slices, row, scale));
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const float d = x[i] - gradient.max, term = exp2f(d * (scale * static_cast<float>(kLog2E)));
      x[i] = term * (gradient.level + gradient.slope * (term > 0 ? d : 0));  // d may be -inf
    }
    for (int64_t t = call.first_target(row); t < call.first_target(row + 1); ++t) {
      const uint64_t place = static_cast<uint64_t>(call.forward.targets[t]) - first;
      if (place >= kSliceThreads * kShare || place % kSliceThreads != 0) continue;
      const float own = call.target_grad(t) * scale;
#pragma unroll
      for (int i = 0; i < kShare; ++i)
        x[i] += static_cast<int>(place) == i * kSliceThreads ? own : 0;
    }
  }

  T* output = static_cast<T*>(call.logit_grads) + row * vocab;
#pragma unroll
  for (int i = 0; i < kShare; ++i) {
    const int index = first + i * kSliceThreads;
    if (index < vocab) put(output + index, x[i]);
  }
}

}  // namespace pyuqfast::cuda

// Element types and the view of a logits tensor, for host and device.
#pragma once

#include <cstdint>

// Always inlined: an out-of-line copy built for AVX-512 could be the one that the linker keeps.
#ifdef __CUDACC__
#define PYUQFAST_INLINE __host__ __device__ __forceinline__
#else
#define PYUQFAST_INLINE inline __attribute__((always_inline))
#endif

namespace pyuqfast {

enum class DType { kFloat32, kBFloat16, kFloat16 };

PYUQFAST_INLINE constexpr int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls `body` with a value of the C++ type that `dtype` names.
template <class Body>
inline void with_dtype(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat16:
      return body(Float16{});
  }
}

template <class T>
PYUQFAST_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

PYUQFAST_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
PYUQFAST_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A [..., V] tensor with any strides, addressed by row number. Strides count elements.
struct Logits {
  static constexpr int kMaxDims = 8;
  static constexpr int64_t kMaxVocab = 1 << 26;

  const void* data;
  DType dtype;
  int64_t rows;
  int64_t vocab;
  int64_t step;  // between neighbours in a row
  int dims;      // leading dimensions, innermost first; at least one
  int64_t sizes[kMaxDims];
  int64_t strides[kMaxDims];

  template <class T>
  PYUQFAST_INLINE const T* row(int64_t index) const {
    int64_t offset = 0;  // 64-bit: 16,384 rows of a 131,072-word vocabulary already pass 2^31
    for (int d = 0; d + 1 < dims; ++d) {
      offset += index % sizes[d] * strides[d];
      index /= sizes[d];
    }
    offset += index * strides[dims - 1];
    return static_cast<const T*>(data) + offset;
  }
};

}  // namespace pyuqfast

// Where a torch tensor's elements lie, and the checks that make it safe to hand to a kernel.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include "core/types.h"

namespace pyuqfast {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

struct Tensor {
  static constexpr int kMaxDims = 64;  // as in torch
  static constexpr int kCpu = -1;
  enum Element { kFloat32, kBFloat16, kFloat16, kFloat64, kInt64, kUInt8, kOther };

  void* data;
  int device;  // a GPU's number, or kCpu
  Element element;
  int dims;
  int64_t shape[kMaxDims], strides[kMaxDims];

  bool on_cpu() const { return device == kCpu; }

  // The product of the sizes, less the last `skipped`.
  int64_t count(int skipped = 0) const {
    int64_t product = 1;
    for (int d = 0; d < dims - skipped; ++d) product *= shape[d];
    return product;
  }

  int64_t last_size() const {
    require(dims > 0, "a tensor needs at least one dimension");
    return shape[dims - 1];
  }

  bool contiguous() const {
    int64_t expected = 1;
    for (int d = dims - 1; d >= 0; expected *= shape[d--]) {
      if (shape[d] != 1 && strides[d] != expected) return count() == 0;
    }
    return true;
  }

  DType dtype() const {
    if (element == kFloat32) return DType::kFloat32;
    if (element == kFloat16) return DType::kFloat16;
    require(element == kBFloat16, "expected float32, bfloat16 or float16");
    return DType::kBFloat16;
  }

  // The data of a contiguous tensor that holds `size` values of T, on the device of `other`.
  template <class T>
  T* array(int64_t size, const Tensor& other, const char* name) const {
    const Element wanted = std::is_same_v<T, float>     ? kFloat32
                           : std::is_same_v<T, double>  ? kFloat64
                           : std::is_same_v<T, uint8_t> ? kUInt8
                                                        : kInt64;
    check(element == wanted, size, other, name);
    return static_cast<T*>(data);
  }

  // The same, with the element type of `other`.
  void* array_like(int64_t size, const Tensor& other, const char* name) const {
    check(dtype() == other.dtype(), size, other, name);
    return data;
  }

  Logits as_logits() const {
    Logits logits = {data, dtype(), count(1), last_size(), strides[dims - 1], 0, {1}, {0}};
    require(logits.vocab > 0 && logits.vocab <= Logits::kMaxVocab, "logits need 1 to 2^26 columns");
    for (int d = dims - 2; d >= 0 && logits.rows > 0; --d) {
      if (shape[d] == 1) continue;
      const int inner = logits.dims - 1;
      if (inner >= 0 && strides[d] == logits.strides[inner] * logits.sizes[inner]) {
        logits.sizes[inner] *= shape[d];
        continue;
      }
      require(logits.dims < Logits::kMaxDims, "logits have over 8 separately strided dimensions");
      logits.sizes[logits.dims] = shape[d];
      logits.strides[logits.dims++] = strides[d];
    }
    if (logits.dims == 0) logits.dims = 1;
    return logits;
  }

 private:
  void check(bool right_type, int64_t size, const Tensor& other, const char* name) const {
    const char* fault = !right_type              ? " has the wrong dtype"
                        : count() != size        ? " has the wrong size"
                        : !contiguous()          ? " is not contiguous"
                        : device != other.device ? " is on another device"
                                                 : nullptr;
    if (fault) throw std::invalid_argument(std::string(name) + fault);
  }
};

}  // namespace pyuqfast

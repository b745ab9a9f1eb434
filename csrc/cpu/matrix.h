// A weight as the products read it: its bytes, and their format.
#pragma once

#include "core/types.h"

namespace pyuqfast::cpu {

// kPlain is the call's own dtype. kFp8 is E4M3, and the rest are GGUF's types.
enum class Format {
  kPlain,
  kFp8,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ8_0,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIq4Nl,
  kIq4Xs
};

struct BlockShape {
  const char* name;
  int size, bytes;
};

// In the order of Format.
constexpr BlockShape kBlockShapes[] = {
    {"", 1, 0},         {"FP8", 32, 32},    {"Q4_0", 32, 18},   {"Q4_1", 32, 20},
    {"Q5_0", 32, 22},   {"Q5_1", 32, 24},   {"Q8_0", 32, 34},   {"Q4_K", 256, 144},
    {"Q5_K", 256, 176}, {"Q6_K", 256, 210}, {"IQ4_NL", 32, 18}, {"IQ4_XS", 256, 136}};

struct Matrix {
  Format format;
  const void* data;
  int64_t rows, columns;
  int64_t row_bytes;        // from one row to the next
  bool transposed = false;  // a plain one is stored as [columns, rows], as GPT-2's are
  // FP8 has a scale for each row and each `scale_width` columns.
  const float* scales = nullptr;
  int64_t scale_width = 1, scales_per_row = 0;

  PYUQFAST_INLINE const uint8_t* row(int64_t index) const {
    return static_cast<const uint8_t*>(data) + index * row_bytes;
  }

  PYUQFAST_INLINE Matrix slice(int64_t first, int64_t count) const {
    Matrix part = *this;
    part.data = row(first);
    part.rows = count;
    part.scales += first * scales_per_row;
    return part;
  }
};

}  // namespace pyuqfast::cpu

// A weight as the products read it: its bytes, and their format.
#pragma once

#include <iterator>
#include <utility>

#include "core/types.h"

namespace pyuqfast::cpu {

// kPlain is floats of the matrix's dtype, and kFp8 is E4M3. kMxfp4Apart is MXFP4 as safetensors
// files have it, and kLevels is our own: see cpu/levels.h. The rest are GGUF's types.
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
  kIq4Xs,
  kQ2_K,
  kQ3_K,
  kMxfp4,
  kMxfp4Apart,
  kLevels
};

// Once a format is unpacked, a weight is scale * (code - centre) + offset. Each code is below twice
// the centre, or below 16 if the centre is 0.
struct Coding {
  int centre;
  int scale_width;  // the weights that share a scale, and any offset
  bool has_offsets;
};

struct BlockShape {
  const char* name;
  int size, bytes;
  Coding coding;
};

// In the order of Format.
constexpr BlockShape kBlockShapes[] = {
    {"", 1, 0, {}},
    {"FP8", 32, 32, {128, 32, false}},
    {"Q4_0", 32, 18, {8, 32, false}},
    {"Q4_1", 32, 20, {0, 32, true}},
    {"Q5_0", 32, 22, {16, 32, false}},
    {"Q5_1", 32, 24, {16, 32, true}},
    {"Q8_0", 32, 34, {128, 32, false}},
    {"Q4_K", 256, 144, {0, 32, true}},
    {"Q5_K", 256, 176, {16, 32, true}},
    {"Q6_K", 256, 210, {32, 16, false}},
    {"IQ4_NL", 32, 18, {128, 32, false}},
    {"IQ4_XS", 256, 136, {128, 32, false}},
    {"Q2_K", 256, 84, {0, 16, true}},
    {"Q3_K", 256, 110, {32, 16, false}},
    {"MXFP4", 32, 17, {16, 32, false}},
    {"MXFP4_APART", 32, 16, {16, 32, false}},
    {"LEVELS", 32, 24, {128, 16, false}},
};

PYUQFAST_INLINE constexpr BlockShape shape_of(Format format) {
  return kBlockShapes[static_cast<int>(format)];
}

// Calls `body` with `format` as a constant. It may not be kPlain.
template <int kNumber = 1, class Body>
PYUQFAST_INLINE void with_quantised_format(Format format, Body body) {
  if (format == Format(kNumber)) return body(std::integral_constant<Format, Format(kNumber)>{});
  if constexpr (kNumber + 1 < std::size(kBlockShapes))
    with_quantised_format<kNumber + 1>(format, body);
}

struct Matrix {
  Format format;
  const void* data;
  int64_t rows, columns;
  int64_t row_bytes;              // from one row to the next
  DType dtype = DType::kFloat32;  // of a plain one
  bool transposed = false;        // a plain one is stored as [columns, rows], as GPT-2's are
  // What the format keeps apart from its blocks: FP8's float scales, each for `scale_width` columns
  // of a row, or MXFP4's exponents, or the 16 levels that all the rows share.
  const uint8_t* apart = nullptr;
  int64_t scale_width = 1, apart_row_bytes = 0;

  template <class T>
  PYUQFAST_INLINE const T* apart_of(int64_t row) const {
    return reinterpret_cast<const T*>(apart + row * apart_row_bytes);
  }

  PYUQFAST_INLINE const uint8_t* row(int64_t index) const {
    return static_cast<const uint8_t*>(data) + index * row_bytes;
  }

  PYUQFAST_INLINE Matrix slice(int64_t first, int64_t count) const {
    Matrix part = *this;
    part.data = row(first);
    part.rows = count;
    part.apart = apart_of<uint8_t>(first);
    return part;
  }
};

}  // namespace pyuqfast::cpu

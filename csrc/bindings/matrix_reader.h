// Reads a weight, which is a tensor or a `Quantised` of pyuqfast/engine/kernels/quantised.py.
#pragma once

#include "bindings/argument.h"

namespace pyuqfast {

inline int64_t size_in(py::handle owner, const char* name) {
  const auto size = owner.attr(name).cast<int64_t>();
  require(size >= 0 && size <= 1 << 24, "a size is out of range");
  return size;
}

// From a `Quantised`.
inline cpu::Matrix quantised_matrix(py::handle weight) {
  const auto name = weight.attr("format").cast<std::string>();
  const auto *first = cpu::kBlockShapes, *end = std::end(cpu::kBlockShapes);
  const auto* block =
      std::find_if(first + 1, end, [&](const auto& one) { return one.name == name; });
  require(block != end, "the format is unknown");
  const auto data = weight.attr("data").cast<Argument>();
  require(data.on_cpu() && data.dims == 2 && data.count() > 0 && data.shape[1] % block->bytes == 0,
          "a quantised weight must be rows of whole blocks, on the CPU");
  const int64_t rows = data.shape[0], columns = data.shape[1] / block->bytes * block->size;
  require(columns <= 1 << 24, "a weight is too wide");
  cpu::Matrix matrix = {cpu::Format(block - first),
                        data.array<uint8_t>(data.count(), data, "a weight"), rows, columns,
                        data.shape[1]};
  if (matrix.format == cpu::Format::kFp8) {
    matrix.scale_width = size_in(weight, "scale_width");
    require(matrix.scale_width > 0 && matrix.scale_width % block->size == 0,
            "a scale must cover whole blocks");
    const int64_t each = ceil_div(columns, matrix.scale_width);
    const auto scales = weight.attr("scales").cast<Argument>();
    matrix.apart = reinterpret_cast<uint8_t*>(scales.array<float>(rows * each, data, "scales"));
    matrix.apart_row_bytes = each * sizeof(float);
  } else if (matrix.format == cpu::Format::kMxfp4Apart) {
    matrix.apart_row_bytes = columns / block->size;
    const auto scales = weight.attr("scales").cast<Argument>();
    matrix.apart = scales.array<uint8_t>(rows * matrix.apart_row_bytes, data, "scales");
  } else if (matrix.format == cpu::Format::kLevels) {
    matrix.apart = weight.attr("levels").cast<Argument>().array<uint8_t>(16, data, "levels");
  }
  return matrix;
}

// From a `Quantised`, or from a tensor. That has the dtype `like`, or any if that is float32.
inline cpu::Matrix as_matrix(py::handle weight, DType like, bool may_be_transposed = false) {
  if (py::hasattr(weight, "format")) return quantised_matrix(weight);
  Tensor stored = weight.cast<Argument>();
  require(stored.dims >= 2 && stored.count() > 0, "a weight must be [outputs, inputs]");
  const int64_t rows = stored.count(1), columns = stored.last_size();  // experts are stacked
  const int64_t element = size_of(stored.dtype());
  const bool transposed = may_be_transposed && !stored.contiguous();
  if (transposed) {
    std::swap(stored.shape[stored.dims - 2], stored.shape[stored.dims - 1]);
    std::swap(stored.strides[stored.dims - 2], stored.strides[stored.dims - 1]);
  }
  require(stored.on_cpu(), "a weight must be on the CPU");
  require(like == DType::kFloat32 || like == stored.dtype(), "a weight has the wrong dtype");
  return {cpu::Format::kPlain,
          stored.array_like(rows * columns, stored, "a weight"),
          rows,
          columns,
          element * (transposed ? 1 : columns),
          stored.dtype(),
          transposed};
}

}  // namespace pyuqfast

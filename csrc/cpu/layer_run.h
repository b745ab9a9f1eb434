// One pass of one layer. mixers.cpp and feed_forward.cpp hold its two parts.
#pragma once

#include "cpu/decoder.h"
#include "cpu/threads.h"

namespace pyuqfast::cpu {

class LayerRun {
 public:
  LayerRun(const Kernels& kernels, const DecoderLayer& layer, const LayerPass& pass, float* stream)
      : kernels_(kernels),
        layer_(layer),
        pass_(pass),
        stream_(stream),
        dtype_(layer.dtype),
        element_(size_of(dtype_)),
        hidden_(layer.hidden_size),
        tokens_(pass.tokens) {}

  void run();

 private:
  char* buffer(Slot slot, int64_t columns) const {
    return static_cast<char*>(scratch(slot, tokens_ * columns * element_));
  }

  float* float_buffer(Slot slot, int64_t columns) const {
    return static_cast<float*>(scratch(slot, tokens_ * columns * sizeof(float)));
  }

  Rows from_column(Rows rows, int64_t column) const { return from_column(rows, column, dtype_); }

  static Rows from_column(Rows rows, int64_t column, DType dtype) {
    return {static_cast<char*>(rows.data) + column * size_of(dtype), rows.stride};
  }

  LinearCall product(const Linear& linear, const void* from, int64_t rows, void* to) const {
    return {dtype_,
            rows,
            from,
            1,
            {{linear.weight, linear.bias, {to, linear.weight.rows}}},
            false,
            Activation::kNone};
  }

  void gate(Rows input, Rows gates, Activation activation, int64_t size, Rows output) const {
    kernels_.gate({dtype_, tokens_, size, input, gates, output, activation});
  }

  char* normed_stream(const Norm& norm) const;
  void keep_wanted(void* rows, int64_t row_bytes) const;
  void add_normed(const float* rows, const Norm& norm, float* sums) const;
  void add_product(const Linear& linear, const void* from, const Norm& norm, float* sums) const;
  void add_embedding(const LayerEmbedding& embedding) const;

  // In mixers.cpp.
  void add_mixing(const Mixing& mixing);
  char* reordered(char* rows, int64_t width, const std::vector<int32_t>& order, DType dtype) const;
  Rows project(const void* normed, DType dtype) const;
  void convolve(const Filter& filter, Rows input, Activation activation, void* output) const;
  void prefetch_slots() const;
  void mix(const Attention& mixer, const void* normed, Rows output) const;
  void mix(const ShortConvolution& mixer, const void* normed, Rows output) const;
  void mix(const Recurrent& mixer, const void* normed, Rows output) const;

  // In feed_forward.cpp.
  void add_feed_forward(const FeedForward& part) const;
  LinearCall first_product(const Mlp& mlp, const void* from, int64_t rows, void* to) const;
  void add_dense(const Mlp& mlp, const void* normed, const Norm& norm, float* sums) const;
  void route(const Experts& experts, int64_t picked, int32_t* chosen, float* weights) const;
  void add_experts(const Experts& experts, const Mlp* shared, const Norm& norm, float* sums) const;

  const Kernels& kernels_;
  const DecoderLayer& layer_;
  const LayerPass& pass_;
  float* const stream_;
  const DType dtype_;
  const int64_t element_, hidden_;
  int64_t tokens_;
};

}  // namespace pyuqfast::cpu

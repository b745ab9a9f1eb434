// A decoder layer over reused buffers. From Python it would take a dozen calls and as many
// allocations, which are a third of a decode step. pyuqfast/engine/kernels/spec.py describes its
// parts.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/scalars.h"

namespace pyuqfast::cpu {

// A few numbers of any dtype, which are read where they lie.
struct Numbers {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  float at(int64_t i, float otherwise) const {
    if (!data) return otherwise;
    float value = 0;
    with_dtype(dtype,
               [&](auto type) { value = to_float(static_cast<const decltype(type)*>(data)[i]); });
    return value;
  }
};

struct Linear {
  Matrix weight;
  const void* bias;  // or null
};

// Linear layers whose outputs lie side by side. An order, unless it is empty, says which column
// each column of the input or the output is taken from.
struct Projection {
  std::vector<Linear> parts;
  std::vector<int32_t> input_order, output_order;
  int64_t width;
};

struct Attention {
  int64_t heads, key_heads, head_size;
  Norm query_norm, key_norm, value_norm;
  bool is_gated;
  bool shares_keys;  // It reads the cache of an earlier layer.
  Numbers sinks;
};

struct Filter {  // of a convolution
  const void *weight, *bias;
  int64_t channels, width;
};

struct ShortConvolution {
  Filter filter;
};

struct Recurrent {
  Filter filter;
  RecurrentShape shape;
  Norm norm;
  int64_t norm_size, norm_groups;
  // Where each begins among the projection's columns, and then among the convolution's channels.
  int64_t channels_at, gate_at, step_at, strength_at, query_at, key_at, value_at;
};

struct Mixing {
  Norm before, after;
  Projection input, output;
  std::variant<Attention, ShortConvolution, Recurrent> mixer;
};

struct Mlp {
  enum class Form { kGated, kInterleaved, kUngated };

  Form form;
  Linear gate, up, down;  // Only the first form has a `gate` apart from `up`.

  int64_t width() const { return down.weight.columns; }
};

struct Router {
  Norm norm;
  Matrix weight;
  Numbers bias, choice_bias, expert_scales;
  int64_t top_k;
  bool uses_sigmoid, renormalises;
  float logit_scale, epsilon, scale;
};

struct Experts {
  Router router;
  std::vector<Mlp> each;
  std::optional<Matrix> shared_gate;
  Norm before, after, after_dense;  // All or none of them have weights.
};

struct FeedForward {
  Norm before, after;
  std::optional<Mlp> dense;  // beside experts, it is the shared one
  std::optional<Experts> experts;
};

struct LayerEmbedding {
  Linear gate, projection;
  Norm norm;
};

struct DecoderLayer {
  DType dtype;
  int64_t hidden_size;
  std::optional<Mixing> mixing;
  std::optional<FeedForward> feed_forward;
  std::optional<LayerEmbedding> embedding;
  Activation activation;
  float residual_scale;
  Numbers output_scale;
};

// What a layer needs of one pass.
struct LayerPass {
  int64_t tokens;
  // The rows whose output is wanted, in rising order. The rest only leave what later tokens need,
  // and the results are the first rows of the stream.
  int64_t wanted;
  const int64_t* rows;

  RotateCall query_rotation, key_rotation;  // lack their heads and their norms
  AttentionCall attention;                  // lacks its heads
  HistoryPlan history;
  void *windows, *records;
  float *decays, *states;
  void* embedded;  // the layer's own embedding of the wanted rows
};

// Works in place on the residual `stream`, [tokens, hidden size]. It is float in every dtype,
// since each layer's rounding of it would be half of a log-probability's error.
void run_layer(const Kernels& kernels, const DecoderLayer& layer, const LayerPass& pass,
               float* stream);

}  // namespace pyuqfast::cpu

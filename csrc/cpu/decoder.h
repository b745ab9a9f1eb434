// A decoder layer over reused buffers. From Python it would take a dozen calls and as many
// allocations, which are a third of a decode step. pyuqfast/engine/kernels/spec.py describes its
// parts.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "cpu/kernels.h"

namespace pyuqfast::cpu {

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
  Norm query_norm, key_norm;
  bool is_gated;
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

struct Mlp {
  Linear gate, up, down;
};

struct Experts {
  Linear router;
  int64_t top_k;
  bool renormalises;
  std::vector<Mlp> each;
  std::optional<Linear> shared_gate;
};

struct DecoderLayer {
  DType dtype;
  int64_t hidden_size;
  Norm before_mixer, after_mixer, before_mlp, after_mlp;
  Projection input, output;
  std::variant<Attention, ShortConvolution, Recurrent> mixer;
  std::optional<Mlp> dense;  // beside experts, it is the shared one
  std::optional<Experts> experts;
  Activation activation;
  float residual_scale;
};

// What a layer needs of one pass.
struct LayerPass {
  int64_t tokens;
  // The rows whose output is wanted, in rising order. The rest only leave what later tokens need,
  // and the results are the first rows of the output.
  int64_t wanted;
  const int64_t* rows;

  RotateCall rotation;      // lacks its heads and its norm
  AttentionCall attention;  // lacks its heads
  HistoryPlan history;
  void *windows, *records;
  float *decays, *states;
};

// `input` and `output` are the residual stream, [tokens, hidden size]. It is float in every dtype,
// since each layer's rounding of it would be half of a log-probability's error.
void run_layer(const Kernels& kernels, const DecoderLayer& layer, const LayerPass& pass,
               const float* input, float* output);

}  // namespace pyuqfast::cpu

// The CPU kernels' arguments, and the choice between their builds. Strides count elements.
#pragma once

#include "core/draw.h"
#include "core/gradient.h"
#include "core/logprobs.h"
#include "core/types.h"
#include "cpu/history_plan.h"
#include "cpu/matrix.h"

namespace pyuqfast::cpu {

// kClampedSilu is gpt-oss's, which also clamps the gate's partner and adds 1 to it.
enum class Activation { kNone, kSilu, kGeluTanh, kSigmoid, kSquaredRelu, kClampedSilu };

// [tokens, some columns] of a wider buffer.
struct Rows {
  void* data;
  int64_t stride;

  template <class T>
  PYUQFAST_INLINE T* at(int64_t row) const {
    return static_cast<T*>(data) + row * stride;
  }
};

// Layers that share an input. For each, output = activation(input @ weight.T + bias).
//
// A plain weight has the call's dtype, or has 16 bits in a call of float32. A quantised weight
// meets the input in eight bits, unless the call is in float32.
struct LinearCall {
  static constexpr int kMaxLayers = 4;

  struct Layer {
    Matrix weight;
    const void* bias;  // or null
    Rows output;
    bool has_float_output = false;  // and not one of the call's dtype
    // This is laid out as a float output, and is added to it. It may be in the output's place.
    const float* residual = nullptr;
    float scale = 1;  // of the output, where there is a residual
  };

  DType dtype;
  int64_t rows;
  const void* input;  // contiguous
  int count;
  Layer layers[kMaxLayers];
  bool gated;  // two layers of one size, and the first's output is activation(first) * second
  Activation activation;
  const int32_t* input_rows = nullptr;  // which rows of `input`, if not its first ones
  bool in_any_order = false;  // A row's sums may be taken in an order that depends on `rows`.
};

// output = matrix
struct ExpandCall {
  DType dtype;
  Matrix matrix;
  void* output;
};

// output = (offset + weight) * x / sqrt(mean(x^2) + epsilon). Without a weight it is left out.
struct Norm {
  const void* weight;
  float epsilon, offset;
};

// For each of `rows` contiguous rows of the input. `dtype` is the weight's.
struct NormCall {
  DType dtype;
  int64_t rows, size;
  const void* input;
  Norm norm;
  void* output;
  bool has_float_input = false;     // and not one of the call's dtype
  const float* residual = nullptr;  // is added to the output, which is then float like the input
  int64_t groups = 1;               // so many rows in turn have each their own part of the weight
  bool has_float_output = false;    // like the input, although there is no residual
};

// output = factor * input. It may be in the input's place if it is float.
struct ScaleCall {
  DType dtype;  // of the output
  int64_t rows, size;
  const float* input;
  float factor;
  void* output;
};

// output = input * activation(gate). It may be in the place of either.
struct GateCall {
  DType dtype;
  int64_t rows, size;
  Rows input, gate, output;
  Activation activation;
  bool has_float_gate = false;  // and not one of the call's dtype
  bool is_interleaved = false;  // `gate` holds each gate and then its input, and `input` is unused
};

// output[t] += the sum over i of weights[t][i] * rows[picks[t][i]]
struct MixCall {
  DType dtype;
  int64_t tokens, size, picked;
  const void* rows;
  const int32_t* picks;
  const float* weights;
  float* output;
};

// A causal convolution of each channel over a token's ancestors.
struct ConvolveCall {
  static constexpr int kMaxWidth = 8;

  DType dtype;
  int64_t channels;
  Rows input;
  const void *weight, *bias;  // [channels, width], and [channels] or null
  Activation activation;
  void* output;
  void* windows;  // [slots, channels]: the inputs of earlier passes
  HistoryPlan plan;
};

// Each head has a state S [key size, value size]. A token decays it, adds key x update to it, and
// reads query @ S. See pyuqfast/engine/kernels/spec.py for the delta rule's and Mamba-2's terms.
struct RecurrentShape {
  bool is_delta_rule;
  int64_t heads, key_heads, key_size, value_size;
  const void *log_rates, *step_biases, *skips;  // [heads]; only Mamba-2 has the last
  float least_step, most_step;

  PYUQFAST_INLINE int64_t record_size() const { return key_heads * key_size + heads * value_size; }
  PYUQFAST_INLINE int64_t state_width() const { return round_up(value_size, 16); }
};

struct RecurCall {
  DType dtype;
  RecurrentShape shape;
  Rows query, key, value;  // each value is replaced by its update
  Rows step, strength;     // [tokens, heads]; only the delta rule has the second
  float* new_decays;       // [tokens, heads], to work in
  void* output;
  void* records;  // [slots, key heads, a key and its heads' updates]
  float* decays;  // [slots, heads]
  float* states;  // [slots, heads, key size, state width]
  HistoryPlan plan;
};

// A [heads, tokens, size] tensor whose last dimension is contiguous.
struct Heads {
  void* data;
  int64_t heads, size, head_stride, token_stride;

  template <class T>
  PYUQFAST_INLINE T* at(int64_t head, int64_t token) const {
    return static_cast<T*>(data) + head * head_stride + token * token_stride;
  }
};

// Each head's norm, and then rotary position embedding, in place. Element i of a head is paired
// with element i + `pairs`.
struct RotateCall {
  DType dtype;  // of the norm's weight; the heads are float
  int64_t tokens, pairs;
  Heads heads;
  Norm norm;
  const float *cos, *sin;  // [tokens, pairs]
};

// Stores the batch's keys and values in `cache`, then attends as a TilePlan says. Where `key` has
// no data, the cache holds them already.
struct AttentionCall {
  DType dtype;  // of the cache
  DType output_dtype;
  bool has_float_inputs;  // The query, the key and the value are float, and not of the cache's
                          // dtype.
  Heads query, key, value, output;
  Heads cache;  // a slot holds the key, then the value
  int64_t tokens;
  const int64_t* slots;  // [tokens]
  float scale;
  float softcap;       // 0 for none
  const float* sinks;  // one logit for each query head, or null

  int64_t queries, tile_size;
  const int64_t *rows, *offsets;
  const int32_t* keys;
  const uint32_t* seen_by;
};

struct Kernels {
  void (*logprobs)(const LogprobCall&);
  void (*gradient)(const GradientCall&);
  void (*draw)(const DrawCall&);
  void (*linear)(const LinearCall* calls, int64_t count);  // of one dtype, side by side
  void (*expand)(const ExpandCall&);
  void (*norm)(const NormCall&);
  void (*scale)(const ScaleCall&);
  void (*gate)(const GateCall&);
  void (*mix)(const MixCall&);
  void (*convolve)(const ConvolveCall&);
  void (*recur)(const RecurCall&);
  void (*rotate)(const RotateCall&);
  void (*attention)(const AttentionCall&);
};

struct Build {
  const char* name;
  const char* isa;  // its family, whose builds have vectors of one width
  bool bf16_dot;
  bool supported;  // by this processor
  const Kernels* kernels;
};

struct Builds {
  const Build *first, *last;
  const Build* begin() const { return first; }
  const Build* end() const { return last; }
};

// Every build in this library, slowest first.
Builds builds();

// The fastest build that this processor runs, or the one that PYUQFAST_CPU_ISA names.
const Build& active_build();

}  // namespace pyuqfast::cpu

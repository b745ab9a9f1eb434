#include "cpu/decoder.h"

#include <cstring>

#include "cpu/layer_run.h"

namespace pyuqfast::cpu {

void LayerRun::run() {
  if (layer_.mixing) {
    add_mixing(*layer_.mixing);
  } else {
    tokens_ = pass_.wanted;
    keep_wanted(stream_, hidden_ * sizeof(float));
  }
  if (layer_.feed_forward) add_feed_forward(*layer_.feed_forward);
  if (layer_.embedding) add_embedding(*layer_.embedding);
  if (const float factor = layer_.output_scale.at(0, 1); factor != 1)
    kernels_.scale({DType::kFloat32, tokens_, hidden_, stream_, factor, stream_});
}

char* LayerRun::normed_stream(const Norm& norm) const {
  char* normed = buffer(Slot::kNormed, hidden_);
  kernels_.norm({dtype_, tokens_, hidden_, stream_, norm, normed, true});
  return normed;
}

// Moves the wanted rows to the front.
void LayerRun::keep_wanted(void* rows, int64_t row_bytes) const {
  if (pass_.wanted == pass_.tokens) return;
  char* bytes = static_cast<char*>(rows);
  for (int64_t i = 0; i < pass_.wanted; ++i)
    std::memmove(bytes + i * row_bytes, bytes + pass_.rows[i] * row_bytes, row_bytes);
}

void LayerRun::add_normed(const float* rows, const Norm& norm, float* sums) const {
  kernels_.norm({dtype_, tokens_, hidden_, rows, norm, sums, true, sums});
}

// sums += norm(linear(from)), or without the norm if the layer has none there.
void LayerRun::add_product(const Linear& linear, const void* from, const Norm& norm,
                           float* sums) const {
  float* to = norm.weight ? float_buffer(Slot::kMixed, hidden_) : sums;
  LinearCall call = product(linear, from, tokens_, to);
  call.layers[0].has_float_output = true;
  call.layers[0].residual = norm.weight ? nullptr : sums;
  call.layers[0].scale = layer_.residual_scale;
  kernels_.linear(&call, 1);
  if (norm.weight) add_normed(to, norm, sums);
}

void LayerRun::add_embedding(const LayerEmbedding& embedding) const {
  const int64_t width = embedding.gate.weight.rows;
  char* rounded = buffer(Slot::kNormed, hidden_);
  kernels_.scale({dtype_, tokens_, hidden_, stream_, 1, rounded});
  const Rows gates = {float_buffer(Slot::kProjected, width), width};
  LinearCall call = product(embedding.gate, rounded, tokens_, gates.data);
  call.layers[0].has_float_output = true;
  kernels_.linear(&call, 1);
  const Rows inner = {buffer(Slot::kAttended, width), width};
  kernels_.gate(
      {dtype_, tokens_, width, {pass_.embedded, width}, gates, inner, layer_.activation, true});
  add_product(embedding.projection, inner.data, embedding.norm, stream_);
}

void run_layer(const Kernels& kernels, const DecoderLayer& layer, const LayerPass& pass,
               float* stream) {
  LayerRun(kernels, layer, pass, stream).run();
}

}  // namespace pyuqfast::cpu

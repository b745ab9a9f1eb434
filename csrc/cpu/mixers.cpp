// The part of a layer through which tokens see each other.
#include <algorithm>

#include "cpu/layer_run.h"

namespace pyuqfast::cpu {

constexpr int64_t kMostPrefetchedSlots = 64;

void LayerRun::add_mixing(const Mixing& mixing) {
  const char* normed = normed_stream(mixing.before);
  const Linear& output = mixing.output.parts[0];
  const int64_t width = output.weight.columns;
  char* mixed = buffer(Slot::kAttended, width);
  std::visit([&](const auto& mixer) { mix(mixer, normed, {mixed, width}); }, mixing.mixer);
  tokens_ = pass_.wanted;
  keep_wanted(mixed, width * element_);
  keep_wanted(stream_, hidden_ * sizeof(float));
  mixed = reordered(mixed, width, mixing.output.input_order, dtype_);
  add_product(output, mixed, mixing.after, stream_);
}

char* LayerRun::reordered(char* rows, int64_t width, const std::vector<int32_t>& order,
                          DType dtype) const {
  if (order.empty()) return rows;
  char* result = static_cast<char*>(scratch(Slot::kReordered, tokens_ * width * size_of(dtype)));
  with_dtype(dtype, [&](auto type) {
    parallel_for(ceil_div(tokens_, 8), [&](int64_t task) {
      for (int64_t t = 8 * task; t < std::min(8 * task + 8, tokens_); ++t) {
        const auto* from = reinterpret_cast<decltype(type)*>(rows) + t * width;
        auto* to = reinterpret_cast<decltype(type)*>(result) + t * width;
        for (const int32_t column : order) *to++ = from[column];
      }
    });
  });
  return result;
}

Rows LayerRun::project(const void* normed, DType dtype) const {
  const Projection& projection = layer_.mixing->input;
  char* all =
      static_cast<char*>(scratch(Slot::kProjected, tokens_ * projection.width * size_of(dtype)));
  LinearCall call = {dtype_, tokens_, normed, 0, {}, false, Activation::kNone};
  Rows to = {all, projection.width};
  for (const Linear& part : projection.parts) {
    call.layers[call.count++] = {part.weight, part.bias, to, dtype == DType::kFloat32};
    to = from_column(to, part.weight.rows, dtype);
  }
  kernels_.linear(&call, 1);
  return {reordered(all, projection.width, projection.output_order, dtype), projection.width};
}

void LayerRun::convolve(const Filter& filter, Rows input, Activation activation,
                        void* output) const {
  kernels_.convolve({dtype_, filter.channels, input, filter.weight, filter.bias, activation, output,
                     pass_.windows, pass_.history});
}

// The new keys' slots are in no cache, and a decode step stores them on one thread.
void LayerRun::prefetch_slots() const {
  const Heads& cache = pass_.attention.cache;
  for (int64_t t = 0; tokens_ <= kMostPrefetchedSlots && t < tokens_; ++t) {
    for (int64_t head = 0; head < cache.heads; ++head) {
      const int64_t first =
          head * cache.head_stride + pass_.attention.slots[t] * cache.token_stride;
      const char* slot = static_cast<char*>(cache.data) + first * element_;
      for (int64_t at = 0; at < cache.size * element_; at += 64)
        __builtin_prefetch(slot + at, 1, 2);
    }
  }
}

void LayerRun::mix(const Attention& mixer, const void* normed, Rows output) const {
  if (!mixer.shares_keys) prefetch_slots();
  // In float, so that a query or a key is rounded only once, after its rotation.
  Rows next = project(normed, DType::kFloat32);
  const auto take = [&](int64_t heads) {
    const Heads some = {next.data, heads, mixer.head_size, mixer.head_size, next.stride};
    next = from_column(next, heads * mixer.head_size, DType::kFloat32);
    return some;
  };
  AttentionCall call = pass_.attention;
  call.has_float_inputs = true;
  call.query = take(mixer.heads);
  const Heads cached = {nullptr, mixer.key_heads, mixer.head_size, 0, 0};
  call.key = mixer.shares_keys ? cached : take(mixer.key_heads);
  call.value = mixer.shares_keys ? cached : take(mixer.key_heads);
  call.output = {output.data, mixer.heads, mixer.head_size, mixer.head_size, output.stride};
  const auto rotate = [&](RotateCall rotation, Heads heads, Norm norm) {
    rotation.heads = heads;
    rotation.norm = norm;
    if (heads.data && (rotation.pairs || norm.weight)) kernels_.rotate(rotation);
  };
  rotate(pass_.query_rotation, call.query, mixer.query_norm);
  rotate(pass_.key_rotation, call.key, mixer.key_norm);
  rotate({dtype_, tokens_, 0, {}, {}, nullptr, nullptr}, call.value, mixer.value_norm);
  if (mixer.sinks.data) {
    float* sinks = static_cast<float*>(scratch(Slot::kRouted, mixer.heads * sizeof(float)));
    for (int64_t head = 0; head < mixer.heads; ++head) sinks[head] = mixer.sinks.at(head, 0);
    call.sinks = sinks;
  }
  kernels_.attention(call);
  if (mixer.is_gated)
    kernels_.gate(
        {dtype_, tokens_, output.stride, output, next, output, Activation::kSigmoid, true});
}

void LayerRun::mix(const ShortConvolution& mixer, const void* normed, Rows output) const {
  const int64_t size = mixer.filter.channels;
  const Rows all = project(normed, dtype_);
  gate(all, from_column(all, 2 * size), Activation::kNone, size, all);
  convolve(mixer.filter, all, Activation::kNone, output.data);
  gate(output, from_column(all, size), Activation::kNone, size, output);
}

void LayerRun::mix(const Recurrent& mixer, const void* normed, Rows output) const {
  const Rows all = project(normed, dtype_), gates = from_column(all, mixer.gate_at);
  const Rows channels = {buffer(Slot::kMixed, mixer.filter.channels), mixer.filter.channels};
  convolve(mixer.filter, from_column(all, mixer.channels_at), Activation::kSilu, channels.data);
  void* decays = scratch(Slot::kDecays, tokens_ * mixer.shape.heads * sizeof(float));
  kernels_.recur({dtype_, mixer.shape, from_column(channels, mixer.query_at),
                  from_column(channels, mixer.key_at), from_column(channels, mixer.value_at),
                  from_column(all, mixer.step_at), from_column(all, mixer.strength_at),
                  static_cast<float*>(decays), output.data, pass_.records, pass_.decays,
                  pass_.states, pass_.history});
  if (!mixer.shape.is_delta_rule) gate(output, gates, Activation::kSilu, output.stride, output);
  kernels_.norm({dtype_, tokens_ * output.stride / mixer.norm_size, mixer.norm_size, output.data,
                 mixer.norm, output.data, false, nullptr, mixer.norm_groups});
  if (mixer.shape.is_delta_rule) gate(output, gates, Activation::kSilu, output.stride, output);
}

}  // namespace pyuqfast::cpu

#include "cpu/decoder.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/threads.h"

namespace pyuqfast::cpu {
namespace {

constexpr int64_t kMostPrefetchedSlots = 64;

class LayerRun {
 public:
  LayerRun(const Kernels& kernels, const DecoderLayer& layer, const LayerPass& pass)
      : kernels_(kernels),
        layer_(layer),
        pass_(pass),
        dtype_(layer.dtype),
        element_(size_of(dtype_)),
        hidden_(layer.hidden_size),
        tokens_(pass.tokens) {}

  void run(const float* input, float* output) {
    char* normed = buffer(Slot::kNormed, hidden_);
    kernels_.norm({dtype_, tokens_, hidden_, input, layer_.before_mixer, normed, true});
    const int64_t mixed_width = layer_.output.parts[0].weight.columns;
    char* mixed = buffer(Slot::kAttended, mixed_width);
    std::visit([&](const auto& mixer) { mix(mixer, normed, {mixed, mixed_width}); }, layer_.mixer);
    if (pass_.wanted < tokens_) {
      tokens_ = pass_.wanted;
      keep_wanted(mixed, mixed, mixed_width * element_);
      keep_wanted(input, output, hidden_ * sizeof(float));
      input = output;
    }
    mixed = reordered(mixed, mixed_width, layer_.output.input_order, dtype_);
    add_product(layer_.output.parts[0], mixed, layer_.after_mixer, input, output);

    kernels_.norm({dtype_, tokens_, hidden_, output, layer_.before_mlp, normed, true});
    if (layer_.experts) return add_experts(*layer_.experts, normed, output);
    char* inner = buffer(Slot::kProjected, layer_.dense->up.weight.rows);
    const LinearCall first = gated_product(*layer_.dense, normed, tokens_, inner);
    kernels_.linear(&first, 1);
    add_product(layer_.dense->down, inner, layer_.after_mlp, output, output);
  }

 private:
  char* buffer(Slot slot, int64_t columns) const {
    return static_cast<char*>(scratch(slot, tokens_ * columns * element_));
  }

  Rows from_column(Rows rows, int64_t column) const { return from_column(rows, column, dtype_); }

  static Rows from_column(Rows rows, int64_t column, DType dtype) {
    return {static_cast<char*>(rows.data) + column * size_of(dtype), rows.stride};
  }

  void keep_wanted(const void* from, void* to, int64_t bytes) const {
    for (int64_t i = 0; i < tokens_; ++i) {
      std::memmove(static_cast<char*>(to) + i * bytes,
                   static_cast<const char*>(from) + pass_.rows[i] * bytes, bytes);
    }
  }

  char* reordered(char* rows, int64_t width, const std::vector<int32_t>& order, DType dtype) const {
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

  LinearCall product(const Linear& linear, const void* from, int64_t rows, void* to) const {
    return {dtype_,
            rows,
            from,
            1,
            {{linear.weight, linear.bias, {to, linear.weight.rows}}},
            false,
            Activation::kNone};
  }

  LinearCall gated_product(const Mlp& mlp, const void* from, int64_t rows, void* to) const {
    LinearCall call = product(mlp.gate, from, rows, to);
    call.layers[call.count++] = {mlp.up.weight, mlp.up.bias, call.layers[0].output};
    call.gated = true;
    call.activation = layer_.activation;
    return call;
  }

  // output = residual + norm(linear(from)), or without the norm if the layer has none there.
  void add_product(const Linear& linear, const void* from, const Norm& norm, const float* residual,
                   float* output) const {
    void* to = norm.weight ? scratch(Slot::kMixed, tokens_ * hidden_ * sizeof(float)) : output;
    LinearCall call = product(linear, from, tokens_, to);
    call.layers[0].has_float_output = true;
    call.layers[0].residual = norm.weight ? nullptr : residual;
    call.layers[0].scale = layer_.residual_scale;
    kernels_.linear(&call, 1);
    if (norm.weight) kernels_.norm({dtype_, tokens_, hidden_, to, norm, output, true, residual});
  }

  Rows project(const void* normed, DType dtype) const {
    const Projection& projection = layer_.input;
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

  void gate(Rows input, Rows gates, Activation activation, int64_t size, Rows output) const {
    kernels_.gate({dtype_, tokens_, size, input, gates, output, activation});
  }

  void convolve(const Filter& filter, Rows input, Activation activation, void* output) const {
    kernels_.convolve({dtype_, filter.channels, input, filter.weight, filter.bias, activation,
                       output, pass_.windows, pass_.history});
  }

  // The new keys' slots are in no cache, and a decode step stores them on one thread.
  void prefetch_slots() const {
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

  void mix(const Attention& mixer, const void* normed, Rows output) const {
    prefetch_slots();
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
    call.key = take(mixer.key_heads);
    call.value = take(mixer.key_heads);
    call.output = {output.data, mixer.heads, mixer.head_size, mixer.head_size, output.stride};
    for (const auto& [heads, norm] :
         {std::pair{call.query, mixer.query_norm}, {call.key, mixer.key_norm}}) {
      RotateCall rotation = pass_.rotation;
      rotation.heads = heads;
      rotation.norm = norm;
      if (rotation.pairs || norm.weight) kernels_.rotate(rotation);
    }
    kernels_.attention(call);
    if (mixer.is_gated)
      kernels_.gate(
          {dtype_, tokens_, output.stride, output, next, output, Activation::kSigmoid, true});
  }

  void mix(const ShortConvolution& mixer, const void* normed, Rows output) const {
    const int64_t size = mixer.filter.channels;
    const Rows all = project(normed, dtype_);
    gate(all, from_column(all, 2 * size), Activation::kNone, size, all);
    convolve(mixer.filter, all, Activation::kNone, output.data);
    gate(output, from_column(all, size), Activation::kNone, size, output);
  }

  void mix(const Recurrent& mixer, const void* normed, Rows output) const {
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

  // Each token's `picked` choices: the experts' numbers, and their weights. The shared one is last.
  void route(const Experts& experts, const void* normed, int64_t picked, int32_t* chosen,
             float* weights) const {
    const int64_t count = experts.each.size(), width = count + 1, k = experts.top_k;
    // In float, since a rounded logit would now and then choose another expert.
    float* logits = static_cast<float*>(scratch(Slot::kMixed, tokens_ * width * sizeof(float)));
    LinearCall call = {dtype_, tokens_, normed, 0, {}, false, Activation::kNone};
    call.layers[call.count++] = {experts.router.weight, nullptr, {logits, width}, true};
    if (experts.shared_gate)
      call.layers[call.count++] = {
          experts.shared_gate->weight, nullptr, {logits + count, width}, true};
    kernels_.linear(&call, 1);

    parallel_for(ceil_div(tokens_, 32), [&](int64_t task) {
      std::vector<float> values(width);
      std::vector<int32_t> ranked(count);
      for (int64_t t = 32 * task; t < std::min(32 * task + 32, tokens_); ++t) {
        std::copy_n(logits + t * width, count + !!experts.shared_gate, values.begin());
        // NaN has no place in an order. As infinity it still makes the weights NaN.
        std::replace_if(
            values.begin(), values.end() - 1, [](float x) { return std::isnan(x); }, INFINITY);
        std::iota(ranked.begin(), ranked.end(), 0);
        std::partial_sort(ranked.begin(), ranked.begin() + k, ranked.end(),
                          [&](int32_t a, int32_t b) {
                            return values[a] > values[b] || (values[a] == values[b] && a < b);
                          });
        const auto odds = [&](int64_t rank) {
          return std::exp(values[ranked[rank]] - values[ranked[0]]);
        };
        float total = 0;
        for (int64_t i = 0; i < (experts.renormalises ? k : count); ++i) total += odds(i);
        for (int64_t i = 0; i < picked; ++i) {
          const float shared =
              i == k && experts.shared_gate ? 1 / (1 + std::exp(-values[count])) : 1;
          chosen[t * picked + i] = i < k ? ranked[i] : count;
          weights[t * picked + i] = layer_.residual_scale * (i < k ? odds(i) / total : shared);
        }
      }
    });
  }

  // A pair is a token and an expert that it chose. Each expert's weights are read once, for all its
  // pairs.
  void add_experts(const Experts& experts, const void* normed, float* output) const {
    const int64_t count = experts.each.size(), picked = experts.top_k + !!layer_.dense;
    std::vector<int32_t> places(tokens_ * picked), token_of(places.size()), ends(count + 2);
    std::vector<float> weights(places.size());
    route(experts, normed, picked, places.data(), weights.data());
    for (const int32_t expert : places) ++ends[expert + 1];
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    for (size_t pair = 0; pair < places.size(); ++pair) {
      places[pair] = ends[places[pair]]++;
      token_of[places[pair]] = pair / picked;
    }

    const int64_t shared_width = layer_.dense ? layer_.dense->up.weight.rows : 0;
    char* inner =
        buffer(Slot::kProjected, experts.top_k * experts.each[0].up.weight.rows + shared_width);
    char* results = buffer(Slot::kMixed, picked * hidden_);
    std::vector<LinearCall> firsts, seconds;
    for (int64_t expert = 0, first = 0; expert <= count; first = ends[expert++]) {
      const int64_t rows = ends[expert] - first;
      if (rows == 0) continue;
      const Mlp& mlp = expert < count ? experts.each[expert] : *layer_.dense;
      firsts.push_back(gated_product(mlp, normed, rows, inner));
      seconds.push_back(product(mlp.down, inner, rows, results + first * hidden_ * element_));
      firsts.back().input_rows = token_of.data() + first;
      firsts.back().in_any_order = seconds.back().in_any_order = true;
      inner += rows * mlp.up.weight.rows * element_;
    }
    kernels_.linear(firsts.data(), firsts.size());
    kernels_.linear(seconds.data(), seconds.size());
    kernels_.mix(
        {dtype_, tokens_, hidden_, picked, results, places.data(), weights.data(), output});
  }

  const Kernels& kernels_;
  const DecoderLayer& layer_;
  const LayerPass& pass_;
  const DType dtype_;
  const int64_t element_, hidden_;
  int64_t tokens_;
};

}  // namespace

void run_layer(const Kernels& kernels, const DecoderLayer& layer, const LayerPass& pass,
               const float* input, float* output) {
  LayerRun(kernels, layer, pass).run(input, output);
}

}  // namespace pyuqfast::cpu

// The part of a layer that works on each token alone: an MLP, experts, or both.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/layer_run.h"

namespace pyuqfast::cpu {
namespace {

constexpr int64_t kTokensOfARoutingTask = 32;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Chooses the experts of one token after another.
class Chooser {
 public:
  explicit Chooser(const Router& router)
      : router_(router),
        scores_(router.weight.rows),
        merits_(router.weight.rows),
        ranked_(router.weight.rows) {}

  // `products` are those of the router's weight. It writes `top_k` numbers and as many weights.
  void choose(const float* products, int32_t* chosen, float* weights) {
    const int64_t count = scores_.size(), k = router_.top_k;
    bool has_nan = false;
    for (int64_t i = 0; i < count; ++i) {
      const float logit = products[i] * router_.logit_scale + router_.bias.at(i, 0);
      scores_[i] = router_.uses_sigmoid ? sigmoid(logit) : logit;
      merits_[i] = scores_[i] + router_.choice_bias.at(i, 0);
      has_nan |= std::isnan(merits_[i]);
    }
    std::iota(ranked_.begin(), ranked_.end(), 0);
    if (has_nan) {  // which has no place in an order
      std::copy_n(ranked_.begin(), k, chosen);
      std::fill_n(weights, k, NAN);
      return;
    }
    std::partial_sort(ranked_.begin(), ranked_.begin() + k, ranked_.end(),
                      [&](int32_t a, int32_t b) {
                        return merits_[a] > merits_[b] || (merits_[a] == merits_[b] && a < b);
                      });
    const float total = divisor();
    for (int64_t rank = 0; rank < k; ++rank) {
      chosen[rank] = ranked_[rank];
      const float scale = router_.scale * router_.expert_scales.at(chosen[rank], 1);
      weights[rank] = scale * share(rank) / total;
    }
  }

 private:
  float share(int64_t rank) const {
    const float score = scores_[ranked_[rank]];
    return router_.uses_sigmoid ? score : std::exp(score - scores_[ranked_[0]]);
  }

  float divisor() const {
    if (router_.uses_sigmoid && !router_.renormalises) return 1;
    const int64_t count = router_.renormalises ? router_.top_k : scores_.size();
    float total = router_.epsilon;
    for (int64_t rank = 0; rank < count; ++rank) total += share(rank);
    return total;
  }

  const Router& router_;
  std::vector<float> scores_, merits_;
  std::vector<int32_t> ranked_;
};

}  // namespace

void LayerRun::add_feed_forward(const FeedForward& part) const {
  if (!part.experts) return add_dense(*part.dense, normed_stream(part.before), part.after, stream_);
  const Experts& experts = *part.experts;
  if (!experts.before.weight)
    return add_experts(experts, part.dense ? &*part.dense : nullptr, part.before, stream_);

  // In Gemma 4 the experts and the dense MLP each have norms of their own.
  float* routed = float_buffer(Slot::kSummed, 2 * hidden_);
  float* both = routed + tokens_ * hidden_;
  std::fill_n(routed, 2 * tokens_ * hidden_, 0.0f);
  add_experts(experts, nullptr, experts.before, routed);
  add_normed(routed, experts.after, both);
  add_dense(*part.dense, normed_stream(part.before), experts.after_dense, both);
  add_normed(both, part.after, stream_);
}

// An interleaved MLP gets its gates and their partners from this, and any other its activations.
LinearCall LayerRun::first_product(const Mlp& mlp, const void* from, int64_t rows, void* to) const {
  LinearCall call = product(mlp.form == Mlp::Form::kGated ? mlp.gate : mlp.up, from, rows, to);
  if (mlp.form != Mlp::Form::kInterleaved) call.activation = layer_.activation;
  if (mlp.form == Mlp::Form::kGated) {
    call.layers[call.count++] = {mlp.up.weight, mlp.up.bias, call.layers[0].output};
    call.gated = true;
  }
  return call;
}

void LayerRun::add_dense(const Mlp& mlp, const void* normed, const Norm& norm, float* sums) const {
  char* inner = buffer(Slot::kProjected, mlp.width());
  const LinearCall first = first_product(mlp, normed, tokens_, inner);
  kernels_.linear(&first, 1);
  add_product(mlp.down, inner, norm, sums);
}

// Each token's `picked` choices: the experts' numbers, and their weights. The shared one is last.
// All of it is in float, since a rounded logit would now and then choose another expert.
void LayerRun::route(const Experts& experts, int64_t picked, int32_t* chosen,
                     float* weights) const {
  const Router& router = experts.router;
  const int64_t count = experts.each.size(), width = count + 1;
  float* normed = float_buffer(Slot::kMixed, hidden_);
  NormCall norm = {dtype_, tokens_, hidden_, stream_, router.norm, normed, true};
  norm.has_float_output = true;
  kernels_.norm(norm);

  float* products = float_buffer(Slot::kRouted, width);
  LinearCall call = {DType::kFloat32, tokens_, normed, 0, {}, false, Activation::kNone};
  call.layers[call.count++] = {router.weight, nullptr, {products, width}, true};
  if (experts.shared_gate)
    call.layers[call.count++] = {*experts.shared_gate, nullptr, {products + count, width}, true};
  kernels_.linear(&call, 1);

  parallel_for(ceil_div(tokens_, kTokensOfARoutingTask), [&](int64_t task) {
    Chooser chooser(router);
    const int64_t first = task * kTokensOfARoutingTask;
    for (int64_t t = first; t < std::min(first + kTokensOfARoutingTask, tokens_); ++t) {
      const float* own = products + t * width;
      chooser.choose(own, chosen + t * picked, weights + t * picked);
      if (picked == router.top_k) continue;
      chosen[(t + 1) * picked - 1] = count;
      weights[(t + 1) * picked - 1] = experts.shared_gate ? sigmoid(own[count]) : 1;
    }
  });
}

// A pair is a token and an expert that it chose. Each expert's weights are read once, for all its
// pairs. `norm` is that of the experts' input.
void LayerRun::add_experts(const Experts& experts, const Mlp* shared, const Norm& norm,
                           float* sums) const {
  const int64_t count = experts.each.size(), top_k = experts.router.top_k;
  const int64_t picked = top_k + (shared != nullptr);
  std::vector<int32_t> places(tokens_ * picked), token_of(places.size()), ends(count + 2);
  std::vector<float> weights(places.size());
  route(experts, picked, places.data(), weights.data());
  for (float& weight : weights) weight *= layer_.residual_scale;
  for (const int32_t expert : places) ++ends[expert + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  for (size_t pair = 0; pair < places.size(); ++pair) {
    places[pair] = ends[places[pair]]++;
    token_of[places[pair]] = pair / picked;
  }

  const char* normed = normed_stream(norm);
  const int64_t width = experts.each[0].width();
  const bool is_interleaved = experts.each[0].form == Mlp::Form::kInterleaved;
  char* const inner = buffer(Slot::kProjected, top_k * width + (shared ? shared->width() : 0));
  char* const interleaved = is_interleaved ? buffer(Slot::kReordered, 2 * top_k * width) : nullptr;
  char* const results = buffer(Slot::kMixed, picked * hidden_);
  std::vector<LinearCall> firsts, seconds;
  for (int64_t expert = 0, first = 0; expert <= count; first = ends[expert++]) {
    const int64_t rows = ends[expert] - first;
    if (rows == 0) continue;
    const Mlp& mlp = expert < count ? experts.each[expert] : *shared;
    const int64_t at = first * width * element_;
    char* to = mlp.form == Mlp::Form::kInterleaved ? interleaved + 2 * at : inner + at;
    firsts.push_back(first_product(mlp, normed, rows, to));
    seconds.push_back(product(mlp.down, inner + at, rows, results + first * hidden_ * element_));
    firsts.back().input_rows = token_of.data() + first;
    firsts.back().in_any_order = seconds.back().in_any_order = true;
  }
  kernels_.linear(firsts.data(), firsts.size());
  if (is_interleaved) {
    GateCall call = {dtype_,         tokens_ * top_k,  width, {}, {interleaved, 2 * width},
                     {inner, width}, layer_.activation};
    call.is_interleaved = true;
    kernels_.gate(call);
  }
  kernels_.linear(seconds.data(), seconds.size());
  kernels_.mix({dtype_, tokens_, hidden_, picked, results, places.data(), weights.data(), sums});
}

}  // namespace pyuqfast::cpu

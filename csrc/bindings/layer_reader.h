// Reads a layer of pyuqfast/engine/kernels/spec.py, and checks that its parts fit together.
#pragma once

#include "bindings/matrix_reader.h"
#include "cpu/decoder.h"

namespace pyuqfast {

inline cpu::Activation activation_named(const std::string& name) {
  if (name == "silu") return cpu::Activation::kSilu;
  if (name == "gelu_tanh") return cpu::Activation::kGeluTanh;
  if (name == "squared_relu") return cpu::Activation::kSquaredRelu;
  if (name == "clamped_silu") return cpu::Activation::kClampedSilu;
  require(name.empty(), "the activation is unknown");
  return cpu::Activation::kNone;
}

class LayerReader {
 public:
  explicit LayerReader(py::handle layer)
      : spec_(layer),
        like_(layer.attr("first_norm").attr("weight").cast<Argument>()),
        hidden_(like_.count()) {
    require(like_.on_cpu() && hidden_ > 0, "a layer must be on the CPU");
  }

  cpu::DecoderLayer read() const {
    cpu::DecoderLayer layer = {};
    layer.dtype = like_.dtype();
    layer.hidden_size = hidden_;
    layer.activation = activation_named(spec_.attr("activation").cast<std::string>());
    layer.residual_scale = spec_.attr("residual_scale").cast<float>();
    layer.output_scale = numbers(spec_.attr("output_scale"), 1);
    if (const py::object given = spec_.attr("mixing"); !given.is_none())
      layer.mixing = mixing(given);
    if (const py::object given = spec_.attr("feed_forward"); !given.is_none())
      layer.feed_forward = feed_forward(given);
    if (const py::object given = spec_.attr("embedding"); !given.is_none())
      layer.embedding = embedding(given);
    return layer;
  }

 private:
  struct Widths {
    int64_t projected, mixed;
  };

  const void* vector(py::handle tensor, int64_t size) const {
    return tensor.is_none() ? nullptr : tensor.cast<Argument>().array_like(size, like_, "a weight");
  }

  cpu::Numbers numbers(py::handle tensor, int64_t size) const {
    if (tensor.is_none()) return {};
    const auto given = tensor.cast<Argument>();
    require(given.on_cpu(), "a weight must be on the CPU");
    return {given.array_like(size, given, "a weight"), given.dtype()};
  }

  cpu::Norm norm(py::handle norm, int64_t size) const {
    if (norm.is_none()) return {};
    return {vector(norm.attr("weight"), size), norm.attr("epsilon").cast<float>(),
            norm.attr("offset").cast<float>()};
  }

  cpu::Linear linear(py::handle linear, int64_t inputs, bool may_be_transposed = false) const {
    const cpu::Matrix weight = as_matrix(linear.attr("weight"), like_.dtype(), may_be_transposed);
    require(weight.columns == inputs, "the linear layers do not fit together");
    return {weight, vector(linear.attr("bias"), weight.rows)};
  }

  cpu::Linear slice(const cpu::Linear& whole, int64_t first, int64_t rows) const {
    const int64_t element = size_of(like_.dtype());
    // A transposed matrix is only ever cut between experts, each of which lies in one piece.
    const int64_t start = whole.weight.transposed ? first * whole.weight.columns : first;
    return {whole.weight.slice(start, rows),
            whole.bias ? static_cast<const char*>(whole.bias) + first * element : nullptr};
  }

  std::vector<int32_t> order(py::handle tensor, int64_t size) const {
    if (tensor.is_none()) return {};
    const int64_t* columns = tensor.cast<Argument>().array<int64_t>(size, like_, "an order");
    require_indices(columns, size, size, "a column is out of range");
    return {columns, columns + size};
  }

  cpu::Projection projection(py::handle given, int64_t inputs, int64_t outputs) const {
    cpu::Projection found = {{},
                             order(given.attr("input_order"), inputs),
                             order(given.attr("output_order"), outputs),
                             0};
    for (const py::handle part : given.attr("parts")) {
      found.width += found.parts.emplace_back(linear(part, inputs)).weight.rows;
    }
    require(found.width == outputs && found.parts.size() <= cpu::LinearCall::kMaxLayers,
            "the linear layers do not fit together");
    return found;
  }

  cpu::Mixing mixing(py::handle given) const {
    cpu::Mixing found = {};
    found.before = norm(given.attr("before"), hidden_);
    found.after = norm(given.attr("after"), hidden_);
    const py::object mixer = given.attr("mixer");
    const auto kind = py::type::of(mixer).attr("__name__").cast<std::string>();
    const Widths widths = kind == "Attention"   ? attention(mixer, found)
                          : kind == "Recurrent" ? recurrent(mixer, found)
                                                : convolution(mixer, found);
    found.input = projection(given.attr("input"), hidden_, widths.projected);
    found.output = projection(given.attr("output"), widths.mixed, hidden_);
    require(found.input.input_order.empty() && found.output.output_order.empty() &&
                found.output.parts.size() == 1,
            "only the mixer's own columns may be reordered");
    return found;
  }

  cpu::FeedForward feed_forward(py::handle given) const {
    cpu::FeedForward found = {};
    found.before = norm(given.attr("before"), hidden_);
    found.after = norm(given.attr("after"), hidden_);
    if (const py::object dense = given.attr("dense"); !dense.is_none()) {
      found.dense = mlps(dense, 1).front();
      require(found.dense->form != cpu::Mlp::Form::kInterleaved, "only experts are interleaved");
    }
    if (const py::object experts = given.attr("experts"); !experts.is_none())
      found.experts = mixture(experts);
    require(found.before.weight && (found.dense || found.experts),
            "the feed-forward part lacks something");
    if (found.experts) {
      const cpu::Experts& experts = *found.experts;
      const int norms = !!experts.before.weight + !!experts.after.weight +
                        !!experts.after_dense.weight + !!found.after.weight;
      require(norms == 0 || (norms == 4 && found.dense), "the experts' norms do not fit together");
    }
    return found;
  }

  cpu::LayerEmbedding embedding(py::handle given) const {
    const cpu::Linear gate = linear(given.attr("gate"), hidden_);
    const cpu::Linear back = linear(given.attr("projection"), gate.weight.rows);
    require(back.weight.rows == hidden_, "the linear layers do not fit together");
    return {gate, back, norm(given.attr("norm"), hidden_)};
  }

  // The `count` MLPs whose weights are stacked.
  std::vector<cpu::Mlp> mlps(py::handle given, int64_t count) const {
    using Form = cpu::Mlp::Form;
    const auto name = given.attr("form").cast<std::string>();
    const Form form = name == "gated"         ? Form::kGated
                      : name == "interleaved" ? Form::kInterleaved
                                              : Form::kUngated;
    const auto gate_up = given.attr("gate_up").cast<std::vector<py::object>>();
    const int64_t parts = gate_up.size();
    require(parts == 1 || (parts == 2 && form == Form::kGated), "give the gate and its partner");
    const bool may_be_transposed = form == Form::kInterleaved;
    const cpu::Linear gate = linear(gate_up.front(), hidden_, may_be_transposed);
    const cpu::Linear up = linear(gate_up.back(), hidden_, may_be_transposed);
    const int64_t each = gate.weight.rows / count, together = form == Form::kUngated ? 1 : 2;
    const int64_t width = each * parts / together;
    const cpu::Linear down = linear(given.attr("down"), width, may_be_transposed);
    require(gate.weight.rows * parts == together * width * count &&
                up.weight.rows == gate.weight.rows && down.weight.rows == hidden_ * count,
            "the linear layers do not fit together");
    const int64_t rows = form == Form::kGated ? width : each;
    std::vector<cpu::Mlp> found;
    for (int64_t i = 0; i < count; ++i) {
      found.push_back({form, slice(gate, i * each, rows), slice(up, (i + 1) * each - rows, rows),
                       slice(down, i * hidden_, hidden_)});
    }
    return found;
  }

  // A router works in float32, so its weights may have any dtype.
  cpu::Matrix routing_matrix(py::handle linear) const {
    const cpu::Matrix weight = as_matrix(linear.attr("weight"), DType::kFloat32);
    require(weight.columns == hidden_, "the linear layers do not fit together");
    return weight;
  }

  cpu::Router router(py::handle given) const {
    cpu::Router found = {};
    found.norm = norm(given.attr("norm"), hidden_);
    found.weight = routing_matrix(given.attr("linear"));
    const int64_t count = found.weight.rows;
    found.bias = numbers(given.attr("linear").attr("bias"), count);
    found.choice_bias = numbers(given.attr("choice_bias"), count);
    found.expert_scales = numbers(given.attr("expert_scales"), count);
    found.top_k = size_in(given, "top_k");
    found.uses_sigmoid = given.attr("uses_sigmoid").cast<bool>();
    found.renormalises = given.attr("renormalises").cast<bool>();
    found.logit_scale = given.attr("logit_scale").cast<float>();
    found.epsilon = given.attr("epsilon").cast<float>();
    found.scale = given.attr("scale").cast<float>();
    require(found.norm.weight && found.top_k >= 1 && found.top_k <= count,
            "the router does not fit the experts");
    return found;
  }

  cpu::Experts mixture(py::handle given) const {
    cpu::Experts found = {};
    found.router = router(given.attr("router"));
    found.each = mlps(given.attr("stacked"), found.router.weight.rows);
    if (const py::object gate = given.attr("shared_gate"); !gate.is_none()) {
      found.shared_gate = routing_matrix(gate);
      require(found.shared_gate->rows == 1, "the router does not fit the experts");
    }
    found.before = norm(given.attr("before"), hidden_);
    found.after = norm(given.attr("after"), hidden_);
    found.after_dense = norm(given.attr("after_dense"), hidden_);
    return found;
  }

  Widths attention(py::handle given, cpu::Mixing& mixing) const {
    const py::object shape = given.attr("shape");
    const int64_t heads = size_in(shape, "heads"), key_heads = size_in(shape, "key_heads"),
                  size = size_in(shape, "key_size");
    require(size > 0 && key_heads > 0 && heads >= key_heads && heads % key_heads == 0,
            "the heads do not fit together");
    const bool is_gated = given.attr("is_gated").cast<bool>();
    const bool shares_keys = !given.attr("keys_from").is_none();
    mixing.mixer = cpu::Attention{heads,
                                  key_heads,
                                  size,
                                  norm(given.attr("query_norm"), size),
                                  norm(given.attr("key_norm"), size),
                                  norm(given.attr("value_norm"), size),
                                  is_gated,
                                  shares_keys,
                                  numbers(given.attr("sinks"), heads)};
    return {((1 + is_gated) * heads + (shares_keys ? 0 : 2 * key_heads)) * size, heads * size};
  }

  cpu::Filter filter(py::handle given) const {
    const auto weight = given.attr("weight").cast<Argument>();
    const int64_t channels = weight.count(1);
    require(weight.count() > 0, "a convolution has no weights");
    return {weight.array_like(weight.count(), like_, "a weight"),
            vector(given.attr("bias"), channels), channels, weight.last_size()};
  }

  Widths convolution(py::handle given, cpu::Mixing& mixing) const {
    const cpu::Filter own = filter(given.attr("filter"));
    mixing.mixer = cpu::ShortConvolution{own};
    return {3 * own.channels, own.channels};
  }

  Widths recurrent(py::handle given, cpu::Mixing& mixing) const {
    const py::object sizes = given.attr("shape"), at = sizes.attr("layout");
    cpu::RecurrentShape shape = {sizes.attr("is_delta_rule").cast<bool>(),
                                 size_in(sizes, "heads"),
                                 size_in(sizes, "key_heads"),
                                 size_in(sizes, "key_size"),
                                 size_in(sizes, "value_size"),
                                 nullptr,
                                 nullptr,
                                 nullptr,
                                 given.attr("least_step").cast<float>(),
                                 given.attr("most_step").cast<float>()};
    shape.log_rates = vector(given.attr("log_rates"), shape.heads);
    shape.step_biases = vector(given.attr("step_biases"), shape.heads);
    shape.skips = vector(given.attr("skips"), shape.heads);
    require(shape.key_heads > 0 && shape.key_size > 0 && shape.key_size <= 1 << 12 &&
                shape.value_size > 0 && shape.value_size <= 1 << 12 &&
                shape.heads >= shape.key_heads && shape.heads % shape.key_heads == 0 &&
                shape.log_rates && shape.step_biases,
            "the heads do not fit together");
    const int64_t keys = shape.key_heads * shape.key_size, values = shape.heads * shape.value_size;
    const int64_t channels = 2 * keys + values,
                  width = channels + values + (1 + shape.is_delta_rule) * shape.heads;
    const auto place = [&](const char* name, int64_t size, int64_t within) {
      require(size_in(at, name) + size <= within, "a part lies outside its row");
      return size_in(at, name);
    };
    // The delta rule's heads share one weight.
    const int64_t groups = shape.is_delta_rule ? 1 : shape.key_heads,
                  norm_size = shape.is_delta_rule ? shape.value_size : values / groups;
    const cpu::Recurrent mixer = {filter(given.attr("filter")),
                                  shape,
                                  norm(given.attr("norm"), groups * norm_size),
                                  norm_size,
                                  groups,
                                  place("channels", channels, width),
                                  place("gate", values, width),
                                  place("step", shape.heads, width),
                                  place("strength", shape.heads, width),
                                  place("query", keys, channels),
                                  place("key", keys, channels),
                                  place("value", values, channels)};
    require(mixer.filter.channels == channels && mixer.norm.weight,
            "the convolution or the norm does not fit the heads");
    mixing.mixer = mixer;
    return {width, values};
  }

  py::handle spec_;
  const Argument like_;
  const int64_t hidden_;
};

}  // namespace pyuqfast

// Reads a layer of pyuqfast/engine/kernels/spec.py, and checks that its parts fit together.
#pragma once

#include "bindings/argument.h"
#include "cpu/decoder.h"

namespace pyuqfast {

inline cpu::Activation activation_named(const std::string& name) {
  require(name.empty() || name == "silu" || name == "gelu_tanh", "the activation is unknown");
  return name.empty()     ? cpu::Activation::kNone
         : name == "silu" ? cpu::Activation::kSilu
                          : cpu::Activation::kGeluTanh;
}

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
    matrix.scales_per_row = ceil_div(columns, matrix.scale_width);
    matrix.scales = weight.attr("scales").cast<Argument>().array<float>(
        rows * matrix.scales_per_row, data, "scales");
  }
  return matrix;
}

// From a `Quantised`, or from a tensor. That has `like`'s dtype, or any if `like` is in float32.
inline cpu::Matrix as_matrix(py::handle weight, const Tensor& like,
                             bool may_be_transposed = false) {
  if (py::hasattr(weight, "format")) return quantised_matrix(weight);
  Tensor stored = weight.cast<Argument>();
  require(stored.dims >= 2 && stored.count() > 0, "a weight must be [outputs, inputs]");
  const int64_t rows = stored.count(1), columns = stored.last_size();  // experts are stacked
  const int64_t element = size_of(stored.dtype());
  const bool transposed = may_be_transposed && stored.dims == 2 && !stored.contiguous();
  if (transposed) {
    std::swap(stored.shape[0], stored.shape[1]);
    std::swap(stored.strides[0], stored.strides[1]);
  }
  require(stored.on_cpu(), "a weight must be on the CPU");
  const bool is_widened = like.dtype() == DType::kFloat32;
  return {cpu::Format::kPlain,
          stored.array_like(rows * columns, is_widened ? stored : like, "a weight"),
          rows,
          columns,
          element * (transposed ? 1 : columns),
          stored.dtype(),
          transposed};
}

class LayerReader {
 public:
  explicit LayerReader(py::handle layer)
      : spec_(layer),
        like_(layer.attr("before_mixer").attr("weight").cast<Argument>()),
        hidden_(like_.count()) {
    require(like_.on_cpu() && hidden_ > 0, "a layer must be on the CPU");
  }

  cpu::DecoderLayer read() const {
    cpu::DecoderLayer layer = {};
    layer.dtype = like_.dtype();
    layer.hidden_size = hidden_;
    layer.before_mixer = norm(spec_.attr("before_mixer"), hidden_);
    layer.after_mixer = norm(spec_.attr("after_mixer"), hidden_);
    layer.before_mlp = norm(spec_.attr("before_mlp"), hidden_);
    layer.after_mlp = norm(spec_.attr("after_mlp"), hidden_);
    layer.activation = activation_named(spec_.attr("activation").cast<std::string>());
    layer.residual_scale = spec_.attr("residual_scale").cast<float>();

    const py::object mixer = spec_.attr("mixer"), dense = spec_.attr("dense"),
                     experts = spec_.attr("experts");
    const auto kind = py::type::of(mixer).attr("__name__").cast<std::string>();
    const Widths widths = kind == "Attention"   ? attention(mixer, layer)
                          : kind == "Recurrent" ? recurrent(mixer, layer)
                                                : convolution(mixer, layer);
    layer.input = projection(spec_.attr("input"), hidden_, widths.projected);
    layer.output = projection(spec_.attr("output"), widths.mixed, hidden_);
    require(layer.input.input_order.empty() && layer.output.output_order.empty() &&
                layer.output.parts.size() == 1,
            "only the mixer's own columns may be reordered");
    if (!dense.is_none()) layer.dense = mlp(dense, 0, 1);
    if (!experts.is_none()) layer.experts = mixture(experts);
    require(layer.before_mlp.weight && (layer.experts ? !layer.after_mlp.weight : !!layer.dense),
            "the feed-forward part lacks something, or has a norm after its experts");
    return layer;
  }

 private:
  struct Widths {
    int64_t projected, mixed;
  };

  const void* vector(py::handle tensor, int64_t size) const {
    return tensor.is_none() ? nullptr : tensor.cast<Argument>().array_like(size, like_, "a weight");
  }

  cpu::Norm norm(py::handle norm, int64_t size) const {
    if (norm.is_none()) return {};
    return {vector(norm.attr("weight"), size), norm.attr("epsilon").cast<float>(),
            norm.attr("offset").cast<float>()};
  }

  cpu::Linear linear(py::handle linear, int64_t inputs) const {
    const cpu::Matrix weight = as_matrix(linear.attr("weight"), like_);
    require(weight.columns == inputs, "the linear layers do not fit together");
    return {weight, vector(linear.attr("bias"), weight.rows)};
  }

  cpu::Linear slice(const cpu::Linear& whole, int64_t first, int64_t rows) const {
    const int64_t element = size_of(like_.dtype());
    return {whole.weight.slice(first, rows),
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

  // Number `index` of the `count` whose weights are stacked.
  cpu::Mlp mlp(py::handle given, int64_t index, int64_t count) const {
    const auto gate_up = given.attr("gate_up").cast<std::vector<py::object>>();
    require(gate_up.size() == 1 || gate_up.size() == 2, "give the gate and its partner");
    const cpu::Linear gate = linear(gate_up.front(), hidden_), up = linear(gate_up.back(), hidden_);
    const int64_t each = gate.weight.rows / count, inner = gate_up.size() == 1 ? each / 2 : each;
    const cpu::Linear down = linear(given.attr("down"), inner);
    require(gate.weight.rows * static_cast<int64_t>(gate_up.size()) == 2 * inner * count &&
                up.weight.rows == gate.weight.rows && down.weight.rows == hidden_ * count,
            "the linear layers do not fit together");
    return {slice(gate, index * each, inner), slice(up, (index + 1) * each - inner, inner),
            slice(down, index * hidden_, hidden_)};
  }

  cpu::Experts mixture(py::handle given) const {
    cpu::Experts experts = {linear(given.attr("router"), hidden_),
                            size_in(given, "top_k"),
                            given.attr("renormalises").cast<bool>(),
                            {},
                            {}};
    const int64_t count = experts.router.weight.rows;
    for (int64_t i = 0; i < count; ++i)
      experts.each.push_back(mlp(given.attr("stacked"), i, count));
    if (const py::object gate = given.attr("shared_gate"); !gate.is_none())
      experts.shared_gate = linear(gate, hidden_);
    require(experts.top_k >= 1 && experts.top_k <= count &&
                (!experts.shared_gate || experts.shared_gate->weight.rows == 1),
            "the router does not fit the experts");
    return experts;
  }

  Widths attention(py::handle given, cpu::DecoderLayer& layer) const {
    const py::object shape = given.attr("shape");
    const int64_t heads = size_in(shape, "heads"), key_heads = size_in(shape, "key_heads"),
                  size = size_in(shape, "key_size");
    require(size > 0 && key_heads > 0 && heads >= key_heads && heads % key_heads == 0,
            "the heads do not fit together");
    const bool is_gated = given.attr("is_gated").cast<bool>();
    layer.mixer = cpu::Attention{heads,
                                 key_heads,
                                 size,
                                 norm(given.attr("query_norm"), size),
                                 norm(given.attr("key_norm"), size),
                                 is_gated};
    return {((1 + is_gated) * heads + 2 * key_heads) * size, heads * size};
  }

  cpu::Filter filter(py::handle given) const {
    const auto weight = given.attr("weight").cast<Argument>();
    const int64_t channels = weight.count(1);
    require(weight.count() > 0, "a convolution has no weights");
    return {weight.array_like(weight.count(), like_, "a weight"),
            vector(given.attr("bias"), channels), channels, weight.last_size()};
  }

  Widths convolution(py::handle given, cpu::DecoderLayer& layer) const {
    const cpu::Filter own = filter(given.attr("filter"));
    layer.mixer = cpu::ShortConvolution{own};
    return {3 * own.channels, own.channels};
  }

  Widths recurrent(py::handle given, cpu::DecoderLayer& layer) const {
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
    layer.mixer = mixer;
    return {width, values};
  }

  py::handle spec_;
  const Argument like_;
  const int64_t hidden_;
};

}  // namespace pyuqfast

// The CPU's layers, one by one and as a whole decoder.
#include <functional>
#include <tuple>

#include "bindings/layer_reader.h"
#include "cpu/history.h"
#include "cpu/levels.h"
#include "cpu/tile_plan.h"

namespace pyuqfast {
namespace {

void linear(const Argument& input, const std::vector<py::object>& weights,
            const std::vector<std::optional<Argument>>& biases,
            const std::vector<Argument>& outputs, const std::string& name) {
  require(input.on_cpu(), "input must be on the CPU");
  const size_t count = weights.size();
  const bool gated = count == 2 && outputs.size() == 1;
  require(count >= 1 && count <= cpu::LinearCall::kMaxLayers && biases.size() == count &&
              (gated || outputs.size() == count),
          "give 1 to 4 weights, as many biases, and as many outputs or one for a gated pair");
  const int64_t rows = input.count(1), inputs = input.last_size();
  cpu::LinearCall call = {
      input.dtype(),           rows, input.array_like(rows * inputs, input, "input"),
      static_cast<int>(count), {},   gated,
      activation_named(name)};
  const bool is_quantised = std::any_of(weights.begin(), weights.end(), [](py::handle weight) {
    return py::hasattr(weight, "format");
  });
  for (size_t i = 0; i < count; ++i) {
    const cpu::Matrix weight = as_matrix(weights[i], input.dtype(),
                                         !is_quantised && weights[i].cast<Argument>().dims == 2);
    const Argument& output = outputs[gated ? 0 : i];
    const bool is_float = output.dtype() == DType::kFloat32;
    void* to = is_float ? output.array<float>(rows * weight.rows, input, "an output")
                        : output.array_like(rows * weight.rows, input, "an output");
    require(weight.columns == inputs, "a weight must be [outputs, inputs]");
    call.layers[i] = {weight,
                      biases[i] ? biases[i]->array_like(weight.rows, input, "a bias") : nullptr,
                      {to, weight.rows},
                      is_float};
    require(!gated || weight.rows == call.layers[0].weight.rows,
            "a gated pair must be of one size");
  }
  py::gil_scoped_release unlocked;
  kernels().linear(&call, 1);
}

void expand(const py::object& weight, const Argument& output) {
  const cpu::Matrix matrix = quantised_matrix(weight);
  require(output.on_cpu(), "output must be on the CPU");
  const cpu::ExpandCall call = {output.dtype(), matrix,
                                output.array_like(matrix.rows * matrix.columns, output, "output")};
  py::gil_scoped_release unlocked;
  kernels().expand(call);
}

// Says whether the values are multiples of the levels, whose bytes are signed: see cpu/levels.h.
bool pack_levels(const Argument& values, const Argument& levels, const Argument& packed) {
  const cpu::BlockShape block = cpu::shape_of(cpu::Format::kLevels);
  const int64_t blocks = values.count() / block.size;
  require(values.on_cpu(), "values must be on the CPU");
  const float* from = values.array<float>(blocks * block.size, values, "values");
  const auto* table = reinterpret_cast<int8_t*>(levels.array<uint8_t>(16, values, "levels"));
  uint8_t* to = packed.array<uint8_t>(blocks * block.bytes, values, "packed");
  py::gil_scoped_release unlocked;
  return cpu::pack_levels(from, blocks, table, to);
}

// The weight and the output are of one dtype. The input is of that dtype, or of float32.
void norm(const Argument& input, const Argument& weight, const Argument& output, float epsilon,
          float offset) {
  require(input.on_cpu() && input.last_size() > 0, "input must be on the CPU, and have columns");
  const bool has_float_input = input.dtype() == DType::kFloat32;
  require(output.on_cpu(), "output must be on the CPU");
  const cpu::NormCall call = {
      output.dtype(),
      input.count(1),
      input.last_size(),
      input.array_like(input.count(), has_float_input ? input : output, "input"),
      {weight.array_like(input.last_size(), output, "weight"), epsilon, offset},
      output.array_like(input.count(), output, "output"),
      has_float_input};
  py::gil_scoped_release unlocked;
  kernels().norm(call);
}

// From a tensor [1, heads, tokens, size], or [1, tokens, heads, size] if `head_dim` is 2.
cpu::Heads as_heads(const Tensor& t, DType dtype, int64_t tokens, int head_dim = 1) {
  require(t.on_cpu() && t.dtype() == dtype, "expected CPU tensors of one dtype");
  require(t.dims == 4 && t.shape[0] == 1 && t.shape[3 - head_dim] == tokens && t.count() > 0,
          "expected tensors of [1, heads, tokens, size]");
  require(t.strides[3] == 1 || t.shape[3] == 1, "a head's elements must be contiguous");
  return {t.data, t.shape[head_dim], t.shape[3], t.strides[head_dim], t.strides[3 - head_dim]};
}

// All of the call but its query, key, value and output.
cpu::AttentionCall planned_attention(const Argument& cache, const Indices& slots,
                                     const cpu::TilePlan& plan, float scale, float softcap) {
  cpu::AttentionCall call = {};
  call.dtype = call.output_dtype = cache.dtype();
  call.tokens = slots.size();
  call.slots = slots.data();
  const int64_t capacity = cache.dims == 4 ? cache.shape[2] : 0;
  call.cache = as_heads(cache, call.dtype, capacity);
  require(plan.slots <= capacity, "the plan reaches past the cache");
  require_indices(call.slots, call.tokens, capacity, "a slot is out of range");
  call.queries = static_cast<int64_t>(plan.rows.size());
  require_indices(plan.rows.data(), call.queries, call.tokens, "the plan is for a larger batch");
  call.scale = scale;
  call.softcap = softcap;
  call.tile_size = plan.tile_size;
  call.rows = plan.rows.data();
  call.offsets = plan.offsets.data();
  call.keys = plan.keys.data();
  call.seen_by = plan.seen_by.data();
  return call;
}

void attention(const Argument& query, const Argument& key, const Argument& value,
               const Argument& cache, const Indices& slots, const cpu::TilePlan& plan,
               const Argument& output, float scale, float softcap, Optional sinks) {
  cpu::AttentionCall call = planned_attention(cache, slots, plan, scale, softcap);
  // There may be fewer queries than keys.
  const int64_t queries = query.dims == 4 ? query.shape[2] : 0;
  require_indices(call.rows, call.queries, queries, "the plan is for more queries");
  call.query = as_heads(query, call.dtype, queries);
  call.key = as_heads(key, call.dtype, call.tokens);
  call.value = as_heads(value, call.dtype, call.tokens);
  call.output = as_heads(output, call.dtype, queries, 2);
  require(call.query.heads % call.key.heads == 0 && call.value.heads == call.key.heads &&
              call.cache.heads == call.key.heads && call.output.heads == call.query.heads,
          "the numbers of heads do not fit together");
  require(call.query.size == call.key.size && call.output.size == call.value.size &&
              call.cache.size == call.key.size + call.value.size,
          "the head sizes do not fit together");
  call.sinks = sinks ? sinks->array<float>(call.query.heads, query, "sinks") : nullptr;
  py::gil_scoped_release unlocked;
  kernels().attention(call);
}

// A layer, checked once. It keeps the layer's tensors alive.
class DecoderLayer {
 public:
  explicit DecoderLayer(const py::object& spec) : spec_(spec), layer_(LayerReader(spec).read()) {
    if (!layer_.mixing || !std::holds_alternative<cpu::Attention>(layer_.mixing->mixer)) return;
    const py::object mixer = spec.attr("mixing").attr("mixer");
    scale_ = mixer.attr("scale").cast<float>();
    softcap_ = mixer.attr("shape").attr("softcap").cast<float>();
  }

  // Checks the arguments, and returns the pass. Attention's `memory` is its cache, and then its
  // angles if it has any. Another mixer's is its windows, and then its records, decays and states
  // if it has any.
  cpu::LayerPass bind(const Argument& stream, const Indices& slots, const Indices* wanted,
                      const std::vector<Argument>& memory, py::handle plan,
                      Optional embedded) const {
    cpu::LayerPass pass = {};
    pass.tokens = slots.size();
    pass.wanted = wanted ? wanted->size() : pass.tokens;
    pass.rows = wanted ? wanted->data() : nullptr;
    require(stream.on_cpu() && memory.empty() == !layer_.mixing && pass.wanted > 0 &&
                !embedded == !layer_.embedding,
            "the input is not this layer's");
    stream.array<float>(pass.tokens * layer_.hidden_size, stream, "the stream");
    if (embedded) {
      require(embedded->on_cpu() && embedded->dtype() == layer_.dtype,
              "the embedding is not this layer's");
      const int64_t size = pass.wanted * layer_.embedding->gate.weight.rows;
      pass.embedded = embedded->array_like(size, *embedded, "the embedding");
    }
    if (!layer_.mixing) return pass;
    if (const auto* attention = std::get_if<cpu::Attention>(&layer_.mixing->mixer)) {
      bind_attention(*attention, slots, memory, plan.cast<const cpu::TilePlan&>(), pass);
    } else {
      bind_history(memory, plan.cast<const cpu::History&>(), pass);
    }
    return pass;
  }

  const cpu::DecoderLayer& layer() const { return layer_; }

 private:
  void bind_attention(const cpu::Attention& mixer, const Indices& slots,
                      const std::vector<Argument>& memory, const cpu::TilePlan& plan,
                      cpu::LayerPass& pass) const {
    const cpu::AttentionCall& call = pass.attention =
        planned_attention(memory[0], slots, plan, scale_, softcap_);
    require(call.cache.size == 2 * mixer.head_size && call.cache.heads == mixer.key_heads,
            "the cache is not this layer's");
    require(size_of(call.dtype) == size_of(layer_.dtype), "the cache is not this layer's");
    pass.attention.output_dtype = layer_.dtype;
    require(call.queries == pass.wanted, "the plan is for other rows");
    pass.query_rotation =
        pass.key_rotation = {layer_.dtype, pass.tokens, 0, {}, {}, nullptr, nullptr};
    if (memory.size() == 1) return;
    // The keys' cosines and sines come first. Any that the queries have of their own follow.
    const Argument& angles = memory[1];
    const int64_t pairs = angles.last_size(), each = pass.tokens * pairs;
    const int64_t tables = angles.shape[0] == 4 ? 4 : 2;
    require(2 * pairs <= mixer.head_size, "the rotation does not fit a head");
    const float* first = angles.array<float>(tables * each, memory[0], "the rotation");
    const auto rotation = [&](const float* cos) {
      return cpu::RotateCall{layer_.dtype, pass.tokens, pairs, {}, {}, cos, cos + each};
    };
    pass.key_rotation = rotation(first);
    pass.query_rotation = rotation(first + (tables - 2) * each);
  }

  void bind_history(const std::vector<Argument>& memory, const cpu::History& plan,
                    cpu::LayerPass& pass) const {
    const Argument& like = memory[0];
    require(like.on_cpu() && like.dtype() == layer_.dtype, "the memory is not this layer's");
    const auto* recurrent = std::get_if<cpu::Recurrent>(&layer_.mixing->mixer);
    const cpu::Filter& filter = recurrent
                                    ? recurrent->filter
                                    : std::get<cpu::ShortConvolution>(layer_.mixing->mixer).filter;
    pass.history = {plan.words.data(), plan.window};
    require(pass.history.rows() == pass.tokens && plan.window + 1 == filter.width &&
                memory.size() == (recurrent ? 4u : 1u) && (!recurrent || pass.history.groups() > 0),
            "the plan is not this layer's");
    const auto size = [&](size_t which, cpu::Kept kind, int64_t slot_size) {
      require(memory[which].dims > 0 && memory[which].shape[0] >= plan.slots[kind],
              "the plan reaches past the pool");
      return memory[which].shape[0] * slot_size;
    };
    pass.windows =
        memory[0].array_like(size(0, cpu::kWindows, filter.channels), like, "the windows");
    if (!recurrent) return;
    const cpu::RecurrentShape& shape = recurrent->shape;
    pass.records =
        memory[1].array_like(size(1, cpu::kRecords, shape.record_size()), like, "the records");
    pass.decays = memory[2].array<float>(size(2, cpu::kRecords, shape.heads), like, "the decays");
    pass.states = memory[3].array<float>(
        size(3, cpu::kStates, shape.heads * shape.key_size * shape.state_width()), like,
        "the states");
  }

  py::object spec_;
  cpu::DecoderLayer layer_;
  float scale_ = 0, softcap_ = 0;
};

using LayerCall =
    std::tuple<const DecoderLayer*, std::vector<Argument>, py::object, std::optional<Argument>>;

// The layers work on `stream` in place. If only some rows are `wanted`, the last layer leaves those
// as its first rows.
void run_layers(const std::vector<LayerCall>& calls, const Indices& slots, const Argument& stream,
                const std::optional<Indices>& wanted) {
  require(!calls.empty(), "give at least one layer");
  if (wanted) {
    const int64_t *first = wanted->data(), *end = first + wanted->size();
    require_indices(first, wanted->size(), slots.size(), "a row is out of range");
    require(std::adjacent_find(first, end, std::greater_equal()) == end,
            "the rows must be in rising order");
  }
  std::vector<cpu::LayerPass> passes;
  for (const auto& [layer, memory, plan, embedded] : calls) {
    require(layer, "a layer is missing");
    const Indices* rows = wanted && passes.size() + 1 == calls.size() ? &*wanted : nullptr;
    passes.push_back(layer->bind(stream, slots, rows, memory, plan, embedded));
  }
  py::gil_scoped_release unlocked;
  for (size_t i = 0; i < calls.size(); ++i) {
    const cpu::DecoderLayer& layer = std::get<0>(calls[i])->layer();
    cpu::run_layer(kernels(), layer, passes[i], static_cast<float*>(stream.data));
  }
}

}  // namespace

void bind_decoder(py::module_& m) {
  py::dict formats;
  for (const cpu::BlockShape& block : cpu::kBlockShapes) {
    if (block.bytes) formats[block.name] = py::make_tuple(block.size, block.bytes);
  }
  m.attr("FORMATS") = formats;
  m.def("linear", &linear);
  m.def("expand", &expand);
  m.def("pack_levels", &pack_levels);
  m.def("norm", &norm);
  m.def("attention", &attention);
  py::class_<DecoderLayer>(m, "DecoderLayer").def(py::init<const py::object&>());
  m.def("run_layers", &run_layers);
}

}  // namespace pyuqfast

// The only file that sees Python. It checks every argument, so the kernels check none.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "arguments.h"
#include "cpu/decoder.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "cpu/tile_plan.h"
#include "cuda/launcher.h"
#include "tensor.h"

namespace py = pybind11;

namespace pyuqfast {
namespace {

// A torch tensor as an argument. It keeps the tensor alive while a kernel runs without the GIL.
struct Argument : Tensor {
  py::object owner;
};

// Describes tensors through torch's Python interface, so that the build needs no torch. A decode
// step passes a thousand tensors, so the names are looked up once.
class TensorReader {
 public:
  bool read(py::handle tensor, Tensor& to) const {
    if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())))
      return false;
    const py::object dtype = tensor.attr(dtype_);
    const auto same = [&](const py::object& other) { return other.is(dtype); };
    to.element =
        Tensor::Element(std::find_if(dtypes_.begin(), dtypes_.end(), same) - dtypes_.begin());
    to.device = Tensor::kCpu;
    if (!tensor.attr(is_cpu_).cast<bool>()) {
      require(tensor.attr("is_cuda").cast<bool>(), "a tensor is neither on the CPU nor on CUDA");
      to.device = tensor.attr("get_device")().cast<int>();
    }
    const py::tuple shape = tensor.attr(shape_), strides = call(tensor, stride_);
    require(shape.size() <= Tensor::kMaxDims && strides.size() == shape.size(),
            "a tensor has too many dimensions");
    to.dims = static_cast<int>(shape.size());
    for (int d = 0; d < to.dims; ++d) {
      to.shape[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), d));
      to.strides[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), d));
    }
    if (PyErr_Occurred()) throw py::error_already_set();
    to.data = reinterpret_cast<void*>(call(tensor, data_ptr_).cast<uintptr_t>());
    require(to.data || to.count() == 0, "a tensor came without its data");
    return true;
  }

 private:
  static py::object interned(const char* name) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
  }

  static py::object call(py::handle tensor, py::handle method) {
    PyObject* result = PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  py::object torch_ = py::module_::import("torch"), tensor_type_ = torch_.attr("Tensor");
  // In the order of Tensor::Element.
  std::vector<py::object> dtypes_ = {torch_.attr("float32"), torch_.attr("bfloat16"),
                                     torch_.attr("float16"), torch_.attr("float64"),
                                     torch_.attr("int64")};
  py::object dtype_ = interned("dtype"), is_cpu_ = interned("is_cpu"), shape_ = interned("shape"),
             stride_ = interned("stride"), data_ptr_ = interned("data_ptr");
};

}  // namespace
}  // namespace pyuqfast

template <>
struct py::detail::type_caster<pyuqfast::Argument> {
  PYBIND11_TYPE_CASTER(pyuqfast::Argument, const_name("torch.Tensor"));

  bool load(handle source, bool) {
    using pyuqfast::TensorReader;
    PYBIND11_CONSTINIT static gil_safe_call_once_and_store<TensorReader> reader;
    reader.call_once_and_store_result([] { return TensorReader(); });
    value.owner = reinterpret_borrow<object>(source);
    return reader.get_stored().read(source, value);
  }
};

namespace pyuqfast {
namespace {

using Optional = const std::optional<Argument>&;
using Indices = py::array_t<int64_t, py::array::c_style>;

const cpu::Kernels& kernels() { return *cpu::active_build().kernels; }

const Tensor* given(Optional tensor) { return tensor ? &*tensor : nullptr; }

void require_indices(const int64_t* indices, int64_t count, int64_t limit, const char* message) {
  require(std::all_of(indices, indices + count, [&](int64_t i) { return i >= 0 && i < limit; }),
          message);
}

void logprobs(const Argument& logits, const Argument& targets, const Argument& logprobs,
              double temperature, int64_t ignore_index, Optional entropy, Optional argmax,
              Optional logsumexp, Optional target_rows, Optional path_offsets, Optional paths,
              Optional ensembles, [[maybe_unused]] Optional workspace,
              [[maybe_unused]] uintptr_t stream) {
  const LogprobCall call =
      logprob_call({&logits, &targets, &logprobs, given(entropy), given(argmax), given(logsumexp),
                    given(target_rows), given(path_offsets), given(paths), given(ensembles)},
                   temperature, ignore_index);
  py::gil_scoped_release unlocked;
#ifdef PYUQFAST_CUDA_ARCHITECTURES
  if (!logits.on_cpu()) {
    require(workspace.has_value(), "a CUDA call needs a workspace");
    const int64_t size = cuda::workspace_size(call.logits, call.n_paths);
    return cuda::logprobs(call, workspace->array<double>(size, logits, "workspace"), logits.device,
                          stream);
  }
#endif
  require(logits.on_cpu(), "logits are on a device that this build has no kernel for");
  require_targets_in_range(call);
  kernels().logprobs(call);
}

void gradient(const Argument& logits, const Argument& targets, const Argument& logit_grads,
              double temperature, int64_t ignore_index, const Argument& logprob_grads,
              Optional entropy_grads, Optional logsumexp_grads, [[maybe_unused]] Optional workspace,
              [[maybe_unused]] uintptr_t stream) {
  const GradientCall call = gradient_call({&logits, &targets, &logit_grads, &logprob_grads,
                                           given(entropy_grads), given(logsumexp_grads)},
                                          temperature, ignore_index);
  py::gil_scoped_release unlocked;
#ifdef PYUQFAST_CUDA_ARCHITECTURES
  if (!logits.on_cpu()) {
    require(workspace.has_value(), "a CUDA call needs a workspace");
    const int64_t size = cuda::workspace_size(call.forward.logits, 0);
    return cuda::gradient(call, workspace->array<double>(size, logits, "workspace"), logits.device,
                          stream);
  }
#endif
  require(logits.on_cpu(), "logits are on a device that this build has no kernel for");
  require_targets_in_range(call.forward);
  kernels().gradient(call);
}

void draw(const Argument& logits, const Argument& rows, const Argument& uniforms,
          const Argument& tokens, double temperature, double top_p, int64_t top_k,
          [[maybe_unused]] uintptr_t stream) {
  const DrawCall call = draw_call(logits, rows, uniforms, tokens, temperature, top_p, top_k);
#ifdef PYUQFAST_CUDA_ARCHITECTURES
  if (!logits.on_cpu()) return cuda::draw(call, logits.device, stream);
#endif
  require(logits.on_cpu(), "logits are on a device that this build has no kernel for");
  require_indices(call.rows, call.count, call.logits.rows, "a row is out of range");
  py::gil_scoped_release unlocked;
  kernels().draw(call);
}

cpu::Activation activation_named(const std::string& name) {
  require(name.empty() || name == "silu" || name == "gelu_tanh", "the activation is unknown");
  return name.empty()     ? cpu::Activation::kNone
         : name == "silu" ? cpu::Activation::kSilu
                          : cpu::Activation::kGeluTanh;
}

void linear(const Argument& input, const std::vector<Argument>& weights,
            const std::vector<std::optional<Argument>>& biases,
            const std::vector<Argument>& outputs, const std::string& name) {
  require(input.on_cpu(), "input must be on the CPU");
  const cpu::Activation activation = activation_named(name);
  const size_t count = weights.size();
  const bool gated = count == 2 && outputs.size() == 1;
  require(count >= 1 && count <= cpu::LinearCall::kMaxLayers && biases.size() == count &&
              (gated || outputs.size() == count),
          "give 1 to 3 weights, as many biases, and as many outputs or one for a gated pair");
  const int64_t rows = input.count(1), inputs = input.last_size();
  cpu::LinearCall call = {
      input.dtype(),           rows, inputs, input.array_like(rows * inputs, input, "input"),
      static_cast<int>(count), {},   gated,  activation};
  for (size_t i = 0; i < count; ++i) {
    require(weights[i].dims == 2 && weights[i].count() > 0 && weights[i].shape[1] == inputs,
            "a weight must be [outputs, inputs]");
    const int64_t size = weights[gated ? 0 : i].shape[0];
    const bool transposed = !weights[i].contiguous();
    Tensor stored = weights[i];
    if (transposed) {
      std::swap(stored.shape[0], stored.shape[1]);
      std::swap(stored.strides[0], stored.strides[1]);
    }
    call.layers[i] = {size, stored.array_like(size * inputs, input, "a weight"), transposed,
                      biases[i] ? biases[i]->array_like(size, input, "a bias") : nullptr,
                      outputs[gated ? 0 : i].array_like(rows * size, input, "an output")};
  }
  py::gil_scoped_release unlocked;
  kernels().linear(call);
}

void norm(const Argument& input, const Argument& weight, Optional bias, const Argument& output,
          float epsilon, float offset, bool centred) {
  require(input.on_cpu() && input.last_size() > 0, "input must be on the CPU, and have columns");
  const cpu::NormCall call = {input.dtype(),
                              input.count(1),
                              input.last_size(),
                              input.array_like(input.count(), input, "input"),
                              weight.array_like(input.last_size(), input, "weight"),
                              bias ? bias->array_like(input.last_size(), input, "bias") : nullptr,
                              output.array_like(input.count(), input, "output"),
                              epsilon,
                              offset,
                              centred};
  py::gil_scoped_release unlocked;
  kernels().norm(call);
}

cpu::TilePlan plan_tiles(const cpu::TokenTree& tree, const cpu::Nodes& batch,
                         const cpu::Nodes& rows, int tile_size, int64_t window, bool by_prompt) {
  require(tile_size >= 1 && tile_size <= cpu::TilePlan::kMaxTileSize, "tile_size is out of range");
  for (const int64_t node : batch) tree.at(node);
  require_indices(rows.data(), rows.size(), batch.size(), "a row is out of range");
  return cpu::plan_tiles(tree, batch.data(), rows, tile_size, window, by_prompt);
}

py::array_t<int32_t> divided_plan(const cpu::TokenTree& tree, const cpu::Nodes& batch,
                                  int tile_size, int64_t window, int pieces) {
  require(pieces >= 1, "pieces must be positive");
  cpu::Nodes rows(batch.size());
  std::iota(rows.begin(), rows.end(), 0);
  const auto words =
      cpu::divide_work(plan_tiles(tree, batch, rows, tile_size, window, true), pieces);
  return py::array_t<int32_t>(words.size(), words.data());
}

// One field of each of some nodes.
template <class T>
auto column(T cpu::TokenTree::Node::* field) {
  return [field](const cpu::TokenTree& tree, const cpu::Nodes& nodes) {
    std::vector<T> values;
    for (const int64_t node : nodes) values.push_back(tree.at(node).*field);
    return values;
  };
}

void bind_tree(py::module_& m) {
  using cpu::Nodes, cpu::TokenTree;
  py::class_<TokenTree>(m, "TokenTree")
      .def(py::init())
      .def("__len__", &TokenTree::size)
      .def_property_readonly("slots", &TokenTree::slots)
      .def("new_root", &TokenTree::new_root)
      .def("walk", &TokenTree::walk)
      .def("step",
           [](TokenTree& tree, Nodes tips, const Nodes& tokens) {
             require(tips.size() == tokens.size(), "give one token for each node");
             for (size_t i = 0; i < tips.size(); ++i)
               tips[i] = tree.walk(tips[i], {tokens[i]}).back();
             return tips;
           })
      .def("hold",
           [](TokenTree& tree, const Nodes& nodes) {
             for (auto n : nodes) tree.hold(n);
           })
      .def("release",
           [](TokenTree& tree, const Nodes& nodes) {
             for (auto n : nodes) tree.release(n);
           })
      .def("lineage", &TokenTree::lineage)
      .def("tokens", column(&TokenTree::Node::token))
      .def("positions", column(&TokenTree::Node::position))
      .def("has_keys", column(&TokenTree::Node::has_keys))
      .def("has_hidden", column(&TokenTree::Node::has_hidden))
      .def("to_forward", &TokenTree::to_forward)
      .def("mark_forwarded", &TokenTree::mark_forwarded)
      .def("forget_forwarded", &TokenTree::forget_forwarded)
      .def("compact", &TokenTree::compact);
}

// From a tensor [1, heads, tokens, size], or [1, tokens, heads, size] if `head_dim` is 2.
cpu::Heads as_heads(const Tensor& t, DType dtype, int64_t tokens, int head_dim = 1) {
  require(t.on_cpu() && t.dtype() == dtype, "expected CPU tensors of one dtype");
  require(t.dims == 4 && t.shape[0] == 1 && t.shape[3 - head_dim] == tokens && t.count() > 0,
          "expected tensors of [1, heads, tokens, size]");
  require(t.strides[3] == 1 || t.shape[3] == 1, "a head's elements must be contiguous");
  return {t.data, t.shape[head_dim], t.shape[3], t.strides[head_dim], t.strides[3 - head_dim]};
}

void rotate(const Argument& input, const Argument& cos, const Argument& sin,
            const Argument& output) {
  const int64_t tokens = cos.count(1), size = cos.last_size();
  const cpu::RotateCall call = {input.dtype(),
                                tokens,
                                size,
                                as_heads(input, input.dtype(), tokens),
                                as_heads(output, input.dtype(), tokens),
                                cos.array_like(tokens * size, input, "cos"),
                                sin.array_like(tokens * size, input, "sin")};
  require(size % 2 == 0 && size > 0 && size <= call.input.size &&
              call.output.size == call.input.size && call.output.heads == call.input.heads,
          "the sizes do not fit together");
  py::gil_scoped_release unlocked;
  kernels().rotate(call);
}

// All of the call but its query, key, value and output.
cpu::AttentionCall planned_attention(const Argument& cache, const Indices& slots,
                                     const cpu::TilePlan& plan, float scale, float softcap) {
  cpu::AttentionCall call = {};
  call.dtype = cache.dtype();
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
  call.query = as_heads(query, call.dtype, call.tokens);
  call.key = as_heads(key, call.dtype, call.tokens);
  call.value = as_heads(value, call.dtype, call.tokens);
  call.output = as_heads(output, call.dtype, call.tokens, 2);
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

// A layer's weights, checked once. It keeps their tensors alive.
class DecoderLayer {
  using L = cpu::DecoderLayer;

 public:
  using Norm = std::optional<std::tuple<Argument, float, float>>;  // weight, epsilon and offset

  DecoderLayer(const std::vector<Argument>& weights,
               const std::vector<std::optional<Argument>>& biases, const std::vector<Norm>& norms,
               int64_t head_size, const std::string& activation) {
    require(weights.size() == L::kProducts && biases.size() == L::kProducts &&
                norms.size() == L::kNorms && norms[L::kBeforeAttention] && norms[L::kBeforeMlp],
            "give 7 weights, 7 biases and 6 norms");
    for (const Argument& weight : weights) {
      require(weight.on_cpu() && weight.dims == 2 && weight.count() > 0,
              "a weight must be a matrix on the CPU");
    }
    const Argument& like = weights[L::kQ];
    const int64_t hidden = like.shape[1], q = like.shape[0], k = weights[L::kK].shape[0];
    const int64_t inner = weights[L::kGate].shape[0];
    require(head_size > 0 && k % head_size == 0 && q % k == 0, "the heads do not fit together");
    const auto kept = [&](const Argument& tensor, int64_t size) {
      owners_.push_back(tensor.owner);
      return tensor.array_like(size, like, "a weight");
    };
    layer_ = {like.dtype(), hidden, head_size, {}, {}, activation_named(activation)};
    const int64_t outputs[] = {q, k, k, hidden, inner, inner, hidden};
    for (int i = 0; i < L::kProducts; ++i) {
      const int64_t inputs = i == L::kO ? q : i == L::kDown ? inner : hidden;
      layer_.products[i] = {outputs[i], kept(weights[i], outputs[i] * inputs), false,
                            biases[i] ? kept(*biases[i], outputs[i]) : nullptr, nullptr};
    }
    for (int i = 0; i < L::kNorms; ++i) {
      if (!norms[i]) continue;
      const auto& [weight, epsilon, offset] = *norms[i];
      const int64_t size = i == L::kQuery || i == L::kKey ? head_size : hidden;
      layer_.norms[i] = {kept(weight, size), epsilon, offset};
    }
  }

  // Checks the arguments, and returns what runs the layer from `input` to `output`.
  auto bind(const Argument& input, const Argument& output, const Argument& cos, const Argument& sin,
            const Argument& cache, const Indices& slots, const cpu::TilePlan& plan, float scale,
            float softcap) const {
    const cpu::AttentionCall attention = planned_attention(cache, slots, plan, scale, softcap);
    const int64_t tokens = attention.tokens, size = layer_.head_size, turned = cos.last_size();
    require(attention.dtype == layer_.dtype && attention.cache.size == 2 * size &&
                attention.cache.heads * size == layer_.products[L::kK].outputs,
            "the cache is not this layer's");
    require(tokens > 0 && attention.queries == tokens, "every token must be a query");
    require(turned > 0 && turned % 2 == 0 && turned <= size, "the rotation does not fit a head");
    const cpu::RotateCall rotation = {layer_.dtype,
                                      tokens,
                                      turned,
                                      {},
                                      {},
                                      cos.array_like(tokens * turned, cache, "cos"),
                                      sin.array_like(tokens * turned, cache, "sin")};
    const void* from = input.array_like(tokens * layer_.hidden_size, cache, "input");
    void* to = output.array_like(tokens * layer_.hidden_size, cache, "output");
    return
        [=, &layer = layer_] { cpu::run_layer(kernels(), layer, from, to, rotation, attention); };
  }

 private:
  L layer_;
  std::vector<py::object> owners_;
};

// A layer, and the arguments of its `bind` from `cos` on.
using LayerCall = std::tuple<const DecoderLayer*, Argument, Argument, Argument, Indices,
                             const cpu::TilePlan*, float, float>;

// The first layer reads `input`, and the others work on `output` in place.
void run_layers(const std::vector<LayerCall>& calls, const Argument& input,
                const Argument& output) {
  require(!calls.empty(), "give at least one layer");
  std::vector<std::function<void()>> runs;
  for (const auto& [layer, cos, sin, cache, slots, plan, scale, softcap] : calls) {
    require(layer && plan, "a layer or its plan is missing");
    const Argument& from = runs.empty() ? input : output;
    runs.push_back(layer->bind(from, output, cos, sin, cache, slots, *plan, scale, softcap));
  }
  py::gil_scoped_release unlocked;
  for (const auto& run : runs) run();
}

py::dict build_info() {
  py::list supported;
  for (const cpu::Build& build : cpu::builds()) {
    if (build.supported && !build.bf16_dot) supported.append(build.isa);
  }
  py::dict info;
  info["cpu_isa"] = cpu::active_build().isa;
  info["cpu_isas"] = supported;
  info["cpu_bf16_dot"] = cpu::active_build().bf16_dot;
#ifdef PYUQFAST_CUDA_ARCHITECTURES
  info["cuda_architectures"] = py::str(PYUQFAST_CUDA_ARCHITECTURES).attr("split")();
#else
  info["cuda_architectures"] = py::list();
#endif
  return info;
}

template <class T>
auto copy_of(std::vector<T> cpu::TilePlan::* member) {
  return [member](const cpu::TilePlan& plan) {
    return py::array_t<T>((plan.*member).size(), (plan.*member).data());
  };
}

}  // namespace
}  // namespace pyuqfast

PYBIND11_MODULE(_C, m) {
  using namespace pyuqfast;
  using namespace py::literals;
  const py::none none;

  m.def("build_info", &build_info);
  m.def("borrow_thread_pool",
        [](const std::string& path) { return cpu::borrow_thread_pool(path.c_str()); });
  m.def("log_mean_exp", [](const std::vector<double>& paths) {
    return log_mean_exp(paths.data(), static_cast<int64_t>(paths.size()), Alone{});
  });
  m.def("logprobs", &logprobs, "logits"_a, "targets"_a, "logprobs"_a, "temperature"_a,
        "ignore_index"_a, "entropy"_a = none, "argmax"_a = none, "logsumexp"_a = none,
        "target_rows"_a = none, "path_offsets"_a = none, "paths"_a = none, "ensembles"_a = none,
        "workspace"_a = none, "stream"_a = 0);
#ifdef PYUQFAST_CUDA_ARCHITECTURES
  m.def("cuda_workspace_size", [](const Argument& logits, int64_t n_paths) {
    return cuda::workspace_size(logits.as_logits(), n_paths);
  });
#endif
  m.def("gradient", &gradient, "logits"_a, "targets"_a, "logit_grads"_a, "temperature"_a,
        "ignore_index"_a, "logprob_grads"_a, "entropy_grads"_a, "logsumexp_grads"_a,
        "workspace"_a = none, "stream"_a = 0);
  m.def("draw", &draw);
  m.def("linear", &linear);
  m.def("norm", &norm);
  m.def("rotate", &rotate);
  bind_tree(m);
  py::class_<cpu::TilePlan>(m, "TilePlan")
      .def(py::init([](const cpu::TokenTree& tree, const cpu::Nodes& batch, const cpu::Nodes& rows,
                       int tile_size, int64_t window) {
        return plan_tiles(tree, batch, rows, tile_size, window, false);
      }))
      .def_property_readonly("offsets", copy_of(&cpu::TilePlan::offsets))
      .def_property_readonly("keys", copy_of(&cpu::TilePlan::keys))
      .def_property_readonly("seen_by", copy_of(&cpu::TilePlan::seen_by));
  m.def("divided_plan", &divided_plan);
  m.def("attention", &attention);
  py::class_<DecoderLayer>(m, "DecoderLayer")
      .def(py::init<const std::vector<Argument>&, const std::vector<std::optional<Argument>>&,
                    const std::vector<DecoderLayer::Norm>&, int64_t, const std::string&>());
  m.def("run_layers", &run_layers);
}

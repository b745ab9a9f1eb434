// The module, and the kernels that work on logits.
#include "arguments.h"
#include "bindings/argument.h"
#include "cpu/threads.h"
#include "cuda/launcher.h"

namespace pyuqfast {
namespace {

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
          [[maybe_unused]] Optional workspace, [[maybe_unused]] uintptr_t stream) {
  const DrawCall call = draw_call(logits, rows, uniforms, tokens, temperature, top_p, top_k);
#ifdef PYUQFAST_CUDA_ARCHITECTURES
  if (!logits.on_cpu()) {
    require(workspace.has_value(), "a CUDA call needs a workspace");
    const int64_t size = cuda::draw_workspace_size(call.logits, call.count);
    return cuda::draw(call, workspace->array<double>(size, logits, "workspace"), logits.device,
                      stream);
  }
#endif
  require(logits.on_cpu(), "logits are on a device that this build has no kernel for");
  require_indices(call.rows, call.count, call.logits.rows, "a row is out of range");
  py::gil_scoped_release unlocked;
  kernels().draw(call);
}

py::dict build_info() {
  py::list isas, builds;
  for (const cpu::Build& build : cpu::builds()) {
    if (!build.supported) continue;
    builds.append(build.name);
    if (!isas.contains(build.isa)) isas.append(build.isa);
  }
  py::dict info;
  info["cpu_isa"] = cpu::active_build().isa;
  info["cpu_isas"] = isas;
  info["cpu_build"] = cpu::active_build().name;
  info["cpu_builds"] = builds;
  info["cpu_bf16_dot"] = cpu::active_build().bf16_dot;
#ifdef PYUQFAST_CUDA_ARCHITECTURES
  info["cuda_architectures"] = py::str(PYUQFAST_CUDA_ARCHITECTURES).attr("split")();
#else
  info["cuda_architectures"] = py::list();
#endif
  return info;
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
  m.def("cuda_draw_workspace_size", [](const Argument& logits, int64_t draws) {
    return cuda::draw_workspace_size(logits.as_logits(), draws);
  });
#endif
  m.def("gradient", &gradient, "logits"_a, "targets"_a, "logit_grads"_a, "temperature"_a,
        "ignore_index"_a, "logprob_grads"_a, "entropy_grads"_a, "logsumexp_grads"_a,
        "workspace"_a = none, "stream"_a = 0);
  m.def("draw", &draw);
  bind_tree(m);
  bind_decoder(m);
}

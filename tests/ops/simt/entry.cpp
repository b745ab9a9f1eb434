// The kernels and launch plan that nvcc compiles, behind a C interface for ctypes.
#include "cuda_shim.h"
// The shim comes first.
#include "arguments.h"
#include "cuda/plan.cuh"

using namespace pyuqfast;

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int64_t simt_workspace_size(const Tensor* logits, int64_t n_paths) {
  return cuda::plan_workspace(logits->as_logits(), n_paths);
}

EXPORT int64_t simt_draw_workspace_size(const Tensor* logits, int64_t draws) {
  return cuda::plan_draw_workspace(logits->as_logits(), draws);
}

// Returns null, or what went wrong.
template <class Plan>
static const char* simulate(Plan plan) {
  static std::string message;
  try {
    plan([](auto kernel, dim3 grid, int threads, auto... arguments) {
      const auto body = [=] { kernel(arguments...); };
      const auto run = [](const void* closure) { (*static_cast<decltype(&body)>(closure))(); };
      simt::launch(grid, threads, run, &body, sizeof body);
    });
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

EXPORT const char* simt_logprobs(const LogprobTensors* tensors, double temperature,
                                 int64_t ignore_index, double* workspace) {
  return simulate([&](auto launch) {
    cuda::run_plan(logprob_call(*tensors, temperature, ignore_index), workspace, launch);
  });
}

EXPORT const char* simt_gradient(const GradientTensors* tensors, double temperature,
                                 int64_t ignore_index, double* workspace) {
  return simulate([&](auto launch) {
    cuda::run_plan(gradient_call(*tensors, temperature, ignore_index), workspace, launch);
  });
}

EXPORT const char* simt_draw(const Tensor* t, double temperature, double top_p, int64_t top_k,
                             double* workspace) {
  return simulate([&](auto launch) {
    cuda::run_plan(draw_call(t[0], t[1], t[2], t[3], temperature, top_p, top_k), workspace, launch);
  });
}

#include "cpu/threads.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <stdexcept>

namespace pyuqfast::cpu {
namespace {

// From torch's stable C interface (torch/csrc/stable/c/shim.h). Both return 0 on success.
int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
int32_t (*torch_get_num_threads)(uint32_t*);

struct Loop {
  int64_t count;
  void (*task)(int64_t, const void*);
  const void* context;
  std::atomic<int64_t> next{0};
  std::once_flag failed{};
  std::exception_ptr error{};
};

void work(int64_t, int64_t, void* shared) {
  Loop& loop = *static_cast<Loop*>(shared);
  try {
    for (int64_t i; (i = loop.next.fetch_add(1, std::memory_order_relaxed)) < loop.count;) {
      loop.task(i, loop.context);
    }
  } catch (...) {  // an exception may not cross a C interface
    std::call_once(loop.failed, [&] { loop.error = std::current_exception(); });
  }
}

}  // namespace

bool borrow_thread_pool(const char* libtorch_cpu) {
  void* library = dlopen(libtorch_cpu, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return false;
  torch_parallel_for =
      reinterpret_cast<decltype(torch_parallel_for)>(dlsym(library, "torch_parallel_for"));
  torch_get_num_threads =
      reinterpret_cast<decltype(torch_get_num_threads)>(dlsym(library, "torch_get_num_threads"));
  return torch_parallel_for && torch_get_num_threads;
}

int thread_count() {
  uint32_t count = 1;
  if (torch_parallel_for && torch_get_num_threads) torch_get_num_threads(&count);
  return static_cast<int>(count);
}

void run_tasks(int64_t count, void (*task)(int64_t, const void*), const void* context) {
  Loop loop{count, task, context};
  const int64_t workers = count > 1 ? std::min<int64_t>(count, thread_count()) : 1;
  if (workers == 1) {
    work(0, 1, &loop);
  } else if (torch_parallel_for(0, workers, 1, work, &loop) != 0) {
    throw std::runtime_error("torch's thread pool failed to run a loop");
  }
  if (loop.error) std::rethrow_exception(loop.error);
}

void* scratch(Slot slot, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  struct Buffer {
    std::unique_ptr<Line[]> lines;
    size_t count = 0;
  };
  thread_local Buffer buffers[static_cast<int>(Slot::kCount)];
  Buffer& buffer = buffers[static_cast<int>(slot)];
  const size_t count = bytes / sizeof(Line) + 1;
  if (count > buffer.count) buffer = {std::unique_ptr<Line[]>(new Line[count]), count};
  return buffer.lines.get();
}

}  // namespace pyuqfast::cpu

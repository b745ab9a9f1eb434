// Parallel loops on torch's own thread pool, and memory for each thread to work in.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pyuqfast::cpu {

// Looks for the pool in this shared library. Without it, every loop is serial.
bool borrow_thread_pool(const char* libtorch_cpu);

int thread_count();

void run_tasks(int64_t count, void (*task)(int64_t index, const void* context),
               const void* context);

// Calls `body(i)` for i in [0, count). Threads take the next index as they come free.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  run_tasks(
      count, [](int64_t i, const void* context) { (*static_cast<const Body*>(context))(i); },
      &body);
}

// 64-byte aligned and uninitialised. It lasts until the same thread asks for the same `slot` again.
enum class Slot {
  kTask,
  kCall,
  kStripe,
  kByteInputs,
  kByteTokens,
  kNormed,
  kProjected,
  kReordered,
  kMixed,
  kAttended,
  kDecays,
  kRouted,
  kSummed,
  kCount
};
void* scratch(Slot slot, size_t bytes);

}  // namespace pyuqfast::cpu

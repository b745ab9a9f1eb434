// Runs a CUDA grid on the CPU: each thread is a fibre, and runs until it must wait for another.
//
// Blocks run in a shuffled order, and so do a block's threads: a warp runs as far ahead of the
// others as the barriers let it. The kernels are compiled with -fsanitize=thread but linked to the
// hooks at the end of this file, so that every load and store is checked.
#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "cuda_shim.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

// This library: its constants, the stacks and the __shared__ variables.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

namespace simt {
namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 32 << 10;

enum class Status { kReady, kAtShuffle, kAtBarrier, kDone };

// A context starts a fibre. Jumps switch it from then on, since they make no system call.
struct Thread {
  ucontext_t context;
  jmp_buf place;
  bool started;
  Status status;
  uint64_t value;
  int distance;
};

struct Range {
  uintptr_t begin, end;
};

Thread threads[kMaxThreads];
alignas(16) char stacks[kMaxThreads][kStackBytes];
jmp_buf scheduler;
Thread* current = nullptr;
void (*body)(const void*);
Range closure;
std::vector<Range> memory;  // sorted
std::mt19937_64 rng;
std::string fault;

void wait(Status status) {
  current->status = status;
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

void resume() {
  if (_setjmp(scheduler)) return;
  if (std::exchange(current->started, true)) _longjmp(current->place, 1);
  setcontext(&current->context);
}

void fail(const char* message) {
  fault = message;
  wait(Status::kDone);
}

void thread_main() {
  body(reinterpret_cast<const void*>(closure.begin));
  wait(Status::kDone);
}

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), rng);
  return order;
}

// Returns when the whole warp is done or at a barrier.
void run_warp(Thread* warp) {
  while (true) {
    for (const int lane : shuffled(32)) {
      if (warp[lane].status != Status::kReady) continue;
      current = warp + lane;
      threadIdx = dim3(static_cast<unsigned>(current - threads), 0);
      resume();
      current = nullptr;
      if (!fault.empty()) throw std::runtime_error(fault);
    }
    const auto shuffling = std::count_if(
        warp, warp + 32, [](const Thread& lane) { return lane.status == Status::kAtShuffle; });
    if (shuffling == 0) return;
    if (shuffling < 32) throw std::runtime_error("not every lane reached a shuffle");
    uint64_t values[32];
    for (int lane = 0; lane < 32; ++lane) values[lane] = warp[lane ^ warp[lane].distance].value;
    for (int lane = 0; lane < 32; ++lane) {
      warp[lane].value = values[lane];
      warp[lane].status = Status::kReady;
    }
  }
}

void run_block(int count) {
  for (int i = 0; i < count; ++i) {
    getcontext(&threads[i].context);
    threads[i].context.uc_stack = {stacks[i], 0, kStackBytes};
    makecontext(&threads[i].context, thread_main, 0);
    threads[i].started = false;
    threads[i].status = Status::kReady;
  }
  while (true) {
    for (const int warp : shuffled(count / 32)) run_warp(threads + 32 * warp);
    const auto waiting = std::count_if(
        threads, threads + count, [](const Thread& t) { return t.status == Status::kAtBarrier; });
    if (waiting == 0) return;
    if (waiting < count) throw std::runtime_error("not every thread reached a barrier");
    for (int i = 0; i < count; ++i) threads[i].status = Status::kReady;
  }
}

}  // namespace

void launch(dim3 grid, int count, void (*kernel)(const void*), const void* data, size_t size) {
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y < 1 || grid.y > 65535 || count < 32 ||
      count > kMaxThreads || count % 32) {
    throw std::runtime_error("invalid launch configuration");
  }
  body = kernel;
  closure = {reinterpret_cast<uintptr_t>(data), reinterpret_cast<uintptr_t>(data) + size};
  fault.clear();
  gridDim = grid;
  blockDim = dim3(count);
  for (const int block : shuffled(grid.x * grid.y)) {
    blockIdx = dim3(block % grid.x, block / grid.x);
    run_block(count);
  }
}

void barrier() { wait(Status::kAtBarrier); }

uint64_t shuffle_xor(unsigned mask, uint64_t value, int distance) {
  if (mask != 0xffffffff || distance < 1 || distance > 31) fail("unsupported shuffle");
  current->value = value;
  current->distance = distance;
  wait(Status::kAtShuffle);
  return current->value;
}

void check_access(const void* address, size_t size, size_t alignment) {
  if (!current) return;  // host code
  const uintptr_t begin = reinterpret_cast<uintptr_t>(address);
  const auto inside = [&](Range range) {
    return range.begin <= begin && begin + size <= range.end;
  };
  const Range own = {reinterpret_cast<uintptr_t>(__ehdr_start), reinterpret_cast<uintptr_t>(_end)};
  if (inside(own) || inside(closure)) return;
  if (begin % alignment) fail("misaligned access");
  const auto after = std::upper_bound(memory.begin(), memory.end(), begin,
                                      [](uintptr_t a, Range range) { return a < range.begin; });
  if (after == memory.begin() || !inside(after[-1])) fail("access out of bounds");
}

}  // namespace simt

extern "C" {

// `ranges` holds the begin and end of each piece of memory that a kernel may touch, in order.
__attribute__((visibility("default"))) void simt_prepare(uint64_t seed, const simt::Range* ranges,
                                                         int64_t count) {
  simt::rng.seed(seed);
  simt::memory.assign(ranges, ranges + count);
}

#define HOOKS(size)                                                             \
  void __tsan_read##size(void* p) { simt::check_access(p, size, size); }        \
  void __tsan_write##size(void* p) { simt::check_access(p, size, size); }       \
  void __tsan_unaligned_read##size(void* p) { simt::check_access(p, size, 1); } \
  void __tsan_unaligned_write##size(void* p) { simt::check_access(p, size, 1); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __tsan_read_range(void* p, size_t size) {
  simt::check_access(p, size, 1);
}
void __tsan_write_range(void* p, size_t size) { simt::check_access(p, size, 1); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit(void*) {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_vptr_read(void*) {}
}

// Linear layers that read their weights in place. There is no packed copy to cost memory or to go
// stale. This file shares their work among the threads.
#pragma once

#include "cpu/linear_task.h"
#include "cpu/threads.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

// A band's packed input stays in the L2 cache.
constexpr int64_t kPackedBytes = (kLanes == 16 ? 512 : 256) << 10;
// Fewer values than this are quantised sooner than another thread could be woken.
constexpr int64_t kLeastSharedValues = 1 << 14;

// The rows of its input that a call reads are all below this.
inline int64_t input_row_count(const LinearCall& call) {
  int64_t count = call.input_rows ? 0 : call.rows;
  for (int64_t i = 0; call.input_rows && i < call.rows; ++i) {
    if (call.input_rows[i] >= count) count = call.input_rows[i] + 1;
  }
  return count;
}

// Returns each call's input in eight bits, with no chunks where no weight takes it so. Neighbouring
// calls with one input, as experts have, share the work.
template <class T>
const ByteTokens* quantise_inputs(const LinearCall* calls, int64_t count) {
  const auto columns = [&](int64_t c) { return calls[c].layers[0].weight.columns; };
  const auto continues = [&](int64_t c) {
    return c > 0 && c < count && calls[c].input == calls[c - 1].input &&
           columns(c) == columns(c - 1);
  };
  auto* all = static_cast<ByteTokens*>(scratch(Slot::kByteInputs, count * sizeof(ByteTokens)));
  int64_t rows = 0, chunks = 0;
  for (int64_t first = 0, end = 1; first < count; first = end++) {
    while (continues(end)) ++end;
    int64_t needed = 0;
    for (int64_t c = first; c < end; ++c) {
      if (takes_bytes(calls[c]) && input_row_count(calls[c]) > needed)
        needed = input_row_count(calls[c]);
    }
    all[first] = {needed, nullptr};
    rows += needed;
    chunks += needed * ceil_div(columns(first), kChunk);
  }

  struct Token {
    int64_t call, row;
  };
  auto* chunk = static_cast<TokenChunk*>(
      scratch(Slot::kByteTokens, chunks * sizeof(TokenChunk) + rows * sizeof(Token)));
  Token* const tokens = reinterpret_cast<Token*>(chunk + chunks);
  Token* token = tokens;
  for (int64_t c = 0; c < count; ++c) {
    if (continues(c)) {
      all[c] = all[c - 1];
    } else if (all[c].rows > 0) {
      all[c].chunks = std::exchange(chunk, chunk + all[c].rows * ceil_div(columns(c), kChunk));
      for (int64_t row = 0; row < all[c].rows; ++row) *token++ = {c, row};
    }
  }
  const int64_t tasks = lesser(rows, ceil_div(chunks * kChunk, kLeastSharedValues));
  parallel_for(tasks, [&](int64_t task) {
    for (int64_t i = rows * task / tasks; i < rows * (task + 1) / tasks; ++i) {
      const auto [c, row] = tokens[i];
      const T* input = static_cast<const T*>(calls[c].input) + row * columns(c);
      quantise_token(input, columns(c), all[c], row);
    }
  });
  return all;
}

template <class T>
int64_t band_count(const LinearCall& call) {
  if (takes_bytes(call)) return ceil_div(call.rows, kMaxBandRows);  // which read a chunk at a time
  const int64_t fitting = kPackedBytes / (column_stride<T>(call) * sizeof(Vec)) / 3 * 3;
  return ceil_div(ceil_div(call.rows, kLanes),
                  fitting < 6 ? 6 : lesser<int64_t>(fitting, kMaxColumns));
}

template <class T>
void linear_of(const LinearCall* calls, int64_t count) {
  int64_t all_bands = 0;
  for (int64_t c = 0; c < count; ++c) all_bands += band_count<T>(calls[c]);
  if (all_bands == 0) return;
  const ByteTokens* const bytes = quantise_inputs<T>(calls, count);
  // Unless there are many bands, every thread takes part in each.
  const int64_t threads = thread_count();
  const int64_t most_ends = all_bands >= 4 * threads ? lesser<int64_t>(threads, 2) : threads;
  const int64_t most_tasks = all_bands * most_ends;
  auto* share = static_cast<Share*>(
      scratch(Slot::kCall, most_tasks * (sizeof(Share) + 2 * sizeof(LinearTask))));
  LinearTask *const tasks = reinterpret_cast<LinearTask*>(share + most_tasks), *end = tasks;
  // With many bands, a thread comes to a second end only when no band is left to begin.
  LinearTask *const late = tasks + most_tasks, *late_end = late;

  for (const LinearCall* call = calls; call < calls + count; ++call) {
    const ByteTokens* own_bytes = bytes + (call - calls);
    int64_t blocks = 0;
    for (int i = 0; i < call->count; ++i)
      blocks += ceil_div(call->layers[i].weight.rows, kRowMultiple);
    const int64_t units = call->gated ? blocks / 2 : blocks, ends = lesser(units, most_ends);
    const int64_t bands = band_count<T>(*call), triples = ceil_div(call->rows, 3 * kLanes);
    // In whole tiles of three columns, but for the last band.
    const auto band_start = [&](int64_t i) {
      return lesser(triples * i / bands * 3 * kLanes, call->rows);
    };
    for (int64_t band = 0; band < bands; ++band) {
      for (int64_t i = 0; i < ends; ++i) {
        const int64_t first = units * i / ends, stop = units * lesser(i + 2, ends) / ends;
        if (i % 2 == 0) *share++ = {first, stop - 1, stop - first};
        *(i % 2 && all_bands >= 4 * threads ? late_end : end)++ = {
            call,
            own_bytes->chunks ? own_bytes : nullptr,
            band_start(band),
            band_start(band + 1) - band_start(band),
            share - 1,
            i % 2 == 1};
      }
    }
  }
  while (late_end > late) *end++ = *--late_end;
  parallel_for(end - tasks, [&](int64_t i) { linear_task<T>(tasks[i]); });
}

inline void linear(const LinearCall* calls, int64_t count) {
  with_dtype(calls->dtype, [&](auto type) { linear_of<decltype(type)>(calls, count); });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

// Log-softmax and gather in one read of the logits.
#pragma once

#include "core/logprobs.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

using RowState = SoftmaxState<double>;

constexpr int kTile = 512;
constexpr int kRunTiles = 16;
constexpr int kPrefetchBytes = 4096;

// Two vectors' worth of logits, in any order.
template <class T>
PYUQFAST_INLINE void load_two(const T* from, Vec (&x)[2]) {
  x[0] = load(from);
  x[1] = load(from + kLanes);
}

PYUQFAST_INLINE void load_two(const BFloat16* from, Vec (&x)[2]) {
  const Bits pairs = read<Bits>(from);
  x[0] = (Vec)(pairs << 16);
  x[1] = (Vec)(pairs & 0xffff0000);
}

struct TileSums {
  Vec max;             // each lane's
  Vec rest, weighted;  // less Exp::kFactor; meaningless if a logit is above the origin
};

// Sums exp((x - origin) / temperature) over a whole tile.
template <bool kEntropy, class T>
PYUQFAST_INLINE TileSums sum_tile(const T* tile, float origin, const Exp& exp) {
  Vec top[2] = {splat(-INFINITY), splat(-INFINITY)}, rest[2] = {}, weighted[2] = {};
  Exp::Parts terms[2] = {};
  const auto add_terms = [&] {
    for (int j = 0; j < 2; ++j) {
      const Vec mantissa = Exp::mantissa(terms[j].fraction);
      rest[j] += mantissa * terms[j].power;
      if (kEntropy) weighted[j] += mantissa * terms[j].power * terms[j].argument;
    }
  };
#pragma GCC unroll 2
  for (int i = 0; i < kTile; i += 2 * kLanes) {
    for (size_t byte = 0; byte < 2 * kLanes * sizeof(T); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(tile + i) + kPrefetchBytes + byte);
    }
    Vec x[2];
    load_two(tile + i, x);
    // One turn behind, which halves the chain of dependent instructions in a turn.
    add_terms();
    for (int j = 0; j < 2; ++j) {
      top[j] = max(x[j], top[j]);
      terms[j] = exp.split(x[j] - origin);
    }
  }
  add_terms();
  return {max(top[0], top[1]), rest[0] + rest[1], weighted[0] + weighted[1]};
}

// The state of a tile alone, which may be short or strided.
template <bool kEntropy, class T>
RowState reduce_tile(const T* from, int64_t count, int64_t step, double inverse_temperature) {
  alignas(Vec) float tile[kTile];
  Vec tops = splat(-INFINITY), places = {};
  for (int i = 0; i < kTile; i += kLanes) {
    const Vec x = i < count ? load(from + i * step, count - i, -INFINITY, step) : splat(-INFINITY);
    store(tile + i, x);
    places = x > tops ? splat(i) : places;
    tops = max(x, tops);
  }
  const float top = max_of(tops);
  int argmax = kTile;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (tops[lane] == top) argmax = lesser(argmax, static_cast<int>(places[lane]) + lane);
  }
  const bool empty = top == -INFINITY;
  if (!empty) tile[argmax] = -INFINITY;
  const TileSums sums = sum_tile<kEntropy>(tile, empty ? 0 : top, Exp(inverse_temperature));
  return {top, sum_of(sums.rest) * Exp::kFactor,
          sum_of(sums.weighted) * Exp::kFactor * inverse_temperature, argmax};
}

// Few tiles raise the running maximum. So each is summed on the bet that it does not, and only a
// lost bet pays for a second look, from the cache.
template <bool kEntropy, class T>
RowState reduce_row(const T* row, int64_t vocab, int64_t step, double inverse_temperature) {
  const Exp exp(inverse_temperature);
  RowState state = RowState::empty();
  for (int64_t start = 0; start < vocab;) {
    // A run of tiles is summed in floats, lane by lane, and the runs in doubles.
    const bool may_bet = step == 1 && state.max > -INFINITY;
    const int64_t end = may_bet ? lesser(start + kRunTiles * kTile, vocab) : start;
    const int64_t run_start = start;
    const float origin = static_cast<float>(state.max);
    Vec rest = {}, weighted = {};
    for (; start + kTile <= end; start += kTile) {
      const TileSums sums = sum_tile<kEntropy>(row + start, origin, exp);
      if (any_above(sums.max, splat(origin))) break;
      rest += sums.rest;
      weighted += sums.weighted;
    }
    state.rest += sum_of(rest) * Exp::kFactor;
    if (kEntropy) state.weighted += sum_of(weighted) * Exp::kFactor * inverse_temperature;
    if (start == vocab || start == run_start + kRunTiles * kTile) continue;
    RowState tile =
        reduce_tile<kEntropy>(row + start * step, vocab - start, step, inverse_temperature);
    tile.argmax += static_cast<int32_t>(start);
    state = merge(state, tile, inverse_temperature);
    start += kTile;
  }
  return state;
}

template <class T>
void logprobs_of(const LogprobCall& call) {
  const Logits& logits = call.logits;
  auto* states = static_cast<RowState*>(
      scratch(Slot::kCall, logits.rows * sizeof(RowState) + call.n_paths * sizeof(double)));
  const auto gather = [&](int64_t i) {
    if (call.targets[i] == call.ignore_index) return 0.f;
    const int64_t row = call.row_of(i);
    const float logit = load(logits.row<T>(row) + call.targets[i] * logits.step, 1)[0];
    return static_cast<float>(states[row].logprob(logit, call.inverse_temperature));
  };

  // A row is one thread's work from end to end, so no result depends on the batch or the threads.
  const int64_t rows_per_task = ceil_div(1 << 16, logits.vocab + kTile);
  const auto reduce = call.entropy ? reduce_row<true, T> : reduce_row<false, T>;
  parallel_for(ceil_div(logits.rows, rows_per_task), [&](int64_t task) {
    const int64_t first = task * rows_per_task, end = lesser(first + rows_per_task, logits.rows);
    for (int64_t row = first; row < end; ++row) {
      if (!call.needs_row(row)) continue;
      states[row] = reduce(logits.row<T>(row), logits.vocab, logits.step, call.inverse_temperature);
      if (call.entropy) call.write_stats(row, states[row]);
    }
    for (int64_t i = first * call.targets_per_row; i < end * call.targets_per_row; ++i) {
      call.logprobs[i] = gather(i);
    }
  });
  for (int64_t i = 0; call.target_rows && i < call.n_targets; ++i) call.logprobs[i] = gather(i);

  auto* sums = reinterpret_cast<double*>(states + logits.rows);
  for (int64_t path = 0; path < call.n_paths; ++path) sums[path] = call.write_path(path);
  for (int64_t i = 0; i < call.n_ensembles; ++i) {
    const double mean = log_mean_exp(sums + i * call.ensemble_size, call.ensemble_size, Alone{});
    call.ensembles[i] = static_cast<float>(mean);
  }
}

inline void logprobs(const LogprobCall& call) {
  with_dtype(call.logits.dtype, [&](auto type) { logprobs_of<decltype(type)>(call); });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

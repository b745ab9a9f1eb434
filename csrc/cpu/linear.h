// Linear layers that read their weights in place. There is no packed copy to cost memory or to go
// stale.
#pragma once

#include "cpu/code_product.h"
#include "cpu/kernels.h"
#include "cpu/product.h"
#include "cpu/thin_product.h"
#include "cpu/threads.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kBlockOutputs = kRowMultiple;
constexpr int kBlockDepth = 288;      // words of a block that is copied at once, to the L1 cache
constexpr int kQuantisedDepth = 256;  // elements: whole blocks of every format
constexpr int kMaxColumns = 12;
constexpr int64_t kPackedBytes = (kLanes == 16 ? 512 : 256)
                                 << 10;  // the packed input stays in the L2 cache

// Some consecutive outputs of one layer.
template <class T>
struct WeightBlock {
  Matrix weight;
  const T* bias;
  T* output;
  const T* residual;
  int64_t output_stride, all_outputs;
  float scale;

  // Blocks are numbered through all the layers; those of a gated pair take turns.
  static WeightBlock at(const LinearCall& call, int64_t index) {
    const LinearCall::Layer* layer = call.layers + (call.gated ? index % 2 : 0);
    int64_t first = (call.gated ? index / 2 : index) * kBlockOutputs;
    for (; first >= layer->weight.rows; ++layer)
      first -= round_up(layer->weight.rows, kBlockOutputs);
    return {layer->weight.slice(first, lesser<int64_t>(kBlockOutputs, layer->weight.rows - first)),
            layer->bias ? static_cast<const T*>(layer->bias) + first : nullptr,
            layer->output.at<T>(0) + first,
            layer->residual ? static_cast<const T*>(layer->residual) + first : nullptr,
            layer->output.stride,
            layer->weight.rows,
            layer->scale};
  }

  PYUQFAST_INLINE const T* plain() const { return static_cast<const T*>(weight.data); }

  // Stores a row's outputs from `k` on.
  PYUQFAST_INLINE void put(int64_t row, int64_t k, Vec values) const {
    const int64_t at = row * output_stride + k, left = weight.rows - k;
    store(output + at, residual ? values * scale + load(residual + at, left) : values, left);
  }
};

struct NextWeights {
  uintptr_t address;
  int64_t step;

  PYUQFAST_INLINE void on_tile() {}
  PYUQFAST_INLINE void on_lines(int count) {
    for (int i = 0; i < count; ++i, opaque(address += step)) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
  }
};

// Copies `size` inputs of a transposed block, from input `first` on, as words [inputs, outputs].
// Its pieces lie a whole row apart, so the same pieces of the block at `next` are fetched by hand.
template <class Words, class T>
void copy_transposed(const WeightBlock<T>& block, const T* next, int64_t first, int64_t size,
                     Vec* to) {
  for (int64_t k = first; k < first + size; k += Words::kElements) {
    for (int64_t r = 0; r < kBlockOutputs; r += kLanes) {
      const auto piece = [&](int64_t input) {
        if (input >= first + size || r >= block.weight.rows) return Vec{};
        __builtin_prefetch(next + input * block.all_outputs + r + kLanes - 1, 0, 2);
        return load(block.plain() + input * block.all_outputs + r, block.weight.rows - r);
      };
      *to++ = Words::kElements == 2 ? PairWords::pair(piece(k), piece(k + 1)) : piece(k);
    }
  }
}

// sums = block @ packed + bias, while the weights at `next` are fetched.
template <class T>
void multiply_block(const WeightBlock<T>& block, const T* next, Columns packed, int64_t columns,
                    Columns sums) {
  using Words = WordsOf<T>;
  const Matrix& weight = block.weight;
  const int64_t inputs = weight.columns;
  const bool is_plain = weight.format == Format::kPlain;
  const bool in_place = is_plain && !weight.transposed && sizeof(T) * Words::kElements == 4 &&
                        weight.rows == kBlockOutputs && inputs % Words::kElements == 0;
  const int64_t turn_bytes =
      ceil_div(kBlockOutputs * kTurnWords * Words::kElements * weight.row_bytes, inputs);
  NextWeights upcoming = {
      reinterpret_cast<uintptr_t>(next),
      weight.transposed ? 0 : ceil_div(turn_bytes, line_count(kBlockOutputs, columns))};
  Vec copy[kBlockOutputs][kBlockDepth / kLanes];
  if (!is_plain) std::memset(copy + weight.rows, 0, (kBlockOutputs - weight.rows) * sizeof *copy);
  const int64_t chunk = in_place   ? inputs
                        : is_plain ? kBlockDepth * Words::kElements
                                   : kQuantisedDepth;
  for (int64_t k = 0; k < inputs; k += chunk) {
    const int64_t size = lesser(chunk, inputs - k);
    Broadcast words = {copy, kBlockDepth, 1};
    if (in_place) {
      words = {block.plain(), inputs / Words::kElements, 1};
    } else if (!is_plain) {
      expand_piece<Words>(weight, {0, weight.rows, k, size}, {copy[0], kBlockDepth / kLanes});
    } else if (weight.transposed) {
      copy_transposed<Words>(block, next, k, size, reinterpret_cast<Vec*>(copy));
      words = {copy, 1, kBlockOutputs};
    } else {
      for (int64_t r = 0; r < kBlockOutputs; ++r) {
        copy_words<Words>(block.plain() + lesser(r, weight.rows - 1) * inputs + k, size, copy[r]);
      }
    }
    const auto product = weight.transposed ? multiply<Words, false, NextWeights>
                                           : multiply<Words, true, NextWeights>;
    product(words, kBlockOutputs, packed.from(0, k / Words::kElements), columns,
            ceil_div(size, Words::kElements), sums, k > 0, upcoming);
  }
  for (int64_t r = 0; block.bias && r < weight.rows; ++r) {
    const float bias = scalar(block.bias + r);
    for (int64_t j = 0; j < columns; ++j) sums[j][r] += bias;
  }
}

// A run of units: blocks, or gated pairs of them. Two threads take them from opposite ends, so each
// knows which weights to fetch next, and the faster thread takes more.
struct alignas(64) Share {
  int64_t first, last, left;

  bool take() { return __atomic_fetch_sub(&left, 1, __ATOMIC_RELAXED) > 0; }
};

// A band of a call's rows, and one end of a share of its outputs.
struct LinearTask {
  const LinearCall* call;
  int64_t first_row, rows;
  Share* share;
  bool backwards;
};

// The vectors from one column of packed tokens to the next. The 2 keeps columns off each other's
// cache sets when the depth is a power of two.
template <class T>
int64_t column_stride(const LinearCall& call) {
  return round_up(ceil_div(call.layers[0].weight.columns, WordsOf<T>::kElements), kLanes) + 2;
}

// A dense layer of plain weights is bound by memory with either product, so it keeps the one under
// which a token's result does not depend on its batch.
inline bool is_thin(const LinearCall& call) {
  return call.rows <= kMostThinTokens &&
         (call.in_any_order || call.layers[0].weight.format != Format::kPlain);
}

template <class T>
void linear_task(const LinearTask& task) {
  const LinearCall& call = *task.call;
  Share& share = *task.share;
  if (!share.take()) return;
  const int64_t together = call.gated ? 2 : 1, rows = task.rows,
                inputs = call.layers[0].weight.columns;
  const auto block_at = [&](int64_t n) {  // the nth that this thread comes to
    const int64_t units = lesser(n / together, share.last - share.first);
    const int64_t unit = task.backwards ? share.last - units : share.first + units;
    return WeightBlock<T>::at(call, unit * together + n % together);
  };
  const auto input = [&](int64_t i) {
    const int64_t row = task.first_row + i;
    return static_cast<const T*>(call.input) +
           (call.input_rows ? call.input_rows[row] : row) * inputs;
  };
  const bool thin = is_thin(call);
  const int64_t columns = ceil_div(rows, kLanes), stride = column_stride<T>(call);
  bool by_codes = false;
  for (int i = 0; thin && rows <= kMostCodeTokens && i < call.count; ++i)
    by_codes |= has_code_product(call.layers[i].weight);
  using Inputs = CodeInputs<WordsOf<T>>;
  const int64_t code_blocks = by_codes ? inputs / kCodeBlock : 0;
  Columns packed = {
      static_cast<Vec*>(scratch(
          Slot::kTask, columns * stride * sizeof(Vec) + rows * code_blocks * sizeof(Inputs))),
      stride};
  auto* const for_codes = reinterpret_cast<Inputs*>(packed[columns]);
  for (int64_t i = 0; by_codes && i < rows; ++i)
    pack_for_codes(input(i), inputs, for_codes + i * code_blocks);
  if (thin) {
    packed.stride = stride / kLanes + 1;
    for (int64_t i = 0; i < rows; ++i) copy_words<WordsOf<T>>(input(i), inputs, packed[i]);
  } else {
    pack_columns<WordsOf<T>>(input, rows, inputs, packed);
  }

  Vec gates[kMaxColumns * kBlockOutputs], sums[kMaxColumns * kBlockOutputs];
  const auto activated = [&](int64_t i) {
    return call.gated ? sums[i] * activate(call.activation, gates[i])
                      : activate(call.activation, sums[i]);
  };
  for (int64_t n = 0; n < together || n % together || share.take(); ++n) {
    const auto block = block_at(n);
    const T* next = block_at(n + 1).plain();
    const bool is_gate = call.gated && n % 2 == 0;
    const int64_t outputs = block.weight.rows;
    // A block's outputs lie a row apart, where the processor's own prefetcher does not find them.
    for (int64_t i = 0; !is_gate && i < rows; ++i) {
      const int64_t at = (task.first_row + i) * block.output_stride;
      for (int64_t k = 0; k < kBlockOutputs + 64 / int64_t{sizeof(T)} - 1; k += 64 / sizeof(T)) {
        __builtin_prefetch(block.output + at + k, 1, 2);
        if (block.residual) __builtin_prefetch(block.residual + at + k, 0, 2);
      }
    }
    const Columns results = {is_gate ? gates : sums, kBlockOutputs};
    if (thin) {
      if (by_codes && has_code_product(block.weight)) {
        code_product(block.weight, next, for_codes, rows, results);
      } else {
        thin_product<T>(block.weight, next, packed, rows, results);
      }
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t k = 0; k < outputs; k += kLanes) {
          if (block.bias) results[i][k / kLanes] += load(block.bias + k, outputs - k);
          if (!is_gate) block.put(i, k, activated(i * kBlockOutputs + k / kLanes));
        }
      }
      continue;
    }
    multiply_block(block, next, packed, columns, results);
    if (is_gate) continue;
    const bool as_summed = !call.gated && call.activation == Activation::kNone;
    for (int64_t i = 0; !as_summed && i < columns * kBlockOutputs; ++i) sums[i] = activated(i);
    unpack_columns(results, rows, outputs, [&](int64_t i, int64_t k, Vec values) {
      block.put(task.first_row + i, k, values);
    });
  }
}

template <class T>
int64_t band_count(const LinearCall& call) {
  const int64_t fitting = kPackedBytes / (column_stride<T>(call) * sizeof(Vec)) / 3 * 3;
  return ceil_div(ceil_div(call.rows, kLanes),
                  fitting < 6 ? 6 : lesser<int64_t>(fitting, kMaxColumns));
}

template <class T>
void linear_of(const LinearCall* calls, int64_t count) {
  int64_t all_bands = 0;
  for (int64_t c = 0; c < count; ++c) all_bands += band_count<T>(calls[c]);
  if (all_bands == 0) return;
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
    int64_t blocks = 0;
    for (int i = 0; i < call->count; ++i)
      blocks += ceil_div(call->layers[i].weight.rows, kBlockOutputs);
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
            call, band_start(band), band_start(band + 1) - band_start(band), share - 1, i % 2 == 1};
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

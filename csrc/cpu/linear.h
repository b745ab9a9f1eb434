// Linear layers that read their weights in place. There is no packed copy to cost memory or to go
// stale.
#pragma once

#include "cpu/kernels.h"
#include "cpu/product.h"
#include "cpu/threads.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kBlockOutputs = kRowMultiple;
constexpr int kBlockDepth = 288;  // words: a panel of this depth stays near the L1 cache
constexpr int kMaxColumns = 12;
constexpr int64_t kPackedBytes = 256 << 10;  // the packed input stays in the L2 cache

// Some consecutive outputs of one layer.
template <class T>
struct WeightBlock {
  int64_t outputs;
  const T* weight;
  const T* bias;
  T* output;
  const T* residual;
  int64_t output_stride;
  bool transposed;

  // Blocks are numbered through all the layers; those of a gated pair take turns.
  static WeightBlock at(const LinearCall& call, int64_t index) {
    const LinearCall::Layer* layer = call.layers + (call.gated ? index % 2 : 0);
    int64_t first = (call.gated ? index / 2 : index) * kBlockOutputs;
    for (; first >= layer->outputs; ++layer) first -= round_up(layer->outputs, kBlockOutputs);
    return {lesser<int64_t>(kBlockOutputs, layer->outputs - first),
            static_cast<const T*>(layer->weight) + first * (layer->transposed ? 1 : call.inputs),
            layer->bias ? static_cast<const T*>(layer->bias) + first : nullptr,
            static_cast<T*>(layer->output) + first,
            layer->residual ? static_cast<const T*>(layer->residual) + first : nullptr,
            layer->outputs,
            layer->transposed};
  }
};

struct NextWeights {
  uintptr_t address;
  int64_t step;

  PYUQFAST_INLINE void on_tile() {}
  PYUQFAST_INLINE void on_word() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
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
        if (input >= first + size || r >= block.outputs) return Vec{};
        __builtin_prefetch(next + input * block.output_stride + r + kLanes - 1, 0, 2);
        return load(block.weight + input * block.output_stride + r, block.outputs - r);
      };
      *to++ = Words::kElements == 2 ? PairWords::pair(piece(k), piece(k + 1)) : piece(k);
    }
  }
}

// sums = block @ packed + bias, while the weights at `next` are fetched.
template <class T>
void multiply_block(const WeightBlock<T>& block, const T* next, int64_t inputs, Columns packed,
                    int64_t columns, Columns sums) {
  using Words = WordsOf<T>;
  constexpr int kChunk = kBlockDepth * Words::kElements;
  constexpr int kWordBytes = sizeof(T) * Words::kElements;
  const bool in_place =
      kWordBytes == 4 && block.outputs == kBlockOutputs && inputs % Words::kElements == 0;
  NextWeights upcoming = {
      reinterpret_cast<uintptr_t>(next),
      block.transposed ? 0
                       : ceil_div(kBlockOutputs * kWordBytes, tile_count(kBlockOutputs, columns))};
  Vec copy[kBlockOutputs][kBlockDepth / kLanes];
  for (int64_t k = 0; k < inputs; k += kChunk) {
    const int64_t size = lesser<int64_t>(kChunk, inputs - k);
    Broadcast words = {block.weight + k, inputs / Words::kElements, 1};
    if (block.transposed) {
      copy_transposed<Words>(block, next, k, size, reinterpret_cast<Vec*>(copy));
      words = {copy, 1, kBlockOutputs};
    } else if (!in_place) {
      for (int64_t r = 0; r < kBlockOutputs; ++r) {
        copy_words<Words>(block.weight + lesser(r, block.outputs - 1) * inputs + k, size, copy[r]);
      }
      words = {copy, kBlockDepth, 1};
    }
    multiply<Words>(words, kBlockOutputs, packed.from(0, k / Words::kElements), columns,
                    ceil_div(size, Words::kElements), sums, k > 0, upcoming);
  }
  for (int64_t r = 0; block.bias && r < block.outputs; ++r) {
    const float bias = load(block.bias + r, 1)[0];
    for (int64_t j = 0; j < columns; ++j) sums[j][r] += bias;
  }
}

// Both are x * sigmoid(y), since (1 + tanh(z)) / 2 = sigmoid(2 z).
PYUQFAST_INLINE Vec activate(Activation activation, Vec x) {
  if (activation == Activation::kNone) return x;
  const Vec y = activation == Activation::kSilu ? x : x * (1.59576912f + 0.0713548163f * x * x);
  const Vec e = Exp(1)(y > 0 ? -y : y);
  return (y > 0 ? x : x * e) / (1 + e);
}

// Blocks [first, end), for `rows` rows from `first_row` on.
template <class T>
void linear_task(const LinearCall& call, int64_t first_row, int64_t rows, int64_t stride,
                 int64_t first, int64_t end) {
  const int64_t columns = ceil_div(rows, kLanes);
  const T* input = static_cast<const T*>(call.input) + first_row * call.inputs;
  const Columns packed = {static_cast<Vec*>(scratch(Slot::kTask, columns * stride * sizeof(Vec))),
                          stride};
  pack_columns<WordsOf<T>>([&](int64_t i) { return input + i * call.inputs; }, rows, call.inputs,
                           packed);
  Vec gates[kMaxColumns * kBlockOutputs], sums[kMaxColumns * kBlockOutputs];
  for (int64_t index = first; index < end; ++index) {
    const auto block = WeightBlock<T>::at(call, index);
    const T* next = WeightBlock<T>::at(call, lesser(index + 1, end - 1)).weight;
    const bool is_gate = call.gated && index % 2 == 0;
    multiply_block(block, next, call.inputs, packed, columns,
                   {is_gate ? gates : sums, kBlockOutputs});
    if (is_gate) continue;
    const bool as_summed = !call.gated && call.activation == Activation::kNone;
    for (int64_t i = 0; !as_summed && i < columns * kBlockOutputs; ++i) {
      sums[i] = call.gated ? sums[i] * activate(call.activation, gates[i])
                           : activate(call.activation, sums[i]);
    }
    unpack_columns({sums, kBlockOutputs}, rows, block.outputs,
                   [&](int64_t i, int64_t k, Vec values) {
      const int64_t at = (first_row + i) * block.output_stride + k, left = block.outputs - k;
      store(block.output + at, block.residual ? values + load(block.residual + at, left) : values, left);
    });
  }
}

template <class T>
void linear_of(const LinearCall& call) {
  // The 2 keeps columns off each other's cache sets when the depth is a power of two.
  const int64_t stride = round_up(ceil_div(call.inputs, WordsOf<T>::kElements), kLanes) + 2;
  const int64_t fitting = kPackedBytes / (stride * sizeof(Vec)) / 3 * 3;
  const int64_t columns = ceil_div(call.rows, kLanes);
  const int64_t bands = ceil_div(columns, fitting < 6 ? 6 : lesser<int64_t>(fitting, kMaxColumns));

  int64_t blocks = 0;
  for (int i = 0; i < call.count; ++i) blocks += ceil_div(call.layers[i].outputs, kBlockOutputs);
  const int64_t together = call.gated ? 2 : 1, units = blocks / together;

  // A task is a band of rows and a share of the blocks. Unless there are many bands, every thread
  // takes a share of each.
  const int64_t threads = thread_count();
  const int64_t shares = bands >= 4 * threads ? 1 : lesser(units, threads);
  parallel_for(bands * shares, [&](int64_t task) {
    const int64_t band = task / shares, share = task % shares;
    const int64_t first_row = columns * band / bands * kLanes;
    const int64_t end_row = lesser(columns * (band + 1) / bands * kLanes, call.rows);
    linear_task<T>(call, first_row, end_row - first_row, stride, units * share / shares * together,
                   units * (share + 1) / shares * together);
  });
}

inline void linear(const LinearCall& call) {
  with_dtype(call.dtype, [&](auto type) { linear_of<decltype(type)>(call); });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

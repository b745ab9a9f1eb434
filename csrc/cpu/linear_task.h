// One thread's part of a linear call: a band of its tokens, times a run of blocks of its weights.
#pragma once

#include "cpu/byte_product.h"
#include "cpu/kernels.h"
#include "cpu/thin_product.h"
#include "cpu/wide_product.h"
#include "cpu/word_product.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kMaxColumns = 12;  // vectors of tokens in a band
constexpr int kMaxBandRows = kMaxColumns * kLanes;

constexpr int kMostCopiedPanelTokens = 48;

inline bool is_thin(const LinearCall& call) {
  return call.in_any_order && call.rows <= kMostThinTokens;
}

// Calls `body` with a value of a plain weight's type, in a call whose own type is T.
template <class T, class Body>
PYUQFAST_INLINE void with_weight_type(const Matrix& weight, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    with_dtype(weight.dtype, body);
  } else {
    body(T{});
  }
}

inline bool takes_bytes(const LinearCall& call, const Matrix& weight) {
  return weight.format != Format::kPlain && call.dtype != DType::kFloat32;
}

template <class Test>
bool any_weight(const LinearCall& call, Test test) {
  for (int i = 0; i < call.count; ++i) {
    if (test(call.layers[i].weight)) return true;
  }
  return false;
}

inline bool takes_bytes(const LinearCall& call) {
  return any_weight(call, [&](const Matrix& weight) { return takes_bytes(call, weight); });
}

// The vectors from one column of packed tokens to the next. The 2 keeps columns off each other's
// cache sets when the depth is a power of two.
template <class T>
int64_t column_stride(const LinearCall& call) {
  return round_up(ceil_div(call.layers[0].weight.columns, WordsOf<T>::kElements), kLanes) + 2;
}

// Up to kRowMultiple consecutive outputs of one layer.
template <class T>
struct WeightBlock {
  const LinearCall::Layer* layer;
  int64_t first;
  Matrix weight;

  // Blocks are numbered through all the layers; those of a gated pair take turns.
  static WeightBlock at(const LinearCall& call, int64_t index) {
    const LinearCall::Layer* layer = call.layers + (call.gated ? index % 2 : 0);
    int64_t first = (call.gated ? index / 2 : index) * kRowMultiple;
    for (; first >= layer->weight.rows; ++layer)
      first -= round_up(layer->weight.rows, kRowMultiple);
    const int64_t rows = lesser<int64_t>(kRowMultiple, layer->weight.rows - first);
    return {layer, first, layer->weight.slice(first, rows)};
  }

  PYUQFAST_INLINE const T* bias() const {
    return layer->bias ? static_cast<const T*>(layer->bias) + first : nullptr;
  }

  PYUQFAST_INLINE NextOutputs outputs(int64_t first_row, int64_t rows) const {
    const int64_t element = layer->has_float_output ? sizeof(float) : sizeof(T);
    const int64_t start = (first_row * layer->output.stride + first) * element;
    return {reinterpret_cast<uintptr_t>(layer->output.data) + start, layer->output.stride * element,
            weight.rows * element, rows};
  }

  // Returns a function that stores a row's outputs from output `k` of the block on.
  PYUQFAST_INLINE auto writer() const {
    return [own = *layer, first = first, outputs = weight.rows](int64_t row, int64_t k, Vec values)
               PYUQFAST_INLINE_LAMBDA {
                 const int64_t at = row * own.output.stride + first + k;
                 const int64_t left = outputs - k;
                 if (own.residual) values = values * own.scale + load(own.residual + at, left);
                 if (own.has_float_output) {
                   store(static_cast<float*>(own.output.data) + at, values, left);
                 } else {
                   store(static_cast<T*>(own.output.data) + at, values, left);
                 }
               };
  }
};

// A run of units: blocks, or gated pairs of them. Two threads take them from opposite ends, so each
// knows which weights to fetch next, and the faster thread takes more.
struct alignas(64) Share {
  int64_t first, last, left;

  bool take() { return __atomic_fetch_sub(&left, 1, __ATOMIC_RELAXED) > 0; }
};

// A band of a call's rows, and one end of a share of its outputs.
struct LinearTask {
  const LinearCall* call;
  const ByteTokens* bytes;  // the call's input, if a weight takes it in eight bits
  int64_t first_row, rows;
  Share* share;
  bool backwards;

  PYUQFAST_INLINE int64_t input_row(int64_t i) const {
    return call->input_rows ? call->input_rows[first_row + i] : first_row + i;
  }

  template <class T>
  PYUQFAST_INLINE const T* input(int64_t i) const {
    return static_cast<const T*>(call->input) + input_row(i) * call->layers[0].weight.columns;
  }
};

// A band's tokens across the lanes. Its sums are [vectors of tokens, a block's outputs].
template <class T>
class WideBand {
  using Words = WordsOf<T>;

 public:
  explicit WideBand(const LinearTask& task) : task_(task), columns_(ceil_div(task.rows, kLanes)) {
    const int64_t stride = column_stride<T>(*task.call);
    packed_ = {static_cast<Vec*>(scratch(Slot::kTask, columns_ * stride * sizeof(Vec))), stride};
    pack_columns<Words>([&](int64_t i) { return task.input<T>(i); }, task.rows,
                        task.call->layers[0].weight.columns, packed_);
  }

  int64_t vectors() const { return columns_ * kRowMultiple; }

  void multiply(const WeightBlock<T>& block, const void* next, Vec* sums,
                NextOutputs outputs) const {
    with_weight_type<T>(block.weight, [&](auto type) {
      wide_product<Words>(block.weight, block.layer->weight.rows,
                          static_cast<const decltype(type)*>(next), packed_, columns_,
                          {sums, kRowMultiple}, outputs);
    });
    for (int64_t r = 0; block.bias() && r < block.weight.rows; ++r) {
      const float bias = scalar(block.bias() + r);
      for (int64_t j = 0; j < columns_; ++j) sums[j * kRowMultiple + r] += bias;
    }
  }

  void write(const WeightBlock<T>& block, Vec* sums) const {
    const auto put = block.writer();
    const int64_t first_row = task_.first_row;
    unpack_columns({sums, kRowMultiple}, task_.rows, block.weight.rows,
                   [&](int64_t i, int64_t k, Vec values) { put(first_row + i, k, values); });
  }

 private:
  const LinearTask& task_;
  int64_t columns_;
  Columns packed_;
};

// A band's tokens, to be broadcast against panels. Its sums are [stripes, tokens].
template <class T>
class PanelBand {
  using Words = WordsOf<T>;

 public:
  explicit PanelBand(const LinearTask& task) : task_(task) {
    const LinearCall& call = *task.call;
    const int64_t inputs = call.layers[0].weight.columns;
    if (task.bytes) bytes_ = {*task.bytes, task.first_row, task.rows, call.input_rows};
    if (any_weight(call, [&](const Matrix& weight) { return !takes_bytes(call, weight); })) {
      const int64_t stride = column_stride<T>(call) / kLanes + 1;
      words_ = {static_cast<Vec*>(scratch(Slot::kTask, task.rows * stride * sizeof(Vec))), stride};
      for (int64_t i = 0; i < task.rows; ++i)
        copy_words<Words>(task.input<T>(i), inputs, words_[i]);
    }
  }

  int64_t vectors() const { return kStripes * task_.rows; }

  void multiply(const WeightBlock<T>& block, const void* next, Vec* sums,
                NextOutputs outputs) const {
    const Columns totals = {sums, task_.rows};
    const bool is_in_bytes = takes_bytes(*task_.call, block.weight);
    if (!is_in_bytes) outputs.fetch(task_.rows);
    if (is_in_bytes) {
      byte_product(block.weight, next, bytes_, totals, outputs);
    } else if (is_thin(*task_.call) && fits_thin_product<Words>(block.weight)) {
      with_weight_type<T>(block.weight, [&](auto type) {
        thin_product<Words, decltype(type)>(block.weight, next, words_, task_.rows, totals);
      });
    } else {
      word_product<Words>(block.weight, next, words_, task_.rows, totals);
    }
    for (int64_t k = 0; block.bias() && k < block.weight.rows; k += kLanes) {
      const Vec bias = load(block.bias() + k, block.weight.rows - k);
      for (int64_t i = 0; i < task_.rows; ++i) totals[k / kLanes][i] += bias;
    }
  }

  void write(const WeightBlock<T>& block, Vec* sums) const {
    const auto put = block.writer();
    const Columns totals = {sums, task_.rows};
    for (int64_t i = 0, rows = task_.rows; i < rows; ++i) {
      for (int64_t k = 0; k < block.weight.rows; k += kLanes)
        put(task_.first_row + i, k, totals[k / kLanes][i]);
    }
  }

 private:
  const LinearTask& task_;
  ByteBand bytes_ = {};
  Columns words_ = {};
};

template <class T, class Band>
void multiply_share(const LinearTask& task) {
  const LinearCall& call = *task.call;
  Share& share = *task.share;
  const Band band(task);
  const int64_t together = call.gated ? 2 : 1;
  const auto block_at = [&](int64_t n) {  // the nth that this thread comes to
    const int64_t units = lesser(n / together, share.last - share.first);
    const int64_t unit = task.backwards ? share.last - units : share.first + units;
    return WeightBlock<T>::at(call, unit * together + n % together);
  };
  const Activation activation = call.activation;
  const int64_t vectors = band.vectors();
  Vec gates[kMaxColumns * kRowMultiple], sums[kMaxColumns * kRowMultiple];
  for (int64_t n = 0; n < together || n % together || share.take(); ++n) {
    const auto block = block_at(n);
    const void* next = block_at(n + 1).weight.data;
    if (call.gated && n % 2 == 0) {
      band.multiply(block, next, gates, {});
      continue;
    }
    band.multiply(block, next, sums, block.outputs(task.first_row, task.rows));
    if (call.gated) {
      for (int64_t i = 0; i < vectors; ++i) sums[i] = gated(activation, gates[i], sums[i]);
    } else if (activation != Activation::kNone) {
      for (int64_t i = 0; i < vectors; ++i) sums[i] = activate(activation, sums[i]);
    }
    band.write(block, sums);
  }
}

// Across the lanes, plain weights have the same results as in panels, so only speed decides.
template <class T>
bool suits_panels(const LinearCall& call) {
  if (any_weight(call, [](const Matrix& weight) { return weight.format != Format::kPlain; }))
    return true;
  if (any_weight(call, [](const Matrix& weight) { return weight.transposed; })) return false;
  // Weights that are not yet words are copied either way, and then panels waste no lanes.
  const bool are_copied = any_weight(call, [](const Matrix& weight) {
    return size_of(weight.dtype) * WordsOf<T>::kElements != 4;
  });
  return is_thin(call) || (are_copied && call.rows <= kMostCopiedPanelTokens);
}

template <class T>
void linear_task(const LinearTask& task) {
  if (!task.share->take()) return;
  const LinearCall& call = *task.call;
  if (suits_panels<T>(call)) {
    multiply_share<T, PanelBand<T>>(task);
  } else {
    multiply_share<T, WideBand<T>>(task);
  }
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

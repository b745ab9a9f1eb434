// The gated delta rule and Mamba-2 over the token tree, with no state for each path.
//
// A token leaves a record: its key, its update and its decay. The state at a token is a checkpoint
// plus the records of the ancestors since, so reading it with a vector x is
//
//   decay since the checkpoint * (x @ checkpoint) + sum of decay since j * (x . key_j) * update_j.
//
// That is attention with no softmax, plus one product with a checkpoint that paths share. A key is
// recorded as it comes, and the factor that gives it a length of 1 goes into its update.
#pragma once

#include <cmath>

#include "cpu/elementwise.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

// to = kept * from + a @ b, in float32. Without `from` it is the product alone.
struct SmallProduct {
  const float* a;  // element (r, k) is at r * row_stride + k * step
  int64_t row_stride, step, depth;
  const float *b, *from;
  float kept;
  float* to;
  int64_t width;  // of b, from and to; a multiple of kLanes

  template <int kRows, int kColumns>
  PYUQFAST_INLINE void tile(int64_t row, int64_t column) const {
    Vec sums[kRows * kColumns];
    const auto place = [&](int i) {
      return (row + i / kColumns) * width + column + i % kColumns * kLanes;
    };
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kColumns; ++i)
      sums[i] = from ? kept * load(from + place(i)) : Vec{};
    for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kColumns; ++i) {
        sums[i] += a[(row + i / kColumns) * row_stride + k * step] *
                   load(b + k * width + column + i % kColumns * kLanes);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kColumns; ++i) store(to + place(i), sums[i]);
  }

  template <int kColumns>
  PYUQFAST_INLINE void panel(int64_t rows, int64_t column) const {
    int64_t row = 0;
    for (; row + 4 <= rows; row += 4) tile<4, kColumns>(row, column);
    if (row + 2 <= rows) tile<2, kColumns>(std::exchange(row, row + 2), column);
    if (row < rows) tile<1, kColumns>(row, column);
  }

  __attribute__((noinline)) void run(int64_t rows) const {
    constexpr int kColumns = kLanes == 16 ? 4 : 2;
    const SmallProduct own = *this;  // which no store can change
    int64_t column = 0;
    for (; column + kColumns * kLanes <= width; column += kColumns * kLanes)
      own.panel<kColumns>(rows, column);
    for (; column < width; column += kLanes) own.panel<1>(rows, column);
  }
};

// Smaller decays would lead to subnormal numbers, which are slow.
PYUQFAST_INLINE float flushed(float decay) { return decay < 1e-20f ? 0 : decay; }

// Runs blocks for some heads of one key head, which share the products of queries and keys.
template <class T>
class RecurrenceTask {
  static constexpr int kRows = HistoryBlock::kMaxRows;  // and the records that are read at a time

 public:
  RecurrenceTask(const RecurCall& call, int64_t first_head, int64_t heads)
      : call_(call),
        shape_(call.shape),
        group_(shape_.heads / shape_.key_heads),
        key_head_(first_head / group_),
        first_head_(first_head),
        end_head_(first_head + heads),
        sides_(shape_.is_delta_rule ? 2 : 1),
        key_width_(round_up(shape_.key_size, kLanes)),
        width_(shape_.state_width()) {}

  void run(const HistoryBlock& block) {
    const int32_t* sources = call_.plan.words + block.sources;
    const int64_t left = block.ancestors - block.folded;
    make_room(block.ancestors);
    for (int64_t j = 0; j < block.ancestors; ++j) prefetch(sources[j]);
    for (int64_t head = first_head_; block.folded && head < end_head_; ++head) fold(block, head);
    sources += block.folded;

    int32_t own[kRows];
    for (int r = 0; r < block.rows; ++r) {
      own[r] = HistoryPlan::flip(block.first_row + r);
      const T* query = call_.query.at<T>(block.first_row + r) + key_head_ * shape_.key_size;
      const float scale = shape_.is_delta_rule ? unit_scale(query) / sqrtf(shape_.key_size) : 1;
      widen_row(query, shape_.key_size, scale, readers_ + r * sides_ * key_width_, key_width_);
      key_scales_[r] = shape_.is_delta_rule ? unit_scale(key_of(own[r])) : 1;
      if (sides_ == 1) continue;
      widen_row(key_of(own[r]), shape_.key_size, key_scales_[r],
                readers_ + (2 * r + 1) * key_width_, key_width_);
    }
    for (int64_t j = 0; j < left; j += kRows) {
      score(sources + j, lesser<int64_t>(kRows, left - j), block.rows, scores_ + j);
    }
    score(own, block.rows, block.rows, scores_ + round_up(left, kRows));
    for (int64_t head = first_head_; head < end_head_; ++head) {
      read_ancestors(block.folded ? block.new_state : block.state, sources, left, block.rows, head);
      for (int r = 0; r < block.rows; ++r)
        advance(block.first_row, r, head, scores_ + round_up(left, kRows));
    }
  }

 private:
  void make_room(int64_t ancestors) {
    score_width_ = round_up(ancestors, kRows) + kRows;
    const int64_t sizes[] = {2 * kRows * key_width_, kRows * key_width_,       kRows * width_,
                             2 * kRows * width_,     2 * kRows * score_width_, score_width_};
    float** buffers[] = {&readers_, &keys_, &updates_, &reads_, &scores_, &weights_};
    int64_t total = 0;
    for (const int64_t size : sizes) total += size;
    float* free = static_cast<float*>(scratch(Slot::kTask, total * sizeof(float)));
    for (int i = 0; i < 6; ++i) *buffers[i] = std::exchange(free, free + sizes[i]);
  }

  T* record(int64_t slot) const {
    return static_cast<T*>(call_.records) + slot * shape_.record_size() +
           key_head_ * (shape_.key_size + group_ * shape_.value_size);
  }
  T* key_of(int32_t source) const {
    return source >= 0 ? record(source)
                       : call_.key.at<T>(HistoryPlan::flip(source)) + key_head_ * shape_.key_size;
  }
  T* update_of(int32_t source, int64_t head) const {
    return source >= 0
               ? record(source) + shape_.key_size + (head - key_head_ * group_) * shape_.value_size
               : call_.value.at<T>(HistoryPlan::flip(source)) + head * shape_.value_size;
  }
  float& decay_of(int32_t source, int64_t head) const {
    return source >= 0 ? call_.decays[source * shape_.heads + head]
                       : call_.new_decays[HistoryPlan::flip(source) * shape_.heads + head];
  }
  float* state(int64_t slot, int64_t head) const {
    return slot < 0 ? nullptr
                    : call_.states + (slot * shape_.heads + head) * shape_.key_size * width_;
  }

  // Records lie scattered, where the processor's own prefetcher does not find them.
  PYUQFAST_INLINE void prefetch(int32_t source) const {
    if (source < 0) return;
    const T *key = key_of(source), *update = update_of(source, first_head_);
    for (int64_t d = 0; d < shape_.key_size; d += 64 / sizeof(T)) __builtin_prefetch(key + d, 0, 2);
    for (int64_t d = 0; d < shape_.value_size; d += 64 / sizeof(T))
      __builtin_prefetch(update + d, 0, 2);
  }

  float unit_scale(const T* vector) const {
    return 1 / sqrtf(sum_of_squares(vector, shape_.key_size) + 1e-6f);
  }

  static PYUQFAST_INLINE void widen_row(const T* from, int64_t size, float scale, float* to,
                                        int64_t width) {
    int64_t d = 0;
    for (; d + kLanes <= size; d += kLanes) store(to + d, scale * load(from + d));
    for (; d < width; d += kLanes)
      store(to + d, d < size ? scale * load(from + d, size - d) : Vec{});
  }

  void widen_keys(const int32_t* sources, int64_t count) {
    for (int64_t j = 0; j < count; ++j) {
      widen_row(key_of(sources[j]), shape_.key_size, 1, keys_ + j * key_width_, key_width_);
    }
  }

  void widen_updates(const int32_t* sources, const float* weights, int64_t count, int64_t head) {
    for (int64_t j = 0; j < count; ++j) {
      widen_row(update_of(sources[j], head), shape_.value_size, weights[j], updates_ + j * width_,
                width_);
    }
  }

  // Finds how far each record has decayed by the last. Returns that of the checkpoint before them.
  float weigh(const int32_t* sources, int64_t count, int64_t head) {
    float weight = 1;
    while (count-- > 0) {
      weights_[count] = weight;
      weight = flushed(weight * decay_of(sources[count], head));
    }
    return weight;
  }

  void fold(const HistoryBlock& block, int64_t head) {
    const int32_t* sources = call_.plan.words + block.sources;
    float kept = weigh(sources, block.folded, head), *to = state(block.new_state, head);
    const float* from = state(block.state, head);
    for (int64_t j = 0; j < block.folded; j += kRows, from = to, kept = 1) {
      const int64_t count = lesser<int64_t>(kRows, block.folded - j);
      widen_keys(sources + j, count);
      widen_updates(sources + j, weights_ + j, count, head);
      SmallProduct{keys_, 1, key_width_, count, updates_, from, kept, to, width_}.run(
          shape_.key_size);
    }
  }

  // The dot products of each reader with up to kRows keys.
  void score(const int32_t* sources, int64_t count, int64_t rows, float* to) {
    widen_keys(sources, count);
    std::memset(keys_ + count * key_width_, 0,
                (round_up(count, kLanes) - count) * key_width_ * sizeof(float));
    for (int64_t x = 0; x < rows * sides_; ++x) {
      for (int64_t first = 0; first < count; first += kLanes) {
        Vec sums[kLanes] = {};
        for (int64_t d = 0; d < key_width_; d += kLanes) {
          const Vec reader = load(readers_ + x * key_width_ + d);
#pragma GCC unroll 16
          for (int j = 0; j < kLanes; ++j)
            sums[j] += reader * load(keys_ + (first + j) * key_width_ + d);
        }
        store(to + x * score_width_ + first, sums_of(sums));
      }
    }
  }

  // Reads the state at the parent of the block's first row.
  void read_ancestors(int32_t slot, const int32_t* sources, int64_t count, int64_t rows,
                      int64_t head) {
    const float* checkpoint = state(slot, head);
    SmallProduct{readers_, key_width_, 1,     checkpoint ? shape_.key_size : 0, checkpoint, nullptr,
                 0,        reads_,     width_}
        .run(rows * sides_);
    float kept = weigh(sources, count, head);
    for (int64_t j = 0; j < count; j += kRows, kept = 1) {
      const int64_t some = lesser<int64_t>(kRows, count - j);
      widen_updates(sources + j, weights_ + j, some, head);
      SmallProduct{scores_ + j, score_width_, 1, some, updates_, reads_, kept, reads_, width_}.run(
          rows * sides_);
    }
    block_decay_ = 1;
    rate_ = expf(scalar(static_cast<const T*>(shape_.log_rates) + head));
  }

  // Row r of a block: adds the block's earlier rows to its reads, and finds its update and output.
  void advance(int64_t first_row, int r, int64_t head, const float* scores) {
    const int64_t row = first_row + r, size = shape_.value_size;
    const auto of_head = [&](const void* values) {
      return scalar(static_cast<const T*>(values) + head);
    };
    const float raw = of_head(call_.step.at<T>(row)) + of_head(shape_.step_biases);
    const float soft = raw > 20 ? raw : log1pf(expf(raw));
    const float step =
        soft < shape_.least_step ? shape_.least_step : lesser(soft, shape_.most_step);
    const float decay = flushed(expf(-rate_ * step));
    const float strength =
        shape_.is_delta_rule ? 1 / (1 + expf(-of_head(call_.strength.at<T>(row)))) : step;

    float *read = reads_ + r * sides_ * width_, weighted[2][kRows];
    scores += r * sides_ * score_width_;
    for (int j = 0; j < r; ++j) {
      weights_[j] = flushed(weights_[j] * decay);
      for (int side = 0; side < sides_; ++side)
        weighted[side][j] = weights_[j] * scores[side * score_width_ + j];
    }
    weights_[r] = 1;
    block_decay_ = flushed(block_decay_ * decay);
    SmallProduct{weighted[0], kRows, 1, r, updates_, read, block_decay_, read, width_}.run(sides_);

    const int32_t own = HistoryPlan::flip(row), slot = call_.plan.record_slot(row);
    T *value = update_of(own, head),
      *output = static_cast<T*>(call_.output) + (row * shape_.heads + head) * size;
    const float skip = shape_.skips ? of_head(shape_.skips) : 0, scale = strength * key_scales_[r];
    for (int64_t d = 0; d < size; d += kLanes) {
      const Vec given = load(value + d, size - d);
      const Vec update = scale * (shape_.is_delta_rule ? given - load(read + width_ + d) : given);
      store(output + d, load(read + d) + scores[r] * update + skip * given, size - d);
      store(value + d, update, size - d);
    }
    // As it was rounded, which is how every later block reads it.
    widen_row(value, size, 1, updates_ + r * width_, width_);
    decay_of(own, head) = decay;
    if (slot < 0) return;
    decay_of(slot, head) = decay;
    std::memcpy(update_of(slot, head), value, size * sizeof(T));
    if (head == key_head_ * group_)
      std::memcpy(key_of(slot), key_of(own), shape_.key_size * sizeof(T));
  }

  const RecurCall& call_;
  const RecurrentShape shape_;
  const int64_t group_, key_head_, first_head_, end_head_;
  const int sides_;  // a row reads the state with its query and, under the delta rule, its key
  const int64_t key_width_, width_;
  int64_t score_width_;
  float *readers_, *keys_, *updates_, *reads_, *scores_, *weights_;
  float key_scales_[kRows], block_decay_, rate_;
};

inline void recur(const RecurCall& call) {
  const int64_t groups = call.plan.groups(), per_key = call.shape.heads / call.shape.key_heads;
  const int64_t together = lesser<int64_t>(
      per_key, lesser<int64_t>(8, ceil_div(call.shape.heads * groups, 4 * thread_count())));
  const int64_t parts = ceil_div(per_key, together);
  with_dtype(call.dtype, [&](auto type) {
    // Head by head, so that a checkpoint which the groups share stays in the cache.
    parallel_for(call.shape.key_heads * parts * groups, [&](int64_t i) {
      const int64_t group = i % groups, first = i / groups % parts * together;
      RecurrenceTask<decltype(type)> task(call, i / groups / parts * per_key + first,
                                          lesser(together, per_key - first));
      const HistoryBlock* end = call.plan.first_block(group + 1);
      for (const HistoryBlock* block = call.plan.first_block(group); block < end; ++block)
        task.run(*block);
    });
  });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

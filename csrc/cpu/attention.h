// Attention over a token tree, for prefill, paths and decode alike.
//
// A task is one tile of queries and one key head. Each (query, grouped head) pair has a lane, so a
// shared key is read once for all of them and the softmax needs no horizontal step. A block of keys
// visits only the columns whose queries see it, so ragged paths need no padding.
#pragma once

#include "cpu/kernels.h"
#include "cpu/product.h"
#include "cpu/threads.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kBlockKeys = 48;

// cap * tanh(x / cap)
PYUQFAST_INLINE Vec soft_cap(Vec x, float cap) {
  const Vec y = x / cap, square = y * y;
  const Vec series = y + y * square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315)));
  const Vec e = Exp(2)(y > 0 ? -y : y), far = (1 - e) / (1 + e);
  return cap * (square < 0.0625f ? series : y > 0 ? far : -far);  // 1 - e cancels near 0
}

template <class T>
class AttentionTask {
  using Words = WordsOf<T>;

 public:
  AttentionTask(const AttentionCall& call, int64_t tile, int64_t head)
      : call_(call),
        tile_(tile),
        head_(head),
        group_(call.query.heads / call.key.heads),
        lanes_(lesser(call.tile_size, call.queries - tile * call.tile_size) * group_),
        columns_(ceil_div(lanes_, kLanes)),
        depth_(ceil_div(call.key.size, Words::kElements)) {
    const int64_t key_words = round_up(depth_, kLanes);
    const int64_t value_words = round_up(call.value.size, kRowMultiple);
    const int64_t vectors = columns_ * (key_words + value_words + kBlockKeys + 3) +
                            kBlockKeys * (key_words + value_words) / kLanes;
    Vec* free = static_cast<Vec*>(scratch(Slot::kTask, vectors * sizeof(Vec)));
    std::memset(free, 0, vectors * sizeof(Vec));
    const auto take = [&](int64_t count, int64_t stride) {
      return Columns{std::exchange(free, free + count * stride), stride};
    };
    queries_ = take(columns_, key_words);
    sums_ = take(columns_, value_words);
    scores_ = take(columns_, kBlockKeys);
    keys_ = take(kBlockKeys, key_words / kLanes);
    values_ = take(kBlockKeys, value_words / kLanes);
    max_ = take(columns_, 1).vectors;
    total_ = take(columns_, 1).vectors;
    query_bit_ = reinterpret_cast<Bits*>(take(columns_, 1).vectors);
  }

  void run() {
    pack_columns<Words>([&](int64_t lane) { return row<const T>(call_.query, lane); }, lanes_,
                        call_.key.size, queries_);
    // Finite, so that a lane which has seen no key yet avoids -inf - -inf.
    for (int64_t j = 0; j < columns_; ++j) max_[j] = splat(-1e30f);
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      query_bit_[lane / kLanes][lane % kLanes] = 1u << (lane / group_);
      if (!call_.sinks) continue;
      max_[lane / kLanes][lane % kLanes] = call_.sinks[head_ * group_ + lane % group_];
      total_[lane / kLanes][lane % kLanes] = 1;
    }

    for (int64_t first = call_.offsets[tile_], end = call_.offsets[tile_ + 1]; first < end;) {
      const Block block = next_block(first, end);
      attend(block, end);
      first += block.count;
    }

    for (int64_t j = 0; j < columns_; ++j) {
      const Vec inverse = 1 / total_[j];
      for (int64_t d = 0; d < call_.value.size; ++d) sums_[j][d] *= inverse;
    }
    unpack_columns(sums_, lanes_, call_.value.size,
                   [&](int64_t lane, int64_t d, Vec values) { store(row<T>(call_.output, lane) + d, values, call_.value.size - d); });
  }

 private:
  struct Block {
    int64_t first, count;
    uint32_t seen_by_any, seen_by_all;
  };

  // Slots lie scattered, where the processor's own prefetcher does not find them.
  struct NextSlots {
    const AttentionTask* task;
    const int32_t *next, *end;
    int64_t per_tile;

    PYUQFAST_INLINE void on_word() {}
    PYUQFAST_INLINE void on_tile() {
      const Heads& cache = task->call_.cache;
      for (int64_t i = 0; i < per_tile && next < end; ++i, ++next) {
        const T* slot = cache.at<T>(task->head_, *next);
        for (int64_t d = 0; d < cache.size; d += 64 / sizeof(T)) __builtin_prefetch(slot + d, 0, 2);
      }
    }
  };

  template <class U>
  U* row(const Heads& tensor, int64_t lane) const {
    return tensor.at<U>(head_ * group_ + lane % group_,
                        call_.rows[tile_ * call_.tile_size + lane / group_]);
  }

  // A block ends early where the keys of another branch begin.
  Block next_block(int64_t first, int64_t end) const {
    Block block = {first, 0, 0, ~0u};
    for (; block.count < kBlockKeys && first + block.count < end; ++block.count) {
      const uint32_t seen_by = call_.seen_by[first + block.count];
      const bool forks = 2 * __builtin_popcount(seen_by) <= __builtin_popcount(block.seen_by_all);
      if (block.count >= 12 && (forks || (seen_by & ~block.seen_by_any))) break;
      block.seen_by_any |= seen_by;
      block.seen_by_all &= seen_by;
    }
    return block;
  }

  void gather(const Block& block) {
    const int64_t key_size = call_.key.size, value_size = call_.value.size;
    for (int64_t i = 0; i < block.count; ++i) {
      const T* slot = call_.cache.at<T>(head_, call_.keys[block.first + i]);
      copy_words<Words>(slot, key_size, keys_[i]);
      copy_words<FloatWords>(slot + key_size, value_size, values_[i]);
    }
    if constexpr (Words::kElements == 2) pair_up(values_, block.count, values_.stride);
  }

  // Merges entries 2i and 2i + 1, each of `size` vectors, into entry i.
  static void pair_up(Columns entries, int64_t count, int64_t size) {
    for (int64_t i = 0; i < count; i += 2) {
      for (int64_t d = 0; d < size; ++d) {
        entries[i / 2][d] =
            PairWords::pair(entries[i][d], i + 1 < count ? entries[i + 1][d] : Vec{});
      }
    }
  }

  // Turns a column's scores into weights, and rescales what the column has summed so far.
  void soften(const Block& block, int64_t j) {
    Vec* scores = scores_[j];
    Vec top = max_[j];
    const float scale = call_.scale, cap = call_.softcap;
    const bool masked = block.seen_by_all != ~0u >> (32 - lanes_ / group_);
    for (int64_t i = 0; i < block.count; ++i) {
      Vec score = scores[i] * scale;
      if (cap != 0) score = soft_cap(score, cap);
      if (masked) {
        score = (query_bit_[j] & call_.seen_by[block.first + i]) != 0 ? score : splat(-INFINITY);
      }
      scores[i] = score;
      top = max(score, top);
    }
    const Exp exp(1);
    const Vec shrink = exp(max_[j] - top);
    Vec total = total_[j] * shrink;
    for (int64_t i = 0; i < block.count; ++i) total += scores[i] = exp(scores[i] - top);
    Vec* sums = sums_[j];
    for (int64_t d = 0, size = call_.value.size; d < size; ++d) sums[d] *= shrink;
    max_[j] = top;
    total_[j] = total;
    if constexpr (Words::kElements == 2) pair_up({scores, 1}, block.count, 1);
  }

  void attend(const Block& block, int64_t end) {
    const int64_t first = __builtin_ctz(block.seen_by_any) * group_ / kLanes;
    const int64_t columns =
        ceil_div((32 - __builtin_clz(block.seen_by_any)) * group_, kLanes) - first;
    gather(block);
    const int64_t next = block.first + block.count;
    const int64_t tiles = tile_count(block.count, columns) + tile_count(call_.value.size, columns);
    NextSlots upcoming = {this, call_.keys + next, call_.keys + lesser(next + kBlockKeys, end),
                          ceil_div(kBlockKeys, tiles)};
    multiply<Words>({keys_.vectors, keys_.stride * kLanes, 1}, block.count, queries_.from(first),
                    columns, depth_, scores_.from(first), false, upcoming);
    for (int64_t j = first; j < first + columns; ++j) soften(block, j);
    multiply<Words>({values_.vectors, 1, values_.stride * kLanes}, call_.value.size,
                    scores_.from(first), columns, ceil_div(block.count, Words::kElements),
                    sums_.from(first), true, upcoming);
  }

  const AttentionCall& call_;
  const int64_t tile_, head_, group_, lanes_, columns_, depth_;
  Columns queries_, sums_, scores_, keys_, values_;
  Vec *max_, *total_;
  Bits* query_bit_;
};

template <class T>
void attention_of(const AttentionCall& call) {
  constexpr int64_t kStoreTokens = 64;
  const int64_t heads = call.key.heads;
  parallel_for(ceil_div(call.tokens, kStoreTokens), [&](int64_t task) {
    for (int64_t t = task * kStoreTokens; t < lesser((task + 1) * kStoreTokens, call.tokens); ++t) {
      for (int64_t head = 0; head < heads; ++head) {
        T* slot = call.cache.at<T>(head, call.slots[t]);
        std::memcpy(slot, call.key.at<T>(head, t), call.key.size * sizeof(T));
        std::memcpy(slot + call.key.size, call.value.at<T>(head, t), call.value.size * sizeof(T));
      }
    }
  });
  // Head by head, so that its keys stay in the cache, and the late, long tiles first.
  const int64_t tiles = ceil_div(call.queries, call.tile_size);
  parallel_for(tiles * heads, [&](int64_t task) {
    AttentionTask<T>(call, tiles - 1 - task % tiles, task / tiles).run();
  });
}

inline void attention(const AttentionCall& call) {
  with_dtype(call.dtype, [&](auto type) { attention_of<decltype(type)>(call); });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

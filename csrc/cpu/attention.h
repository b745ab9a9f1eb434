// Attention over a token tree, for prefill, paths and decode alike.
//
// A task is one tile of queries and one key head. Each (query, grouped head) pair has a lane, so a
// shared key is read once for all of them and the softmax needs no horizontal step. A block of keys
// visits only the columns whose queries see it, so ragged paths need no padding. Where there are
// too few tasks for the threads, each takes a part of its tile's keys, and the parts are merged.
#pragma once

#include "cpu/kernels.h"
#include "cpu/product.h"
#include "cpu/thin_attention.h"
#include "cpu/threads.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

constexpr int kBlockKeys = 48;
constexpr int kLeastPartKeys = 192;
// A run of so many keys, if few lanes see it, goes to thin_attention.h.
constexpr int kLeastThinKeys = 6;
constexpr int kThinKeysAhead = 32;  // how far ahead its slots are fetched

// Calls `body` with a value of the type that the call's queries, keys and values have.
template <class T, class Body>
PYUQFAST_INLINE void with_input_type(const AttentionCall& call, Body body) {
  if (call.has_float_inputs) return body(float{});
  body(T{});
}

template <class From, class To>
PYUQFAST_INLINE void convert(const From* from, int64_t size, To* to) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(to, from, size * sizeof(To));
  } else {
    for (int64_t i = 0; i < size; i += kLanes) {
      Vec values = load(from + i, size - i);
      // An infinite key could get a score of -inf, and so be ignored in silence. NaN is an error.
      if constexpr (std::is_same_v<To, Float16>)
        values = values > 65504.0f || values < -65504.0f ? splat(NAN) : values;
      store(to + i, values, size - i);
    }
  }
}

template <class T>
class AttentionTask {
  using Words = WordsOf<T>;
  static constexpr int kMostThinLanes = Words::kElements == 2 ? 2 : 4;

 public:
  // A state is what the tile has summed so far: for each column, its values, maximum and total.
  static int64_t state_vectors(const AttentionCall& call) {
    const int64_t lanes = lesser(call.tile_size, call.queries) * call.query.heads / call.key.heads;
    return ceil_div(lanes, kLanes) * (round_up(call.value.size, kRowMultiple) + 2);
  }

  // Without a `state`, it has one of its own.
  AttentionTask(const AttentionCall& call, int64_t tile, int64_t head, Vec* state = nullptr)
      : call_(call),
        tile_(tile),
        head_(head),
        group_(call.query.heads / call.key.heads),
        lanes_(lesser(call.tile_size, call.queries - tile * call.tile_size) * group_),
        columns_(ceil_div(lanes_, kLanes)),
        depth_(ceil_div(call.key.size, Words::kElements)) {
    const int64_t key_words = round_up(depth_, kLanes);
    const int64_t value_words = round_up(call.value.size, kRowMultiple);
    const int64_t vectors = state_vectors(call) + columns_ * (key_words + kBlockKeys + 1) +
                            kBlockKeys * (key_words + value_words) / kLanes +
                            kMostThinLanes * thin_vectors();
    Vec* free = static_cast<Vec*>(scratch(Slot::kTask, vectors * sizeof(Vec)));
    const auto take = [&](int64_t count, int64_t stride) {
      return Columns{std::exchange(free, free + count * stride), stride};
    };
    queries_ = take(columns_, key_words);
    scores_ = take(columns_, kBlockKeys);
    query_bit_ = reinterpret_cast<Bits*>(take(columns_, 1).vectors);
    thin_memory_ = take(kMostThinLanes, thin_vectors());
    keys_ = take(kBlockKeys, key_words / kLanes);
    values_ = take(kBlockKeys, value_words / kLanes);
    gathered_bytes_ = (free - keys_.vectors) * sizeof(Vec);
    sums_ = {state ? state : free, value_words};
    max_ = sums_[columns_];
    total_ = max_ + columns_;
  }

  void attend_to(int64_t part, int64_t parts) {
    const int64_t start = call_.offsets[tile_], keys = call_.offsets[tile_ + 1] - start;
    const int64_t first = start + keys * part / parts, end = start + keys * (part + 1) / parts;
    NextSlots{this, call_.keys + first, call_.keys + end, kThinKeysAhead}.on_tile();
    // A product's spare rows are never used, but leftover bits could be slow subnormals. The
    // bfloat16 dot product takes those for 0.
    if (Words::kElements == 1) std::memset(keys_.vectors, 0, gathered_bytes_);
    std::memset(sums_.vectors, 0, columns_ * (sums_.stride + 2) * sizeof(Vec));
    std::memset(query_bit_, 0, columns_ * sizeof(Bits));
    with_input_type<T>(call_, [&](auto type) {
      const auto query = [&](int64_t lane) { return row<const decltype(type)>(call_.query, lane); };
      pack_columns<Words>(query, lanes_, call_.key.size, queries_);
    });
    // Finite, so that a lane which has seen no key yet avoids -inf - -inf.
    for (int64_t j = 0; j < columns_; ++j) max_[j] = splat(-1e30f);
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      query_bit_[lane / kLanes][lane % kLanes] = 1u << (lane / group_);
      if (!call_.sinks || part > 0) continue;
      max_[lane / kLanes][lane % kLanes] = call_.sinks[head_ * group_ + lane % group_] * kLog2E;
      total_[lane / kLanes][lane % kLanes] = 1;
    }
    for (int64_t next = first; next < end;) {
      if (const int64_t count = thin_keys(next, end)) {
        attend_thinly(next, count, end);
        next += count;
        continue;
      }
      const Block block = next_block(next, end);
      attend(block, end);
      next += block.count;
    }
  }

  void merge(const Vec* other) {
    const Vec* other_max = other + columns_ * sums_.stride;
    for (int64_t j = 0; j < columns_; ++j, other += sums_.stride) {
      const Vec top = max(max_[j], other_max[j]);
      const Vec own = power_of_two<false>(max_[j] - top),
                its = power_of_two<false>(other_max[j] - top);
      for (int64_t d = 0; d < call_.value.size; ++d)
        sums_[j][d] = sums_[j][d] * own + other[d] * its;
      total_[j] = total_[j] * own + other_max[columns_ + j] * its;
      max_[j] = top;
    }
  }

  void finish() {
    for (int64_t j = 0; j < columns_; ++j) {
      const Vec inverse = 1 / total_[j];
      for (int64_t d = 0; d < call_.value.size; ++d) sums_[j][d] *= inverse;
    }
    with_dtype(call_.output_dtype, [&](auto type) {
      unpack_columns(sums_, lanes_, call_.value.size, [&](int64_t lane, int64_t d, Vec values) {
        store(row<decltype(type)>(call_.output, lane) + d, values, call_.value.size - d);
      });
    });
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

    PYUQFAST_INLINE void on_lines(int) {}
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
      if (block.count > 0 && seen_by != call_.seen_by[first + block.count - 1] &&
          thin_keys(first + block.count, lesser(end, first + block.count + kLeastThinKeys)))
        break;
      if (block.count >= 12 && (forks || (seen_by & ~block.seen_by_any))) break;
      block.seen_by_any |= seen_by;
      block.seen_by_all &= seen_by;
    }
    return block;
  }

  int64_t thin_vectors() const { return ceil_div(call_.key.size + call_.value.size, kLanes); }

  // Counts the keys from `first` on that the same few lanes see. A short run counts as none.
  int64_t thin_keys(int64_t first, int64_t end) const {
    const uint32_t seen_by = call_.seen_by[first];
    if (__builtin_popcount(seen_by) * group_ > kMostThinLanes) return 0;
    if (call_.key.size % kLanes || call_.value.size % kLanes) return 0;
    int64_t count = 1;
    while (first + count < end && call_.seen_by[first + count] == seen_by) ++count;
    return count < kLeastThinKeys ? 0 : count;
  }

  void attend_thinly(int64_t first, int64_t count, int64_t end) {
    ThinQuery<T> queries[kMostThinLanes];
    int64_t lanes[kMostThinLanes];
    int seeing = 0;
    for (uint32_t left = call_.seen_by[first]; left; left &= left - 1) {
      for (int64_t i = 0; i < group_; ++i, ++seeing) {
        const int64_t lane = lanes[seeing] = __builtin_ctz(left) * group_ + i;
        with_input_type<T>(call_, [&](auto type) {
          queries[seeing] = ThinQuery<T>(call_, row<const decltype(type)>(call_.query, lane),
                                         max_[lane / kLanes][lane % kLanes], thin_memory_[seeing]);
        });
      }
    }
    const T* cache = call_.cache.at<T>(head_, 0);
    const int64_t stride = call_.cache.token_stride;
    for (int64_t at = first, stop = first + count; at < stop; at += kLanes) {
      const int64_t taken = lesser<int64_t>(kLanes, stop - at);
      const T *slots[kLanes], *ahead[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const int64_t key = at + lesser<int64_t>(i, taken - 1);
        slots[i] = cache + call_.keys[key] * stride;
        ahead[i] = cache + call_.keys[lesser(key + kThinKeysAhead, end - 1)] * stride;
      }
      for (int i = 0; i < seeing; ++i) queries[i].attend(slots, taken, ahead);
    }
    for (int i = 0; i < seeing; ++i) merge_lane(lanes[i], queries[i]);
  }

  // The query's maximum started from the lane's own, and so is the larger one.
  void merge_lane(int64_t lane, const ThinQuery<T>& query) {
    const int64_t j = lane / kLanes;
    const Ints is_own = lane_numbers() == static_cast<int32_t>(lane % kLanes);
    const Vec top = is_own ? splat(query.max_score()) : max_[j];
    const Vec shrink = power_of_two<false>(max_[j] - top);
    Vec* sums = sums_[j];
    for (int64_t d = 0, size = call_.value.size; d < size; ++d)
      sums[d] = is_own ? sums[d] * shrink + query.sum(d) : sums[d];
    total_[j] = is_own ? total_[j] * shrink + query.total() : total_[j];
    max_[j] = top;
  }

  void gather(const Block& block) {
    const int64_t key_size = call_.key.size, value_size = call_.value.size;
    const int64_t stride = call_.cache.token_stride, count = block.count;
    const T* cache = call_.cache.at<T>(head_, 0);
    const int32_t* slots = call_.keys + block.first;
    const Columns keys = keys_, values = values_;
    for (int64_t i = 0; i < count; ++i)
      copy_words<Words>(cache + slots[i] * stride, key_size, keys[i]);
    for (int64_t i = 0; i < count; i += Words::kElements) {
      const T* value = cache + slots[i] * stride + key_size;
      if constexpr (Words::kElements == 1) {
        copy_words<Words>(value, value_size, values[i]);
      } else {  // a word holds the same element of two keys' values; a spare one has no weight
        const T* odd = cache + slots[lesser(i + 1, count - 1)] * stride + key_size;
        for (int64_t d = 0; d < value_size; d += kLanes) {
          const int64_t left = value_size - d;
          values[i / 2][d / kLanes] =
              (Vec)((Bits)load(value + d, left) >> 16 | (Bits)load(odd + d, left));
        }
      }
    }
  }

  // Turns a column's scores into weights, and rescales what the column has summed so far. Maxima
  // are in powers of two.
  void soften(const Block& block, int64_t j) {
    Vec* scores = scores_[j];
    const int64_t count = block.count;
    float scale = call_.scale * static_cast<float>(kLog2E);
    if (const float cap = call_.softcap; cap != 0 || !(scale > 0)) {
      for (int64_t i = 0; i < count; ++i) {
        scores[i] = cap != 0 ? soft_cap(scores[i] * call_.scale, cap) : scores[i] * call_.scale;
      }
      scale = static_cast<float>(kLog2E);
    }
    if (block.seen_by_all != ~0u >> (32 - lanes_ / group_)) {
      const Bits bit = query_bit_[j];
      const uint32_t* seen_by = call_.seen_by + block.first;
      for (int64_t i = 0; i < count; ++i)
        scores[i] = (bit & seen_by[i]) != 0 ? scores[i] : splat(-INFINITY);
    }
    if (count % 2) scores[count] = splat(-INFINITY);
    Vec even = splat(-INFINITY), odd = even;
    for (int64_t i = 0; i < count; i += 2) {
      even = max(scores[i], even);
      odd = max(scores[i + 1], odd);
    }
    // Whole, so that most blocks leave it as it is, and there is then nothing to rescale.
    const Vec top = max((max(even, odd) * scale + 0x1.8p23f) - 0x1.8p23f + 1, max_[j]);
    if (any_above(top, max_[j])) {
      const Vec shrink = power_of_two<false>(max_[j] - top);
      Vec* sums = sums_[j];
      for (int64_t d = 0, size = call_.value.size; d < size; ++d) sums[d] *= shrink;
      total_[j] *= shrink;
      max_[j] = top;
    }
    constexpr bool kPairs = Words::kElements == 2;  // whose weights are rounded to 8 bits anyway
    Vec total = {};
    for (int64_t i = 0; i < count; i += 2) {
      even = power_of_two<kPairs>(scores[i] * scale - top);
      odd = power_of_two<kPairs>(scores[i + 1] * scale - top);
      total += even + odd;
      if constexpr (kPairs) {
        scores[i / 2] = PairWords::pair_of_weights(even, odd);
      } else {
        scores[i] = even;
        scores[i + 1] = odd;
      }
    }
    total_[j] += total;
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
    multiply<Words, true>({keys_.vectors, keys_.stride * kLanes, 1}, block.count,
                          queries_.from(first), columns, depth_, scores_.from(first), false,
                          upcoming);
    for (int64_t j = first; j < first + columns; ++j) soften(block, j);
    multiply<Words, false>({values_.vectors, 1, values_.stride * kLanes}, call_.value.size,
                           scores_.from(first), columns, ceil_div(block.count, Words::kElements),
                           sums_.from(first), true, upcoming);
  }

  const AttentionCall& call_;
  const int64_t tile_, head_, group_, lanes_, columns_, depth_;
  Columns queries_, sums_, scores_, thin_memory_, keys_, values_;
  Vec *max_, *total_;
  Bits* query_bit_;
  size_t gathered_bytes_;
};

template <class T>
void attention_of(const AttentionCall& call) {
  constexpr int64_t kStoreTokens = 16;
  const int64_t heads = call.key.heads;
  parallel_for(call.key.data ? ceil_div(call.tokens, kStoreTokens) : 0, [&](int64_t task) {
    for (int64_t t = task * kStoreTokens; t < lesser((task + 1) * kStoreTokens, call.tokens); ++t) {
      for (int64_t head = 0; head < heads; ++head) {
        T* slot = call.cache.at<T>(head, call.slots[t]);
        with_input_type<T>(call, [&](auto type) {
          convert(call.key.at<decltype(type)>(head, t), call.key.size, slot);
          convert(call.value.at<decltype(type)>(head, t), call.value.size, slot + call.key.size);
        });
      }
    }
  });
  const int64_t tiles = ceil_div(call.queries, call.tile_size), tasks = tiles * heads;
  const int64_t threads = thread_count();
  const int64_t parts = tasks == 0 || tasks % threads == 0
                            ? 1
                            : lesser(ceil_div(3 * threads, tasks),
                                     ceil_div(call.offsets[tiles], tiles * kLeastPartKeys));
  if (parts == 1) {
    // Head by head, so that its keys stay in the cache, and the late, long tiles first.
    return parallel_for(tasks, [&](int64_t i) {
      AttentionTask<T> task(call, tiles - 1 - i % tiles, i / tiles);
      task.attend_to(0, 1);
      task.finish();
    });
  }
  const int64_t size = AttentionTask<T>::state_vectors(call);
  Vec* states = static_cast<Vec*>(scratch(Slot::kCall, parts * tasks * size * sizeof(Vec)));
  // First parts first: more queries see those keys, so they take longer.
  parallel_for(parts * tasks, [&](int64_t i) {
    AttentionTask<T>(call, i % tiles, i % tasks / tiles, states + i * size)
        .attend_to(i / tasks, parts);
  });
  parallel_for(tasks, [&](int64_t i) {
    AttentionTask<T> task(call, i % tiles, i / tiles, states + i * size);
    for (int64_t part = 1; part < parts; ++part) task.merge(states + (part * tasks + i) * size);
    task.finish();
  });
}

inline void attention(const AttentionCall& call) {
  with_dtype(call.dtype, [&](auto type) { attention_of<decltype(type)>(call); });
}

}  // namespace pyuqfast::cpu::PYUQFAST_ISA

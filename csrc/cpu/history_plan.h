// What the convolutions and the recurrent layers do in one pass, as the kernels read it. It is one
// array of words, on a CPU and on a GPU:
//
//   the numbers of rows, of groups and of blocks
//   for each row: the sources of its `window` ancestors' inputs, nearest first; then its own slot
//                 among the windows, and among the records, or -1 where it is not kept
//   the first block of each group, and the end of the last
//   the blocks
//   the sources of the blocks' ancestors' records, farthest first
//
// A source is a slot, -1 for a place before the first token, or -2 - r for row r of this pass.
// Groups do not depend on each other. A group's blocks run in order.
#pragma once

#include "core/types.h"

namespace pyuqfast::cpu {

// Some rows of which each is the child of the one before.
struct HistoryBlock {
  static constexpr int kMaxRows = 16;

  int32_t state;      // the checkpoint above them, or -1 for zeros
  int32_t sources;    // where in the plan the ancestors since that checkpoint begin
  int32_t ancestors;  // how many there are
  int32_t folded;     // so many of those are first folded into a checkpoint,
  int32_t new_state;  // which is this one. The rows then read it, and the rest of the ancestors.
  int32_t first_row, rows;
};

struct HistoryPlan {
  const int32_t* words;
  int window;

  static PYUQFAST_INLINE int32_t flip(int32_t source_or_row) { return -2 - source_or_row; }

  PYUQFAST_INLINE int32_t rows() const { return words[0]; }
  PYUQFAST_INLINE int32_t groups() const { return words[1]; }
  PYUQFAST_INLINE const int32_t* row(int64_t index) const {
    return words + 3 + index * (window + 2);
  }
  PYUQFAST_INLINE int32_t window_slot(int64_t index) const { return row(index)[window]; }
  PYUQFAST_INLINE int32_t record_slot(int64_t index) const { return row(index)[window + 1]; }
  PYUQFAST_INLINE const HistoryBlock* first_block(int64_t group) const {
    return reinterpret_cast<const HistoryBlock*>(row(rows()) + groups() + 1) + row(rows())[group];
  }
};

}  // namespace pyuqfast::cpu

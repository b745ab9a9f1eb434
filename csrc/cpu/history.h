// Decides what the tree keeps for convolutions and recurrent layers, and plans each pass.
//
// A branch can start at a node that has a window (the convolutions' inputs) for itself and its
// nearest ancestors, and a record for each node up to a checkpoint of the state. Keeping those for
// every node would take thirty times the memory of its keys and values. So they are kept where
// branches are likely to start: near each leaf, at forks, at pinned nodes, and at a checkpoint
// every so often. A branch that starts anywhere else has its ancestors forwarded again.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cpu/token_tree.h"

namespace pyuqfast::cpu {

enum Kept { kWindows, kRecords, kStates, kKinds };

struct HistoryRule {
  int window;                         // the ancestors that a convolution reads
  std::array<int64_t, kKinds> bytes;  // of a slot. With no state, every window is kept.
  int recent;      // a branch can start at a leaf, and at so many of its ancestors
  int first_fold;  // the records after a shared checkpoint, before a branch gets one of its own
  int lasting;     // the tokens between checkpoints that stay
  int64_t budget;  // in bytes. Beyond it, the starts that were used longest ago are given up.
  bool may_run_twice = false;  // as a graph's passes do. Then none overwrites what it began with.
};

struct History {
  std::vector<int32_t> words;  // see history_plan.h
  int window;
  std::array<int64_t, kKinds> slots;  // every slot in use is below these
};

// The nodes to forward so that `wanted` are, parents first.
Nodes history_to_forward(TokenTree& tree, const Nodes& wanted, const HistoryRule& rule);

// `batch` is the next of those nodes. The tree is changed as if the pass had run.
History plan_history(TokenTree& tree, const Nodes& batch, const HistoryRule& rule);

// Keeps to the budget, and renumbers the slots from 0. Returns the numbers that they had.
std::array<Nodes, kKinds> compact_history(TokenTree& tree, const HistoryRule& rule);

}  // namespace pyuqfast::cpu

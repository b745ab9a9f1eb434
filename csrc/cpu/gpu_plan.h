// Attention's work for one pass on a GPU, as one array. Its layout is in
// pyuqfast/engine/kernels/attention_kernel.py and chain_kernel.py.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/token_tree.h"

namespace pyuqfast::cpu {

// Tiles are cut into about `pieces` pieces of work or more. At most 2 * `pieces` of those are parts
// of a tile.
struct Tiling {
  int tile_size;
  int64_t window;
  int pieces;
};

// A chain is a run of the batch in which each node is the child of the one before. Its queries need
// no mask, and go in blocks of `block`.
struct ChainRule {
  int block;
  int64_t least_length;
  int64_t least_total;  // with fewer tokens in chains, tiles fill the GPU better
};

struct GpuPlan {
  // Where the chains' plan begins, where each tiling's and the history's do, and those plans. The
  // tilings cover the queries that are in no chain.
  std::vector<int32_t> words;
  bool has_chains;
};

// As for `plan_tiles`, in the layers with no window and in those with one.
struct Reach {
  Nodes full, windowed;
};

GpuPlan gpu_plan(const TokenTree& tree, const Nodes& batch, const std::vector<Tiling>& tilings,
                 ChainRule rule, const std::vector<int32_t>& history, const Reach& reach);

}  // namespace pyuqfast::cpu

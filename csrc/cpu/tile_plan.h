// Which keys each query of a token tree attends to, grouped so that a shared key is listed once.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/token_tree.h"

namespace pyuqfast::cpu {

// A tile is up to `tile_size` consecutive queries.
struct TilePlan {
  static constexpr int kMaxTileSize = 32;

  int tile_size;
  int64_t slots;                  // every key is below this
  std::vector<int64_t> rows;      // each query's place in the batch
  std::vector<int64_t> starts;    // tile t has queries [starts[t], starts[t + 1])
  std::vector<int64_t> offsets;   // and keys [offsets[t], offsets[t + 1])
  std::vector<int32_t> keys;      // slots, ancestors first
  std::vector<uint32_t> seen_by;  // for each key, bit q is set if the tile's query q attends to it
};

// `batch[rows[q]]` is the node of query q, which attends to itself and its ancestors. With a
// `window`, it sees that many tokens only. All tiles but the last are full, unless `by_prompt`:
// then a tile also ends before a query that shares little with it, and at a gap in `rows`.
// Unless `reach` is empty, row i attends to `reach[i]` and its ancestors. That is the last token of
// its image, in a model whose images see both ways. The window still counts from the query.
TilePlan plan_tiles(const TokenTree& tree, const int64_t* batch, std::vector<int64_t> rows,
                    int tile_size, int64_t window, bool by_prompt, const Nodes& reach = {});

}  // namespace pyuqfast::cpu

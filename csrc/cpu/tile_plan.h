// Which keys each query of a token tree attends to, grouped so that a shared key is listed once.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/token_tree.h"

namespace pyuqfast::cpu {

// A tile is `tile_size` consecutive queries.
struct TilePlan {
  static constexpr int kMaxTileSize = 32;

  int tile_size;
  int64_t slots;                  // every key is below this
  std::vector<int64_t> rows;      // each query's place in the batch
  std::vector<int64_t> offsets;   // tile t has keys [offsets[t], offsets[t + 1])
  std::vector<int64_t> keys;      // slots, ancestors first
  std::vector<uint32_t> seen_by;  // for each key, bit q is set if the tile's query q attends to it
};

// `batch[rows[q]]` is the node of query q, which attends to itself and its ancestors. With a
// `window`, a query sees that many tokens only.
TilePlan plan_tiles(const TokenTree& tree, const int64_t* batch, std::vector<int64_t> rows,
                    int tile_size, int64_t window);

}  // namespace pyuqfast::cpu

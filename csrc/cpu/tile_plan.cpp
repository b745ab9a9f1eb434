#include "cpu/tile_plan.h"

#include <algorithm>

namespace pyuqfast::cpu {

TilePlan plan_tiles(const TokenTree& tree, const int64_t* batch, std::vector<int64_t> rows,
                    int tile_size, int64_t window) {
  TilePlan plan{tile_size, 0, std::move(rows), {0}, {}, {}};
  std::vector<uint32_t> seen_by(tree.slots(), 0);
  std::vector<bool> listed(tree.slots(), false);
  const TokenTree::Node* nodes = tree.nodes();
  std::vector<int64_t> keys;
  for (size_t first = 0; first < plan.rows.size(); first += tile_size) {
    const int queries = static_cast<int>(std::min<size_t>(tile_size, plan.rows.size() - first));
    const auto query_slot = [&](int q) { return batch[plan.rows[first + q]]; };

    keys.clear();
    for (int q = 0; q < queries; ++q) {
      const size_t branch = keys.size();
      for (int64_t slot = query_slot(q); slot >= 0 && !listed[slot]; slot = nodes[slot].parent) {
        listed[slot] = true;
        keys.push_back(slot);
      }
      std::reverse(keys.begin() + branch, keys.end());
      seen_by[query_slot(q)] |= 1u << q;
    }
    for (auto key = keys.rbegin(); key != keys.rend(); ++key) {
      if (nodes[*key].parent >= 0) seen_by[nodes[*key].parent] |= seen_by[*key];
    }

    for (const int64_t key : keys) {
      uint32_t mask = seen_by[key];
      for (int q = 0; window > 0 && q < queries; ++q) {
        if (nodes[query_slot(q)].position - nodes[key].position >= window) mask &= ~(1u << q);
      }
      seen_by[key] = 0;
      listed[key] = false;
      if (mask == 0) continue;
      plan.keys.push_back(key);
      plan.seen_by.push_back(mask);
      plan.slots = std::max(plan.slots, key + 1);
    }
    plan.offsets.push_back(static_cast<int64_t>(plan.keys.size()));
  }
  return plan;
}

}  // namespace pyuqfast::cpu

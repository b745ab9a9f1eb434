#include "cpu/tile_plan.h"

#include <algorithm>
#include <stdexcept>

#include "core/types.h"

namespace pyuqfast::cpu {
namespace {

constexpr int64_t kLeastTileKeys = 64;  // a tile with fewer takes any query

// Builds a plan one tile at a time.
class Planner {
 public:
  Planner(const TokenTree& tree, TilePlan& plan, int64_t window)
      : nodes_(tree.nodes()), plan_(plan), window_(window), place_(tree.slots(), -1) {}

  int queries() const { return static_cast<int>(branches_.size()); }

  // Lists the node, and those of its ancestors that the tile lacks. Unless `whatever_it_shares`, it
  // may decline.
  bool add(int32_t node, int32_t query, bool whatever_it_shares) {
    auto& keys = plan_.keys;
    const int64_t first = static_cast<int64_t>(keys.size()), tile_first = plan_.offsets.back();
    int32_t above = node;
    for (; above >= 0 && place_[above] < tile_first; above = nodes_[above].parent) {
      place_[above] = static_cast<int32_t>(keys.size());
      keys.push_back(above);
    }
    const int64_t end = static_cast<int64_t>(keys.size()), position = nodes_[node].position;
    const bool shares_little = 4 * (position + 1 - (end - first)) < end - first;
    if (!whatever_it_shares && shares_little && first - tile_first >= kLeastTileKeys) {
      for (int64_t i = first; i < end; ++i) place_[keys[i]] = -1;
      keys.resize(first);
      return false;
    }
    std::reverse(keys.begin() + first, keys.end());
    branches_.push_back(
        {first, end, above < 0 ? -1 : place_of(above), position, nodes_[query].position});
    return true;
  }

  void close_tile() {
    auto& seen_by = plan_.seen_by;
    seen_by.resize(plan_.keys.size());
    // A key is seen by whoever sees the next key of its branch, or a branch that forks from it.
    for (int q = queries() - 1; q >= 0; --q) {
      const Branch& branch = branches_[q];
      uint32_t below = 1u << q;
      for (int64_t i = branch.end - 1; i >= branch.first; --i) below = seen_by[i] |= below;
      if (branch.fork >= 0) seen_by[branch.fork] |= below;
    }
    if (window_ > 0) apply_window();
    plan_.offsets.push_back(static_cast<int64_t>(plan_.keys.size()));
    plan_.starts.push_back(plan_.starts.back() + queries());
    branches_.clear();
  }

 private:
  struct Branch {
    int64_t first, end;  // the keys that one query brought
    int64_t fork;        // the key that they follow, or -1
    int64_t position;    // of the last of those keys
    int64_t query_position;
  };

  // `place_` holds where a key lay before its branch was reversed.
  int64_t place_of(int32_t node) const {
    const auto branch = std::find_if(branches_.begin(), branches_.end(),
                                     [&](const Branch& b) { return place_[node] < b.end; });
    return branch->end - 1 - (place_[node] - branch->first);
  }

  void apply_window() {
    int64_t kept = plan_.offsets.back(), farthest = 0;
    for (const Branch& branch : branches_) farthest = std::max(farthest, branch.query_position);
    for (const Branch& branch : branches_) {
      for (int64_t i = branch.first; i < branch.end; ++i) {
        const int64_t position = branch.position - (branch.end - 1 - i);
        uint32_t mask = plan_.seen_by[i];
        for (int q = 0; farthest - position >= window_ && q < queries(); ++q) {
          if (branches_[q].query_position - position >= window_) mask &= ~(1u << q);
        }
        place_[plan_.keys[i]] = -1;  // the next tile may start below its old place
        plan_.keys[kept] = plan_.keys[i];
        plan_.seen_by[kept] = mask;
        kept += mask != 0;
      }
    }
    plan_.keys.resize(kept);
    plan_.seen_by.resize(kept);
  }

  const TokenTree::Node* nodes_;
  TilePlan& plan_;
  const int64_t window_;
  std::vector<int32_t> place_;  // of each node among the keys; it is in this tile if that is too
  std::vector<Branch> branches_;
};

}  // namespace

TilePlan plan_tiles(const TokenTree& tree, const int64_t* batch, std::vector<int64_t> rows,
                    int tile_size, int64_t window, bool by_prompt, const Nodes& reach) {
  TilePlan plan{tile_size, tree.slots(), std::move(rows), {0}, {0}, {}, {}};
  plan.keys.reserve(tree.size());
  plan.seen_by.reserve(tree.size());
  Planner planner(tree, plan, window);
  int64_t previous = -1;
  for (const int64_t row : plan.rows) {
    if (by_prompt && planner.queries() && row != previous + 1) planner.close_tile();
    previous = row;
    // Half of int32's range, since a GPU's plan takes two words for a key.
    if (plan.keys.size() + tree.slots() > INT32_MAX / 2) throw std::bad_alloc();
    const int32_t node = static_cast<int32_t>(batch[row]);
    const int32_t last = reach.empty() ? node : static_cast<int32_t>(reach[row]);
    while (planner.queries() == tile_size || !planner.add(last, node, !by_prompt)) {
      planner.close_tile();
    }
  }
  if (planner.queries()) planner.close_tile();
  return plan;
}

}  // namespace pyuqfast::cpu

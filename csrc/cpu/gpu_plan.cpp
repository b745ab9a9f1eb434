#include "cpu/gpu_plan.h"

#include <algorithm>
#include <array>
#include <new>

#include "core/types.h"
#include "cpu/tile_plan.h"

namespace pyuqfast::cpu {
namespace {

constexpr int64_t kLeastPieceKeys = 64;

using Words = std::vector<int32_t>;

struct Chain {
  int64_t first, end;  // rows of the batch
};

template <class Values>
void append(Words& words, const Values& values) {
  if (words.size() + values.size() > INT32_MAX) throw std::bad_alloc();
  words.insert(words.end(), values.begin(), values.end());
}

std::vector<Chain> find_chains(const TokenTree& tree, const Nodes& batch, ChainRule rule) {
  std::vector<Chain> chains;
  int64_t total = 0;
  for (int64_t first = 0, end, size = batch.size(); first < size; first = end) {
    for (end = first + 1; end < size && tree.nodes()[batch[end]].parent == batch[end - 1];) ++end;
    if (end - first < rule.least_length) continue;
    chains.push_back({first, end});
    total += end - first;
  }
  return total < rule.least_total ? std::vector<Chain>() : chains;
}

void append_chains(Words& words, const TokenTree& tree, const Nodes& batch,
                   const std::vector<Chain>& chains, int64_t block) {
  std::vector<std::array<int64_t, 4>> blocks;
  Words lineages;
  for (const auto [first, end] : chains) {
    const int64_t lineage = lineages.size();
    for (int64_t row = first; row < end; row += block) {
      blocks.push_back(
          {row, std::min(block, end - row), tree.nodes()[batch[row]].position, lineage});
    }
    append(lineages, tree.lineage(batch[end - 1]));
  }
  // Those with the most keys first, so that the GPU does not end on a long one.
  std::stable_sort(blocks.begin(), blocks.end(), [](auto& a, auto& b) { return a[2] > b[2]; });
  words.push_back(static_cast<int32_t>(blocks.size()));
  for (const auto& one : blocks) append(words, one);
  append(words, lineages);
}

void append_tiles(Words& words, const TilePlan& plan, int64_t pieces) {
  const int64_t keys = static_cast<int64_t>(plan.keys.size());
  const int64_t size = round_up(ceil_div(keys + 1, pieces), kLeastPieceKeys);
  std::vector<int64_t> work, merges;
  int64_t partials = 0;
  for (size_t tile = 0; tile + 1 < plan.starts.size(); ++tile) {
    const int64_t row = plan.rows[plan.starts[tile]];
    const int64_t queries = plan.starts[tile + 1] - plan.starts[tile];
    const int64_t first = plan.offsets[tile], end = plan.offsets[tile + 1];
    const int64_t parts = 2 * (end - first) > 3 * size ? ceil_div(end - first, size) : 1;
    if (parts > 1) merges.insert(merges.end(), {row, queries, partials, parts});
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t until = part + 1 == parts ? end : first + (part + 1) * size;
      work.insert(work.end(),
                  {row, queries, first + part * size, until, parts > 1 ? partials++ : -1});
    }
  }
  words.reserve(words.size() + 3 + work.size() + merges.size() + 2 * keys);
  append(words, std::array{work.size() / 5, merges.size() / 4, plan.keys.size()});
  append(words, work);
  append(words, merges);
  append(words, plan.keys);
  append(words, plan.seen_by);
}

}  // namespace

GpuPlan gpu_plan(const TokenTree& tree, const Nodes& batch, const std::vector<Tiling>& tilings,
                 ChainRule rule, const Words& history, const Reach& reach) {
  const bool is_causal = reach.full.empty() && reach.windowed.empty();  // as a chain must be
  const std::vector<Chain> chains =
      is_causal ? find_chains(tree, batch, rule) : std::vector<Chain>();
  Nodes others;
  int64_t row = 0;
  for (const Chain chain : chains) {
    for (; row < chain.first; ++row) others.push_back(row);
    row = chain.end;
  }
  for (; row < static_cast<int64_t>(batch.size()); ++row) others.push_back(row);

  Words words(2 + tilings.size());
  words[0] = static_cast<int32_t>(words.size());
  append_chains(words, tree, batch, chains, rule.block);
  for (size_t i = 0; i < tilings.size(); ++i) {
    const auto [tile_size, window, pieces] = tilings[i];
    words[1 + i] = static_cast<int32_t>(words.size());
    const Nodes& own = window ? reach.windowed : reach.full;
    append_tiles(words, plan_tiles(tree, batch.data(), others, tile_size, window, true, own),
                 pieces);
  }
  words[1 + tilings.size()] = static_cast<int32_t>(words.size());
  append(words, history);
  return {std::move(words), !chains.empty()};
}

}  // namespace pyuqfast::cpu

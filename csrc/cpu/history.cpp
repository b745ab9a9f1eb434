#include "cpu/history.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "cpu/history_plan.h"

namespace pyuqfast::cpu {
namespace {

using Trace = TokenTree::Trace;
constexpr int32_t Trace::* kSlot[kKinds] = {&Trace::window, &Trace::record, &Trace::state};
constexpr int32_t kNone = -1;

// The tree's traces. While a pass is planned, a node's window and record may be one of its rows:
// a trace holds a source, as history_plan.h defines it.
class Traces {
 public:
  Traces(TokenTree& tree, const HistoryRule& rule)
      : nodes_(tree.nodes()),
        traces_(tree.traces()),
        rule_(rule),
        has_states_(rule.bytes[kStates]) {}

  // A record is kept only together with those between it and its checkpoint.
  bool is_start(int32_t node) const {
    if (has_states_ && traces_[node].state == kNone && traces_[node].record == kNone) return false;
    for (int i = 0; i < rule_.window && node >= 0; ++i, node = nodes_[node].parent) {
      if (traces_[node].window == kNone) return false;
    }
    return true;
  }

  // Drops whatever no likely start needs.
  void collect() {
    if (!has_states_) return;
    marks_.assign(traces_.size(), {});
    for (const Start& start : starts()) {
      if (!start.is_needed && bytes_ >= rule_.budget) break;
      for (int32_t i = 0, node = start.node; i <= start.ancestors && node >= 0;
           ++i, node = nodes_[node].parent) {
        if (is_start(node)) keep(node);
      }
    }
    for (size_t node = 0; node < traces_.size(); ++node) {
      for (int kind = 0; kind < kKinds; ++kind) {
        if (!marks_[node][kind]) traces_[node].*kSlot[kind] = kNone;
      }
    }
  }

 protected:
  bool is_lasting(int32_t node) const {
    return traces_[node].state != kNone &&
           nodes_[node].position - traces_[node].state_before >= rule_.lasting;
  }

  const TokenTree::Node* nodes_;
  std::vector<Trace>& traces_;
  const HistoryRule& rule_;
  const bool has_states_;

 private:
  struct Start {
    bool is_needed;  // by a later pass of this step
    int32_t last_use, node, ancestors;
  };

  // The most important first.
  std::vector<Start> starts() const {
    struct Children {
      int32_t taken, forwarded, due;
    };
    const int32_t count = traces_.size();
    std::vector<Children> children(count);
    for (int32_t node = 0; node < count; ++node) {
      if (!nodes_[node].is_alive() || nodes_[node].parent < 0) continue;
      Children& siblings = children[nodes_[node].parent];
      siblings.due += traces_[node].is_due;
      if (nodes_[node].is_draft) continue;
      ++siblings.taken;
      siblings.forwarded += nodes_[node].has_keys || traces_[node].window != kNone;
    }
    std::vector<Start> all;
    for (int32_t node = 0; node < count; ++node) {
      if (!nodes_[node].is_alive() || traces_[node].window == kNone) continue;
      const auto [taken, forwarded, due] = children[node];
      if (due || taken > 1 || !forwarded || nodes_[node].is_pinned || is_lasting(node)) {
        all.push_back({due > 0, traces_[node].last_use, node, forwarded ? 0 : rule_.recent});
      }
    }
    std::sort(all.begin(), all.end(), [](const Start& a, const Start& b) {
      return std::tie(a.is_needed, a.last_use, a.node) > std::tie(b.is_needed, b.last_use, b.node);
    });
    return all;
  }

  // Returns whether it had no mark yet.
  bool mark(int32_t node, Kept kind) {
    if (marks_[node][kind]) return false;
    bytes_ += rule_.bytes[kind];
    return marks_[node][kind] = true;
  }

  void keep(int32_t start) {
    for (int32_t i = 0, node = start; i < rule_.window && node >= 0;
         ++i, node = nodes_[node].parent) {
      mark(node, kWindows);
    }
    for (int32_t node = start; node >= 0; node = nodes_[node].parent) {
      const bool is_checkpoint = traces_[node].state != kNone;
      if (!mark(node, is_checkpoint ? kStates : kRecords) || is_checkpoint) break;
    }
  }

  std::vector<std::array<bool, kKinds>> marks_;
  int64_t bytes_ = 0;
};

// Hands out the lowest slots that were free when the pass began. So no kernel writes to a slot that
// another still reads.
class FreeSlots {
 public:
  void use(int32_t slot) {
    if (slot >= static_cast<int32_t>(is_used_.size())) is_used_.resize(slot + 1);
    is_used_[slot] = true;
  }

  int32_t take() {
    while (next_ < end() && is_used_[next_]) ++next_;
    use(next_);
    return next_;
  }

  int32_t end() const { return is_used_.size(); }

 private:
  std::vector<char> is_used_;
  int32_t next_ = 0;
};

class Planner : Traces {
 public:
  Planner(TokenTree& tree, const HistoryRule& rule) : Traces(tree, rule), pass_(tree.next_pass()) {
    for (size_t node = 0; node < traces_.size(); ++node) {
      for (int kind = 0; nodes_[node].is_alive() && kind < kKinds; ++kind) {
        if (const int32_t slot = traces_[node].*kSlot[kind]; slot != kNone) free_[kind].use(slot);
      }
    }
  }

  History plan(const Nodes& batch) {
    const int32_t count = batch.size();
    std::vector<int32_t> words = {count, 0, 0};
    for (int32_t row = 0; row < count; ++row) {
      const int32_t node = batch[row], parent = nodes_[node].parent;
      if (parent >= 0 && !is_start(parent))
        throw std::invalid_argument("a node's parent has not been forwarded");
      for (int32_t i = 0, above = parent; i < rule_.window; ++i) {
        words.push_back(above < 0 ? kNone : traces_[above].window);
        if (above >= 0) above = nodes_[above].parent;
      }
      words.insert(words.end(), 2, kNone);
      if (has_states_) add_to_a_block(row, node, row > 0 && batch[row - 1] == parent);
      Trace& trace = traces_[node];
      if (trace.window == kNone) trace.window = HistoryPlan::flip(row);
      if (trace.record == kNone && has_states_) trace.record = HistoryPlan::flip(row);
      trace.is_due = false;
      trace.last_use = traces_[parent < 0 ? node : parent].last_use = pass_;
    }
    collect();
    for (int32_t row = 0; row < count; ++row) {
      for (const Kept kind : {kWindows, kRecords}) {
        int32_t& slot = traces_[batch[row]].*kSlot[kind];
        if (slot < kNone)
          words[3 + row * (rule_.window + 2) + rule_.window + kind] = slot = free_[kind].take();
      }
    }
    append_blocks(words);
    return {std::move(words),
            rule_.window,
            {free_[kWindows].end(), free_[kRecords].end(), free_[kStates].end()}};
  }

 private:
  // Blocks that depend on each other are in one group.
  int32_t group_of(int32_t block) {
    while (groups_[block] != block) block = groups_[block] = groups_[groups_[block]];
    return block;
  }

  void join_last_block_to(int32_t other) {
    groups_[group_of(groups_.size() - 1)] = group_of(other);
  }

  // Fills `above_` with the node's ancestors, nearest first. Returns the checkpoint's node, if any.
  int32_t climb(int32_t node) {
    above_.clear();
    for (node = nodes_[node].parent; node >= 0 && traces_[node].state == kNone;
         node = nodes_[node].parent) {
      above_.push_back(node);
    }
    return std::max(node, kNone);
  }

  // Whether the checkpoint may move down to the ancestor `above_[recent]`: nothing between needs
  // it.
  bool may_move(int32_t checkpoint) const {
    const auto is_plain = [&](int32_t node) {
      return nodes_[node].children == 1 && !nodes_[node].is_pinned;
    };
    const auto is_due = [&](int32_t node) { return traces_[node].is_due; };
    const auto target = above_.begin() + rule_.recent;
    return checkpoint != kNone && !is_lasting(checkpoint) && is_plain(checkpoint) &&
           std::all_of(target + 1, above_.end(), is_plain) &&
           std::none_of(target, above_.end(), is_due);
  }

  void add_to_a_block(int32_t row, int32_t node, bool follows_its_parent) {
    if (follows_its_parent && blocks_.back().rows < HistoryBlock::kMaxRows) {
      ++blocks_.back().rows;
      block_of_row_.push_back(blocks_.size() - 1);
      return;
    }
    const int32_t checkpoint = climb(node), count = above_.size(), number = blocks_.size();
    const int32_t state = checkpoint == kNone ? kNone : traces_[checkpoint].state;
    blocks_.push_back({state, static_cast<int32_t>(sources_.size()), count, 0, kNone, row, 1});
    groups_.push_back(number);
    block_of_row_.push_back(number);
    for (auto above = above_.rbegin(); above != above_.rend(); ++above) {
      sources_.push_back(traces_[*above].record);
      if (sources_.back() < kNone)
        join_last_block_to(block_of_row_[HistoryPlan::flip(sources_.back())]);
    }
    if (const auto writer = writers_.find(state); writer != writers_.end())
      join_last_block_to(writer->second);

    // A draft may be taken back, and then its path must go on from where it is.
    const int32_t foldable = count - rule_.recent;
    if (nodes_[node].is_draft || foldable < HistoryBlock::kMaxRows) return;
    const bool moves = may_move(checkpoint);
    if (moves || foldable >= rule_.first_fold) fold(checkpoint, moves);
  }

  void fold(int32_t checkpoint, bool moves) {
    HistoryBlock& block = blocks_.back();
    Trace& target = traces_[above_[rule_.recent]];
    block.folded = block.ancestors - rule_.recent;
    const bool in_place = moves && (!rule_.may_run_twice || writers_.count(block.state));
    target.state = block.new_state = in_place ? block.state : free_[kStates].take();
    target.state_before = checkpoint == kNone ? -1
                          : moves             ? traces_[checkpoint].state_before
                                              : nodes_[checkpoint].position;
    writers_[target.state] = blocks_.size() - 1;
    if (!moves) return;
    traces_[checkpoint].state = traces_[checkpoint].record = kNone;
    for (size_t i = rule_.recent + 1; i < above_.size(); ++i) traces_[above_[i]].record = kNone;
    for (size_t other = 0; in_place && other + 1 < blocks_.size(); ++other) {
      if (blocks_[other].state == block.state) join_last_block_to(other);
    }
  }

  void append_blocks(std::vector<int32_t>& words) {
    std::vector<int32_t> order(blocks_.size());
    std::iota(order.begin(), order.end(), 0);
    for (const int32_t block : order) groups_[block] = group_of(block);
    std::stable_sort(order.begin(), order.end(),
                     [&](int32_t a, int32_t b) { return groups_[a] < groups_[b]; });
    for (size_t i = 0; i < order.size(); ++i) {
      if (i == 0 || groups_[order[i]] != groups_[order[i - 1]]) words.push_back(i), ++words[1];
    }
    words.push_back(words[2] = order.size());
    const int32_t first_source =
        words.size() + order.size() * sizeof(HistoryBlock) / sizeof(int32_t);
    for (const int32_t number : order) {
      const HistoryBlock& b = blocks_[number];
      words.insert(words.end(), {b.state, first_source + b.sources, b.ancestors, b.folded,
                                 b.new_state, b.first_row, b.rows});
    }
    words.insert(words.end(), sources_.begin(), sources_.end());
  }

  const int32_t pass_;
  FreeSlots free_[kKinds];
  std::vector<HistoryBlock> blocks_;
  std::vector<int32_t> sources_, groups_, block_of_row_, above_;
  std::unordered_map<int32_t, int32_t> writers_;  // the block that last wrote each state
};

}  // namespace

Nodes history_to_forward(TokenTree& tree, const Nodes& wanted, const HistoryRule& rule) {
  const Traces traces(tree, rule);
  const Nodes due = tree.to_forward(wanted, [&](int64_t node) { return traces.is_start(node); });
  std::vector<Trace>& all = tree.traces();
  for (Trace& trace : all) trace.is_due = false;
  for (const int64_t node : due) {
    all[node].is_due = true;
    // Where one branch has had to forward its ancestors again, others are likely to start too.
    const int32_t parent = tree.nodes()[node].parent;
    if (parent >= 0 && all[parent].is_due && tree.nodes()[parent].has_keys &&
        !tree.nodes()[node].has_keys)
      tree.pin(parent);
  }
  return due;
}

History plan_history(TokenTree& tree, const Nodes& batch, const HistoryRule& rule) {
  return Planner(tree, rule).plan(batch);
}

std::array<Nodes, kKinds> compact_history(TokenTree& tree, const HistoryRule& rule) {
  Traces(tree, rule).collect();
  std::array<Nodes, kKinds> kept;
  std::vector<Trace>& traces = tree.traces();
  for (size_t node = 0; node < traces.size(); ++node) {
    for (int kind = 0; tree.nodes()[node].is_alive() && kind < kKinds; ++kind) {
      int32_t& slot = traces[node].*kSlot[kind];
      if (slot == kNone) continue;
      kept[kind].push_back(slot);
      slot = kept[kind].size() - 1;
    }
  }
  return kept;
}

}  // namespace pyuqfast::cpu

// The trie that holds every token in flight, so that equal prefixes are one prefix. A decode step
// touches it once for every path, which is why it is not in Python.
#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <unordered_map>
#include <vector>

namespace pyuqfast::cpu {

using Nodes = std::vector<int64_t>;

// A node is a token after given ancestors, and its number is its slot in the KV pool. A root is a
// negative number, and sequences under different roots share nothing. A node lives while a child or
// a caller holds it. A number that is no living node's throws std::invalid_argument.
class TokenTree {
 public:
  struct Node {
    int32_t parent, position, token;
    int32_t children = 0, holds = 0;
    int32_t first_child = -1;  // most nodes have one, which then needs no entry in the map
    int32_t shift = 0;         // of its rotary position, by the images before it
    bool has_keys = false;     // the pool holds its keys and values
    bool has_hidden = false;   // and its hidden row
    bool is_draft = false;     // it is a guess, which no path has taken yet
    bool is_pinned = false;    // branches are likely to start here

    bool is_alive() const { return children || holds; }
  };

  // What a node has left for a model's convolutions and recurrent layers: see history.h.
  struct Trace {
    int32_t window = -1, record = -1, state = -1;  // slots
    int32_t state_before = -1;  // the position of the checkpoint that its own was made from
    int32_t last_use = 0;       // a pass's number
    bool is_due = false;        // it is to be forwarded in this step
  };

  int64_t size() const { return slots() - static_cast<int64_t>(free_.size()); }
  int64_t slots() const { return static_cast<int64_t>(nodes_.size()); }
  const Node* nodes() const { return nodes_.data(); }
  const Node& at(int64_t node) const;
  int64_t new_root();
  void pin(int64_t node);
  // The children that the node gets from now on have this shift too.
  void set_shift(int64_t node, int32_t shift);
  // `walk` by one token. A node that this adds is a draft until something walks over it.
  int64_t draft(int64_t parent, int64_t token);

  // One for each slot. A model without such layers never asks, and so keeps none.
  std::vector<Trace>& traces();
  int32_t next_pass() { return passes_ = passes_ == INT32_MAX ? 0 : passes_ + 1; }

  // `node`, and each node on the way that `tokens` lead from it. The last of them is held.
  Nodes walk(int64_t node, const Nodes& tokens);
  void hold(int64_t node);
  void release(int64_t node);
  // Gives the node another token, unless a sibling has that one.
  void rename(int64_t node, int64_t token);

  // The nodes from the first token down to `node`.
  Nodes lineage(int64_t node) const;
  // `wanted` and their ancestors, up to one that has keys and is a start: each once, parents first.
  Nodes to_forward(const Nodes& wanted, const std::function<bool(int64_t)>& is_start = {}) const;
  void mark_forwarded(const Nodes& nodes, bool with_hidden);
  void forget_forwarded();

  // Renumbers the living nodes from 0, in their order. Returns the numbers that they had.
  Nodes compact();

 private:
  static uint64_t key(int64_t parent, int64_t token) {
    return static_cast<uint64_t>(parent) << 32 | static_cast<uint32_t>(token);
  }
  int64_t find(int64_t parent, int64_t token) const;  // or -1
  int64_t child(int64_t parent, int64_t token);

  std::vector<Node> nodes_;
  std::vector<Trace> traces_;
  std::unordered_map<uint64_t, int32_t> other_children_;
  // Lowest first, so that a prefix gets neighbouring slots.
  std::priority_queue<int32_t, std::vector<int32_t>, std::greater<>> free_;
  int32_t last_root_ = 0, passes_ = 0;
};

}  // namespace pyuqfast::cpu

#include "cpu/token_tree.h"

#include <algorithm>
#include <stdexcept>

namespace pyuqfast::cpu {

const TokenTree::Node& TokenTree::at(int64_t node) const {
  if (node < 0 || node >= slots() || !nodes_[node].is_alive()) {
    throw std::invalid_argument("a node is not in the tree");
  }
  return nodes_[node];
}

int64_t TokenTree::new_root() { return last_root_ = last_root_ == INT32_MIN ? -1 : last_root_ - 1; }

int64_t TokenTree::child(int64_t parent, int64_t token) {
  if (free_.empty()) {
    nodes_.push_back({});
    free_.push(static_cast<int32_t>(slots() - 1));
  }
  const auto [entry, is_new] = children_.try_emplace(key(parent, token), free_.top());
  if (!is_new) return entry->second;
  free_.pop();
  const int32_t position = parent < 0 ? 0 : nodes_[parent].position + 1;
  nodes_[entry->second] = {static_cast<int32_t>(parent), position, static_cast<int32_t>(token)};
  if (parent >= 0) ++nodes_[parent].children;
  return entry->second;
}

Nodes TokenTree::walk(int64_t node, const Nodes& tokens) {
  if (node >= 0 || node < INT32_MIN) at(node);
  Nodes nodes = {node};
  for (const int64_t token : tokens) nodes.push_back(child(nodes.back(), token));
  if (nodes.back() >= 0) ++nodes_[nodes.back()].holds;
  return nodes;
}

void TokenTree::hold(int64_t node) { walk(node, {}); }

void TokenTree::release(int64_t node) {
  if (node < 0) return;
  if (at(node).holds == 0) throw std::invalid_argument("a node is not held");
  --nodes_[node].holds;
  while (node >= 0 && !nodes_[node].is_alive()) {
    free_.push(static_cast<int32_t>(node));
    children_.erase(key(nodes_[node].parent, nodes_[node].token));
    if ((node = nodes_[node].parent) >= 0) --nodes_[node].children;
  }
}

Nodes TokenTree::lineage(int64_t node) const {
  Nodes nodes;
  for (; node >= 0; node = at(node).parent) nodes.push_back(node);
  std::reverse(nodes.begin(), nodes.end());
  return nodes;
}

Nodes TokenTree::to_forward(const Nodes& wanted) const {
  Nodes queue;
  std::vector<bool> queued(slots());
  for (int64_t node : wanted) {
    const size_t branch = queue.size();
    for (at(node); node >= 0 && !queued[node]; node = nodes_[node].parent) {
      if (queue.size() > branch && nodes_[node].has_keys) break;
      queued[node] = true;
      queue.push_back(node);
    }
    std::reverse(queue.begin() + branch, queue.end());
  }
  return queue;
}

void TokenTree::mark_forwarded(const Nodes& nodes, bool with_hidden) {
  for (const int64_t node : nodes) {
    nodes_[node].has_hidden = at(node).has_hidden || with_hidden;
    nodes_[node].has_keys = true;
  }
}

void TokenTree::forget_forwarded() {
  for (Node& node : nodes_) node.has_keys = node.has_hidden = false;
}

Nodes TokenTree::compact() {
  Nodes kept, renamed(slots());
  for (int64_t node = 0; node < slots(); ++node) {
    renamed[node] = static_cast<int64_t>(kept.size());
    if (nodes_[node].is_alive()) kept.push_back(node);
  }
  TokenTree small;
  for (const int64_t old : kept) {
    Node& node = small.nodes_.emplace_back(nodes_[old]);
    if (node.parent >= 0) node.parent = static_cast<int32_t>(renamed[node.parent]);
    small.children_[key(node.parent, node.token)] = static_cast<int32_t>(renamed[old]);
  }
  small.last_root_ = last_root_;
  *this = std::move(small);
  return kept;
}

}  // namespace pyuqfast::cpu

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

int64_t TokenTree::find(int64_t parent, int64_t token) const {
  const int32_t first = parent < 0 ? -1 : nodes_[parent].first_child;
  if (first >= 0 && nodes_[first].token == static_cast<int32_t>(token)) return first;
  if (parent < 0 || nodes_[parent].children > (first >= 0)) {
    const auto entry = other_children_.find(key(parent, token));
    if (entry != other_children_.end()) return entry->second;
  }
  return -1;
}

int64_t TokenTree::child(int64_t parent, int64_t token) {
  if (const int64_t found = find(parent, token); found >= 0) return found;
  if (free_.empty()) {
    nodes_.push_back({});
    free_.push(static_cast<int32_t>(slots() - 1));
  }
  const int32_t node = free_.top(), position = parent < 0 ? 0 : nodes_[parent].position + 1;
  if (parent >= 0 && nodes_[parent].first_child < 0) {
    nodes_[parent].first_child = node;
  } else {
    other_children_[key(parent, token)] = node;
  }
  free_.pop();
  nodes_[node] = {static_cast<int32_t>(parent), position, static_cast<int32_t>(token)};
  if (node < static_cast<int64_t>(traces_.size())) traces_[node] = {};
  if (parent >= 0) {
    ++nodes_[parent].children;
    nodes_[node].shift = nodes_[parent].shift;
  }
  return node;
}

void TokenTree::set_shift(int64_t node, int32_t shift) {
  at(node);
  nodes_[node].shift = shift;
}

Nodes TokenTree::walk(int64_t node, const Nodes& tokens) {
  if (node >= 0 || node < INT32_MIN) at(node);
  Nodes nodes = {node};
  for (const int64_t token : tokens) {
    nodes.push_back(child(nodes.back(), token));
    nodes_[nodes.back()].is_draft = false;
  }
  if (nodes.back() >= 0) ++nodes_[nodes.back()].holds;
  return nodes;
}

int64_t TokenTree::draft(int64_t parent, int64_t token) {
  const int64_t known = find(parent, token);
  const bool is_draft = known < 0 || nodes_[known].is_draft;
  const int64_t node = walk(parent, {token}).back();
  nodes_[node].is_draft = is_draft;
  return node;
}

void TokenTree::pin(int64_t node) {
  at(node);
  nodes_[node].is_pinned = true;
}

std::vector<TokenTree::Trace>& TokenTree::traces() {
  traces_.resize(nodes_.size());
  return traces_;
}

void TokenTree::hold(int64_t node) { walk(node, {}); }

void TokenTree::release(int64_t node) {
  if (node < 0) return;
  if (at(node).holds == 0) throw std::invalid_argument("a node is not held");
  --nodes_[node].holds;
  while (node >= 0 && !nodes_[node].is_alive()) {
    free_.push(static_cast<int32_t>(node));
    const int64_t parent = nodes_[node].parent;
    if (parent >= 0 && nodes_[parent].first_child == node) {
      nodes_[parent].first_child = -1;
    } else {
      other_children_.erase(key(parent, nodes_[node].token));
    }
    if ((node = parent) >= 0) --nodes_[node].children;
  }
}

void TokenTree::rename(int64_t node, int64_t token) {
  const int64_t parent = at(node).parent;
  if (find(parent, token) >= 0) return;
  if (parent < 0 || nodes_[parent].first_child != node) {
    other_children_[key(parent, token)] = static_cast<int32_t>(node);
    other_children_.erase(key(parent, nodes_[node].token));
  }
  nodes_[node].token = static_cast<int32_t>(token);
}

Nodes TokenTree::lineage(int64_t node) const {
  Nodes nodes;
  for (; node >= 0; node = at(node).parent) nodes.push_back(node);
  std::reverse(nodes.begin(), nodes.end());
  return nodes;
}

Nodes TokenTree::to_forward(const Nodes& wanted,
                            const std::function<bool(int64_t)>& is_start) const {
  Nodes queue;
  std::vector<bool> queued(slots());
  for (int64_t node : wanted) {
    const size_t branch = queue.size();
    for (at(node); node >= 0 && !queued[node]; node = nodes_[node].parent) {
      if (queue.size() > branch && nodes_[node].has_keys && (!is_start || is_start(node))) break;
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
  traces_.clear();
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
    const bool is_first = node.parent >= 0 && nodes_[node.parent].first_child == old;
    if (node.parent >= 0) node.parent = static_cast<int32_t>(renamed[node.parent]);
    if (node.first_child >= 0) node.first_child = static_cast<int32_t>(renamed[node.first_child]);
    if (!is_first) small.other_children_[key(node.parent, node.token)] = renamed[old];
  }
  for (size_t i = 0; !traces_.empty() && i < kept.size(); ++i)
    small.traces_.push_back(traces()[kept[i]]);
  small.last_root_ = last_root_;
  small.passes_ = passes_;
  *this = std::move(small);
  return kept;
}

}  // namespace pyuqfast::cpu

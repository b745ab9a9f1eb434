// The token tree, and what is planned from it.
#include <tuple>

#include "bindings/argument.h"
#include "cpu/drafter.h"
#include "cpu/gpu_plan.h"
#include "cpu/history.h"
#include "cpu/tile_plan.h"

namespace pyuqfast {
namespace {

void require_tile_size(int size) {
  require(size >= 1 && size <= cpu::TilePlan::kMaxTileSize, "a tile's size is out of range");
}

void require_reach(const cpu::TokenTree& tree, const cpu::Nodes& reach, const cpu::Nodes& batch) {
  require(reach.empty() || reach.size() == batch.size(), "give each row a node to reach");
  for (const int64_t node : reach) tree.at(node);
}

cpu::TilePlan plan_tiles(const cpu::TokenTree& tree, const cpu::Nodes& batch,
                         const cpu::Nodes& rows, int tile_size, int64_t window,
                         const cpu::Nodes& reach) {
  require_tile_size(tile_size);
  require_reach(tree, reach, batch);
  for (const int64_t node : batch) tree.at(node);
  require_indices(rows.data(), rows.size(), batch.size(), "a row is out of range");
  return cpu::plan_tiles(tree, batch.data(), rows, tile_size, window, false, reach);
}

py::tuple gpu_plan(const cpu::TokenTree& tree, const cpu::Nodes& batch,
                   const std::vector<std::tuple<int, int64_t, int>>& tilings, int chain_block,
                   int64_t least_chain, int64_t least_in_chains, const cpu::History* history,
                   const cpu::Nodes& full_reach, const cpu::Nodes& windowed_reach) {
  require_reach(tree, full_reach, batch);
  require_reach(tree, windowed_reach, batch);
  std::vector<cpu::Tiling> checked;
  for (const auto& [tile_size, window, pieces] : tilings) {
    require_tile_size(tile_size);
    require(pieces >= 1, "pieces must be positive");
    checked.push_back({tile_size, window, pieces});
  }
  require(chain_block >= 1, "a chain's block must be positive");
  for (const int64_t node : batch) tree.at(node);
  const auto [words, has_chains] = cpu::gpu_plan(
      tree, batch, checked, {chain_block, least_chain, least_in_chains},
      history ? history->words : std::vector<int32_t>(), {full_reach, windowed_reach});
  return py::make_tuple(py::array_t<int32_t>(words.size(), words.data()), has_chains);
}

// One field of each of some nodes.
template <class T>
auto column(T cpu::TokenTree::Node::* field) {
  return [field](const cpu::TokenTree& tree, const cpu::Nodes& nodes) {
    std::vector<T> values;
    for (const int64_t node : nodes) values.push_back(tree.at(node).*field);
    return values;
  };
}

void bind_token_tree(py::module_& m) {
  using cpu::Nodes, cpu::TokenTree;
  py::class_<TokenTree>(m, "TokenTree")
      .def(py::init())
      .def("__len__", &TokenTree::size)
      .def_property_readonly("slots", &TokenTree::slots)
      .def("new_root", &TokenTree::new_root)
      .def("walk", &TokenTree::walk)
      .def("step",
           [](TokenTree& tree, Nodes tips, const Nodes& tokens) {
             require(tips.size() == tokens.size(), "give one token for each node");
             for (size_t i = 0; i < tips.size(); ++i)
               tips[i] = tree.walk(tips[i], {tokens[i]}).back();
             return tips;
           })
      .def("rename",
           [](TokenTree& tree, const Nodes& nodes, const Nodes& tokens) {
             require(nodes.size() == tokens.size(), "give one token for each node");
             for (size_t i = 0; i < nodes.size(); ++i) tree.rename(nodes[i], tokens[i]);
           })
      .def("hold",
           [](TokenTree& tree, const Nodes& nodes) {
             for (auto n : nodes) tree.hold(n);
           })
      .def("release",
           [](TokenTree& tree, const Nodes& nodes) {
             for (auto n : nodes) tree.release(n);
           })
      .def("lineage", &TokenTree::lineage)
      .def("tokens", column(&TokenTree::Node::token))
      .def("positions", column(&TokenTree::Node::position))
      .def("shifts", column(&TokenTree::Node::shift))
      .def("set_shift", &TokenTree::set_shift)
      .def("has_keys", column(&TokenTree::Node::has_keys))
      .def("has_hidden", column(&TokenTree::Node::has_hidden))
      .def("pin", &TokenTree::pin)
      .def("to_forward",
           [](const TokenTree& tree, const Nodes& wanted) { return tree.to_forward(wanted); })
      .def("mark_forwarded", &TokenTree::mark_forwarded)
      .def("forget_forwarded", &TokenTree::forget_forwarded)
      .def("compact", &TokenTree::compact);
}

// Adds the drafts to the tree, and holds the node of every row, the tips included.
auto draft(const cpu::Drafter& drafter, cpu::TokenTree& tree, const cpu::Nodes& paths,
           const cpu::Nodes& tips, const cpu::Nodes& depths, int64_t count, float least) {
  require(tips.size() == paths.size() && depths.size() == paths.size(),
          "give a tip and a depth for each path");
  require_indices(paths.data(), paths.size(), drafter.paths(), "a path is out of range");
  for (const int64_t tip : tips) tree.at(tip);
  std::array<cpu::Nodes, 5> columns;
  auto& nodes = columns[0];
  for (const auto [path, parent, token, depth] : drafter.draft(paths, depths, count, least)) {
    const int64_t node =
        parent < 0 ? tree.walk(tips[path], {}).back() : tree.draft(nodes[parent], token);
    const int64_t row[] = {node, path, parent, token, depth};
    for (int i = 0; i < 5; ++i) columns[i].push_back(row[i]);
  }
  return columns;
}

void bind_drafter(py::module_& m) {
  using cpu::Drafter, cpu::Nodes;
  py::class_<Drafter>(m, "Drafter")
      .def(py::init([](const Nodes& prompt, int64_t paths, const Nodes& stop) {
        require(paths >= 0 && paths <= 1 << 24, "the number of paths is out of range");
        return Drafter(prompt, paths, stop);
      }))
      .def("extend",
           [](Drafter& drafter, const std::vector<Nodes>& tokens) {
             require(static_cast<int64_t>(tokens.size()) == drafter.paths(),
                     "give each path's new tokens");
             for (size_t path = 0; path < tokens.size(); ++path) drafter.extend(path, tokens[path]);
           })
      .def("is_hitting", &Drafter::is_hitting)
      .def("draft", &draft);
}

void bind_history(py::module_& m) {
  using cpu::History, cpu::HistoryRule, cpu::Nodes, cpu::TokenTree;
  py::class_<HistoryRule>(m, "HistoryRule")
      .def(py::init([](int window, std::array<int64_t, cpu::kKinds> bytes, int recent,
                       int first_fold, int lasting) {
        require(window >= 1 && window < cpu::ConvolveCall::kMaxWidth, "the window is out of range");
        require(recent >= 0 && first_fold >= 1 && lasting >= 1,
                "a number of tokens is out of range");
        for (const int64_t size : bytes)
          require(size >= 0 && size <= int64_t{1} << 36, "a size is out of range");
        return HistoryRule{window, bytes, recent, first_fold, lasting, INT64_MAX};
      }))
      .def_readwrite("budget", &HistoryRule::budget)
      .def_readwrite("may_run_twice", &HistoryRule::may_run_twice)
      .def("to_forward",
           [](const HistoryRule& rule, TokenTree& tree, const Nodes& wanted) {
             return cpu::history_to_forward(tree, wanted, rule);
           })
      .def("plan",
           [](const HistoryRule& rule, TokenTree& tree, const Nodes& batch) {
             for (const int64_t node : batch) tree.at(node);
             return cpu::plan_history(tree, batch, rule);
           })
      .def("compact", [](const HistoryRule& rule, TokenTree& tree) {
        return cpu::compact_history(tree, rule);
      });
  py::class_<History>(m, "History").def_readonly("slots", &History::slots);
}

template <class T>
auto copy_of(std::vector<T> cpu::TilePlan::* member) {
  return [member](const cpu::TilePlan& plan) {
    return py::array_t<T>((plan.*member).size(), (plan.*member).data());
  };
}

}  // namespace

void bind_tree(py::module_& m) {
  bind_token_tree(m);
  bind_drafter(m);
  bind_history(m);
  py::class_<cpu::TilePlan>(m, "TilePlan")
      .def(py::init(&plan_tiles), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
           py::arg("reach") = cpu::Nodes())
      .def_property_readonly("offsets", copy_of(&cpu::TilePlan::offsets))
      .def_property_readonly("keys", copy_of(&cpu::TilePlan::keys))
      .def_property_readonly("seen_by", copy_of(&cpu::TilePlan::seen_by));
  m.def("gpu_plan", &gpu_plan, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
        py::arg(), py::arg("full_reach") = cpu::Nodes(), py::arg("windowed_reach") = cpu::Nodes());
}

}  // namespace pyuqfast

#include "cpu/drafter.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <utility>

namespace pyuqfast::cpu {
namespace {

// A run's counts are mixed with the guess from the next shorter run, which weighs as much as
// `prior` occurrences. So a match of one token says little, and a match of eight says much.
struct Run {
  int length;
  float prior;
};
constexpr Run kRuns[] = {{1, 4.0f}, {2, 2.0f}, {3, 2.0f}, {4, 2.0f}, {6, 2.0f}, {8, 2.0f}};

// The hit rate is a moving average over tokens. Reasoning has about 0.5, and random text 0.
constexpr float kFirstHitRate = 0.5f, kLeastHitRate = 0.1f, kHitRateStep = 1.0f / 32;

// Calls `visit(hash, prior)` for each run that ends at the last token, shortest first, for as long
// as it returns true. Two runs with one hash would only make a guess worse.
template <class Recent, class Visit>
void for_each_run(const Recent& recent, Visit visit) {
  uint64_t hash = 0;
  int length = 0;
  for (const Run run : kRuns) {
    for (; length < run.length; ++length) {
      hash = (hash + static_cast<uint32_t>(recent[length]) + 1) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 32;
    }
    if (!visit(hash, run.prior)) return;
  }
}

}  // namespace

Drafter::Drafter(const Nodes& prompt, int64_t paths, const Nodes& stop)
    : followers_(1024), stop_(stop.begin(), stop.end()), hit_rate_(kFirstHitRate) {
  Recent recent;
  recent.fill(-1);
  for (const int64_t token : prompt) {
    count(recent, static_cast<int32_t>(token));
    recent = after(recent, token);
  }
  recent_.assign(paths, recent);
}

Drafter::Recent Drafter::after(Recent recent, int64_t token) {
  std::copy_backward(recent.begin(), recent.end() - 1, recent.end());
  recent[0] = static_cast<int32_t>(token);
  return recent;
}

size_t Drafter::slot_of(uint64_t run) const {
  const size_t mask = followers_.size() - 1;
  size_t slot = run & mask;
  while (followers_[slot].total && followers_[slot].run != run) slot = (slot + 1) & mask;
  return slot;
}

void Drafter::grow() {
  const auto old = std::exchange(followers_, std::vector<Followers>(2 * followers_.size()));
  for (const Followers& one : old)
    if (one.total) followers_[slot_of(one.run)] = one;
}

void Drafter::count(const Recent& recent, int32_t token) {
  if (2 * runs_ > followers_.size()) grow();
  for_each_run(recent, [&](uint64_t hash, float) {
    auto& [run, tokens, counts, total] = followers_[slot_of(hash)];
    run = hash;
    runs_ += total == 0;
    auto place = std::find(tokens.begin(), tokens.end(), token) - tokens.begin();
    if (place == kFollowers) {
      place = std::min_element(counts.begin(), counts.end()) - counts.begin();
      tokens[place] = token;
      counts[place] = 0;
    }
    ++counts[place];
    ++total;
    return true;
  });
}

void Drafter::guess(const Recent& recent, std::vector<Guess>& guesses) const {
  guesses.clear();
  for_each_run(recent, [&](uint64_t hash, float prior) {
    const auto& [run, tokens, counts, total] = followers_[slot_of(hash)];
    if (total == 0) return false;
    for (Guess& one : guesses) one.probability *= prior / (total + prior);
    for (int i = 0; i < kFollowers; ++i) {
      if (counts[i] == 0) continue;
      const int32_t token = tokens[i];
      auto one =
          std::find_if(guesses.begin(), guesses.end(), [&](Guess g) { return g.token == token; });
      if (one == guesses.end()) one = guesses.insert(one, {token, 0});
      one->probability += counts[i] / (total + prior);
    }
    return true;
  });
}

void Drafter::extend(int64_t path, const Nodes& tokens) {
  std::vector<Guess> guesses;
  for (const int64_t token : tokens) {
    guess(recent_[path], guesses);
    const auto best = std::max_element(guesses.begin(), guesses.end(), [](Guess a, Guess b) {
      return a.probability < b.probability;
    });
    hit_rate_ += kHitRateStep * ((best != guesses.end() && best->token == token) - hit_rate_);
    count(recent_[path], static_cast<int32_t>(token));
    recent_[path] = after(recent_[path], token);
  }
}

bool Drafter::is_hitting() const { return hit_rate_ >= kLeastHitRate; }

std::vector<Drafter::Row> Drafter::draft(const Nodes& paths, const Nodes& depths, int64_t count,
                                         float least) const {
  struct Candidate {
    float probability;
    int32_t token;
    int64_t parent;
    bool operator<(const Candidate& other) const { return probability < other.probability; }
  };
  std::priority_queue<Candidate> candidates;
  std::vector<Row> rows;
  std::vector<Recent> recents;
  std::vector<Guess> guesses;
  const auto add = [&](Row row, Recent recent, float probability) {
    if (row.depth < depths[row.path]) {
      guess(recent, guesses);
      for (const auto [token, share] : guesses) {
        if (probability * share < least || stop_.count(token)) continue;
        candidates.push({probability * share, token, static_cast<int64_t>(rows.size())});
      }
    }
    rows.push_back(row);
    recents.push_back(recent);
  };
  for (size_t i = 0; i < paths.size(); ++i)
    add({static_cast<int64_t>(i), -1, -1, 0}, recent_[paths[i]], 1);
  for (; count > 0 && !candidates.empty(); --count) {
    const auto [probability, token, parent] = candidates.top();
    candidates.pop();
    const Row row = {rows[parent].path, parent, token, rows[parent].depth + 1};
    add(row, after(recents[parent], token), probability);
  }

  // A path's rows go together, so that a tile of attention holds the keys of few paths.
  std::vector<int64_t> order(rows.size()), place(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](auto a, auto b) { return rows[a].path < rows[b].path; });
  std::vector<Row> sorted;
  for (const int64_t old : order) {
    place[old] = static_cast<int64_t>(sorted.size());
    sorted.push_back(rows[old]);
    if (rows[old].parent >= 0) sorted.back().parent = place[rows[old].parent];
  }
  return sorted;
}

}  // namespace pyuqfast::cpu

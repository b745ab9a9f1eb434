// Guesses how the paths of one prompt go on, from that prompt and those paths alone.
//
// It counts which tokens have followed each short run of tokens. Adding a token and making a guess
// each take a fixed number of look-ups, so its time and memory are linear in the tokens.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_set>
#include <vector>

#include "cpu/token_tree.h"

namespace pyuqfast::cpu {

class Drafter {
 public:
  // A place at which to draw: a path's tip, or a drafted token after it.
  struct Row {
    int64_t path;    // its place among those that were asked for
    int64_t parent;  // a row, or -1 for a tip
    int64_t token, depth;
  };

  // `stop` tokens end a path, so they are never drafted.
  Drafter(const Nodes& prompt, int64_t paths, const Nodes& stop);

  int64_t paths() const { return static_cast<int64_t>(recent_.size()); }
  void extend(int64_t path, const Nodes& tokens);

  // Whether its best guess has lately been right often enough to spend rows on. It goes on guessing
  // at every token that it is given, so it can recover.
  bool is_hitting() const;

  // Each path's tip, followed by its drafts with parents first. There are at most `count` drafts in
  // all, the likeliest of all the paths', and none is deeper than its path's `depths`, or less
  // likely than `least`.
  std::vector<Row> draft(const Nodes& paths, const Nodes& depths, int64_t count, float least) const;

 private:
  static constexpr int kLongestRun = 8, kFollowers = 4;
  using Recent = std::array<int32_t, kLongestRun>;  // the last token first; -1 before the start

  struct Followers {
    uint64_t run;                                    // its hash
    std::array<int32_t, kFollowers> tokens, counts;  // a rare one gives way to a new one
    int32_t total;                                   // 0 in a free slot
  };

  struct Guess {
    int32_t token;
    float probability;
  };

  static Recent after(Recent recent, int64_t token);
  size_t slot_of(uint64_t run) const;  // its own, or the free one that it would take
  void grow();
  void count(const Recent& recent, int32_t token);
  void guess(const Recent& recent, std::vector<Guess>& guesses) const;

  // A hash table with open addressing, since a step's pass leaves none of it in the cache.
  std::vector<Followers> followers_;
  size_t runs_ = 0;
  std::unordered_set<int64_t> stop_;
  std::vector<Recent> recent_;  // of each path
  float hit_rate_;
};

}  // namespace pyuqfast::cpu

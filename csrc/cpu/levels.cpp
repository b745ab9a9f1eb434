#include "cpu/levels.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <set>
#include <vector>

#include "cpu/matrix.h"
#include "cpu/threads.h"

namespace pyuqfast::cpu {
namespace {

constexpr int kRun = 16;
constexpr int64_t kBlocksOfATask = 1 << 10;
constexpr float kTolerance = 1e-4f;  // of a level, for the rounding of the values

class Levels {
 public:
  explicit Levels(const int8_t* levels) {
    places_.fill(kAbsent);
    std::set<int, std::greater<int>> sizes;
    for (uint8_t place = 0; place < 16; ++place) {
      places_[levels[place] + 128] = place;
      if (levels[place] != 0) sizes.insert(std::abs(levels[place]));
    }
    sizes_.assign(sizes.begin(), sizes.end());
  }

  // Tries each level as that of the run's largest value.
  bool fit(const float* run, float& scale, uint8_t* places) const {
    float largest = 0;
    for (int i = 0; i < kRun; ++i) {
      if (!std::isfinite(run[i])) return false;
      largest = std::max(largest, std::fabs(run[i]));
    }
    scale = 0;
    std::fill_n(places, kRun, 0);
    if (largest == 0) return true;
    for (const int size : sizes_) {
      scale = largest / size;
      if (fits(run, size / static_cast<double>(largest), places)) return true;
    }
    return false;
  }

 private:
  static constexpr uint8_t kAbsent = 255;

  bool fits(const float* run, double inverse, uint8_t* places) const {
    for (int i = 0; i < kRun; ++i) {
      const double shifted = run[i] * inverse + 128;
      const int nearest = std::min(static_cast<int>(shifted + 0.5), 255);
      places[i] = places_[nearest];
      if (places[i] == kAbsent || std::fabs(shifted - nearest) > kTolerance) return false;
    }
    return true;
  }

  std::array<uint8_t, 256> places_;
  std::vector<int> sizes_;
};

}  // namespace

bool pack_levels(const float* values, int64_t blocks, const int8_t* levels, uint8_t* packed) {
  const Levels table(levels);
  std::atomic<bool> all_fit = true;
  parallel_for(ceil_div(blocks, kBlocksOfATask), [&](int64_t task) {
    const int64_t end = std::min((task + 1) * kBlocksOfATask, blocks);
    for (int64_t block = task * kBlocksOfATask; block < end; ++block) {
      float scales[2] = {};
      uint8_t places[2][kRun] = {};
      for (int half = 0; half < 2; ++half) {
        const float* run = values + (2 * block + half) * kRun;
        if (!table.fit(run, scales[half], places[half])) all_fit = false;
      }
      uint8_t* to = packed + block * shape_of(Format::kLevels).bytes;
      std::memcpy(to, scales, sizeof scales);
      for (int i = 0; i < kRun; ++i) to[sizeof scales + i] = places[0][i] | places[1][i] << 4;
    }
  });
  return all_fit;
}

}  // namespace pyuqfast::cpu

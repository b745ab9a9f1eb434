// The description of a draw, for host and device.
#pragma once

#include "core/types.h"

namespace pyuqfast {

// tokens[i] is drawn from row rows[i] at quantile uniforms[i]; -1 if the row is undefined.
//
// Kept are the `top_k` most likely tokens, and of those the fewest that hold `top_p` of their
// probability. Tokens that tie are kept or dropped together. The cumulative distribution of the
// kept tokens runs in the order of their ids.
struct DrawCall {
  Logits logits;
  double temperature;  // 0 takes the first of the most likely tokens
  double top_p;
  int64_t top_k;  // 0 for all
  int64_t count;
  const int64_t* rows;
  const double* uniforms;
  int64_t* tokens;
};

}  // namespace pyuqfast

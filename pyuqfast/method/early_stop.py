"""Says when more paths would hardly change the vote."""

import math
from collections.abc import Sequence

from pyuqfast.method.vote import tally, weighed

ROUND = 4  # the paths that are sampled between two looks at the vote
WEIGHTED_ROUND = 2  # after the first round, since weights can settle a vote on fewer paths
_SETTLED = 0.8  # docs/quality.md has what it saves and costs
_WEIGHTED_LEAD = 5 / 3


def is_settled(votes: list[str | None], most_paths: int) -> bool:
    """Whether the paths still to come cannot change the winner, or probably would not.

    The second test is that of Aggarwal et al. 2023: under a uniform prior, the posterior
    probability that the leader is more likely than the runner-up.
    """
    first, second, *_ = [*tally(votes).counts.values(), 0, 0]
    left = most_paths - len(votes)
    if left == 0 or first - second > left:
        return True
    draws = first + second + 1
    runner_up_leads = sum(math.comb(draws, k) for k in range(second + 1)) / 2**draws
    return runner_up_leads <= 1 - _SETTLED


def is_settled_by_weight(
    votes: Sequence[str | None], weights: Sequence[float], most_paths: int
) -> bool:
    """Whether the leader's weight is well above the runner-up's."""
    totals = sorted(weighed(votes, weights).values(), reverse=True)
    first, second, *_ = [*totals, 0, 0]
    return len(votes) == most_paths or first > _WEIGHTED_LEAD * second

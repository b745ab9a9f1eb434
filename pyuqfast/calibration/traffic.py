"""What a policy knows of the traffic that it was fitted on, and whether new traffic differs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from pyuqfast import registry
from pyuqfast.estimate import Estimate, parts_of

FALSE_ALARMS = 0.05  # for all the tests together
_OF_THE_DISTANCES = 0.7  # that test's part of them, since it is the most sensitive
_PERMUTATIONS = 2000
_MOST_DISTANCES = 4096


class Sign(NamedTuple):
    """Something that is so for some records, and that shows with no gold."""

    key: str  # the same, whatever name a question is asked under
    name: str


ABSTAINS = Sign("abstains", "abstains")
UNFAMILIAR = Sign("unfamiliar", "unfamiliar")
_NO_ANSWER = Sign("no_answer", "no answer")
_ABSTAINS_ON_A_PART = Sign("abstains_on_a_part", "abstains on some part")
_OF_RECORDS = ABSTAINS, UNFAMILIAR, _NO_ANSWER, _ABSTAINS_ON_A_PART


def signs_of(estimate: Estimate) -> dict[Sign, bool]:
    """Say which signs an estimate shows that a policy has judged."""
    if estimate.status != "ok":
        return {_NO_ANSWER: True} if estimate.status == "no_answer" else {}
    signs = {ABSTAINS: bool(estimate.abstain), _NO_ANSWER: False}
    if estimate.unfamiliar is not None:
        signs[UNFAMILIAR] = estimate.unfamiliar
    parts = parts_of(estimate)
    if len(parts) > 1:
        signs[_ABSTAINS_ON_A_PART] = any(part.abstain for part in parts.values())
    of_its_kind = registry.kind_of(estimate).parts.signs(estimate)
    return signs | {Sign(*sign): is_so for sign, is_so in of_its_kind.items()}


class Share(NamedTuple):
    name: str
    shown: int  # by so many records
    among: int

    @property
    def value(self) -> float:
        return self.shown / self.among


@dataclass(frozen=True)
class Traffic:
    shares: dict[str, Share]  # by their signs' keys

    @classmethod
    def of(cls, judged: Iterable[Estimate]) -> Self:
        """Count estimates that a policy has judged. Replies to one context count once."""
        shown = Counter[str]()
        among = Counter[str]()
        names = {}
        contexts = set[str]()
        for estimate in judged:
            if estimate.context_digest in contexts:
                continue
            contexts.update(filter(None, [estimate.context_digest]))
            for sign, is_so in signs_of(estimate).items():
                names[sign.key] = sign.name
                shown[sign.key] += is_so
                among[sign.key] += 1
        return cls({key: Share(name, shown[key], among[key]) for key, name in names.items()})


def drift(
    fitted: Traffic | None, now: Traffic, usual_distances: list[float], distances: list[float]
) -> dict[str, Any]:
    """Compare the two, and return the figures as JSON. Every test is exact.

    Three families of tests share the false alarms: the distances, the signs of whole records, and
    those of parts. Each p-value is multiplied so that it can be compared with `FALSE_ALARMS`.
    """
    signs = []
    left = 1.0
    if usual_distances and distances:
        cut = np.quantile(usual_distances, 0.8)
        before, after = (float(np.mean(np.array(x) > cut)) for x in (usual_distances, distances))
        p_value = _p_value_of_distances(usual_distances, distances) / _OF_THE_DISTANCES
        signs.append(_figures("far from the graded inputs", before, after, p_value))
        left -= _OF_THE_DISTANCES

    of_records = {sign.key for sign in _OF_RECORDS} & now.shares.keys()
    of_parts = now.shares.keys() - of_records
    for key in sorted(now.shares, key=lambda key: key in of_parts):
        share = now.shares[key]
        if not (fitted and (known := fitted.shares.get(key))):
            signs.append(_figures(share.name, None, share.value, None))
            continue
        # Fewer abstentions are no cause for alarm.
        p_value = _p_value(known, share, is_two_sided=key in of_parts)
        tests = len(of_parts if key in of_parts else of_records) * (2 if of_parts else 1)
        signs.append(_figures(share.name, known.value, share.value, p_value * tests / left))

    can_tell = any(sign["p_value"] is not None for sign in signs)
    return {
        "drifted": any(sign["has_changed"] for sign in signs) if can_tell else None,
        "n": max((share.among for share in now.shares.values()), default=0),
        "signs": signs,
    }


def _figures(
    name: str, before: float | None, after: float, p_value: float | None
) -> dict[str, Any]:
    return {
        "name": name,
        "fitted": before,
        "now": after,
        "p_value": None if p_value is None else min(p_value, 1.0),
        "has_changed": p_value is not None and p_value <= FALSE_ALARMS,
    }


def _p_value_of_distances(before: list[float], after: list[float]) -> float:
    """Savage's rank test weighs the farthest inputs most, which is where new ones lie."""
    from scipy.stats import rankdata

    rng = np.random.default_rng(0)
    both = np.append(rng.permutation(after)[:_MOST_DISTANCES], before)
    scores = -np.log1p(-rankdata(both) / (len(both) + 1))
    count = len(both) - len(before)
    by_chance = np.array([rng.permutation(scores)[:count].sum() for _ in range(_PERMUTATIONS)])
    return float(1 + (by_chance >= scores[:count].sum() - 1e-9).sum()) / (1 + _PERMUTATIONS)


def _p_value(before: Share, after: Share, *, is_two_sided: bool) -> float:
    """This is Fisher's test."""
    from scipy.stats import hypergeom

    draw = before.among + after.among, before.shown + after.shown, after.among
    has_risen = float(hypergeom.sf(after.shown - 1, *draw))
    has_fallen = float(hypergeom.cdf(after.shown, *draw))
    return 2 * min(has_risen, has_fallen) if is_two_sided else has_risen

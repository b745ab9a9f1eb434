"""From paths with JSON values to an estimate of one object, and of each of its fields."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pyuqfast.engine.requests import Job
from pyuqfast.estimate import Estimate, Field, Path
from pyuqfast.kinds.fields.leaves import Leaf
from pyuqfast.kinds.fields.schema import Schema
from pyuqfast.kinds.fields.splitting import Splitter, tree_in, values_of, whole_text
from pyuqfast.method.batched_jobs import together
from pyuqfast.method.conclude import no_answer
from pyuqfast.method.groups import Group
from pyuqfast.method.paths import Reasoning
from pyuqfast.method.steps import Method
from pyuqfast.parsing.json_tree import Node, dumps

_NUMBERS = "mean", "std", "nll", "mean_bounds", "vote_share", "measures"


def estimate_fields(
    method: Method,
    whole: Group,
    schema: Schema,
    measures: Sequence[str],
    checked: Sequence[Reasoning] = (),
) -> Job[Estimate]:
    """Estimate the object that the paths agree on most, or that of a reply which is `checked`."""
    splitter = Splitter(whole, schema)
    objects = values_of(checked) if checked else splitter.best()
    if not objects:
        paths = _listed(whole, splitter, None, [Path()] * len(whole.paths))
        if not checked:
            return no_answer(paths)
        error = f"The reply cannot be checked. {checked[0].error}"
        return Estimate(status="no_answer", error=error, paths=paths)

    # All the fields of all the objects share their forward passes.
    split = [splitter.parts(one) for one in objects]
    jobs = [method.estimate(part, measures) for parts in split for _, part in parts.values()]
    results = iter((yield from together(jobs)))
    estimates = [{name: next(results) for name in parts} for parts in split]

    # Of objects that tie, the one that the model finds likeliest wins.
    total_nlls = [math.fsum(one.nll or 0 for one in by_name.values()) for by_name in estimates]
    best = total_nlls.index(min(total_nlls))
    winner = objects[best]
    by_name = estimates[best]
    fields = {name: _field(leaf, by_name[name]) for name, (leaf, _) in split[best].items()}
    weakest = max(fields, key=lambda x: (fields[x].nll or 0, -(fields[x].vote_share or 0), x))
    root = splitter.root(winner.tree)
    return Estimate(
        answer=dumps(root.value),
        spelling=whole_text(winner.path)[root.start : root.end],
        tied=len(objects) > 1,
        seen_by_probe=by_name[weakest].seen_by_probe,
        parsed=schema.instance(root.value),
        fields=fields,
        paths=_listed(whole, splitter, winner.tree, by_name[weakest].paths),
        **{name: getattr(fields[weakest], name) for name in _NUMBERS},
    )


def _field(leaf: Leaf, estimate: Estimate) -> Field:
    return Field(
        value=leaf.own.value if leaf.own else None,
        missing=not leaf.own,
        candidates=estimate.candidates,
        **{name: getattr(estimate, name) for name in _NUMBERS},
    )


def _listed(
    whole: Group, splitter: Splitter, winner: Node | None, numbers: Sequence[Path]
) -> tuple[Path, ...]:
    """List the whole paths, with the `numbers` of the weakest field."""
    paths = []
    for path, own in zip(whole.paths, numbers, strict=True):
        tree = tree_in(path)
        if tree and winner and tree.key == winner.key:  # so that equal values are spelled alike
            tree = winner
        listed = replace(
            own,
            text=whole_text(path),
            answer=dumps(splitter.root(tree).value) if tree else None,
            status="ok" if tree else "no_answer",
            finish_reason="length" if path.is_cut_off else "stop",
            error=str(path.error) if path.error and not tree else None,
        )
        paths.append(listed)
    return tuple(paths)

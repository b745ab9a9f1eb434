"""Importing this registers the model ``pyuqfast`` with lm-evaluation-harness.

Run as a module, it is the harness's own command line with that model added.
"""

from collections import defaultdict
from typing import Any

from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from tqdm import tqdm

from pyuqfast.engine.local.executor import LocalExecutor
from pyuqfast.engine.requests import Job, TokenStatsRequest

__all__ = ["PyuqfastLM"]

_Request = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model("pyuqfast")
class PyuqfastLM(HFLM):  # type: ignore[misc]
    """`HFLM`, with log-likelihoods from one copy of every shared prefix.

    Generation is still `HFLM`'s. Batches are sized in tokens, so `batch_size` governs that alone.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.mixed_precision_dtype is not None:
            raise ValueError("pyuqfast does not autocast: give dtype, not mixed_precision_dtype.")
        self._executor = LocalExecutor(self.model)

    def _loglikelihood_tokens(
        self, requests: list[_Request], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, (_, context, continuation) in enumerate(requests):
            if not context or not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"Request {index} needs a context, and then 1 to {self.max_length:,} tokens."
                )
            # Cut from the left, as the stock backend does. The last token is never forwarded.
            groups[tuple(context[-(self.max_length + 1 - len(continuation)) :])].append(index)
        results = [(0.0, False)] * len(requests)

        def job(context: tuple[int, ...]) -> Job[int]:
            members = groups[context]
            check = self._executor.model.token_ids
            paths = [check("A continuation", requests[index][2]) for index in members]
            replies = yield TokenStatsRequest(check("A context", context), [()] * len(paths), paths)
            for index, path, stats in zip(members, paths, replies, strict=True):
                is_greedy = [reading.likeliest for reading in stats] == path
                results[index] = sum(reading.logprob for reading in stats), is_greedy
                if (texts := requests[index][0]) is not None:
                    self.cache_hook.add_partial("loglikelihood", texts, results[index])
            return len(members)

        # Sorted, contexts with a common start are neighbours, and it is forwarded once.
        quiet = disable_tqdm or self.rank != 0
        with tqdm(total=len(requests), disable=quiet, desc="Running loglikelihood requests") as bar:
            for count in self._executor.run(map(job, sorted(groups))):
                bar.update(count)
        return results


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()

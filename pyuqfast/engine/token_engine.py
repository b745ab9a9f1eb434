"""Token ids in, log-probabilities and paths out."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyuqfast import _checks
from pyuqfast.engine.local.executor import LocalExecutor
from pyuqfast.engine.requests import (
    Job,
    PathStart,
    Query,
    SampleRequest,
    ScoreRequest,
    Tokens,
    Work,
)
from pyuqfast.options import Batching, Draws, takes


class Engine:
    """Scores and samples token ids under a decoder-only transformers model.

    The model is left as it was found, and always runs as in evaluation mode.
    """

    @takes(Batching)
    def __init__(self, model: nn.Module, **options: Any) -> None:
        """Wrap a transformers model, which may be inside PEFT or torch.compile."""
        self._executor = LocalExecutor(model, Batching.of(**options))
        self._model = self._executor.model

    @property
    def backend(self) -> str:
        """``"shared"``, ``"cached"`` or ``"plain"``."""
        return self._executor.backend

    def release_memory(self) -> None:
        """Give back the GPU memory of earlier calls, which is otherwise kept for a minute."""
        self._executor.release_memory()

    def score(self, prefix: Tokens, paths: Sequence[Tokens], answers: Sequence[Tokens]) -> Tensor:
        """Return ``log p(answers[k] | prefix, paths[i])``: float32 [M, K], on the CPU.

        Exactly the tokens given are scored. Paths are ragged and may be empty.
        """
        return self._tables([self._score_request(prefix, paths, answers)])[0]

    def score_many(
        self, requests: Iterable[tuple[Tokens, Sequence[Tokens], Sequence[Tokens]]]
    ) -> list[Tensor]:
        """`score` for each ``(prefix, paths, answers)``, in shared forward passes."""
        checked = []
        for index, request in enumerate(requests):
            try:
                prefix, paths, answers = request
                checked.append(self._score_request(prefix, paths, answers))
            except (TypeError, ValueError) as error:
                raise type(error)(f"request {index}: {error}") from None
        return self._tables(checked)

    @takes(Draws)
    def sample(
        self,
        prefix: Tokens,
        *,
        max_new_tokens: int = 256,
        stop_token_ids: Iterable[int] | None = None,
        **options: Any,
    ) -> list[list[int]]:
        """Return `n_paths` continuations of `prefix`, each with the stop token that ended it.

        `stop_token_ids` of None stops at the model's EOS, and ``()`` never stops early. A
        `temperature` of 0 takes the most likely token.
        """
        sampling = Draws.of(max_new_tokens=max_new_tokens, **options)
        prefix = self._prefix(prefix)
        _checks.fits(
            "The prefix with max_new_tokens", len(prefix) + max_new_tokens, self._model.context
        )
        stop = self._model.eos_ids
        if stop_token_ids is not None:
            stop = frozenset(self._model.token_ids("stop_token_ids", stop_token_ids))
        starts = [PathStart(seed) for seed in sampling.path_seeds(prefix)]
        request = SampleRequest(prefix, starts, sampling.max_new_tokens, sampling, stop)
        (paths,) = self._executor.run([_job(request)])
        return paths

    def _tables(self, requests: list[ScoreRequest]) -> list[Tensor]:
        replies = self._executor.run(map(_job, requests))
        return [torch.tensor(reply, dtype=torch.float32, device="cpu") for reply in replies]

    def _score_request(
        self, prefix: Tokens, paths: Sequence[Tokens], answers: Sequence[Tokens]
    ) -> ScoreRequest:
        prefix = self._prefix(prefix)
        paths = self._token_lists("paths", paths)
        answers = self._token_lists("answers", answers)
        if not all(answers):
            raise ValueError("An answer is empty: give each at least one token.")
        longest = len(prefix) + max(map(len, paths)) + max(map(len, answers))
        _checks.fits("The prefix with a path and an answer", longest, self._model.context)
        return ScoreRequest(prefix, paths, [[Query(answer) for answer in answers]] * len(paths))

    def _prefix(self, prefix: Tokens) -> list[int]:
        tokens = self._model.token_ids("prefix", prefix)
        if not tokens:
            raise ValueError("The prefix is empty: give at least one token, such as BOS.")
        return tokens

    def _token_lists(self, name: str, lists: Any) -> list[list[int]]:
        if not isinstance(lists, Iterable):
            raise TypeError(f"{name} must be a list of lists of token ids.")
        checked = [self._model.token_ids(f"{name}[{i}]", tokens) for i, tokens in enumerate(lists)]
        if not checked:
            raise ValueError(f"There are no {name}: give at least one.")
        return checked


def _job(request: Work) -> Job[Any]:
    return (yield request)

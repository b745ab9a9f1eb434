"""A natural language inference model, as a judge of whether one text implies another."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from pyuqfast.errors import InputError

MAX_TEXTS = 128  # every ordered pair is a forward pass
_BATCH, _LEAST_FILLED = 16, 0.75
_NEVER = -10.0  # the log-probability of a label that the model lacks
_QUESTION_CHARACTERS = 400  # of a longer prompt, the end holds the question


class Nli:
    """A model with two labels and no `entailment`, as MiniCheck is, has support as its second."""

    def __init__(self, name: str, device: Any = None, dtype: torch.dtype = torch.float32) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model: Any = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=dtype, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Could not load the NLI model {name!r}: check its name.") from error
        labels = {label.casefold(): index for index, label in model.config.id2label.items()}
        is_checker = {x.removeprefix("label_") for x in labels} in (
            {"0", "1"},
            {"unsupported", "supported"},
        )
        is_trained = "Classification" in str(model.config.architectures)
        if "entailment" not in labels and not (is_checker and is_trained):
            raise InputError(f"{name} is not an NLI model: none of its labels is 'entailment'.")
        self.model = model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._entailment = labels.get("entailment", labels.get("supported", 1))
        self._contradiction = labels.get("contradiction")
        positions = getattr(model.config, "max_position_embeddings", None) or 512
        self._longest = min(positions, self._tokenizer.model_max_length)

    def before_a_batch(self, length: int) -> None:
        """For a subclass that can save work on short texts."""

    @torch.inference_mode()
    def logprobs(
        self, pairs: Sequence[tuple[str, str]], truncation: Any = False
    ) -> list[tuple[float, float]]:
        """Of entailment and of contradiction, for each premise and hypothesis."""
        # Marks such as "</s>" in a text stay text. The tokenizer is not told to pad, which would
        # change its state under another thread.
        options = {"truncation": truncation, "max_length": self._longest} if truncation else {}
        tokens = self._tokenizer(
            *map(list, zip(*pairs, strict=True)),
            split_special_tokens=True,
            verbose=False,
            **options,
        )
        lengths = [*map(len, tokens["input_ids"])]
        if max(lengths) > self._longest:
            raise InputError(
                f"Two texts have {max(lengths):,} tokens and the NLI model's context is "
                f"{self._longest:,}: shorten them or choose another similarity."
            )
        found, left = {}, sorted(range(len(pairs)), key=lambda i: -lengths[i])
        while (
            left
        ):  # a batch is padded to its first pair, so it takes only those that are near that
            rows = [i for i in left[:_BATCH] if lengths[i] >= _LEAST_FILLED * lengths[left[0]]]
            left, some = (
                left[len(rows) :],
                {name: [x[i] for i in rows] for name, x in tokens.items()},
            )
            batch = self._tokenizer.pad(some, return_tensors="pt").to(self.model.device)
            self.before_a_batch(lengths[rows[0]])
            for i, row in zip(
                rows, self.model(**batch).logits.float().log_softmax(-1).tolist(), strict=True
            ):
                found[i] = (
                    row[self._entailment],
                    _NEVER if self._contradiction is None else row[self._contradiction],
                )
        return [found[i] for i in range(len(pairs))]

    def entailment(self, texts: Sequence[str], question: str) -> NDArray[np.float64]:
        """[N, N]: the probability that text i implies text j."""
        if len(texts) > MAX_TEXTS:
            raise InputError(
                f"There are {len(texts):,} distinct texts; NLI takes {MAX_TEXTS}.", "paths"
            )
        replies = [f"{question[-_QUESTION_CHARACTERS:]} {text}".strip() for text in texts]
        pairs = list(itertools.permutations(range(len(texts)), 2))
        result = np.eye(len(texts))
        if pairs:
            logprobs = self.logprobs([(replies[i], replies[j]) for i, j in pairs])
            result[(*zip(*pairs, strict=True),)] = np.exp(logprobs)[:, 0]
        return result


load = functools.lru_cache(maxsize=2)(Nli)

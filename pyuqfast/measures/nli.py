"""A natural language inference model, as a judge of whether one text implies another."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from pyuqfast.errors import InputError

MAX_TEXTS = 128  # every ordered pair is a forward pass
_BATCH = 16
_LEAST_FILLED = 0.75
_MOST_MARKS = 8  # tokens that a tokenizer adds to a pair of texts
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
        # RoBERTa's positions begin after its padding token's id.
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        usable = positions if padding is None else positions - padding - 1
        self._longest = min(usable, self._tokenizer.model_max_length)

    def before_a_batch(self, length: int) -> None:
        """Let a subclass save work on a batch of short texts."""

    def _tokens(self, *texts: Sequence[str]) -> Any:
        """Marks such as "</s>" in a text stay text.

        The tokenizer is not told to pad, which would change its state under another thread.
        """
        return self._tokenizer(*map(list, texts), split_special_tokens=True, verbose=False)

    def fits(self, premise: str, hypothesis: str) -> bool:
        if len(premise.encode()) + len(hypothesis.encode()) + _MOST_MARKS <= self._longest:
            return True  # a token has at least one byte
        return len(self._tokens([premise], [hypothesis])["input_ids"][0]) <= self._longest

    def _batches(self, tokens: Any) -> Iterator[tuple[list[int], Any]]:
        """A batch is padded to its first row, so it takes only rows that are nearly as long."""
        lengths = [len(row) for row in tokens["input_ids"]]
        if max(lengths) > self._longest:
            raise InputError(
                f"A text has {max(lengths):,} tokens and the NLI model's context is "
                f"{self._longest:,}: shorten it or choose another model."
            )
        left = sorted(range(len(lengths)), key=lambda i: -lengths[i])
        while left:
            rows = [i for i in left[:_BATCH] if lengths[i] >= _LEAST_FILLED * lengths[left[0]]]
            left = left[len(rows) :]
            some = {name: [column[i] for i in rows] for name, column in tokens.items()}
            self.before_a_batch(lengths[rows[0]])
            yield rows, self._tokenizer.pad(some, return_tensors="pt").to(self.model.device)

    @torch.inference_mode()
    def logprobs(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float | None]]:
        """Give each premise and hypothesis the log-probabilities of entailment and contradiction.

        The second is None if the model has no such label.
        """
        found = {}
        for rows, batch in self._batches(self._tokens(*zip(*pairs, strict=True))):
            logprobs = self.model(**batch).logits.float().log_softmax(-1).tolist()
            for i, row in zip(rows, logprobs, strict=True):
                contradiction = None if self._contradiction is None else row[self._contradiction]
                found[i] = row[self._entailment], contradiction
        return [found[i] for i in range(len(pairs))]

    @torch.inference_mode()
    def embeddings(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Average each text's hidden rows in the middle layer: [texts, hidden size]."""
        found: dict[int, NDArray[np.float32]] = {}
        for rows, batch in self._batches(self._tokens(texts)):
            output = self.model(**batch, output_hidden_states=True)
            layers = output.get("hidden_states") or output["encoder_hidden_states"]
            mask = batch["attention_mask"][..., None]
            means = (layers[len(layers) // 2].float() * mask).sum(1) / mask.sum(1)
            found.update(zip(rows, means.cpu().numpy(), strict=True))
        return np.array([found[i] for i in range(len(texts))])

    def entailment(self, texts: Sequence[str], question: str) -> NDArray[np.float64]:
        """Return [N, N] probabilities that text i implies text j."""
        if len(texts) > MAX_TEXTS:
            raise InputError(
                f"There are {len(texts):,} distinct texts; NLI takes {MAX_TEXTS}.", "paths"
            )
        replies = [f"{question[-_QUESTION_CHARACTERS:]} {text}".strip() for text in texts]
        pairs = list(itertools.permutations(range(len(texts)), 2))
        result = np.eye(len(texts))
        if pairs:
            logprobs = self.logprobs([(replies[i], replies[j]) for i, j in pairs])
            result[(*zip(*pairs, strict=True),)] = np.exp([row[0] for row in logprobs])
        return result


load = functools.lru_cache(maxsize=2)(Nli)

"""A sentence-embedding model."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer
from transformers.utils.hub import cached_file

from pyuqfast._digests import text_digest
from pyuqfast.engine.device import device_of
from pyuqfast.engine.models import linear
from pyuqfast.errors import InputError, first_sentence

Array = NDArray[np.float64]

_MOST_TOKENS = 256  # in one piece of a text. Such models are trained on no longer ones.
_BATCH_TOKENS = 4096
_SAMPLED = 64  # numbers of each tensor, by which the model is known


class EmbedderModel:
    """A text that is too long is embedded in pieces, and gets their mean."""

    def __init__(self, name: str, device: torch.device) -> None:
        try:
            model: Any = AutoModel.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False
            )
            tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = first_sentence(error)
            raise InputError(
                f"Could not load the embedder {name!r}. {cause}.", "embedder"
            ) from None
        if model.config.is_encoder_decoder or not tokenizer.is_fast:
            raise InputError(f"{name} is not a sentence-embedding model.", "embedder")

        # A pooler may have been filled at random, and is not used.
        tensors = (x for own, x in model.named_parameters() if "pooler" not in own)
        self.digest = text_digest(str([x.flatten()[:_SAMPLED].tolist() for x in tensors]))
        self._pooled_token = _pooled_token(name)
        self._model = model.to(device, device_of(device).fastest_dtype())
        if device_of(device).route == "native":
            linear.use_native_kernel(self._model.modules())

        positions = getattr(model.config, "max_position_embeddings", _MOST_TOKENS + 2) - 2
        self._tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(min(_MOST_TOKENS, positions))
        self._tokenizer.encode_special_tokens = True  # so that "[SEP]" in a text stays text

    @torch.inference_mode()
    def embeddings(self, texts: Sequence[str]) -> Array:
        """Return a row of length 1 for each text.

        Only pieces of one length share a pass. With no padding, a row is the same in any batch.
        """
        by_length = defaultdict[int, list[tuple[int, list[int]]]](list)
        for number, text in enumerate(texts):
            first = self._tokenizer.encode(text)
            for piece in first, *first.overflowing:
                by_length[len(piece.ids)].append((number, piece.ids))

        sums = np.zeros((len(texts), self._model.config.hidden_size))
        for length, pieces in by_length.items():
            step = max(_BATCH_TOKENS // max(length, 1), 1)
            for start in range(0, len(pieces) if length else 0, step):
                numbers, tokens = zip(*pieces[start : start + step], strict=True)
                np.add.at(sums, list(numbers), length * self._pooled(tokens))
        return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-30)

    def _pooled(self, tokens: Sequence[list[int]]) -> Array:
        rows = self._model(torch.tensor(tokens, device=self._model.device))[0].float()
        pooled = rows.mean(1) if self._pooled_token is None else rows[:, self._pooled_token]
        return pooled.double().cpu().numpy()


def _pooled_token(name: str) -> int | None:
    """Return the place of the token that stands for a text, or None if their mean does."""
    path = cached_file(
        name,
        "1_Pooling/config.json",
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    pooling = json.loads(Path(path).read_bytes()) if path else {}
    mode = pooling.get("pooling_mode")
    if pooling.get("pooling_mode_cls_token") or mode == "cls":
        return 0
    return -1 if pooling.get("pooling_mode_lasttoken") or mode == "lasttoken" else None


load = functools.lru_cache(maxsize=2)(EmbedderModel)

"""The eyes of a model in this process. Nothing is loaded until the first image."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pyuqfast._digests import text_digest
from pyuqfast.engine.models import identity
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.view import SOURCE
from pyuqfast.engine.models.vision import encoding, loading
from pyuqfast.engine.models.vision.encoding import Encoded
from pyuqfast.engine.seeing import ImageToken, Page
from pyuqfast.errors import InputError, ModelError, UnsupportedModelError, first_sentence

_KEPT_BYTES = 256 << 20  # of the rows of recent images
_MOST_KEPT = 64


class _Loaded(NamedTuple):
    encoder: Any
    processor: Any
    digest: str


class _Prepared:
    """A page after the processor. Its text is known at once, and its rows are made when needed."""

    def __init__(self, text: str, count: int, encode: Callable[[], Encoded]) -> None:
        self.text = text
        self.count = count  # of its tokens that stand for rows
        self.encoded: Encoded | None = None
        self._encode: Callable[[], Encoded] | None = encode
        self._lock = threading.Lock()

    def rows(self) -> Encoded:
        with self._lock:
            if self._encode:
                self.encoded = self._encode()
                self._encode = None  # which holds the pixels
        assert self.encoded
        return self.encoded


class LocalEyes:
    """A `processor` is the user's own, and `options` go to it with each image."""

    def __init__(
        self,
        model: ModelInfo,
        tokenizer: Any,
        processor: Any,
        options: dict[str, Any] | None,
        executor: Any,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._given_processor = processor
        self._options = options or {}
        self._executor = executor
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._loaded: _Loaded | None = None
        self._recent = OrderedDict[str, _Prepared]()
        self._state: object = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_lock", "_loaded", "_recent", "_state"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    @property
    def may_see(self) -> bool:
        return SOURCE in vars(self._model.module) or loading.has_its_encoder(self._model)

    def _load(self) -> _Loaded:
        if not self.may_see:
            raise InputError(
                f"{self._model.origin} reads only text, as it is loaded here. Choose a checkpoint "
                "that sees, or for a GGUF file use llama-server with --mmproj.",
                "images",
            )
        with self._lock:
            try:
                self._loaded = self._loaded or self._from_its_files()
            except (ImportError, KeyError, OSError, RuntimeError, ValueError) as error:
                cause = first_sentence(error)
                message = f"The image encoder of {self._model.origin} cannot be loaded: {cause}."
                raise InputError(message, "images") from error
            return self._loaded

    def _from_its_files(self) -> _Loaded:
        model = self._model
        name, hub = vars(model.module).get(SOURCE) or (self._tokenizer.name_or_path, {})
        encoder = model.core
        digest = "the model's own"
        if not loading.has_its_encoder(model):
            encoder = loading.encoder_from_files(model, name, hub)
            digest = text_digest(" ".join(map(identity.hash_of, loading.weights_of(encoder))))
        processor = self._given_processor
        processor = processor or loading.processor_of(name, hub, encoder.config, self._tokenizer)
        return _Loaded(encoder, processor, digest)

    def settings(self) -> dict[str, Any]:
        return {"vision": self._load().digest, "processor_kwargs": self._options or None}

    def marker(self) -> None:
        return None

    def chat_template(self) -> str | None:
        template = self._load().processor.chat_template
        return template.get("default") if isinstance(template, dict) else template

    def shown(self, pages: Sequence[Page]) -> "_Shown":
        loaded = self._load()
        with self._lock:
            if (state := self._executor.digested) != self._state:  # The user has changed the model.
                self._recent.clear()
                self._state = state
            prepared = [self._prepared(loaded, page) for page in pages]
        config = self._model.config
        padding = getattr(config, "pad_token_id", None) or 0
        stand_in = padding if 0 <= padding < self._model.vocab_size else 0
        placeholder = loaded.processor.image_token
        return _Shown(prepared, placeholder, loaded.encoder.config.image_token_id, stand_in)

    def _prepared(self, loaded: _Loaded, page: Page) -> _Prepared:
        recent = self._recent
        for key in [key for key, one in recent.items() if not one.encoded and key != page.key][:-4]:
            del recent[key]  # Its request was refused, and its pixels take much room.
        found = recent.pop(page.key, None) or self._prepare(loaded, page)
        recent[page.key] = found
        while len(recent) > 1 and (len(recent) > _MOST_KEPT or self._kept_bytes() > _KEPT_BYTES):
            recent.popitem(last=False)
        return found

    def _kept_bytes(self) -> int:
        return sum(one.encoded.nbytes for one in self._recent.values() if one.encoded)

    def _prepare(self, loaded: _Loaded, page: Page) -> _Prepared:
        """The image stands between marks that the template would write, and before an end token."""
        processor = loaded.processor
        tokenizer = processor.tokenizer
        before = getattr(processor, "vision_start_token", "")
        after = getattr(processor, "vision_end_token", "") + (tokenizer.eos_token or ".")
        try:
            inputs = processor(
                images=[[page.pixels]],
                text=[before + processor.image_token + after],
                add_special_tokens=False,
                return_tensors="pt",
                **self._options,
            )
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The model's processor refused an image: {error!s:.300}", "images"
            ) from None

        tokens = inputs["input_ids"][0].tolist()
        first, last = (len(tokenizer.encode(x, add_special_tokens=False)) for x in (before, after))
        text = tokenizer.decode(tokens[first:-last], clean_up_tokenization_spaces=False)
        is_of_the_image = np.array(tokens) == loaded.encoder.config.image_token_id
        if not is_of_the_image.any():
            raise InputError("An image is too small to give the model any token.", "images")
        encode = functools.partial(self._encode, loaded, dict(inputs), is_of_the_image)
        return _Prepared(text, int(is_of_the_image.sum()), encode)

    def _encode(self, loaded: _Loaded, inputs: dict[str, Any], is_of_the_image: Any) -> Encoded:
        model = self._model
        view = loading.view_for_images(loaded.encoder, model)
        encoding.stop_at_the_text_model(view)
        tensors = {name: _moved(x, model) for name, x in inputs.items() if torch.is_tensor(x)}
        try:
            with model.inference():
                encoded = encoding.encode(view, tensors, is_of_the_image)
            if any(encoded.sees_ahead) and self._executor.backend != "shared":
                raise UnsupportedModelError("only the shared backend lets an image see both ways")
        except UnsupportedModelError as cause:
            message = f"{model.name} cannot be given images here, because {cause}."
            raise InputError(message, "images") from None
        if not encoded.rows.isfinite().all():
            raise ModelError("The image encoder gave numbers that are not finite: try float32.")
        return encoded


def _moved(tensor: torch.Tensor, model: ModelInfo) -> torch.Tensor:
    return tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)


class _Shown(NamedTuple):
    images: list[_Prepared]
    placeholder: str  # that the chat template writes for an image
    token: int  # of each row, once that is expanded
    stand_in: int  # an id that the model can embed

    def expanded(self, text: str) -> str:
        first, *others = text.split(self.placeholder)
        if len(others) != len(self.images):
            raise InputError(
                f"The chat template has left {len(others)} places for {len(self.images)} images. "
                "It may take images only from the user.",
                "images",
            )
        pairs = zip(self.images, others, strict=True)
        return first + "".join(image.text + rest for image, rest in pairs)

    def attached(self, tokens: list[int]) -> list[int]:
        if tokens.count(self.token) != sum(image.count for image in self.images):
            raise InputError("The prompt's text holds the model's own token for images.", "images")
        own = (
            ImageToken(self.stand_in, encoded, row)
            for encoded in [image.rows() for image in self.images]
            for row in range(len(encoded.rows))
        )
        return [next(own) if token == self.token else token for token in tokens]

"""Loads a checkpoint's image encoder and its processor, at the first image."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from pyuqfast.engine.models import linear, safetensors_files
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.view import HOOKS, view_of
from pyuqfast.engine.models.vision import attention, kernels

# A text model's weights lie under a name of their own, or in older files at the top.
_OF_TEXT = re.compile(
    r"(?:^|\.)(?:language_model|text_model|lm_head|mtp)\.|^model\.(?:embed_tokens|layers|norm)\."
)
_NO_TOKENS = 8  # the vocabulary of a text model that is only there to be built


def has_its_encoder(model: ModelInfo) -> bool:
    """We drop it as we load a checkpoint, and a model that was passed in may still have it."""
    core = model.core
    is_whole = None not in vars(core.base_model)["_modules"].values()
    return is_whole and hasattr(core, "get_image_features") and core.config is not model.config


def encoder_from_files(model: ModelInfo, name: str, hub: dict[str, Any]) -> Any:
    """Load all of a checkpoint but its text model, and give that the embeddings of `model`."""
    config = transformers.AutoConfig.from_pretrained(name, **hub)
    vars(config).pop("quantization_config", None)
    text = config.get_text_config()
    text.num_hidden_layers = 0
    text.vocab_size = _NO_TOKENS
    text.pad_token_id = None
    if getattr(text, "layer_types", None):
        text.layer_types = []

    tensors = safetensors_files.slices(name, hub, "pread")
    own = {key: piece for key, piece in tensors.items() if not _OF_TEXT.search(key)}
    kind: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    with safetensors_files.read_in_turn(), _quietly():  # It would list the text model as missing.
        encoder, report = kind.from_pretrained(
            None, config=config, state_dict=own, dtype=model.dtype, output_loading_info=True
        )
    for fault in "missing", "unexpected":
        if keys := sorted(key for key in report[f"{fault}_keys"] if not _OF_TEXT.search(key)):
            raise ValueError(f"{len(keys):,} of its weights are {fault}, such as {keys[0]}")
    return encoder.to(model.device)


def weights_of(encoder: Any) -> Iterator[torch.Tensor]:
    return (weight for name, weight in encoder.named_parameters() if not _OF_TEXT.search(name))


def view_for_images(encoder: Any, model: ModelInfo) -> Any:
    if model.hardware.route == "native" and model.dtype in linear.NATIVE_DTYPES:
        is_sdpa = encoder.config._attn_implementation == "sdpa"  # noqa: SLF001
        settings = {"_attn_implementation_internal": attention.NAME} if is_sdpa else {}
        view = view_of(encoder, **settings)
        kernels.use_on(view)
    else:
        view = view_of(encoder)
    for module in view.modules():  # transformers adds hooks of its own, to read inner layers.
        for table in HOOKS:
            setattr(module, table, copy.copy(getattr(module, table)))
    trunk = view.get_decoder()
    for name, module in trunk.named_children():
        if module is trunk.get_input_embeddings():
            fields = vars(trunk)
            fields[name] = fields["_modules"][name] = model.core.get_input_embeddings()
            break
    return view


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def processor_of(name: str, hub: dict[str, Any], config: Any, tokenizer: Any) -> Any:
    """Build the model's processor without its parts for video and sound, which need torchvision."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    of_images = AutoImageProcessor.from_pretrained(name, **hub)
    settings, _ = transformers.ProcessorMixin.get_processor_dict(name, **hub)
    if type(of_images).__name__.startswith("Pixtral"):
        return _Pixtral(of_images, tokenizer, config, settings.get("chat_template"))

    kind: Any = getattr(transformers, settings.get("processor_class") or "", None)
    kind = kind or transformers.PROCESSOR_MAPPING[type(config)]
    lenient: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": _accept})
    code = kind.__init__.__code__
    taken = code.co_varnames[1 : code.co_argcount]
    arguments = {own: settings[own] for own in taken if own in settings}
    arguments |= dict.fromkeys(kind.get_attributes())
    # Some processors add tokens to their tokenizer.
    arguments |= {"image_processor": of_images, "tokenizer": copy.deepcopy(tokenizer)}
    return lenient(**arguments)


def _accept(*_: Any) -> None:
    """A part that is left out has no class to check."""


class _Pixtral:
    """Mistral's layout of an image. transformers' own processor needs torchvision to import."""

    image_token = "[IMG]"

    def __init__(self, of_images: Any, tokenizer: Any, config: Any, chat_template: Any) -> None:
        self.tokenizer = tokenizer
        self.chat_template = chat_template
        self._of_images = of_images
        self._patch = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)

    def __call__(self, *, images: Any, text: Any, add_special_tokens: bool, **options: Any) -> Any:
        inputs = self._of_images(images[0], patch_size=self._patch, **options)
        height, width = (int(size) // self._patch for size in inputs["image_sizes"][0])
        rows = "[IMG_BREAK]".join([self.image_token * width] * height)
        expanded = text[0].replace(self.image_token, f"{rows}[IMG_END]")
        tokens = self.tokenizer.encode(expanded, add_special_tokens=add_special_tokens)
        return {**inputs, "input_ids": torch.tensor([tokens])}

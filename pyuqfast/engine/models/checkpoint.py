"""Loads a checkpoint in transformers' layout, and its tokenizer."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils.peft_utils import find_adapter_config_file

from pyuqfast import _checks
from pyuqfast.engine.device import device_of
from pyuqfast.engine.models import compact, fp8, mxfp4, safetensors_files, unused_weights
from pyuqfast.engine.models.stored import is_widened
from pyuqfast.engine.models.view import SOURCE
from pyuqfast.errors import UnsupportedModelError, first_sentence

_MAPPINGS: dict[Any, Any] = {
    AutoModelForCausalLM: MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForImageTextToText: MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
}
# Those of `model_kwargs` that the config and the tokenizer need too.
_OF_THE_SOURCE = (
    "revision",
    "trust_remote_code",
    "token",
    "cache_dir",
    "local_files_only",
    "subfolder",
    "proxies",
)


def load(
    name: str,
    device: torch.device,
    options: dict[str, Any],
    quantize: str | None,
    asked_dtype: torch.dtype | None,
    *,
    keeps_16_bits: bool,
) -> tuple[Any, Any]:
    """`options` go to transformers. Quantised weights compute in `asked_dtype`, if given."""
    options = dict(options)
    source = _source_among(options)
    config, base = _config(name, source)
    if not base and (commit := _cached_commit(name, source)):  # so the Hub is asked only once
        options["revision"] = commit
    model, tokenizer = _load(
        name, config, base, device, options, quantize, asked_dtype, keeps_16_bits
    )
    if getattr(config, "vision_config", None) and not base:  # An adapter may change the encoder.
        folder = str(Path(name).resolve()) if Path(name).is_dir() else name
        vars(model)[SOURCE] = folder, of_the_hub(options)
    return model, tokenizer


def _source_among(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _OF_THE_SOURCE if key in options}


def _load(
    name: str,
    config: Any,
    base: str | None,
    device: torch.device,
    options: dict[str, Any],
    quantize: str | None,
    asked_dtype: torch.dtype | None,
    keeps_16_bits: bool,
) -> tuple[Any, Any]:
    source = _source_among(options)
    others = other_options(options)
    kind: Any = _model_class(name, config)
    if "quantization_config" in options or getattr(config, "quantization_config", None):
        options.setdefault("device_map", device)  # quantised weights may refuse to be moved
    hub = of_the_hub(source)
    is_plain = not (base or options.get("device_map"))
    with _load_errors(name):
        tokenizer = _tokenizer(name, base, source)
        is_readable = not base and (not others or bool(quantize))
        tensors = safetensors_files.slices(name, hub, "pread") if is_readable else {}
    is_fp8 = fp8.is_ours(config, tensors)
    if quantize and (is_fp8 or not is_plain):
        raise ValueError(
            f"`quantize` needs a plain checkpoint, and {name} is already quantised, is an adapter, "
            "or has a device_map."
        )
    computed_in = asked_dtype or device_of(device).fastest_quantised_dtype()
    if is_fp8:
        with _load_errors(name):
            model = fp8.load(name, config, tensors, device, computed_in)
        return _named(model, name, hub), tokenizer
    if tensors and mxfp4.is_ours(config, device):
        with _load_errors(name):
            model = mxfp4.load(name, config, safetensors_files.mapped(name, hub), computed_in)
        return _named(model, name, hub), tokenizer

    checkpoint = _Checkpoint(name, kind, config, tensors, options, is_plain and not others)
    if quantize:
        try:
            model = compact.quantised(checkpoint.in_own_dtype(), kind, computed_in, device)
        except UnsupportedModelError as cause:
            raise ValueError(f"{name} cannot be quantised, because {cause}.") from cause
        return model, tokenizer
    is_float32 = options["dtype"] in ("float32", torch.float32)
    may_widen = keeps_16_bits and is_plain and is_float32
    if may_widen and is_widened(compact.own_dtype(tensors), torch.float32, device):
        try:
            return compact.widened(checkpoint.in_own_dtype(), kind), tokenizer
        except UnsupportedModelError as cause:
            message = f"pyuqfast copies the 16-bit weights of {name} to float32, because {cause}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    model, _ = checkpoint.read(options["dtype"])
    return model if options.get("device_map") else model.to(device), tokenizer


def other_options(options: dict[str, Any]) -> set[str]:
    """Name the options that say more than where the files are, and which dtype to compute in."""
    return options.keys() - {"dtype", *_OF_THE_SOURCE}


@contextlib.contextmanager
def _load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError, SafetensorError, ValueError) as error:
        raise ValueError(f"Could not load the model {name!r}: {first_sentence(error)}.") from error


class _Checkpoint(NamedTuple):
    """A checkpoint that transformers loads. `tensors` are slices of its files, if we read those."""

    name: str
    auto: Any  # the class that chooses the model's own
    config: Any
    tensors: dict[str, Any]
    options: dict[str, Any]
    has_no_other_options: bool

    def in_own_dtype(self) -> Any:
        """Load every weight exactly as the files have it."""
        model, unused = self.read(compact.own_dtype(self.tensors))
        compact.restore_other_dtypes(model, self.tensors, unused)
        return model

    def read(self, dtype: Any) -> tuple[Any, set[str]]:
        """Return the model, and the names of the tensors that it has no place for."""
        options = self.options | {"dtype": dtype, "output_loading_info": True}
        stacks_experts = _has_experts(self.config) and type(self.config) in _MAPPINGS[self.auto]
        with _load_errors(self.name):
            if self.has_no_other_options and self.tensors and stacks_experts:
                model, report = _read(self.name, self.auto, self.config, self.tensors, options)
            else:
                model, report = self.auto.from_pretrained(self.name, **options)
        if self.auto is AutoModelForImageTextToText:
            _drop_towers(model)
        names = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        if missing := sorted(names & report["missing_keys"]):  # they are random now
            raise ValueError(
                f"{self.name} lacks {len(missing):,} of the weights of {type(model).__name__}, "
                f"such as {missing[0]}: give a whole checkpoint of a model that writes text."
            )
        if "num_hidden_layers" not in options:  # or else the user has chosen to leave some out
            unused_weights.refuse(self.name, report["unexpected_keys"], self.config)
        return model, set(report["unexpected_keys"])


def _cached_commit(name: str, source: dict[str, Any]) -> str | None:
    if Path(name).is_dir():
        return None
    file = try_to_load_from_cache(name, "config.json", source.get("cache_dir"), source["revision"])
    return Path(file).parent.name if isinstance(file, str) else None


def _has_experts(config: Any) -> bool:
    text = config.get_text_config()
    return any(getattr(text, name, 0) for name in ("num_experts", "num_local_experts"))


def _read(
    name: str, auto: Any, config: Any, tensors: dict[str, Any], options: dict[str, Any]
) -> Any:
    """Experts are stacked as they load. From a mapped file, they would be in memory twice."""
    kind = _MAPPINGS[auto][type(config)]
    config = config if isinstance(config, kind.config_class) else config.get_text_config()
    with safetensors_files.read_in_turn():
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=options["dtype"],
            output_loading_info=True,
        )
    return _named(model, name, of_the_hub(options)), report


def _named(model: Any, name: str, hub: dict[str, Any]) -> Any:
    """What `from_pretrained` takes from a checkpoint beside its weights."""
    model.name_or_path = name
    with contextlib.suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(name, **hub)
    return model


def of_the_hub(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in options.keys() & {*_OF_THE_SOURCE} - {"trust_remote_code"}}


def _config(name: str, source: dict[str, Any]) -> tuple[Any, str | None]:
    """Load a config. If `name` holds only a PEFT adapter, also name its base model."""
    hub = of_the_hub(source)
    try:
        try:
            return AutoConfig.from_pretrained(name, **source), None
        except (OSError, ValueError):
            if not (adapter := find_adapter_config_file(name, **hub)):
                raise
        _checks.installed("peft", "peft")
        name = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"]
        return AutoConfig.from_pretrained(name, **_of_base(source)), name
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"{name} brings code of its own. If you trust it, set trust_remote_code to true in "
                "model_kwargs (--model-kwargs)."
            ) from error
        raise ValueError(
            f"Could not find the model {name!r}: give a folder that holds one, a GGUF file, or "
            "a name on the Hugging Face Hub, which for GGUF is like owner/repo:Q4_K_M "
            f"({first_sentence(error)})."
        ) from error


def _of_base(source: dict[str, Any]) -> dict[str, Any]:
    return source | {"revision": None, "subfolder": ""}


def _model_class(name: str, config: Any) -> type:
    if config.is_encoder_decoder:
        raise ValueError(
            f"{name} is an encoder-decoder model, and pyuqfast needs a decoder-only one."
        )
    if any(kind.endswith("ForMaskedLM") for kind in config.architectures or ()):
        raise ValueError(f"{name} is an encoder model, and pyuqfast needs a decoder-only one.")
    has_towers = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if has_towers and not is_causal else AutoModelForCausalLM


def _tokenizer(name: str, base: str | None, source: dict[str, Any]) -> Any:
    """An adapter is often saved without one."""
    hub = of_the_hub(source)
    if base and not get_tokenizer_config(name, **hub):
        return AutoTokenizer.from_pretrained(base, **_of_base(source))
    return AutoTokenizer.from_pretrained(name, **source)


def _drop_towers(model: Any) -> None:
    """Text never reaches the encoders of images and sound. An image loads its own again."""
    towers = [getattr(model.config, name, None) for name in ("vision_config", "audio_config")]
    kinds = tuple(type(config) for config in towers if config)
    for parent in model, model.base_model:
        for name, child in list(parent.named_children()):
            if isinstance(getattr(child, "config", None), kinds):
                setattr(parent, name, None)

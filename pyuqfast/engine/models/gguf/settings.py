"""The settings of a GGUF file's architecture, each checked as it is read."""

from typing import Any

from pyuqfast.engine.models.gguf.file import GgufFile
from pyuqfast.errors import ModelFileError

_LARGEST = 1 << 31
_OF_ATTENTION = """head_count head_count_kv key_length value_length layer_norm_rms_epsilon
layer_norm_epsilon sliding_window sliding_window_pattern recurrent_layers"""
_OF_ROTATION = """freq_base freq_base_swa global.freq_base local.freq_base dimension_count
dimension_sections mrope_section mrope_interleaved scale_linear scaling.type scaling.factor
scaling.attn_factor scaling.original_context_length scaling.finetuned scaling.yarn_beta_fast
scaling.yarn_beta_slow"""
_KNOWN_SETTINGS = {f"attention.{name}" for name in _OF_ATTENTION.split()}
_KNOWN_SETTINGS |= {f"rope.{name}" for name in _OF_ROTATION.split()}
# Any other setting changes nothing at 0.
_IDLE_VALUES = {"attention.causal": True, "rope.scaling.yarn_attn_factor": 1.0}
# Only these architectures have the setting.
_OWNERS = {
    "attention.scale": "granite",
    "attention.key_length_swa": "gemma4",
    "attention.value_length_swa": "gemma4",
    "attention.shared_kv_layers": "gemma4",
    "rope.dimension_count_swa": "gemma4",
    "attention.temperature_scale": "mistral3",
    "rope.scaling.yarn_log_multiplier": "mistral3",
}


class Settings:
    def __init__(self, file: GgufFile, name: str) -> None:
        self.file = file
        self.name = name
        self.get = file.setting
        self.depth = self["block_count"] - self.get("nextn_predict_layers", 0)  # those only draft
        if not 0 < self.depth <= len(file.tensors):
            raise ModelFileError(
                f"{name} says that it has {self.depth:,} layers, which it cannot hold."
            )

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ModelFileError(f"{self.name} lacks the setting {self.file.architecture}.{key}.")
        values = set(value) - {0} if isinstance(value, list) else {value}  # 0 is for other layers
        if len(values) > 1 or not all(
            type(x) in (int, float) and 0 <= x < _LARGEST for x in values
        ):
            key = f"{self.file.architecture}.{key}"
            raise ModelFileError(
                f"{self.name} has {value!r:.80} for {key}, which must be one number."
            )
        return max(values, default=0)

    def of_each_layer(self, key: str) -> list[Any]:
        """Return a setting that is one value for all the layers, or one for each."""
        value = self.get(key)
        return value[: self.depth] if isinstance(value, list) else [self[key]] * self.depth

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{n}.{tensor}" in self.file.tensors for n in range(self.depth)]

    def rows_of(self, tensor: str) -> int:
        """Return a tensor's number of rows in the first layer that has it, or else 0."""
        found = (
            x.shape[-2]
            for name, x in self.file.tensors.items()
            if name.endswith(f".{tensor}.weight")
        )
        return next(found, 0)


def refuse_unknown_settings(file: GgufFile, name: str) -> None:
    """A setting of the attention or of its rotation shapes the numbers, so none may be ignored."""
    prefix = f"{file.architecture}."
    for key, value in file.metadata.items():
        setting = key.removeprefix(prefix)
        if not setting.startswith(("attention.", "rope.")) or setting in _KNOWN_SETTINGS:
            continue
        is_its_own = setting in _OWNERS and prefix.startswith(_OWNERS[setting])
        if not (is_its_own or value == _IDLE_VALUES.get(setting, 0)):
            raise ModelFileError(
                f"{name} has the setting {key}, which we cannot apply to {prefix[:-1]}."
            )

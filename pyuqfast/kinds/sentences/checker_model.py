"""An NLI model, set up for speed. Only one thread may use it at a time."""

import torch

from pyuqfast.engine.device import device_of
from pyuqfast.engine.models import linear
from pyuqfast.measures.nli import Nli


class CheckerModel(Nli):
    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, device, device_of(device).fastest_dtype())
        if device_of(device).route == "native":
            linear.use_native_kernel(self.model.modules())
        modules = self.model.modules() if self.model.config.model_type == "deberta-v2" else ()
        self._relative = [x for x in modules if hasattr(x, "pos_ebd_size")]
        if self._relative:
            self._distances = self.model.base_model.encoder.get_rel_embedding().detach()

    def before_a_batch(self, length: int) -> None:
        """DeBERTa scores each token against 512 distances, of which a short text has only some."""
        if self._relative:
            middle = len(self._distances) // 2
            reach = min(length, middle)
            some = self._distances[middle - reach : middle + reach]
            self.model.base_model.encoder.get_rel_embedding = lambda: some
            for attention in self._relative:
                vars(attention)["pos_ebd_size"] = reach

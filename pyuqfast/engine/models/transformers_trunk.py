"""transformers' own forward pass over the token tree, for models that our decoder does not run."""

from collections.abc import Sequence

from transformers import PreTrainedModel

from pyuqfast.engine.models import experts, head, image_rows, interface, linear
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.pool import KVPool
from pyuqfast.engine.models.taps import Recorder
from pyuqfast.engine.models.trunk import Output, PackedTokens
from pyuqfast.engine.models.view import view_of


class TransformersTrunk:
    """A view with our attention, and with our linear layers on a CPU or our experts on a GPU.

    `depth` is the number of attention calls in a pass, or 0 if that is not yet known.
    """

    def __init__(
        self,
        model: ModelInfo,
        pool: KVPool,
        tapped: Sequence[int],
        route: str,
        depth: int,
        *,
        head_is_apart: bool,
    ) -> None:
        self.attention = interface.TreeAttention(pool, model.caps_attention)
        self._depth = depth
        fields = {"_attn_implementation_internal": interface.NAME, "tree_attention": self.attention}
        self.parts: dict[str, str] = {}
        if route == "triton" and experts.can_be_grouped(model):
            fields["_experts_implementation_internal"] = experts.NAME
            self.parts["experts"] = route
        self._view = view_of(model.module, **fields)
        self._tap = head.detach(self._view) if head_is_apart else None
        if route == "native":
            self.parts["linear"] = linear.use_native_kernel(self._view.modules())
        for module in self._view.modules():
            # We never pad, and this check would wait for the device to look at the tokens.
            if isinstance(module, PreTrainedModel):
                vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_, **__: None
        self._recorder = Recorder(tapped, self._view)

    def __call__(self, batch: PackedTokens) -> Output:
        self.attention.begin(batch.tiling)
        with image_rows.given_to(self._view, batch.images):
            output = self._view(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None],
                logits_to_keep=0 if batch.keep is None else batch.keep,
                use_cache=False,
                return_dict=True,
            )
        if self._depth not in (0, len(self.attention.shapes)):
            raise RuntimeError("The model's layers have changed: make a new Engine for it.")
        return Output((self._tap.take() if self._tap else output.logits)[0], self._recorder.take())

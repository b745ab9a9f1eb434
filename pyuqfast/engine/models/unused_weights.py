"""Refuses a checkpoint that holds weights which its model would not use, such as scales."""

import re
from collections.abc import Iterable
from typing import Any

# These do not bear on the probabilities of text.
_EXTRAS = re.compile(
    r"""(?:^|\.)(?:mtp\w*|nextn\w*|medusa\w*|eagle\w*|draft\w*  # layers that only draft
      | \w*(?:vision|visual|audio|image|video|speech|talker|token2wav|multi_modal|mm_)\w*
      | v_head|value_head|score|classifier|multiple_choice_head)\.
    | \.(?:inv_freq|masked_bias|position_ids|causal_mask|[kvq]_scale|kv_scale|input_scale(?:_ub)?
      | input_zero_point|activation_scale|output_scale|(?:attn|attention)\.bias)$""",
    re.X,
)
_LAYER = re.compile(r"\.(?:layers|h)\.(\d+)\.")


def refuse(name: str, unused: Iterable[str], config: Any) -> None:
    text = config.get_text_config()
    depth = getattr(text, "num_hidden_layers", 0)
    drafting = range(depth, depth + (getattr(text, "num_nextn_predict_layers", 0) or 0))

    def is_an_extra(key: str) -> bool:
        layer = _LAYER.search(key)
        return bool(_EXTRAS.search(key) or (layer and int(layer[1]) in drafting))

    if left := sorted(key for key in unused if not is_an_extra(key)):
        raise ValueError(
            f"{name} holds {len(left):,} weights that its model does not use, such as {left[0]}, "
            "so its numbers would be wrong. It may be quantised in a way that we cannot load."
        )

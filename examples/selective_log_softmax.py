"""Per-token log-probabilities for a reference or reward model, in place of TRL's function."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pyuqfast import ops

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
tokens = AutoTokenizer.from_pretrained(NAME)("Water boils at 100 degrees.", return_tensors="pt")

with torch.inference_mode():
    logits, targets = model(**tokens).logits[:, :-1], tokens["input_ids"][:, 1:]
    # In place of: trl.trainer.utils.selective_log_softmax(logits, targets)
    logprobs = ops.token_logprobs(logits, targets)

print(logprobs)

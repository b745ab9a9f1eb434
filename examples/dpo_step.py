"""A few steps of DPO whose log-probabilities come straight from the hidden states.

The [tokens, vocabulary] logits, which are usually the largest tensor of a step, are never held.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pyuqfast import ops

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, CHOSEN, REJECTED = "Q: What is 6 times 9?\nA:", " It is 54.", " Probably about 56."
BETA = 0.1

model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="right")
batch = tokenizer([PROMPT + CHOSEN, PROMPT + REJECTED], padding=True, return_tensors="pt")
labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
labels[:, : len(tokenizer.encode(PROMPT))] = -100  # only the replies count


def reply_logprobs() -> torch.Tensor:
    hidden = model.model(**batch).last_hidden_state[:, :-1]
    return ops.linear_token_stats(hidden, model.lm_head.weight, labels[:, 1:]).logprob.sum(-1)


with torch.no_grad():
    reference = reply_logprobs()

optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3), []
for _ in range(3):
    chosen, rejected = reply_logprobs() - reference
    loss = -torch.nn.functional.logsigmoid(BETA * (chosen - rejected))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(losses)

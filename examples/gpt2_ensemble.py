"""A deep ensemble: fine-tune GPT-2 from several seeds, and see how well it spots its own mistakes.

    python examples/gpt2_ensemble.py [--members 3] [--steps 150] [--adversarial 0.01]

The task is generated: adding two numbers. Each member is a LoRA adapter on one copy of GPT-2, with
its own initial weights and order of examples. `--adversarial` also trains on embeddings that are
moved in the direction that hurts most (Lakshminarayanan et al. 2017).
It needs the `peft` and `eval` extras.
"""

import argparse
import itertools
import random
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

from pyuqfast import MEASURES, Ensemble, Estimate, Scorer

Sum = tuple[int, int]
MEASURE_NAMES = ["predictive_entropy", "mutual_information"]
HELD_OUT = 200  # of the 625 sums


def prompt(pair: Sum) -> str:
    return f"{pair[0]} + {pair[1]}"


def train(model: Any, tokenizer: Any, sums: list[Sum], steps: int, adversarial: float) -> None:
    """GPT-2 has one token for each of these numbers, so all examples have one length."""
    texts = [f"{prompt(pair)} = {sum(pair)}{tokenizer.eos_token}" for pair in sums]
    examples = torch.tensor(tokenizer(texts)["input_ids"])
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    def learn(embeddings: torch.Tensor, targets: torch.Tensor) -> None:
        logits = model(inputs_embeds=embeddings, logits_to_keep=3, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()

    for _ in range(steps):
        batch = examples[torch.randint(len(examples), (16,))]
        embeddings = model.get_input_embeddings()(batch[:, :-1]).requires_grad_()
        learn(embeddings, batch[:, -3:])
        if adversarial:
            learn(embeddings.detach() + adversarial * embeddings.grad.sign(), batch[:, -3:])
        optimizer.step()
        optimizer.zero_grad()


def show(title: str, estimates: list[Estimate], sums: list[Sum]) -> None:
    correct = [e.answer == str(sum(pair)) for e, pair in zip(estimates, sums, strict=True)]
    print(f"{title}: accuracy {sum(correct) / len(correct):.3f} on {len(correct)} unseen sums")
    for name in ["mean", "std", "vote_share", *MEASURE_NAMES] if len(set(correct)) == 2 else []:
        sign = 1 if MEASURES[name].higher_is_confident else -1
        values = [e.measures.get(name, getattr(e, name, None)) for e in estimates]
        scores = [-1e9 if value is None else sign * value for value in values]
        print(f"  AUROC of {name:<20}{roc_auc_score(correct, scores):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--members", type=int, default=3)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--adversarial", type=float, default=0.0, help="the size of the move")
    parser.add_argument("--questions", type=int, default=HELD_OUT)
    options = parser.parse_args()
    if not 1 <= options.questions <= HELD_OUT:
        parser.error(f"--questions must be from 1 to {HELD_OUT}: the other sums are trained on.")

    sums = list(itertools.product(range(25), repeat=2))
    random.Random(0).shuffle(sums)
    unseen, seen = sums[: options.questions], sums[HELD_OUT:]
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    config = LoraConfig(r=16, target_modules=["c_attn", "c_fc", "c_proj"], fan_in_fan_out=True)
    names = [f"seed{seed}" for seed in range(options.members)]
    for seed, name in enumerate(names):
        torch.manual_seed(seed)
        if seed == 0:
            model = get_peft_model(model, config, adapter_name=name)
        else:
            model.add_adapter(name, config)
        model.set_adapter(name)
        train(model, tokenizer, seen, options.steps, options.adversarial)

    scorer = Scorer(model, tokenizer, template=None, answer_type="number", cue="=")
    for title, ensemble in {
        "One member": Ensemble.from_adapters(scorer, names[:1]),
        f"{len(names)} members": Ensemble.from_adapters(scorer, names),
        f"{len(names)} dropout masks": Ensemble.from_dropout(scorer, n_members=len(names)),
    }.items():
        estimates = ensemble.ask_many(map(prompt, unseen), max_new_tokens=4, measures=MEASURE_NAMES)
        show(title, list(estimates), unseen)


if __name__ == "__main__":
    main()

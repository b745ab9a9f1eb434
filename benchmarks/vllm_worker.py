"""Serves SCORE and SAMPLE from vLLM's own environment: a JSON request and reply on each line.

Usage: python -m benchmarks.vllm_worker MODEL DTYPE compiled|eager|ngram|batch
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.workloads import FULL

NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 4,
}


def configure() -> None:
    """No telemetry, loopback only, and every core for the CPU build's worker."""
    settings = {
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "4",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(str(core) for core in os.sched_getaffinity(0)),
    }
    if (openmp := Path(sys.prefix, "lib", "libiomp5.so")).exists():
        settings["LD_PRELOAD"] = str(openmp)
    os.environ.update(settings | dict(os.environ))


class Worker:
    def __init__(self, model: str, dtype: str, mode: str) -> None:
        import vllm

        self._settings = vllm.SamplingParams
        self._llm = vllm.LLM(
            model,
            dtype=dtype,
            enforce_eager=mode != "compiled",
            speculative_config=dict(NGRAM) if mode == "ngram" else None,
            enable_prefix_caching=True,
            block_size=32,
            max_model_len=2048,
            max_num_batched_tokens=4096,
            max_num_seqs=256 if mode == "batch" else FULL.paths * FULL.answer_tokens,
        )

    def _generate(self, prompts: list[list[int]], settings: list[dict[str, Any]]) -> list[Any]:
        return self._llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [self._settings(detokenize=False, **some) for some in settings],
            use_tqdm=False,
        )

    def score(self, prompt: list[int], paths: list[list[int]], answer: list[int]) -> list[float]:
        """Asking for prompt log-probabilities turns the prefix cache off, so ask token by token."""
        prompts = [
            prompt + path + answer[:length] for path in paths for length in range(len(answer))
        ]
        targets = answer * len(paths)
        one_token = {"max_tokens": 1, "temperature": 0, "logprobs": 1}
        replies = self._generate(prompts, [one_token | {"logprob_token_ids": [t]} for t in targets])
        values = [
            r.outputs[0].logprobs[0][t].logprob for r, t in zip(replies, targets, strict=True)
        ]
        return [sum(values[i : i + len(answer)]) for i in range(0, len(values), len(answer))]

    def sample(self, prompt: list[int], paths: int, tokens: int, temperature: float) -> list[Any]:
        settings = {"max_tokens": tokens, "ignore_eos": True, "temperature": temperature}
        # Greedy decoding allows only n=1.
        many = [settings | {"n": paths}] if temperature else [settings] * paths
        replies = self._generate([prompt] * len(many), many)
        return [list(output.token_ids) for reply in replies for output in reply.outputs]

    def first_tokens(self, chats: list[Any]) -> None:
        """The first goes alone, so that the others find what they share in the prefix cache."""
        settings = self._settings(max_tokens=1, temperature=0, logprobs=5)
        for some in chats[:1], chats[1:]:
            self._llm.chat(some, settings, use_tqdm=False)

    def chat(self, chats: list[Any], paths: int, tokens: int, temperature: float) -> None:
        settings = self._settings(n=paths, max_tokens=tokens, temperature=temperature)
        self._llm.chat(chats, settings, use_tqdm=False)


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output
    configure()
    worker = Worker(*sys.argv[1:])
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), file=replies, flush=True)

"""Servers on loopback that show what real ones will not on demand: faults, and other versions."""

import base64
import io
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch

from tests.models import plain_logprobs


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


@contextmanager
def listening(reply):
    """`reply(path, body)` returns a status, JSON, bytes, pieces, or (status, content, headers)."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            server.seen.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            content, status, headers = server.reply(self.path, body), 200, {"Retry-After-Ms": "1"}
            if isinstance(content, int):
                status, content = (
                    content,
                    {"error": {"message": f"{server.seen[-1]['key']} failed"}},
                )
            elif isinstance(content, tuple):
                status, content, headers = content
            content = json.dumps(content).encode() if isinstance(content, (dict, list)) else content
            if not isinstance(content, bytes) and body.get("stream"):
                headers = headers | {"Content-Type": "text/event-stream"}
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            with suppress(ConnectionError):
                self.end_headers()
                for piece in [content] if isinstance(content, bytes) else content:
                    self.wfile.write(piece)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        server.reply, server.seen = reply, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Imitation:
    """A tiny model behind one server's routes, by plain forward passes.

    SGLang's are written from the source of its release 1.0.1, and vLLM's `rows` from that of 0.36.
    """

    def __init__(self, owner, model, tokenizer, *, names_tokens=True, most_top=20, rows=False):
        self.takes_rows = rows
        self.owner, self.model, self.tokenizer = owner, model, tokenizer
        self.names_tokens, self.most_top, self._lock = names_tokens, most_top, threading.Lock()

    def __call__(self, path, body):
        with self._lock:
            if path == "/v1/models":
                card = {"id": "tiny", "owned_by": self.owner, "root": self.tokenizer.name_or_path}
                return {"data": [card | {"max_model_len": 2048}]}
            if path == "/tokenize":
                text = body.get("prompt") or body["content"]
                return {"tokens": self.tokenizer.encode(text, add_special_tokens=False)}
            if path == "/inference/v1/generate" and self.takes_rows:
                return self.vllms_rows(body["token_ids"], body["sampling_params"])
            routes = {"/v1/completions": "vllm", "/generate": "sglang", "/completion": "llamacpp"}
            return getattr(self, self.owner)(body) if routes.get(path) == self.owner else 404

    def steps(self, prompt, limit, options, seed, stop):
        """Each drawn token, with the raw log-probabilities at its place."""
        generator, tokens = torch.Generator().manual_seed(seed or 0), list(prompt)
        while len(tokens) < len(prompt) + limit and (tokens == prompt or tokens[-1] not in stop):
            row = plain_logprobs(self.model, tokens)[-1]
            biased = row.clone()
            for token, bias in dict(options.get("logit_bias") or {}).items():
                biased[int(token)] += bias
            if options.get("top_k", 0) > 0:
                biased[biased < biased.topk(options["top_k"]).values[-1]] = -torch.inf
            weights = (biased / (options.get("temperature", 1) or 1e-6)).softmax(-1)
            tokens.append(torch.multinomial(weights, 1, generator=generator).item())
            yield tokens[-1], row

    def given(self, prompt):
        rows = plain_logprobs(self.model, prompt)
        return [None, *rows[range(len(prompt) - 1), prompt[1:]].tolist()]

    def vllm(self, body):
        if body.get("logprobs", 0) > self.most_top:
            return 400
        if "prompt_logprobs" in body:
            pairs = zip(body["prompt"], self.given(body["prompt"]), strict=True)
            return {"choices": [{"prompt_logprobs": [{t: {"logprob": x}} for t, x in pairs]}]}
        named, choices = body.get("logprob_token_ids") if self.names_tokens else None, []
        assert len(named or ()) <= 128
        for index, prompt in enumerate(as_batch(body["prompt"])):
            stop = [2, *body["stop_token_ids"]]
            steps = list(self.steps(prompt, body["max_tokens"], body, body["seed"], stop))
            listed = [
                {
                    f"token_id:{t}": row[t].item()
                    for t in [own, *(named or top(row, body.get("logprobs")))]
                }
                for own, row in steps
            ]
            choice = {"index": index, "finish_reason": "stop", "token_ids": [t for t, _ in steps]}
            choices.append(choice | {"logprobs": {"top_logprobs": listed}})
        return {"choices": choices}

    def vllms_rows(self, prompt, options):
        named, logprobs = options["prompt_logprob_token_ids"], plain_logprobs(self.model, prompt)
        assert max(map(len, named)) <= self.most_top
        scores = np.full((len(named), max(map(len, named))), -np.inf, np.float32)
        places = logprobs[options["prompt_logprob_start"] : -1]
        for own, tokens, row in zip(scores, named, places, strict=True):
            own[: len(tokens)] = row[tokens]
        np.save(file := io.BytesIO(), scores)
        row = logprobs[-1]
        listed = [{"token_id": t, "logprob": row[t].item()} for t in top(row, options["logprobs"])]
        place = {"content": [listed[0] | {"top_logprobs": listed}]} if listed else None
        encoded = base64.b64encode(file.getvalue()).decode()
        return {"choices": [{"logprobs": place}], "prompt_token_id_logprobs": encoded}

    def sglangs_rows(self, body):
        assert body["sampling_params"]["max_new_tokens"] == 0
        places = plain_logprobs(self.model, body["input_ids"])[body["logprob_start_len"] : -1]
        likeliest = [top(row, body["top_logprobs_num"]) for row in places]
        meta = {}
        for key, named in ("token_ids", body["token_ids_logprob_rows"]), ("top", likeliest):
            pairs = zip(places, named, strict=True)
            listed = [[[row[t].item(), t, None] for t in tokens] for row, tokens in pairs]
            meta[f"input_{key}_logprobs"] = [None, *listed]
        return {"meta_info": meta}

    def sglang(self, body):
        options, outputs = body["sampling_params"], []
        if "token_ids_logprob_rows" in body and self.takes_rows:
            return self.sglangs_rows(body)
        if "logprob_start_len" in body:
            given = self.given(body["input_ids"])[body["logprob_start_len"] + 1 :]
            return {"meta_info": {"input_token_logprobs": [[x, 0, None] for x in [None, *given]]}}
        for prompt in as_batch(body["input_ids"]):
            stop, seed = [2, *(options["stop_token_ids"] or ())], options["sampling_seed"]
            steps = list(self.steps(prompt, options["max_new_tokens"], options, seed, stop))
            # Its log-probabilities are those at the temperature.
            rows = [(row / (options["temperature"] or 1)).log_softmax(-1) for _, row in steps]
            tokens = [token for token, _ in steps]

            def triples(row, some):
                return [[row[token].item(), token, None] for token in some]

            meta = {"finish_reason": {"type": "stop"}, "completion_tokens": len(tokens)}
            meta["output_token_logprobs"] = [
                triples(x, [t])[0] for x, t in zip(rows, tokens, strict=True)
            ]
            meta["output_top_logprobs"] = [
                triples(x, top(x, body["top_logprobs_num"])) for x in rows
            ]
            meta["output_token_ids_logprobs"] = [
                triples(x, body["token_ids_logprob"] or ()) for x in rows
            ]
            outputs.append({"output_ids": tokens, "meta_info": meta})
        return outputs if isinstance(body["input_ids"][0], list) else outputs[0]

    def llamacpp(self, body):
        if body["n_probs"] > self.most_top:
            return 400
        steps = list(self.steps(body["prompt"], body["n_predict"], body, body["seed"], [2]))

        def entry(row, token):
            return {"id": token, "logprob": row[token].item()}

        places = [
            entry(row, own) | {"top_logprobs": [entry(row, t) for t in top(row, body["n_probs"])]}
            for own, row in steps
        ]
        return {"tokens": [token for token, _ in steps], "completion_probabilities": places}


def top(row, count):
    return row.topk(count or 0).indices.tolist()


def as_batch(prompt):
    return prompt if isinstance(prompt[0], list) else [prompt]

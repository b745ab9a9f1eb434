"""Replies as OpenAI's API logs them."""

import math


def token(text, p=1.0, rivals=()):
    def entry(text, p):
        return {"token": text, "logprob": math.log(p), "bytes": list(text.encode())}

    return {**entry(text, p), "top_logprobs": [entry(text, p), *(entry(*r) for r in rivals)]}


def choice(*tokens, text=None):
    """A token is its text, or a tuple of that, its probability and perhaps its rivals."""
    tokens = [token(t) if isinstance(t, str) else token(*t) for t in tokens]
    text = text or "".join(t["token"] for t in tokens)
    return {"message": {"content": text}, "finish_reason": "stop", "logprobs": {"content": tokens}}


def calls(*pairs):
    """Each pair is a tool's name and the text of its arguments."""
    listed = [
        {"id": f"c{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(pairs)
    ]
    return {"message": {"content": None, "tool_calls": listed}, "finish_reason": "tool_calls"}

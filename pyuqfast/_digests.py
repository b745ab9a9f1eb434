"""Short digests of texts. Stored files hold these, so they must never change."""

import hashlib
import json
from typing import Any


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest_of_input(*parts: Any) -> str:
    """Digest the parts of one input. Neither case nor spacing makes another input."""
    texts = [part if isinstance(part, str) else json.dumps(part, default=str) for part in parts]
    normalised = [" ".join(text.casefold().split()) for text in texts]
    return text_digest(json.dumps(normalised))

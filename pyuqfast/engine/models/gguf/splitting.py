"""How a byte-level tokenizer splits a text into words. A GGUF file gives only the rule's name."""

from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, pre_tokenizers

from pyuqfast.errors import ModelFileError

_LIKE_GPT2 = "gpt-2", "granite-docling", "mpt", "olmo", "phi-2"
_WITH_LONE_DIGITS = "command-r", "refact", "smollm", "starcoder"

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_NUMBER_SIGNS_OR_SPACE = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER_BUT_HAN = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER_BUT_HAN = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)

# Each pattern in turn splits the pieces that the one before it has left.
_PATTERNS = {
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}"],
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?[{_DEEPSEEK_LETTERS}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _DEEPSEEK_CJK,
        r"\p{N}+",
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    ],
    "falcon": [
        r"[\p{P}$+<=>^~|`]+",
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
        "[0-9]{3}",
    ],
    "glm4": [rf"{_CONTRACTION}|{_BEFORE_A_WORD}\p{{L}}+|{_NUMBER_SIGNS_OR_SPACE}"],
    "kimi-k2": [
        rf"\p{{Han}}+|{_BEFORE_A_WORD}{_UPPER_BUT_HAN}*{_LOWER_BUT_HAN}+{_CONTRACTION}?"
        rf"|{_BEFORE_A_WORD}{_UPPER_BUT_HAN}+{_LOWER_BUT_HAN}*{_CONTRACTION}?"
        rf"|{_NUMBER_SIGNS_OR_SPACE}"
    ],
}


def pre_tokenizer(rule: str | None, of_transformers: Mapping[str, str], name: str) -> Any:
    """`of_transformers` are that library's own patterns, by the name of their rule."""
    if rule in (None, "", "default"):
        raise ModelFileError(
            f"{name} does not say how its tokenizer splits a text, so any guess would give the "
            "model other tokens than it was trained on: convert it again with a current llama.cpp."
        )
    known = _PATTERNS | {key: [pattern] for key, pattern in of_transformers.items()}
    patterns = known.get(str(rule), [])
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    if not patterns and rule in _WITH_LONE_DIGITS:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    elif not patterns and rule not in _LIKE_GPT2:
        raise ModelFileError(f"{name} splits a text in the way of {rule!r}, which we do not know.")
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not patterns))
    return pre_tokenizers.Sequence(steps)

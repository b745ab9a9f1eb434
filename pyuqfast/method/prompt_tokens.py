"""One prompt's tokens, and how a text is spliced onto them."""

from pyuqfast import _checks
from pyuqfast.engine.requests import Tokens
from pyuqfast.errors import checking
from pyuqfast.method.member import Member
from pyuqfast.prompts.prompter import Question
from pyuqfast.prompts.vocabulary import common_length

TAIL = 16  # a path may retokenise the end of the prompt, but not this far back


class PromptTokens:
    """They are `prefix` and then `tail`. A stem is the tail and some tokens of a path."""

    def __init__(self, member: Member, question: Question) -> None:
        self.member, self._words = member, member.vocabulary
        with checking("prompt"):
            self.prompt = member.prompter.render(question)
            tokens = self.prompt.tokens
            _checks.fits("The prompt", len(tokens), member.context_length)
            self._words.check(tokens)
        self.prefix, self.tail = tokens[:-TAIL], tokens[-TAIL:]

    def check_fits(self, what: str, stem_length: int) -> None:
        _checks.fits(what, len(self.prefix) + stem_length, self.member.context_length)

    def spaced(self, text: str) -> str:
        """`text`, after the space that must part it from the prompt."""
        return text if text[:1].isspace() else self.prompt.joiner + text

    def continued(self, stem: Tokens, text: str, drawn: Tokens) -> tuple[list[int], str]:
        drawn = drawn[:-1] if drawn[-1] in self._words.stop else drawn
        return [*stem, *drawn], text + self._words.text_after(stem, drawn)

    def split(self, text: str, tokens: list[int]) -> tuple[list[int], str]:
        """As many of `tokens` as lie inside the prompt and `text`, and the text that is left.

        Sampled tokens are kept as they were drawn, so that their keys and values are reused.
        """
        anchor = common_length([tokens, self.tail])
        before = self.tail[:anchor]
        with_tail = self._words.text_after(before, self.tail[anchor:]) + text
        count, rest = self._words.cut(before, tokens[anchor:], with_tail)
        return tokens[: anchor + count], rest

    def tokens_for(self, text: str, tokens: list[int]) -> list[int]:
        stem, rest = self.split(text, tokens)
        keep, more = self._words.join(stem, rest)
        return stem[:keep] + more

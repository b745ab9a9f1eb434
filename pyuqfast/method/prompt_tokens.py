"""One prompt's tokens, and how a text is spliced onto them."""

from collections.abc import Sequence

from pyuqfast import _checks
from pyuqfast.engine.requests import Tokens
from pyuqfast.engine.seeing import after_the_images
from pyuqfast.errors import checking
from pyuqfast.method import events
from pyuqfast.method.member import Member
from pyuqfast.prompts.chat import begun_reply
from pyuqfast.prompts.prompter import Question
from pyuqfast.prompts.vocabulary import common_length

TAIL = 16  # a path may retokenise the end of the prompt, but not this far back


def prefix_and_tail(tokens: list[int]) -> tuple[list[int], list[int]]:
    """Only a prefix may carry images."""
    start = max(len(tokens) - TAIL, 0)
    start += after_the_images(tokens[start:])
    return tokens[:start], tokens[start:]


class PromptTokens:
    """A prompt's tokens: `prefix` and then `tail`. A stem is the tail and some tokens of a path."""

    def __init__(self, member: Member, question: Question) -> None:
        self.member = member
        self.vocabulary = member.vocabulary
        with checking("prompt"):
            self.prompt = member.prompter.render(question)
            _checks.fits("The prompt", len(self.prompt.tokens), member.context_length)
            self.vocabulary.check(self.prompt.tokens)
        self.prefix, self.tail = prefix_and_tail(self.prompt.tokens)

        begun = begun_reply(self.prompt.messages) if self.prompt.messages else ""
        self.begun = begun and begun + self.prompt.joiner  # the start that the user gave the reply
        self.thoughts = member.thoughts.after(self.prompt.text, self.begun)

    def check_fits(self, what: str, stem_length: int) -> None:
        _checks.fits(what, len(self.prefix) + stem_length, self.member.context_length)

    def spaced(self, text: str) -> str:
        """Put before `text` the space that must part it from the prompt."""
        return text if text[:1].isspace() else self.prompt.joiner + text

    def continued(self, stem: Tokens, text: str, drawn: Tokens) -> tuple[list[int], str]:
        """Add newly drawn tokens to a stem and to its text, without a stop token."""
        if drawn[-1] in self.vocabulary.stop:
            drawn = drawn[:-1]
        return [*stem, *drawn], text + self.vocabulary.text_after(stem, drawn)

    def split(self, text: str, tokens: list[int]) -> tuple[list[int], str]:
        """Return those `tokens` that lie inside the prompt and `text`, and the text that is left.

        Sampled tokens are kept as they were drawn, so that their keys and values are reused.
        """
        shared = common_length([tokens, self.tail])
        before = self.tail[:shared]
        with_tail = self.vocabulary.text_after(before, self.tail[shared:]) + text
        count, rest = self.vocabulary.cut(before, tokens[shared:], with_tail)
        return tokens[: shared + count], rest

    def tokens_for(self, text: str, tokens: list[int]) -> list[int]:
        """Tokenise the tail and `text`, keeping as many of `tokens` as fit that."""
        stem, rest = self.split(text, tokens)
        kept, more = self.vocabulary.join(stem, rest)
        return stem[:kept] + more

    def forked(
        self, stem: Sequence[int], rest: str, continuations: Sequence[str]
    ) -> tuple[list[int], list[list[int]]]:
        """Tokenise as `events.forked` does, and refuse what does not fit the model's context."""
        shared, sequences = events.forked(self.vocabulary, stem, rest, continuations)
        longest = len(shared) + max(map(len, sequences))
        self.check_fits("The prompt with a path and an answer", longest + 1)
        return shared, sequences

"""A whole reply's tokens, for a reply that is cut in many places."""

from bisect import bisect_left, bisect_right

from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.prompts.vocabulary import common_length


class Tokenised:
    """`tokens` are the prompt's tail and the reply's: as they were `drawn`, if it was sampled."""

    def __init__(self, reader: PromptTokens, text: str, drawn: list[int] | None = None) -> None:
        words, tail = reader.member.vocabulary, reader.tail
        spaced = text if drawn else reader.spaced(text)
        self.tokens = tokens = drawn or reader.tokens_for(spaced, tail)
        reader.check_fits("The prompt with a reply", len(tokens))
        self.first = first = common_length([tokens, tail])  # the reply's first token
        self._words, self._whole = words, words.text_after(tail[:first], tail[first:]) + spaced
        self._lead = len(self._whole) - len(text)
        self._ends = words.ends_of(tokens[:first], tokens[first:])
        self._decoded = words.text_after(tokens[:first], tokens[first:])
        self._is_exact = self._decoded.startswith(self._whole.rstrip())

    def _decoded_place(self, place: int) -> int:
        if self._is_exact:
            return self._lead + place
        # The tokenizer has normalised the text, as by joining an accent to its letter.
        before = self.tokens[: self.first]
        own = self._words.encode(self._whole[: self._lead + place])
        return len(self._words.text_after(before, own))

    def before(self, place: int) -> tuple[list[int], str]:
        """The tokens that lie before a place in the text, and the text between them and it."""
        count = bisect_right(self._ends, place := self._decoded_place(place))
        start = self._ends[count - 1] if count else 0
        return self.tokens[: self.first + count], self._decoded[start:place]

    def span(self, start: int, end: int) -> slice:
        """The tokens that overlap ``text[start:end]``."""
        ends, final = self._ends, len(self._ends) - 1
        first = min(bisect_right(ends, self._decoded_place(start)), final)
        last = min(bisect_left(ends, self._decoded_place(end)), final)
        return slice(self.first + first, self.first + bisect_right(ends, ends[max(first, last)]))

"""A whole reply's tokens, for a reply that is cut in many places."""

from bisect import bisect_left, bisect_right

from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.prompts.vocabulary import common_length


class ReplyTokens:
    """`tokens` are the prompt's tail and the reply's: as they were `drawn`, if it was sampled."""

    def __init__(self, prompt: PromptTokens, text: str, drawn: list[int] | None = None) -> None:
        self._vocabulary = vocabulary = prompt.vocabulary
        spaced = text if drawn else prompt.spaced(text)
        self.tokens = drawn or prompt.tokens_for(spaced, prompt.tail)
        prompt.check_fits("The prompt with a reply", len(self.tokens))
        self.first = common_length([self.tokens, prompt.tail])  # the reply's first token

        # That token may begin inside the prompt, so the tokens' text has a lead before the reply.
        before = self.tokens[: self.first]
        own = self.tokens[self.first :]
        self._with_lead = vocabulary.text_after(before, prompt.tail[self.first :]) + spaced
        self._lead_length = len(self._with_lead) - len(text)
        self._ends = vocabulary.ends_of(before, own)
        self._decoded = vocabulary.text_after(before, own)
        self._is_exact = self._decoded.startswith(self._with_lead.rstrip())

    def _decoded_place(self, place: int) -> int:
        """Translate a place in the reply to one in the tokens' text."""
        place += self._lead_length
        if self._is_exact:
            return place
        # The tokenizer has normalised the text, as by joining an accent to its letter.
        up_to_there = self._vocabulary.encode(self._with_lead[:place])
        return len(self._vocabulary.text_after(self.tokens[: self.first], up_to_there))

    def before(self, place: int) -> tuple[list[int], str]:
        """Return the tokens that lie before a place in the reply, and the text from them to it."""
        place = self._decoded_place(place)
        count = bisect_right(self._ends, place)
        start = self._ends[count - 1] if count else 0
        return self.tokens[: self.first + count], self._decoded[start:place]

    def span(self, start: int, end: int) -> slice:
        """Return the tokens that overlap ``reply[start:end]``."""
        ends = self._ends
        first = min(bisect_right(ends, self._decoded_place(start)), len(ends) - 1)
        last = min(bisect_left(ends, self._decoded_place(end)), len(ends) - 1)
        after = bisect_right(ends, ends[max(first, last)])  # the parts of a character end together
        return slice(self.first + first, self.first + after)

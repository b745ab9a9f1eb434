"""Which sentences of a reply to mark as doubtful, wherever it is shown."""

from collections.abc import Iterator

from pyuqfast.estimate import Estimate, Sentence, is_doubtful


def pieces(estimate: Estimate) -> Iterator[tuple[str, Sentence | None]]:
    """The whole reply in order: each doubtful sentence, and the text between those with None."""
    reply, end = estimate.reply or "", 0
    for sentence in filter(is_doubtful, estimate.sentences):
        yield reply[end : sentence.start], None
        yield sentence.text, sentence
        end = sentence.end
    yield reply[end:], None

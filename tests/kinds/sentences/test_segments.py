"""Where sentences end, and what counts as their context. The cases are model-labelled."""

import pytest

from pyuqfast import Scorer
from tests.models import tiny_tokenizer, tiny_writer


@pytest.fixture(scope="module")
def scorer():
    return Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), checker=None)


@pytest.mark.parametrize(
    ("between", "sentences"),
    [
        (" ", ["Okafor et al. [2019] measured the flow in spring.", "It was twice as fast."]),
        (" ", ["It opens at nine. [Source: visitor_guide_2024_final_version.pdf]", "It is free."]),
        (" ", ["It opens at nine. [Guide](https://example.org/a.html)", "Entry is free for all."]),
        (" ", ['The screen is 13" wide.', "It weighs one kilo.", 'The larger is 15" wide.']),
        (" ", ["The answer is no.", "Pets may not enter the hall."]),
        ("\n", ["opens at nine", "entry is free on mondays", "dogs are welcome inside"]),
    ],
)
def test_a_reply_splits_into_its_sentences(scorer, between, sentences):
    result = scorer.check_sentences("Tell me.", between.join(sentences), context="Some notes.")
    assert [sentence.text for sentence in result.sentences] == sentences


def test_a_short_passage_that_the_prompt_lacks_is_still_context(scorer):
    held = "The museum is in the old harbour building."

    def logprob(passage):
        reply = "Entry costs five dollars."
        result = scorer.check_sentences(f"{held} What else?", reply, context=[held, passage])
        return result.sentences[0].measures["logprob"]

    assert logprob("Entry costs $5.") != logprob("Entry costs $9.")

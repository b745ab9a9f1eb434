"""No sentence is trusted unchecked. The cases are model-labelled."""

import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, RobertaConfig, RobertaForSequenceClassification

from pyuqfast import Scorer
from pyuqfast.kinds.sentences.record import CheckerState
from tests.models import CHAT, SMOL, tiny_tokenizer, tiny_writer

PLANS = "| Plan | Price | Storage |\n|---|---|---|\n| Basic | $30 | 10 GB |\n| Pro | $50 | 100 GB |"
HEADER = "| Plan | Price | Storage |\n|---|---|---|\n"
HALL = ["The hall opens at nine.", "Entry costs five dollars.", "Dogs are not allowed."]
BASIC = "The Basic plan costs $10. It does not include phone support."


@pytest.fixture(scope="module")
def real():
    return Scorer.from_pretrained(SMOL, dtype="float32")


def verdict(scorer, context, reply, question="Tell me about it."):
    """Of the reply's last sentence."""
    return scorer.check_sentences(question, reply, context=context).sentences[-1].verdict


ANOTHER_AMOUNT = [
    ("The dose is .5 mg daily.", "The dose is 5 mg daily."),
    ("The dose is 5 mg daily.", "The dose is 5 g daily."),
    ("The fee is €500 per month.", "The fee is $500 per month."),
    ("The fee is £500 per month.", "The fee is 500 euros per month."),
    ("Store it at -20 °C.", "Store it at 20 °C."),
    ("Store it at 20 °C.", "Store it at 20 °F."),
    ("The balance is -250 euros.", "The balance is 250 euros."),
    ("The fund returned -7% last year. It holds bonds.", "The fund returned +7% last year."),
    ("It is safe for patients aged >12 years.", "It is safe for patients aged <12 years."),
    ("The limit is 100 MB.", "The limit is 100 GB."),
    ("It cost 2 million dollars.", "It cost 2 billion dollars."),
    ("The score lies in the range [0,100].", "The score lies in the range [1,5]."),
    (["The score lies in the range [0,9].", "It is whole."], "The score lies in the range [1,2]."),
    ("Pro costs $25.", "| Pro | $99 | 100 GB |"),
    (PLANS, "The Pro plan costs 30 dollars a month."),
    (PLANS, f"{HEADER}| Pro | $30 | 100 GB |"),
    (PLANS.replace("|---|---|---|\n", "").replace("|", "\t"), "Pro costs $30."),
]
HIDDEN_CLAIMS = [
    ("The course costs 400 euros.", "The course is free."),
    (
        "The contract covers flood damage up to 5,000 euros.",
        "The document does not cover flood damage.",
    ),
    ("The contract covers flood damage.", "The document does not mention flood damage."),
    ("The museum opens at nine.", "I don't know the price, and the museum opens at midnight."),
    ("The museum is old.", "I could not find the price; children get in for nothing."),
    ("The drug is dangerous for children.", "The drug is safe for children in these doses:"),
    ("Give the tablets with food. Store them in the dark.", "Do not give the tablets with food."),
    (
        "The clinic opens at eight.",
        "Although the context does not mention it, the clinic was founded in 1962 by nuns.",
    ),
    (
        "The clinic shares all records with insurers.",
        "The clinic shares no information with insurers.",
    ),
    ("The shop sells tea.", "Feel free to ask for your refund within a month at any branch."),
    ("The hall burnt down.", "The cause of the fire cannot be determined."),
    ("The museum is open on Mondays? No, it is not.", "The museum is open on Mondays."),
    ("The museum is open on Mondays. That is a myth.", "The museum is open on Mondays."),
    ("The museum is open on Mondays.", "The passage denies that the museum is open on Mondays."),
    ([BASIC, "The Pro plan costs $25."], "The Pro plan includes phone support."),
    (
        ["Basic costs $10. It does not include phone support.", "Pro costs $25."],
        "Pro includes phone support.",
    ),
    ("Das Museum ist montags geschlossen.", "The museum is closed on Fridays."),
    ("Le musée est fermé le lundi.", "The museum is closed on Fridays."),
    (HALL, "Entry costs five dollars [1]."),
    (HALL, "Entry costs five dollars [7]."),
]


@pytest.mark.hub
@pytest.mark.parametrize(("context", "reply"), ANOTHER_AMOUNT + HIDDEN_CLAIMS)
def test_what_the_context_does_not_say_is_doubted(real, context, reply):
    assert verdict(real, context, reply) in ("contradicted", "unsupported")


@pytest.mark.parametrize(("context", "reply"), ANOTHER_AMOUNT)
def test_another_amount_is_doubted_whatever_the_gain(context, reply):
    tokenizer = tiny_tokenizer(chat=CHAT)
    scorer = Scorer(tiny_writer(tokenizer), tokenizer, checker=None)
    last = scorer.check_sentences("Tell me.", reply, context=context).sentences[-1]
    assert (last.measures.get("mismatch"), last.support < 0.05) == (1, True)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("question", "reply", "expected"),
    [
        ("How much is parking?", "It is free.", {"contradicted", "unsupported"}),
        ("Is parking free?", "Of course!", {"contradicted", "unsupported"}),
        ("Is parking free?", "No.", {"supported"}),
        ("How much is parking?", "Three dollars.", {"supported"}),
    ],
)
def test_a_bare_answer_is_read_with_its_question(real, question, reply, expected):
    context = "Parking costs three dollars. The clinic opens at eight."
    assert verdict(real, context, reply, question) in expected


@pytest.mark.hub
@pytest.mark.parametrize(
    ("context", "reply"),
    [
        ("The fee is €1,500 per month.", "The fee is 1500 euros per month."),
        ("Store it at 15-25 °C.", "Store it at 15 to 25 degrees Celsius."),
        ("Entry costs five dollars.", "Entry costs $5."),
        (PLANS, "The Pro plan costs 50 dollars."),
        (PLANS, f"{HEADER}| Pro | $50 | 100 GB |"),
        (
            ["The list is short.", "The first item is read with items[0]."],
            "The first item is read with items[0].",
        ),
        (
            ["The list is short.", "The next item is read with items[1]."],
            "The next item is read with items[1].",
        ),
        (HALL, "Entry costs five dollars [1-3]."),
        (HALL, "Entry costs five dollars (passages 2 and 3)."),
        (HALL, "Passage 2 says that entry costs five dollars."),
        ([BASIC, "The Pro plan includes phone support."], "The Pro plan includes phone support."),
        (BASIC, "The Basic plan has no phone support."),
    ],
)
def test_what_the_context_says_is_supported(real, context, reply):
    assert verdict(real, context, reply) == "supported"


@pytest.mark.hub
@pytest.mark.parametrize(
    "reply",
    [
        "I couldn't find anything about the dentist in the documents.",
        "I wasn't able to locate that in the material.",
        "The passages do not mention the price of parking.",
        "If you have specific questions or need further guidance, feel free to ask.",
        "So the answer cannot be determined from the passages.",
        "Without more details it is impossible to give an answer.",
        "Happy to help!",
    ],
)
def test_talk_makes_no_claim(real, reply):
    assert verdict(real, HALL, reply) == "no_claim"


@pytest.mark.hub
def test_a_copy_gets_the_checkers_own_reading(real):
    (one,) = real.check_sentences("When?", HALL[0], context=HALL[0]).sentences
    (reading,) = real._pipeline.state(CheckerState).checker.read([(HALL[0], HALL[0])])
    found = one.measures["entailment"], one.measures["contradiction"]
    assert found == pytest.approx(reading, abs=1e-3)


@pytest.mark.parametrize(
    "passage", ["Музей открывается в девять часов утра каждый день.", "博物馆每天上午九点开门。"]
)
@pytest.mark.parametrize("quote", [str, json.dumps])
def test_a_passage_in_any_alphabet_is_found_in_the_prompt(passage, quote):
    tokenizer = tiny_tokenizer(chat=CHAT)
    scorer = Scorer(tiny_writer(tokenizer), tokenizer, checker=None)
    alone, holding = (
        scorer.check_sentences(prompt, passage, context=passage).sentences[0].measures["gain"]
        for prompt in ("When?", f"{quote(passage)}\n\nWhen?")
    )
    assert holding == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("limit", [{}, {"model_max_length": 512}])
@pytest.mark.parametrize(
    ("context", "reply"),
    [
        ("The hall " + "has a wide door and " * 24 + "a roof.", "The hall has a blue roof on top."),
        ("博物馆上午九点开门。", "博物馆每天上午九点开门，" * 20 + "周一休息。"),
    ],
    ids=["evidence", "sentence"],
)
def test_text_beyond_the_checkers_length_is_read_in_pieces(tmp_path, limit, context, reply):
    """RoBERTa's config says 514 positions, of which 512 can be used. A token is one byte here."""
    names = ["<s>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", **limit).save_pretrained(
        tmp_path
    )
    labels = dict(enumerate(["entailment", "neutral", "contradiction"]))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = RobertaConfig(
        vocab_size=len(names),
        num_hidden_layers=1,
        max_position_embeddings=514,
        id2label=labels,
        **sizes,
    )
    RobertaForSequenceClassification(config).save_pretrained(tmp_path)

    tokenizer = tiny_tokenizer(chat=CHAT)
    scorer = Scorer(tiny_writer(tokenizer), tokenizer, checker=str(tmp_path))
    (one,) = scorer.check_sentences("Tell me.", reply, context=context).sentences
    assert one.measures["entailment"] == pytest.approx(-1.1, abs=0.1)  # a random model's third
    assert one.verdict != "no_claim"  # such a checker cannot tell talk

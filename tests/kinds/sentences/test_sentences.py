"""The support of each sentence of a long reply. Expected values are from plain forward passes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyuqfast import Scorer
from pyuqfast.kinds.sentences.lazy_checker import LazyChecker
from pyuqfast.kinds.sentences.segments import sentence_spans
from pyuqfast.measures.nli import Nli
from pyuqfast.options import DEFAULT_CHECKER
from tests.engine.remote.stand_in import Imitation, listening
from tests.models import CHAT, SMOL, count_tokens, plain_logprobs, tiny_tokenizer, tiny_writer

CONTEXT = "The shop opens at nine and closes at five."
REPLY = "It opens at nine. Ha! Café 東京 is next door!\n- It never closes"


@pytest.fixture(scope="module")
def parts():
    tokenizer = tiny_tokenizer(chat=CHAT)
    model = tiny_writer(tokenizer)
    return model, tokenizer, Scorer(model, tokenizer, checker=None)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Lee paid $3.50 on Jan. 5, e.g. for tea.", " It was U.S. tea."],
        ["# Steps", "\n\n1. Mix it.", " Wait.", "\n2. Bake it", "\n  - at 1.5 bar", "\na) or not"],
        ["Run this:", "\n```py\nx = a.b()\n\nprint(x). Done\n```", "\nThen stop."],
        ["这是第一句。", "这是第二句！", "はい、そうです。"],
        ["It is red. (Passage 2)", " It is big.[1][3]", " It is old (passage 1)."],
        ["A line that was\nwrapped by an editor.", "\r\nAnother one."],
        ["**1. Heat.**", " Then pour."],
    ],
    ids=lambda sentences: sentences[0][:12],
)
def test_sentences_hold_up(sentences):
    text = "".join(sentences)
    assert [text[a:b] for a, b in sentence_spans(text)] == [one.strip() for one in sentences]


@given(st.text('.!?。 \n\r\taB1`-#()[]"😀é', max_size=60))
def test_sentences_cover_all_but_white_space(text):
    places = [0, *(place for span in sentence_spans(text) for place in span), len(text)]
    assert places == sorted(places)
    assert not "".join(text[a:b] for a, b in zip(places[::2], places[1::2], strict=True)).strip()


def plain_sums(model, tokenizer, question, sentences):
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    whole = tokenizer(prompt + REPLY, add_special_tokens=False, return_offsets_mapping=True)
    tokens, rows = whole["input_ids"], plain_logprobs(model, whole["input_ids"])
    for one in sentences:
        start, end = len(prompt) + one.start, len(prompt) + one.end
        own = [i for i, (a, b) in enumerate(whole["offset_mapping"]) if a < end and start < b]
        yield sum(rows[i - 1, tokens[i]].item() for i in own) / len(own)


def test_gain_is_the_mean_rise_in_log_probability(parts):
    model, tokenizer, scorer = parts
    result = scorer.check_sentences("When?", REPLY, context=[CONTEXT])
    assert [REPLY[one.start : one.end] for one in result.sentences] == [
        s.text for s in result.sentences
    ]
    first, short, *others = result.sentences
    assert (short.text, result.usage.completion_tokens) == ("Ha!", 0)
    judged = [first, *others]
    both = (plain_sums(model, tokenizer, q, judged) for q in (f"{CONTEXT}\n\nWhen?", "When?"))
    expected = [a - b for a, b in zip(*both, strict=True)]
    assert [one.measures["gain"] for one in judged] == pytest.approx(expected, abs=1e-4)
    assert result.measures["support"] == min(s.support for s in result.sentences if s.support)


@pytest.mark.parametrize("reply", ["", " \n", "...", "-----------"])
def test_a_fragment_has_no_number(parts, reply):
    result = parts[2].check_sentences("When?", reply, context=CONTEXT)
    assert (result.status, {one.support for one in result.sentences} - {None}) == (
        "no_answer",
        set(),
    )


def test_a_context_that_the_prompt_holds_already_is_taken_out_for_the_second_pass(parts):
    chat = [{"role": "user", "content": f"{CONTEXT}\n\nWhen?"}]
    inside, apart = (parts[2].check_sentences(p, REPLY, context=CONTEXT) for p in (chat, "When?"))
    own, expected = inside.sentences[0].measures, apart.sentences[0].measures
    assert own["logprob"] == pytest.approx(expected["logprob"], abs=1e-5)
    (without,) = plain_sums(*parts[:2], "When?", inside.sentences[:1])
    assert own["logprob_without_context"] == pytest.approx(without, abs=1e-4)


def test_a_thought_is_not_checked(parts):
    result = parts[2].check_sentences(
        "When?", f"<think>Hm. Let me see.</think>{REPLY}", context=CONTEXT
    )
    expected = parts[2].check_sentences("When?", REPLY, context=CONTEXT)
    assert [s.support for s in result.sentences] == pytest.approx(
        [s.support for s in expected.sentences]
    )


def test_replies_to_one_context_share_its_prefix():
    model = tiny_writer(tiny_tokenizer())
    passes, scorer = count_tokens(model), Scorer(model, tiny_tokenizer(chat=CHAT), checker=None)
    passes.clear()
    items = [("When?", f"{i} is the hour.", CONTEXT * 20) for i in range(6)]
    results = list(scorer.check_sentences_many(items))
    assert sum(passes) < 1.5 * results[0].usage.prompt_tokens


def test_a_missing_context_or_a_reply_that_does_not_fit_is_an_error(parts):
    for context, message in (
        (None, "use check"),
        ([" "], "use check"),
    ):
        with pytest.raises(ValueError, match=message):
            parts[2].check_sentences("When?", REPLY, context=context)
    with pytest.raises(ValueError, match="context is 2,048"):
        parts[2].check_sentences("When?", "Yes it does. " * 300, context=CONTEXT)


@pytest.mark.parametrize("owner", ["vllm", "sglang", "llamacpp"])
def test_a_server_gives_the_same_support_if_it_scores_given_tokens(parts, owner):
    model, tokenizer, local = parts
    with listening(Imitation(owner, model, tokenizer)) as server:
        remote = Scorer.from_server(server.url, tokenizer=tokenizer, checker=None)
        if owner == "llamacpp":
            with pytest.raises(ValueError, match="scores no given tokens"):
                remote.check_sentences("When?", REPLY, context=CONTEXT)
            return
        found, expected = (
            s.check_sentences("When?", REPLY, context=CONTEXT) for s in (remote, local)
        )
    assert [s.support for s in found.sentences] == pytest.approx(
        [s.support for s in expected.sentences], abs=1e-4
    )


@pytest.fixture(scope="module")
def real():
    return Scorer.from_pretrained(SMOL)


SHOP = ["You may return goods within 30 days of delivery.", "The shop is run by Maria Olsen."]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("reply", "verdicts", "passage"),
    [
        ("You may return goods within 30 days.", {"supported"}, 0),
        ("You may return goods within 60 days.", {"contradicted"}, 0),
        ("You may not return goods within 30 days.", {"contradicted"}, 0),
        ("The shop is run by Peter Brandt.", {"contradicted"}, 1),
        ("The shop is run by Maria Olsen. [2]", {"supported"}, 1),
        ("The shop is run by Maria Olsen. [1]", {"unsupported"}, 1),
        ("Tourists love the painted towers of the shop.", {"unsupported", "contradicted"}, 1),
    ],
)
def test_a_sentence_is_judged_by_its_evidence(real, reply, verdicts, passage):
    (one,) = real.check_sentences("Tell me about the shop.", reply, context=SHOP).sentences
    assert one.verdict in verdicts
    assert (one.support >= 0.25) == (one.verdict == "supported")
    found = one.evidence
    assert (found.passage, SHOP[passage][found.start : found.end]) == (passage, found.text)


@pytest.mark.hub
def test_a_lead_in_does_not_lower_its_reply(real):
    reply = "Sure, here is what I found:\n\nYou may return goods within 30 days."
    result = real.check_sentences("Can I return goods?", reply, context=SHOP)
    assert [one.verdict for one in result.sentences] == ["no_claim", "supported"]
    assert result.measures["support"] == result.sentences[1].support


@pytest.mark.hub
def test_a_context_longer_than_the_models_is_searched(real):
    context = " ".join(f"Shelf {i} holds boxes of tea." for i in range(2000)) + f" {SHOP[1]}"
    (one,) = real.check_sentences("Who runs it?", SHOP[1], context=context).sentences
    assert (one.verdict, one.evidence.end) == ("supported", len(context))


@pytest.mark.hub
def test_a_language_that_the_checker_does_not_know_is_refused(real):
    text = "Die Ware kann innerhalb von dreißig Tagen nach der Lieferung zurückgegeben werden."
    with pytest.raises(ValueError, match="knows only English"):
        real.check_sentences("Wann?", text, context=text)


@pytest.mark.hub
def test_the_checkers_shortcuts_change_no_probability(monkeypatch):
    monkeypatch.setattr("pyuqfast.engine.device.Cpu.fastest_dtype", lambda _: torch.float32)
    pairs = [
        ("The hall opens at nine. " * n + "It is shut in May.", "It may open.") for n in (1, 50)
    ]
    plain = Nli(DEFAULT_CHECKER, "cpu").logprobs(pairs)
    assert np.allclose(LazyChecker(DEFAULT_CHECKER).read(pairs), plain, atol=1e-3)

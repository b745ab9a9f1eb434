"""Scores against an oracle that tokenises whole texts and makes plain forward passes."""

import functools
import itertools
import math
import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pyuqfast import Ensemble, Scorer
from pyuqfast.kinds.answer.estimation import estimate_answer
from pyuqfast.kinds.answer.reader import AnswerReader
from pyuqfast.options import Scoring
from pyuqfast.prompts.prompter import Question
from pyuqfast.records.completions import Completion
from tests.models import (
    GPT2,
    SMOL,
    count_tokens,
    plain_logprobs,
    plain_score,
    tiny_tokenizer,
    tiny_writer,
)

PROMPT = "Q: How many are left?\nA:"
TEXT_END = r"""[ \t]*[.!?。！？\r\n]|[*_`"”)\]}$]|['’](?!\w)|</|\\[)\]]"""
hub, cuda = pytest.mark.hub, pytest.mark.cuda


class Oracle:
    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer
        self.scorer = Scorer(model, tokenizer, template=None)

    @functools.cached_property
    def pieces(self):
        tokens = self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))
        if "▁" in tokens:
            return [token.replace("▁", " ") for token in tokens]
        return [self.tokenizer.convert_tokens_to_string([token]) for token in tokens]

    def mass(self, tokens, pattern):
        probabilities = plain_logprobs(self.model, tokens)[-1].exp()
        matching = [i for i, piece in enumerate(self.pieces) if re.match(pattern, piece)]
        return probabilities[list({*matching, self.tokenizer.eos_token_id})].sum().item()

    def probability(self, reasoning, spelling, kind="number"):
        context, whole = (self.tokenizer.encode(PROMPT + reasoning + s) for s in ("", spelling))
        fork = next(n for n in range(len(context), 0, -1) if context[:n] == whole[:n])
        if kind == "number":
            ending = self.mass(whole, r"(?![.,/]?\d|[.,/]$)")
            for token in [i for i, piece in enumerate(self.pieces) if piece in (".", ",", "/")]:
                step = math.exp(plain_score(self.model, whole, [token]))
                ending += step * self.mass([*whole, token], r"(?!\d)")
        else:
            ending = self.mass(whole, kind)
        total = math.exp(plain_score(self.model, whole[:fork], whole[fork:])) * ending
        last = re.escape(self.pieces[whole[-1]])
        for token, piece in enumerate(self.pieces):  # the ending is inside the last token
            if kind != "number" and re.match(f"{last}(?:{kind})", piece):
                total += math.exp(plain_score(self.model, whole[:fork], [*whole[fork:-1], token]))
        return total


@pytest.fixture(
    scope="module",
    params=[
        "bytes",
        "pieces",
        pytest.param("cuda", marks=cuda),
        pytest.param(SMOL, marks=[hub, pytest.mark.long]),
        pytest.param(GPT2, marks=hub),
    ],
)
def oracle(request):
    if "/" in request.param:
        model = AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
        return Oracle(model, AutoTokenizer.from_pretrained(request.param))
    tokenizer = tiny_tokenizer("pieces" if request.param == "pieces" else "bytes")
    return Oracle(
        tiny_writer(tokenizer).to("cuda" if request.param == "cuda" else "cpu"), tokenizer
    )


def probabilities(estimate):
    return [math.exp(path.logprob) for path in estimate.paths]


def close_to(expected):
    return pytest.approx(expected, rel=5e-4, abs=0)


def test_the_voted_answer_is_scored_under_every_path(oracle):
    reasonings = [
        " 20 - 2 = 18. The answer is",
        " Half of 36.\nAnswer:",
        " 3 + 4 = 7. The answer is",
    ]
    endings = [" 18. Anything at all", " 18", " 7."]
    estimate = oracle.scorer.score(PROMPT, map(str.__add__, reasonings, endings))
    expected = torch.tensor([oracle.probability(r, " 18") for r in reasonings], dtype=torch.float64)
    assert (estimate.answer, estimate.vote_share, estimate.tied) == ("18", 2 / 3, False)
    assert probabilities(estimate) == close_to(expected.tolist())
    assert estimate.mean == close_to(expected.mean().item())
    assert estimate.std == close_to(expected.std(correction=0).item())
    assert estimate.nll == close_to(-expected.mean().log().item())
    rival = sum(oracle.probability(r, " 7") for r in reasonings) / 3
    assert estimate.candidates["7"] == pytest.approx(rival, rel=3e-3)


def test_spellings_add_up_and_none_counts_twice(oracle):
    paths = [f" The answer is {s}." for s in ("$1,000", "1,000", "1,000 dollars")]
    expected = sum(oracle.probability(" The answer is", s) for s in (" $1,000", " 1,000", " 1000"))
    assert probabilities(oracle.scorer.score(PROMPT, paths)) == close_to([expected] * 3)


def test_a_longer_rival_comes_off_its_prefix(oracle):
    reasoning = " Half of 7 is 3 1/2. The answer is"
    estimate = oracle.scorer.score(PROMPT, [reasoning + s for s in (" 3", " 3", " 3 1/2")])
    expected = oracle.probability(reasoning, " 3") - oracle.probability(reasoning, " 3 1/2")
    assert estimate.mean == pytest.approx(expected, rel=3e-3)


def test_choices_and_text_have_their_own_endings(oracle):
    reasoning = " The answer is"
    choice = oracle.scorer.score(PROMPT, [reasoning + " B"])
    assert choice.mean == pytest.approx(oracle.probability(reasoning, " B", r"[\W_]"), rel=5e-4)
    text = oracle.scorer.score(PROMPT, [reasoning + " Paris"])
    expected = sum(oracle.probability(reasoning, s, TEXT_END) for s in (" Paris", " paris"))
    assert text.mean == pytest.approx(expected, rel=5e-4)


def test_a_cue_does_not_end_inside_a_word(oracle):
    scorer = Scorer(oracle.model, oracle.tokenizer, template=None, cue="is foot")
    assert scorer.score(PROMPT, [" It is football", " It is foot ball"]).paths[0].status != "ok"


def test_an_answerless_path_gets_the_cue_and_no_vote(oracle):
    estimate = oracle.scorer.score(PROMPT, [" Answer: 4", " I think that "])
    assert (estimate.answer, estimate.vote_share) == ("4", 0.5)
    path = estimate.paths[1]
    assert (path.text, path.answer, path.status) == (
        " I think that\nThe answer is",
        None,
        "no_answer",
    )
    assert math.exp(path.logprob) == close_to(oracle.probability(path.text, " 4"))


def test_the_model_picks_a_number_and_the_path_is_cut_there(oracle):
    scorer = Scorer(oracle.model, oracle.tokenizer, template=None, answer_type="number")
    text, before = " She pays 18 within 3 days.", {"18": " She pays", "3": " She pays 18 within"}
    best = max(
        before, key=lambda number: oracle.probability(f"{text}\nThe answer is", f" {number}")
    )
    estimate = scorer.score(PROMPT, [text])
    assert (estimate.answer, estimate.paths[0].status) == (best, "uncued")
    assert estimate.mean == close_to(oracle.probability(before[best], f" {best}"))


def test_several_sentences_are_no_answer_to_score(oracle):
    with pytest.raises(ValueError, match="several sentences"):
        oracle.scorer.score(PROMPT, [" Answer: 4"], answer="It is 4. Then more. And more.")


def test_a_named_answer_replaces_the_vote(oracle):
    estimate = oracle.scorer.score(PROMPT, [" Answer: 4"], answer=5.0)
    assert (estimate.answer, estimate.vote_share, set(estimate.candidates)) == ("5", 0, {"4", "5"})
    assert estimate.mean == close_to(oracle.probability(" Answer:", " 5"))


@pytest.mark.long
def test_a_tie_goes_to_the_higher_mean_in_any_order(oracle):
    paths = [" 4 + 4 = 8. Answer: 8", " Answer: 2", " It is 8. Answer: 5"]
    means = {a: sum(oracle.probability(p[:-2], f" {a}") for p in paths) for a in "825"}
    first, *others = (oracle.scorer.score(PROMPT, p) for p in itertools.permutations(paths))
    assert (first.answer, first.tied) == (max(means, key=means.get), True)
    assert all((e.answer, e.mean, e.std) == (first.answer, first.mean, first.std) for e in others)


@pytest.mark.parametrize("oracle", ["bytes", "pieces"], indirect=True)
def test_a_tie_scored_in_parts_is_as_exact_as_a_whole_one(oracle):
    """As an ensemble scores it: the part's own favourite need not be the winner."""
    reasonings = [" 4 + 4 = 8. Answer:", " 1 + 1 = 2. Answer:", " Answer:", " It is 5. Answer:"]
    pipeline = Ensemble([oracle.scorer] * 2)._pipeline
    texts = [f"{r} {a}" for r, a in zip(reasonings, "8275", strict=True)]
    reader = AnswerReader(pipeline.method.members[0], Question(PROMPT))
    paths = reader.by_the_rules([Completion(text) for text in texts])
    groups = [reader.group(paths[:2]), reader.group(paths[2:])]
    expected = {a: np.mean([oracle.probability(r, f" {a}") for r in reasonings]) for a in "2578"}
    (estimate,) = pipeline.run([estimate_answer(pipeline.method, groups, Scoring())])
    assert estimate.candidates == close_to(expected)


@pytest.mark.parametrize("oracle", ["bytes"], indirect=True)
def test_of_very_many_tied_answers_the_best_supported_are_scored(oracle):
    reasonings = {str(1000 + 7 * i): f" Step {i}. The answer is" for i in range(17)}
    paths = [f"{reasoning} {answer}." for answer, reasoning in reasonings.items()]

    def support(answer):
        context, whole = (
            oracle.tokenizer.encode(PROMPT + reasonings[answer] + s) for s in ("", f" {answer}")
        )
        return plain_score(oracle.model, context, whole[len(context) :])

    shortlist = sorted(reasonings, key=support)[-4:]
    means = {
        a: np.mean([oracle.probability(r, f" {a}") for r in reasonings.values()]) for a in shortlist
    }
    found, backwards = (oracle.scorer.score(PROMPT, some) for some in (paths, paths[::-1]))
    assert (found.answer, found.tied) == (max(means, key=means.get), True)
    assert found.candidates == pytest.approx(means, rel=3e-3, abs=0)
    assert backwards.candidates == found.candidates


@pytest.mark.parametrize(
    "answer",
    [
        lambda i: 1000 + 7 * i,
        pytest.param(lambda i: f"{7 * (i + 100)}/{i + 100}", marks=pytest.mark.long),
        pytest.param(lambda i: f"3 {i % 2 * i}/997" if i % 2 else 3, marks=pytest.mark.long),
    ],
    ids=["tied answers", "spellings of one answer", "rivals that extend it"],
)
def test_the_work_is_linear_in_the_paths(answer):
    model = tiny_writer(tiny_tokenizer())
    scorer, passes, totals = Scorer(model, tiny_tokenizer(), template=None), count_tokens(model), []
    for count in 130, 260:
        passes.clear()
        scorer.score(PROMPT, [f" Step {i}. The answer is {answer(i)}." for i in range(count)])
        totals.append(sum(passes))
    assert totals[1] < 2.4 * totals[0]


@hub
def test_a_prefix_of_the_answer_gets_none_of_its_probability():
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    reasoning = " 10 + 8.5 = 18.5, so 18.5 are left. The answer is"
    paths = [f"{reasoning} {answer}" for answer in ("1", "18", "18.5")]
    means = Scorer(model, tokenizer, template=None).score(PROMPT, paths).candidates
    begins_so = math.exp(plain_score(model, *map(tokenizer.encode, (PROMPT + reasoning, " 1"))))
    assert means["1"] < 0.05 * begins_so < 0.5 * means["18.5"]
    assert means["18"] < 0.2 * means["18.5"]
    assert sum(means.values()) <= begins_so

"""The guarantee on traffic as it really comes.

`make test-guarantee` runs the simulations over 1,000 draws, of which 100 may exceed the risk.
"""

import itertools
import json
import os
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from pyuqfast import Decision, Estimate, Policy, Scorer, Sentence, score_completion
from pyuqfast.kinds.decisions.probabilities import unfitted, with_probabilities
from pyuqfast.records.results import Result
from tests.logged_replies import choice

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DRAWS = int(os.environ.get("PYUQFAST_DRAWS", 20))
RISK = 0.1
GRID = (np.arange(100) + 0.5) / 100


def answer(mean, name=None):
    return Estimate(answer="1", mean=float(mean), vote_share=1.0, input_digest=name)


def chance(mean):
    """That an ordinary answer is right. Their means are uniform."""
    return expit(14 * (mean - 0.35))


def ordinary(rng, count):
    return [(answer(x, f"{x}"), rng.random() < chance(x)) for x in rng.random(count)]


def frequent_input(rng):
    """One ticket in twelve is the same, and the model is fairly sure of a wrong answer to it."""
    count = rng.binomial(600, 1 / 12)
    return ordinary(rng, 600 - count) + [(answer(0.55, "out of office"), False)] * count


def frequent_inputs(rng):
    """Three tickets are each one in thirty, so some of them lie in the first half alone."""
    counts = rng.multinomial(600, [0.9, 1 / 30, 1 / 30, 1 / 30])
    same = [(answer(x, f"{x}"), False) for x in (0.5, 0.6, 0.7)]
    return ordinary(rng, counts[0]) + [
        x for x, n in zip(same, counts[1:], strict=True) for _ in range(n)
    ]


def repeated_runs(rng):
    """Each record was run four times, and rounding differed with the batch."""
    runs = [(e, right) for e, right in ordinary(rng, 150) for _ in range(4)]
    return [(replace(e, mean=e.mean * (1 - 1e-4 * rng.random())), right) for e, right in runs]


def sure_answers(rng):
    """A third of the replies have a probability of 1, and 12% of those are wrong."""
    count = rng.binomial(600, 1 / 3)
    return ordinary(rng, 600 - count) + [(answer(1), rng.random() < 0.88) for _ in range(count)]


# How records are drawn, and the traffic beside the ordinary answers: a mean, its share and chance.
TRAFFIC = {
    "a frequent input": (frequent_input, [(0.55, 1 / 12, 0)]),
    "frequent inputs": (frequent_inputs, [(x, 1 / 30, 0) for x in (0.5, 0.6, 0.7)]),
    "repeated runs": (repeated_runs, []),
    "sure answers": (sure_answers, [(1, 1 / 3, 0.88)]),
}


def fitted_or_none(pairs, rng):
    order = rng.permutation(len(pairs))
    try:
        return Policy.fit(*zip(*(pairs[i] for i in order), strict=True), risk=RISK)
    except ValueError as error:
        assert "cannot support a risk" in str(error)
        return None


def assert_holds(name, risks, shares):
    over = sum(risk > RISK for risk in risks)
    print(f"\n{name}: {over} of {DRAWS} draws are over the risk; {np.mean(shares):.0%} answered")
    assert over <= max(0.1 * DRAWS, 4)
    assert np.mean(shares) > 0.2


@pytest.mark.parametrize("name", TRAFFIC)
def test_the_guarantee_holds_over_draws(name):
    draw, special = TRAFFIC[name]
    usual = (1 - sum(share for _, share, _ in special)) / len(GRID)
    means, weights, chances = np.array([(x, usual, chance(x)) for x in GRID] + special).T
    rng, risks, shares = np.random.default_rng(0), [], []
    for _ in range(DRAWS):
        policy = fitted_or_none(draw(rng), rng)
        passed = weights * [bool(policy) and not policy.apply(answer(x)).abstain for x in means]
        shares.append(passed.sum())
        risks.append(passed @ (1 - chances) / max(passed.sum(), 1e-9))
    assert_holds(name, risks, shares)


def decided(name=None, **leads):
    """Yes-or-no decisions, by their questions' names, with these log-odds for yes."""
    decisions = {}
    for question, lead in leads.items():
        logprobs = [[-np.logaddexp(0, -lead), -np.logaddexp(0, lead)]]
        shares = {True: 0.0, False: 0.0}
        one = Decision(
            type="noul", probabilities=shares, logprobs=logprobs, question_digest=question
        )
        decisions[question] = with_probabilities(one, unfitted(one))
    return Estimate(decisions=decisions, input_digest=name)


def test_the_guarantee_holds_for_a_question_that_is_seldom_graded():
    """The model is as sure of the hard question as of the easy one, and far less often right."""
    leads = np.linspace(-6, 6, 40)
    slopes = {"easy": 1.2, "hard": 0.25}
    rng, risks, shares = np.random.default_rng(0), [], []
    for _ in range(DRAWS):
        pairs = []
        for i, (easy, hard) in enumerate(rng.choice(leads, (400, 2))):
            golds = {"easy": rng.random() < expit(slopes["easy"] * easy)}
            if rng.random() < 0.05:
                golds["hard"] = rng.random() < expit(slopes["hard"] * hard)
            pairs.append((decided(str(i), easy=easy, hard=hard), golds))

        policy, wrong = fitted_or_none(pairs, rng), {"easy": [], "hard": []}
        for lead in leads if policy else ():
            for name, one in policy.apply(decided(easy=lead, hard=lead)).decisions.items():
                if not one.abstain:
                    wrong[name].append(expit(slopes[name] * (-lead if one.value else lead)))
        risks.append(max(np.mean(some or [0]) for some in wrong.values()))
        shares.append(len(wrong["easy"] + wrong["hard"]) / (2 * len(leads)))
    assert_holds("a question that is seldom graded", risks, shares)


def test_the_guarantee_holds_over_draws_of_questions_that_are_too_small_to_pass_alone():
    leads = np.linspace(-6, 6, 40)
    slopes = {"a": 1.2, "b": 0.8, "c": 0.6, "d": 0.4}
    rng, risks, shares = np.random.default_rng(0), [], []
    for _ in range(DRAWS):
        pairs = []
        for i, lead in enumerate(rng.choice(leads, 480)):
            name = "abcd"[i % 4]
            gold = rng.random() < expit(slopes[name] * lead)
            pairs.append((decided(str(i), **{name: lead}), {name: gold}))

        policy, wrong = fitted_or_none(pairs, rng), []
        for name, lead in itertools.product(slopes, leads if policy else ()):
            one = policy.apply(decided(**{name: lead})).decisions[name]
            if not one.abstain:
                wrong.append(expit(slopes[name] * (-lead if one.value else lead)))
        risks.append(np.mean(wrong or [0]))
        shares.append(len(wrong) / (len(slopes) * len(leads)))
    assert_holds("four small questions", risks, shares)


@settings(max_examples=15)
@given(st.sampled_from([0.1, 0.2, 0.4, 0.7, 0.9]), st.integers(0, 99))
def test_no_policy_passes_an_answer_that_is_probably_wrong(risk, seed):
    policy = Policy.fit(*zip(*ordinary(np.random.default_rng(seed), 600), strict=True), risk=risk)
    passed = [x.confidence for x in map(policy.apply, map(answer, GRID)) if not x.abstain]
    assert min(passed) >= min(0.5, 1 - risk)


@pytest.mark.parametrize("wrong", [None, *range(6)])
def test_one_mistake_in_hundreds_or_none_supports_a_policy(wrong):
    estimates = [
        score_completion([choice("Answer", ":", (" 4", 0.5 + i / 1000))]) for i in range(300)
    ]
    policy = Policy.fit(estimates, [i != wrong for i in range(300)], risk=RISK)
    assert policy.coverage > 0.9
    assert 0.95 < policy.apply(estimates[150]).confidence < 1


def test_a_wrong_sentence_that_was_taken_for_talk_counts_against_the_policy():
    def reply(i):
        claim = Sentence(text="", start=0, end=0, support=0.5 + i / 1000, verdict="supported")
        talk = replace(claim, support=1.0, verdict="no_claim")
        return Estimate(sentences=(claim, talk), context_digest=str(i))

    replies = [reply(i) for i in range(300)]
    assert Policy.fit(replies, [[True, True]] * 300).coverage > 0.9
    with pytest.raises(ValueError, match="cannot support"):
        Policy.fit(replies, [[True, i % 2 == 0] for i in range(300)])


def calibrate(cli, results):
    Path("out.jsonl").write_text("".join(json.dumps(one.line()) + "\n" for one in results))
    return cli("calibrate", "out.jsonl", "-o", "policy.json")


def test_a_record_that_was_run_again_counts_once_and_a_frequent_input_each_time(cli):
    pairs = ordinary(np.random.default_rng(0), 400)
    results = [Result(i, 1, bool(right), estimate) for i, (estimate, right) in enumerate(pairs)]
    assert calibrate(cli, results)[0] == 0
    once = Policy.load("policy.json")
    assert calibrate(cli, results * 3)[0] == 0
    assert Policy.load("policy.json") == once

    tickets = [Result(400 + i, 1, False, answer(0.999, "out of office")) for i in range(100)]
    assert "cannot support a risk of 0.1" in calibrate(cli, results + tickets)[2]


def test_sure_replies_to_different_questions_are_no_repeats(cli):
    rows = [(1.0, i % 10 >= 3) for i in range(400)] + [
        (0.6 + i / 1200, i % 40 > 0) for i in range(400)
    ]
    records = (
        {"question": f"Is parcel {i} late?", "choices": [choice(("Yes", p))], "correct": right}
        for i, (p, right) in enumerate(rows)
    )
    Path("log.jsonl").write_text("\n".join(map(json.dumps, records)))
    run = "run", "log.jsonl", "--no-model", "--labels", "Yes,No"
    cli(*run, "-o", "out.jsonl")
    assert cli("calibrate", "out.jsonl", "-o", "policy.json")[0] == 0

    lines = map(json.loads, cli(*run, "--policy", "policy.json")[1].splitlines())
    passed = [line["correct"] for line in lines if not line["abstain"]]
    assert passed.count(False) <= RISK * len(passed)


def test_equal_inputs_share_a_digest_in_any_batch(folder):
    scorer = Scorer.from_pretrained(folder)
    asked = {"q": {"type": "noul", "instructions": "Is it urgent?"}}
    inputs = ["Out of office", "Help me", "out of  office "]
    first, other, again = (one.input_digest for one in scorer.decide_many(inputs, asked))
    assert first == again != other


def test_a_question_with_no_gold_abstains_and_the_others_work(cli, folder):
    questions = {name: {"type": "noul", "instructions": f"Is it {name}?"} for name in ("a", "b")}
    Path("both.json").write_text(json.dumps(questions))
    Path("one.json").write_text(json.dumps({"a": questions["a"]}))
    for name, numbers in ("in.csv", range(120)), ("new.csv", range(200, 220)):
        Path(name).write_text("input,a\n" + "".join(f"Ticket {i}.,yes\n" for i in numbers))
        cli("run", name, "--questions", "both.json", "--model", folder, "-o", f"{name}.jsonl")
    warnings.simplefilter("always", UserWarning)
    status, _, messages = cli("calibrate", "in.csv.jsonl", "-o", "policy.json")
    assert (status, "always abstains on `b`, since it has no gold" in messages) == (0, True)

    # The policy also says which model to load.
    ask = "ask", "Ticket 7.", "--policy", "policy.json", "--json", "--questions"
    both, alone = (json.loads(cli(*ask, name)[1]) for name in ("both.json", "one.json"))
    assert {name: x["abstain"] for name, x in both["decisions"].items()} == {"a": False, "b": True}
    assert (both["abstain"], both["confidence"], alone["abstain"]) == (True, None, False)

    own, new = (cli("eval", f"{x}.csv.jsonl", "--policy", "policy.json") for x in ("in", "new"))
    assert ("fitted on about 100% of these" in own[2], "fitted on about" in new[2]) == (True, False)

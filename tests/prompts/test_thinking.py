"""Only the reply counts, however a family marks its thoughts and whoever opens them."""

import copy
import json
import math
from datetime import datetime
from typing import NamedTuple

import pytest

from pyuqfast import Engine, OpenAISampler, Policy, Scorer
from pyuqfast.calibration.confidence import Regression
from pyuqfast.prompts.chat import ChatOptions
from tests.models import plain_logprobs, recite, tiny_tokenizer, tiny_writer

USER = [{"role": "user", "content": "Why?"}]
GUESS, REPLY = "The answer is 7. Or not. x x x x x x", "So the answer is 18."


class Family(NamedTuple):
    turn: str  # how its template writes a message
    start: str  # and how it begins the reply
    opening: str
    to_reply: str
    specials: list[str]


CHATML = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n", "<|im_start|>assistant\n"
FAMILIES = {
    "qwen": Family(*CHATML, "<think>\n", "\n</think>\n\n", ["<think>", "</think>"]),
    "spelled out": Family(*CHATML, "<think>\n", "\n</think>\n\n", []),
    "gpt-oss": Family(
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>",
        "<|start|>assistant",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"],
    ),
    "magistral": Family(
        "[INST]{{ m.content }}[/INST]", "", "[THINK]", "[/THINK]", ["[THINK]", "[/THINK]"]
    ),
    "gemma": Family(
        "<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n",
        "<|turn>model\n",
        "<|channel>thought\n",
        "\n<channel|>",
        ["<|channel>", "<channel|>", "<|turn>", "<turn|>"],
    ),
}


class Thinker:
    def __init__(self, name, opens):
        self.family = family = FAMILIES[name]
        self.tokenizer = copy.deepcopy(tiny_tokenizer())
        self.tokenizer.add_tokens(family.specials, special_tokens=True)
        self.tokenizer.chat_template = (
            f"{{% for m in messages %}}{family.turn}{{% endfor %}}{{% if add_generation_prompt %}}"
            f"{{{{ {family.start + family.opening * opens!r} }}}}{{% endif %}}"
        )
        self.prompt = self.tokenizer.apply_chat_template(
            USER, tokenize=False, add_generation_prompt=True
        )
        self.opening = "" if opens else family.opening  # what is left for the model to write
        self.model = tiny_writer(self.tokenizer)
        self.scorer = Scorer(self.model, self.tokenizer)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def will_write(self, *parts):
        pieces = (self.encode(part) if isinstance(part, str) else part for part in parts)
        recite(self.model, self.encode(self.prompt) + [t for piece in pieces for t in piece])


@pytest.fixture(
    params=[(name, opens) for name in FAMILIES for opens in (False, True)],
    ids=lambda case: f"{case[0]}, opened by the {'template' if case[1] else 'model'}",
)
def thinker(request):
    return Thinker(*request.param)


def test_a_guess_inside_the_thought_does_not_end_the_path(thinker):
    whole = thinker.opening + GUESS + thinker.family.to_reply + REPLY
    thinker.will_write(whole, "</s>")
    (path,) = thinker.scorer.ask(USER, n_paths=1).paths
    assert (path.text, path.answer, path.status) == (whole, "18", "ok")


def test_the_budget_closes_the_thought_and_the_model_replies(thinker):
    thought, close = thinker.opening + GUESS, thinker.family.to_reply
    thinker.will_write(thought, thinker.encode("x") * len(thinker.encode(close)), REPLY, "</s>")
    budget = len(thinker.encode(thought))
    estimate = thinker.scorer.ask(USER, n_paths=2, max_thinking_tokens=budget)
    assert {(p.text, p.status) for p in estimate.paths} == {(thought + close + REPLY, "ok")}
    assert (estimate.answer, estimate.settings["max_thinking_tokens"]) == ("18", budget)


def test_a_budget_of_nothing_closes_a_thought_as_soon_as_it_opens(thinker):
    opening = thinker.opening.rstrip().removesuffix("<|message|>")
    close = thinker.family.to_reply
    thinker.will_write(opening, thinker.encode("x") * len(thinker.encode(close)), REPLY, "</s>")
    (path,) = thinker.scorer.ask(USER, n_paths=1, max_thinking_tokens=0).paths
    assert (path.text, path.answer) == (opening + close + REPLY, "18")


def test_a_path_that_runs_out_while_thinking_casts_no_vote(thinker):
    thought = thinker.opening + GUESS
    thinker.will_write(f"{thought}{thinker.family.to_reply}The answer is 18.", "</s>")
    limit = len(thinker.encode(thought))
    (path,) = thinker.scorer.ask(USER, n_paths=1, max_new_tokens=limit).paths
    assert (path.answer, path.status, path.finish_reason) == (None, "no_answer", "length")


def test_a_models_own_marks_are_taken_from_its_tokens():
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["<acme:thinks>", "</acme:thinks>"], special_tokens=True)
    scorer = Scorer(tiny_writer(tokenizer), tokenizer, template=None)
    paths = [f"<acme:thinks>{GUESS}", f"<acme:thinks>{GUESS}</acme:thinks> Who knows"]
    assert scorer.score("Why?", paths).status == "no_answer"


def test_a_budget_changes_nothing_for_a_model_that_does_not_think():
    scorer = Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), template=None, draft_rows=0)
    how = {"n_paths": 6, "max_new_tokens": 24, "seed": 0}
    free = scorer.ask("Why?", **how)
    for budget in 0, 5, 23:
        paths = scorer.ask("Why?", max_thinking_tokens=budget, **how).paths
        assert [path.text for path in paths] == [path.text for path in free.paths]
    with pytest.warns(UserWarning, match="counts thinking too"):
        scorer.ask("Why?", max_thinking_tokens=24, **how)


def test_a_sampler_cannot_keep_a_budget():
    sampler = OpenAISampler("http://127.0.0.1:9/v1", "m")
    scorer = Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), sampler=sampler)
    with pytest.raises(ValueError, match="cannot close a thought"):
        scorer.ask("Why?", max_thinking_tokens=5)


@pytest.mark.parametrize("name", FAMILIES)
def test_outside_paths_score_the_same_whoever_wrote_the_opening_mark(name):
    by_model, by_template = Thinker(name, False), Thinker(name, True)
    opening, close = by_model.opening, by_model.family.to_reply
    for thought, shorter in (GUESS, GUESS + close + REPLY), ("", REPLY):
        whole = opening + thought + close + REPLY
        expected = by_model.scorer.score(USER, [whole])
        for path in whole, shorter:
            found = by_template.scorer.score(USER, [path])
            assert (found.answer, found.nll) == ("18", pytest.approx(expected.nll, abs=1e-4))


def test_an_unfinished_thought_beside_finished_ones_casts_no_vote():
    thinker = Thinker("qwen", True)
    estimate = thinker.scorer.score(USER, [GUESS, f"Hm.\n</think>\n\n{REPLY}"])
    assert [path.answer for path in estimate.paths] == [None, "18"]


def test_paths_continue_a_reply_that_the_messages_begin():
    thinker = Thinker("qwen", False)
    messages = [*USER, {"role": "assistant", "content": "Six nines make"}]
    tokenizer, path = thinker.tokenizer, " 54. The answer is"
    estimate = Scorer(thinker.model, tokenizer).score(messages, [f"{path} 54."])
    alone = Scorer(thinker.model, tokenizer, template=None)
    tokenizer._tokenizer.post_processor = None  # this template writes no BOS
    expected = alone.score(f"{thinker.prompt}Six nines make", [f"{path} 54."])
    assert estimate.nll == pytest.approx(expected.nll, abs=1e-4)


def test_a_begun_thought_is_still_a_thought():
    thinker = Thinker("qwen", False)
    whole = f" {GUESS}\n</think>\n\n{REPLY}"
    thinker.will_write("<think>\nHm", whole, "</s>")
    messages = [*USER, {"role": "assistant", "content": "<think>\nHm"}]
    assert thinker.scorer.ask(messages, n_paths=1).paths[0].text == whole


def test_content_in_parts_is_their_text():
    scorer = Thinker("qwen", False).scorer
    parts = [{"type": "text", "text": "Wh"}, {"type": "text", "text": "y?"}]
    assert scorer.score([{"role": "user", "content": parts}], [REPLY]) == scorer.score(
        USER, [REPLY]
    )
    with pytest.raises(ValueError, match="image part with no image"):
        scorer.score([{"role": "user", "content": [{"type": "image_url"}]}], [REPLY])


SWITCHED = (
    "{{ strftime_now('%d %b %Y') }} {{ messages[-1].content }}\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


def test_chat_template_kwargs_reach_the_template_and_the_date_can_be_fixed():
    tokenizer = tiny_tokenizer(chat=SWITCHED)
    options = ChatOptions.checked({"enable_thinking": False, "date": "2024-02-29"})
    assert options.text(tokenizer, USER) == "29 Feb 2024 Why?\n<think>\n\n</think>\n\n"
    assert str(datetime.now().year) in ChatOptions().text(tokenizer, USER)
    with pytest.warns(UserWarning, match="think_hard .* has no effect"):
        ChatOptions.checked({"think_hard": True}).text(tokenizer, USER)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"a": math.nan}, "JSON values"),
        ({"tokenize": True}, "cannot set tokenize"),
        ({"date": "tomorrow"}, "like 2026-01-31"),
    ],
)
def test_bad_chat_template_kwargs(given, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ChatOptions.checked(given)


@pytest.mark.parametrize("fitted_with", [False, True])
@pytest.mark.parametrize("name", ["top_k", "max_thinking_tokens", "chat_template_kwargs"])
def test_a_policy_compares_the_new_options_whether_or_not_it_used_them(name, fitted_with):
    tokenizer = tiny_tokenizer(chat=SWITCHED)
    model = tiny_writer(tokenizer)

    def ask(used, policy=None):
        own = {name: {"enable_thinking": False}} if used and "chat" in name else {}
        call = {name: 2} if used and not own else {}
        scorer = Scorer(model, tokenizer, policy=policy, **own)
        return scorer.ask(USER, n_paths=1, max_new_tokens=4, seed=0, **call)

    settings = ask(fitted_with).settings
    assert bool(settings[name]) == fitted_with
    policy = Policy(0.1, 0.5, 1.0, settings, Regression({}, 0.0))
    assert ask(fitted_with, policy).abstain is not None
    if fitted_with:  # an option that is left out is the policy's
        assert ask(False, policy).settings == settings
    else:
        with pytest.raises(ValueError, match=f"fitted with {name}="):
            ask(True, policy)


def test_top_k_draws_only_the_likeliest():
    model = tiny_writer(tiny_tokenizer())
    paths = Engine(model).sample([5, 6], n_paths=200, max_new_tokens=1, temperature=5, top_k=3)
    assert {t for (t,) in paths} == set(plain_logprobs(model, [5, 6])[-1].topk(3).indices.tolist())


def test_a_resumed_run_renders_the_date_on_which_it_began(cli, tmp_path):
    tokenizer = tiny_tokenizer(chat=SWITCHED)
    tiny_writer(tokenizer).save_pretrained("model")
    tokenizer.save_pretrained("model")
    (tmp_path / "in.txt").write_text("Why?\nHow?\n")
    run = (
        "run",
        "in.txt",
        "--model",
        "model",
        "--dtype",
        "float32",
        "--seed",
        "0",
        "--max-new-tokens",
        "6",
        "--template",
        "instruction",
    )
    assert cli(*run, "-o", "then.jsonl", "--chat-template-kwargs", '{"date": "2024-02-29"}')[0] == 0
    assert cli(*run, "-o", "out.jsonl")[0] == 0
    then, out = ((tmp_path / name).read_text() for name in ("then.jsonl", "out.jsonl"))
    assert then != out

    (sidecar,) = tmp_path.glob("out*.run.json")
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"date": "2024-02-29"}))
    (tmp_path / "out.jsonl").write_text(out.splitlines(keepends=True)[0])
    assert cli(*run, "-o", "out.jsonl")[0] == 0
    resumed = (tmp_path / "out.jsonl").read_text()
    texts = [[p["text"] for p in json.loads(x.splitlines()[1])["paths"]] for x in (resumed, then)]
    assert texts[0] == texts[1]
    assert "top_k" in cli(*run, "-o", "out.jsonl", "--top-k", "5")[2]

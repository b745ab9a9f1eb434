"""Images, against transformers' plain pass with the same pixels."""

import functools
import gc
import pickle

import pytest
import torch
from PIL import Image

from pyuqfast import Scorer
from pyuqfast.engine.local import gallery
from pyuqfast.engine.models.vision import encoding
from pyuqfast.scorer import pipeline_of
from tests.engine.gpu.stand_ins import DEVICE
from tests.seeing import FAMILIES, Seeing, picture

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REPLY = "It is football. The answer is 18."
SEES_AHEAD = "gemma3", "gemma4"
ONE = [None, "What is it?"], [picture(0)]
TWO = ["Compare ", None, " with ", None, "now."], [picture(1, (12, 28)), picture(0)]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda name: Seeing(name, tmp_path_factory.mktemp(name)))


def load(own, **options):
    return Scorer.from_pretrained(own.folder, **{"dtype": "float32", "device": "cpu"} | options)


def messages(parts, images):
    images = iter(images)
    content = [
        {"type": "image", "image": next(images)} if x is None else {"type": "text", "text": x}
        for x in parts
    ]
    return [{"role": "user", "content": content}]


def logprobs(scorer, cases):
    pairs = [(messages(*case), [REPLY]) for case in cases]
    estimates = list(scorer.score_many(pairs, measures=["sequence_logprob"]))
    assert [estimate.error for estimate in estimates] == [None] * len(cases)
    return [estimate.measures["sequence_logprob"] for estimate in estimates]


def assert_as_plain_passes(own, scorer, cases=(ONE, TWO)):
    expected = [own.logprob(parts, REPLY, images) for parts, images in cases]
    assert logprobs(scorer, cases) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_one_image_and_two_of_different_sizes(seeing, name):
    own = seeing(name)
    scorer = load(own)
    decoder = pipeline_of(scorer).executor.explain()["decoder"]
    assert decoder.startswith("transformers'" if name == "qwen2_vl" else "ours")
    other = ONE[0], [picture(2)]
    assert abs(own.logprob(ONE[0], REPLY, ONE[1]) - own.logprob(other[0], REPLY, other[1])) > 0.003
    assert_as_plain_passes(own, scorer, [ONE, TWO, other])
    for case in other, ONE, TWO:  # from the prefix cache, where all have the same tokens
        assert_as_plain_passes(own, scorer, [case])


def test_equal_tiles_and_tiles_that_differ_in_one_pixel(seeing):
    own = seeing("idefics3")
    blank = Image.new("RGB", (32, 32), "white")
    marked = blank.copy()
    marked.putpixel((28, 28), (0, 0, 0))
    cases = [(ONE[0], [image]) for image in (blank, marked)]
    first, second = (own.logprob(parts, REPLY, images) for parts, images in cases)
    assert abs(first - second) > 3e-4
    assert_as_plain_passes(own, load(own), cases)


@pytest.mark.parametrize("name", FAMILIES)
def test_passes_that_are_shorter_than_an_image(seeing, name, monkeypatch):
    scorer = load(seeing(name), prefix_cache_tokens=12)
    monkeypatch.setattr(type(pipeline_of(scorer).executor.model.hardware), "pass_tokens", 7)
    for _ in range(2):
        assert_as_plain_passes(seeing(name), scorer)


@pytest.mark.parametrize("backend", ["cached", "plain"])
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3"])
def test_the_other_backends(seeing, name, backend):
    scorer = load(seeing(name), backend=backend)
    if name in SEES_AHEAD:
        with pytest.raises(ValueError, match="only the shared backend"):
            scorer.score(messages(*ONE), [REPLY])
    else:
        assert_as_plain_passes(seeing(name), scorer)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_a_model_that_was_passed_in_and_is_hooked(seeing, name):
    own = seeing(name)
    hook = own.model.get_decoder().norm.register_forward_hook(lambda *_: None)
    with hook:
        own.tokenizer.name_or_path = own.folder
        assert_as_plain_passes(own, Scorer(own.model, own.tokenizer))


def test_a_processor_may_take_the_tokenizers_place(seeing):
    own = seeing("gemma3")
    scorer = Scorer(own.model, own.processor)
    assert_as_plain_passes(own, scorer)
    assert_as_plain_passes(own, pickle.loads(pickle.dumps(scorer)), [ONE])


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "qwen3_5", "gemma4"])
def test_the_triton_route(seeing, name):
    scorer = load(seeing(name), device=DEVICE)
    pipeline_of(scorer).executor.route = "triton"
    assert pipeline_of(scorer).executor.explain()["attention"] == "triton"
    assert_as_plain_passes(seeing(name), scorer, [TWO])


@pytest.mark.parametrize("name", ["qwen3_5", "idefics3"])
def test_greedy_paths_are_those_of_generate(seeing, name):
    own = seeing(name)
    inputs = own.inputs(f"<s>user: {own.place}What is it?</s>\nassistant:\n", ONE[1])
    with torch.no_grad():
        tokens = own.model.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
    expected = own.tokenizer.decode(tokens[inputs["input_ids"].shape[1] :]).removesuffix("</s>")
    estimate = load(own).ask(
        "What is it?", images=ONE[1], n_paths=2, temperature=0, max_new_tokens=12
    )
    assert [path.text[:8] for path in estimate.paths] == [expected[:8]] * 2


def test_an_image_is_encoded_once_for_all_its_paths_and_questions(seeing, monkeypatch):
    calls, encode = [], encoding.encode
    monkeypatch.setattr(encoding, "encode", lambda *x: calls.append(1) or encode(*x))
    scorer = load(seeing("qwen3_vl"), embedder=None)
    scorer.ask("What is it?", n_paths=2, max_new_tokens=4)
    assert pipeline_of(scorer).method.members[0].prompter.eyes._loaded is None
    questions = {x: {"type": "bool", "instructions": f"Is it {x}?"} for x in "abc"}
    scorer.decide(None, questions, images=[picture(0)])
    scorer.ask("What is it?", images=picture(0), n_paths=4, max_new_tokens=4)
    assert len(calls) == 1


def test_a_decision_is_that_of_a_plain_pass(seeing):
    own = seeing("qwen3_5")
    question = {"q": {"type": "bool", "instructions": "Is it red?"}}
    decision = load(own, embedder=None).decide("Hi.", question, images=ONE[1], n_orders=1)
    parts = None, "Input: Hi.\n\nQuestion: Is it red?"
    yes, no = (own.logprob(parts, f"Answer: {word}", ONE[1]) for word in ("Yes", "No"))
    expected = torch.tensor(yes - no).sigmoid().item()
    assert decision.decisions["q"].probabilities[True] == pytest.approx(expected, rel=5e-3)


def test_ids_that_are_used_again_bring_back_no_other_image(seeing, monkeypatch):
    monkeypatch.setattr(gallery, "LAST_ID", gallery.FIRST_ID + 60)
    own = seeing("qwen3_vl")
    scorer = load(own)
    for seed in range(6):
        assert_as_plain_passes(own, scorer, [(ONE[0], [picture(seed)])])
        pipeline_of(scorer).method.members[0].prompter.eyes._recent.clear()
        gc.collect()


@pytest.mark.parametrize("options", [{"quantize": "q8_0"}, {"dtype": "bfloat16"}])
@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_fewer_bits(seeing, name, options):
    (found,) = logprobs(load(seeing(name), **options), [ONE])
    assert found == pytest.approx(seeing(name).logprob(ONE[0], REPLY, ONE[1]), rel=0.03)

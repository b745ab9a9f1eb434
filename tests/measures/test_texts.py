import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyuqfast import MEASURES, Scorer, text_measures, vote
from tests.models import tiny_tokenizer, tiny_writer


@given(st.lists(st.integers(1, 6), min_size=1, max_size=6), st.integers(0, 3), st.randoms())
def test_exact_classes_have_closed_forms(sizes, missing, rng):
    texts = [f"w{i}" for i, size in enumerate(sizes) for _ in range(size)] + [None] * missing
    rng.shuffle(texts)
    shares = [size / len(texts) for size in sizes + [1] * missing]
    assert text_measures(texts) == pytest.approx(
        {
            "num_sets": len(shares),
            "degree": 1 - sum(share**2 for share in shares),
            "eigv": len(shares),
            "eccentricity": math.sqrt(len(shares) - 1),
            "semantic_entropy": -sum(share * math.log(share) for share in shares),
        },
        abs=1e-7,
    )


@given(st.lists(st.sets(st.sampled_from(["ox", "elk", "emu", "yak"]), min_size=1), min_size=1))
def test_jaccard_follows_the_definitions_on_the_full_matrix(sets):
    weights, size = np.array([[len(a & b) / len(a | b) for b in sets] for a in sets]), len(sets)
    degrees = np.diag(weights.sum(1))
    root = np.linalg.inv(np.sqrt(degrees))
    values, vectors = np.linalg.eigh(np.eye(size) - root @ weights @ root)
    kept = vectors[:, values < 0.9]
    found = text_measures([" ".join(sorted(words)) for words in sets], similarity="jaccard")
    assert found["degree"] == pytest.approx(np.trace(size * np.eye(size) - degrees) / size**2)
    assert found["eigv"] == pytest.approx(np.maximum(0, 1 - values).sum())
    assert found["num_sets"] == len(set(map(frozenset, sets)))
    if abs(values - 0.9).min() > 1e-9:
        assert found["eccentricity"] == pytest.approx(np.linalg.norm(kept - kept.mean(0)), abs=1e-7)


def test_spellings_are_one_text_but_sentences_keep_their_words():
    assert text_measures(["$7.00", "7", " seven"])["num_sets"] == 1
    assert text_measures(["3 cats sat.", "3 dogs ran.", "Yes. It is", "Yes. Not"])["num_sets"] == 4


@pytest.mark.parametrize("texts", [[], "abc", [1], ["x"] * 5000])
def test_bad_texts_are_refused(texts):
    with pytest.raises((TypeError, ValueError), match="text"):
        text_measures(texts)


def test_each_measure_says_which_way_it_points():
    confident = {name for name, measure in MEASURES.items() if measure.higher_is_confident}
    assert confident == {"confidence", "mean", "vote_share", "probe", "sequence_logprob"}


@pytest.mark.hub
@pytest.mark.long
def test_a_real_nli_model_groups_paraphrases():
    texts = ["The shop is closed", "The shop is shut", "The shop is open"]
    found = text_measures(texts, similarity="nli")
    assert (found["num_sets"], found["eigv"]) == (2, pytest.approx(2, abs=0.1))
    assert vote(texts, similarity="nli").counts == {"the shop is open": 1, "the shop is shut": 2}

    model, paths = tiny_writer(tiny_tokenizer()), [f" Answer: {text}" for text in texts]
    apart, grouped = (
        Scorer(model, tiny_tokenizer(), template=None, similarity=name).score("Well?", paths)
        for name in ("exact", "nli")
    )
    both = apart.candidates["the shop is shut"] + apart.candidates["the shop is closed"]
    assert (grouped.answer, grouped.vote_share) == ("the shop is shut", 2 / 3)
    assert grouped.nll == pytest.approx(-math.log(both), abs=1e-3)

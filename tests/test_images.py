"""Images as people have them, through each way in."""

import base64
import io
import json
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image as pillow
from PIL import ImageDraw

from pyuqfast import OpenAISampler, Policy, Scorer, read_results
from pyuqfast.records.images import FILES, MAX_IMAGES, Image, data_url
from pyuqfast.scorer import pipeline_of
from pyuqfast.serving.app import create_app
from pyuqfast.serving.service import Config
from tests.engine.remote.stand_in import Imitation, listening
from tests.seeing import Seeing, picture

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PATHS = ["The answer is 18.", "So the answer is 18."]
CLEAN = picture(0)
GRAY = CLEAN.convert("L")


def saved(image, file_format="PNG", **options):
    data = io.BytesIO()
    image.save(data, file_format, **options)
    return data.getvalue()


def turned():
    exif = pillow.Exif()
    exif[0x0112] = 6  # A viewer turns it clockwise.
    return saved(CLEAN.rotate(90, expand=True), exif=exif)


def with_a_hole(hole):
    image = CLEAN.convert("RGBA")
    image.paste(hole, (0, 0, 8, 8))
    return image


FORMS = {
    "a phone's rotation": (turned(), CLEAN),
    "transparency": (saved(with_a_hole((0, 0, 0, 0))), with_a_hole((255,) * 4)),
    "CMYK": (saved(CLEAN.convert("CMYK"), "TIFF"), CLEAN),
    "16 bits": (saved(pillow.fromarray(np.asarray(GRAY).astype(np.uint16) * 257)), GRAY),
    "a palette": (saved(GRAY.convert("P"), "GIF"), GRAY),
    "a data URL": (data_url(CLEAN), CLEAN),
    "a data set's cell": ({"bytes": saved(CLEAN).decode(errors="surrogateescape")}, CLEAN),
    "an open file": (pillow.open(io.BytesIO(turned())), CLEAN),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_has_the_pixels_of_a_clean_one(form):
    given, clean = FORMS[form]
    (page,) = Image(given, FILES).pages
    assert np.array_equal(page, clean.convert("RGB"))


def of_a_size(side):
    """A PNG file whose header claims that size."""
    data = saved(CLEAN)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (saved(CLEAN)[:200], "is damaged"),
        (b"%PDF-1.7", "save a PDF's pages"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is no PNG"),
        (of_a_size(9000), "81,000,000 pixels"),
        (of_a_size(90000), "over 64,000,000 pixels"),
        (saved(CLEAN, "GIF", save_all=True, append_images=[picture(1)]), "an animation"),
        (saved(CLEAN, "TIFF", save_all=True, append_images=[CLEAN] * 40), "41 pages"),
        ("no such file.png", "'no such file.png' cannot be read"),
        ("http://127.0.0.1:1/a.png", "is not fetched"),
        ("data:image/png;base64,@", "is no data URL"),
        (7, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_cause(given, cause):
    with pytest.raises(ValueError, match=cause):
        _ = Image(given, FILES).pages


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return Seeing("idefics3", tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def scorer(own):
    return Scorer.from_pretrained(own.folder, dtype="float32", embedder=None)


def nll(scorer, *images):
    return scorer.score("What?", PATHS, images=images).nll


def test_a_file_of_several_pages_is_read_whole(scorer):
    pages = saved(CLEAN, "TIFF", save_all=True, append_images=[picture(1)])
    assert nll(scorer, pages) == pytest.approx(nll(scorer, CLEAN, picture(1)), abs=1e-4)
    assert nll(scorer, pages) != pytest.approx(nll(scorer, CLEAN), abs=1e-3)


def test_no_image_is_dropped_in_silence(scorer, folder):
    part = {"type": "image_url", "image_url": {"url": data_url(CLEAN)}}
    text_only = Scorer.from_pretrained(folder, embedder=None)
    with pytest.raises(ValueError, match="reads only text"):
        text_only.ask("What?", images=[CLEAN])
    (failed,) = text_only.ask_many([[{"role": "user", "content": [part]}]])
    assert "reads only text" in failed.error
    with pytest.raises(ValueError, match="not against images"):
        scorer.check_sentences("What?", "It is red.", context="It is red.", images=[CLEAN])
    with pytest.raises(ValueError, match=f"the limit is {MAX_IMAGES}"):
        scorer.ask("What?", images=["never read"] * (MAX_IMAGES + 1))


def test_a_quoted_token_for_images_stays_text(scorer):
    assert scorer.score("What is <image>?", PATHS, images=[CLEAN]).status == "ok"


def test_a_policy_knows_whether_it_was_fitted_on_images(scorer):
    seen, read = scorer.score("What?", PATHS, images=[CLEAN]), scorer.score("What?", PATHS)
    assert seen.input_digest != scorer.score("What?", PATHS, images=[picture(1)]).input_digest
    for fitted, other in (seen, read), (read, seen):
        some = [replace(fitted, mean=i / 200, input_digest=str(i)) for i in range(200)]
        policy = Policy.fit(some, [i > 40 for i in range(200)])
        assert policy.apply(some[-1]).abstain is False
        with pytest.raises(ValueError, match="The policy was fitted"):
            policy.apply(other)


def test_a_run(cli, own, scorer):
    Path("scans").mkdir()
    for name, data in ("a", saved(CLEAN)), ("b", saved(CLEAN)[:99]), ("c", saved(picture(1))):
        Path(f"scans/{name}.png").write_bytes(data)
    with listening(lambda *_: saved(CLEAN)) as server:
        images = ["a.png", "b.png", "c.png", f"{server.url}/a.png"]
        records = [{"question": "What?", "paths": PATHS, "image": x, "gold": 7} for x in images]
        Path("scans/in.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
        command = "run", "scans/in.jsonl", "--model", own.folder, "--dtype", "float32", "-o"
        assert (cli(*command, "out.jsonl")[0], server.seen) == (1, [])
        cli(*command, "fetched.jsonl", "--fetch-images")

    found = read_results("out.jsonl")
    assert [estimate.status for estimate in found] == ["ok", "error", "ok", "error"]
    assert "'b.png' is damaged" in found[1].error
    expected = pytest.approx(nll(scorer, CLEAN), abs=1e-4)
    assert (found[0].nll, read_results("fetched.jsonl")[3].nll) == (expected, expected)

    cli("eval", "out.jsonl", "--report", "report.html")
    assert 'alt="c.png" title="c.png" src="data:image/jpeg' in Path("report.html").read_text()
    assert '<img alt="a.png" src="data:image/jpeg' in found[0]._repr_html_()
    assert "Resumed after 4" in cli(*command, "out.jsonl")[2]
    Path("scans/c.png").write_bytes(saved(picture(2)))
    assert "began with other input" in cli(*command, "out.jsonl")[2]


def test_decisions_about_a_column_of_images(cli, own, scorer):
    questions = {"red": {"type": "bool", "instructions": "Is it red?"}}
    Path("questions.json").write_text(json.dumps(questions))
    Path("a.png").write_bytes(saved(CLEAN))
    Path("in.csv").write_text("Image;red\na.png;yes\n")
    options = "--questions", "questions.json", "--model", own.folder, "--dtype", "float32"
    runs = cli("run", "in.csv", *options), cli("ask", "", "--image", "a.png", "--json", *options)
    assert [status for status, _, _ in runs] == [0, 0], runs
    lines = [output for _, output, _ in runs]
    (expected,) = scorer.decide_many([CLEAN], questions)
    assert [json.loads(line)["nll"] for line in lines] == [
        pytest.approx(expected.nll, abs=1e-4)
    ] * 2


def test_the_server_takes_data_urls_and_nothing_else(scorer, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(CLEAN))
    question = {"type": "noul", "instructions": "Is it red?"}
    options = {"n_paths": 2, "max_new_tokens": 6, "seed": 0}

    def bodies(url):
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "What?"},
        ]
        shown = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
        return {
            "score": {"question": "What?", "paths": PATHS, "images": [url]},
            "chat/completions": {"messages": [{"role": "user", "content": parts}], **options},
            "decisions": {"input": shown, "questions": [question | {"type": "predicate"}]},
        }

    with TestClient(create_app(pipeline_of(scorer), Config({}, 8, 1 << 20, None))) as client:
        replies = [
            client.post(f"/v1/{x}", json=y).json() for x, y in bodies(data_url(CLEAN)).items()
        ]
        for url in str(path), f"file://{path}", "http://127.0.0.1:1/a.png":
            for route, body in bodies(url).items():
                assert "must be a data URL" in client.post(f"/v1/{route}", json=body).text

        body = {"state": "See <x>.", "questions": {"red": question}}
        encoded = {"<x>": {"data_base64": base64.b64encode(saved(CLEAN)).decode()}}
        form = {"request": json.dumps(body | {"assets": {"<x>": {"part": "p"}}}), "p": saved(CLEAN)}
        typesafes = [
            client.post("/v1/systemone", json=body | {"assets": encoded}).json()["x_nll"],
            client.post("/v1/systemone", files=form).json()["x_nll"],
        ]
    assert replies[0]["nll"] == pytest.approx(nll(scorer, CLEAN), abs=1e-4)
    assert replies[1]["estimate"]["settings"]["prompt"] == "images"
    decided = [
        scorer.decide(x, {"red": question}, images=[CLEAN])
        for x in ("user: [image 1]", "See [image 1].")
    ]
    assert [replies[2]["x_nll"], *typesafes] == pytest.approx(
        [decided[i].nll for i in (0, 1, 1)], abs=1e-4
    )


def test_a_sampler_is_sent_the_image(own):
    reply = {"choices": [{"message": {"content": PATHS[0]}, "finish_reason": "stop"}]}
    with listening(lambda *_: reply) as server:
        scorer = Scorer.from_pretrained(own.folder, sampler=OpenAISampler(server.url, "m"))
        assert scorer.ask("What?", images=[CLEAN], n_paths=1).answer == "18"
    image, text = server.seen[-1]["messages"][0]["content"]
    assert (image["image_url"]["url"], text["text"]) == (data_url(CLEAN), "What?")


def test_a_vllm_that_would_ignore_the_image_is_refused(own):
    imitation = Imitation("vllm", own.model, own.tokenizer)

    def reply(path, body):
        return {"choices": []} if "content_parts" in body else imitation(path, body)

    with listening(reply) as server:
        scorer = Scorer.from_server(server.url, tokenizer=own.tokenizer, max_retries=0)
        with pytest.raises(ValueError, match="takes no images"):
            scorer.score("What?", PATHS, images=[CLEAN])


@pytest.mark.hub
@pytest.mark.long
def test_a_real_model_reads_a_question_with_no_form():
    scan = pillow.new("RGB", (512, 512), "white")
    text = "Lantern Cafe\n\nTea 3.10\nSoap 4.25\n\nTOTAL 7.35"
    ImageDraw.Draw(scan).multiline_text((70, 70), text, "black", font_size=30)
    one_tile = {"size": {"longest_edge": 512}}
    scorer = Scorer.from_pretrained(
        "HuggingFaceTB/SmolVLM-256M-Instruct", processor_kwargs=one_tile
    )

    def answer(prompt):
        return scorer.ask(prompt, images=[scan], n_paths=8, max_new_tokens=48, seed=0).answer

    for question, right in ("What is the total?", "7.35"), ("Which cafe is it?", "lantern cafe"):
        assert answer(question) == right
        assert answer([{"role": "user", "content": question}]) == right
    assert answer([{"role": "user", "content": "Write a poem about this."}]) is None

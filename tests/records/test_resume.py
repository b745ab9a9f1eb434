"""A run loses nothing, whenever it stops."""

import fcntl
import json
import multiprocessing
import os
import random
import resource
import secrets
import sys
import time
from pathlib import Path

import pytest

from pyuqfast.cli import main

QUICK = ["--n-paths", "2", "--max-new-tokens", "3", "--dtype", "float32", "--template", "none"]
# Children start with the slow imports done.
CHILDREN = multiprocessing.get_context("forkserver")
CHILDREN.set_forkserver_preload(["pyuqfast.cli.batch", "pyuqfast.scorer", "pytest"])


def records(count):
    return "".join(
        json.dumps({"id": f"r{i}", "question": f"Is it {i}?"}) + "\n" for i in range(count)
    )


def child(folder, arguments, most_bytes=None):
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if most_bytes:  # the write that crosses the limit is torn, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    # A resume batches differently, and rounding may then turn a draw that lies at a token's very
    # edge. So the seed that a child draws is one that keeps every draw 3e-7 from the edges.
    secrets.randbits = lambda _: 3
    sys.argv = ["pyuqfast", *arguments]
    main()


def start(*arguments, **options):
    process = CHILDREN.Process(target=child, args=(Path.cwd(), arguments), kwargs=options)
    process.start()
    return process


def size():
    return Path("out").stat().st_size if Path("out").exists() else 0


def essence(name):
    lines = map(json.loads, Path(name).read_text().splitlines())
    return [(line["id"], [path["text"] for path in line["paths"]]) for line in lines]


@pytest.fixture
def command(cli, folder):
    Path("in.jsonl").write_text(records(6))
    return ["run", "in.jsonl", "-o", "out", "--model", folder, *QUICK]


@pytest.mark.long
def test_twenty_kills_lose_and_repeat_nothing(cli, command):
    Path("in.jsonl").write_text(records(400))
    command, rng = [*command, "--max-batch-tokens", "40"], random.Random(0)
    for kill in range(20):
        process, before = start(*command), size()
        while kill % 4 and size() <= before and process.is_alive():  # every fourth is in start-up
            time.sleep(0.002)
        time.sleep(rng.random() * (0.05 if kill % 4 else 0.3))
        process.kill()
        process.join()
        assert process.exitcode == -9
    assert cli(*command)[0] == 0
    seed = str(json.loads(Path("out.run.json").read_text())["seed"])
    assert cli(*command, "-o", "whole", "--seed", seed)[0] == 0
    assert essence("out") == essence("whole")
    assert [label for label, _ in essence("out")] == [f"r{i}" for i in range(400)]


def test_a_full_disk_loses_nothing(cli, command):
    process = start(*command, most_bytes=2500)
    process.join()
    assert (process.exitcode, size()) == (2, 2500)
    assert cli(*command)[0] == 0
    assert [label for label, _ in essence("out")] == [f"r{i}" for i in range(6)]


def test_a_file_cut_at_any_byte_resumes(cli, command):
    Path("in.jsonl").write_text(records(2) + "not json\n" + records(1))
    assert cli(*command, "--seed", "3")[0] == 1
    whole, expected = Path("out").read_bytes(), essence("out")
    first = whole.index(b"\n")
    for length in 1, 30, first, first + 1, first + 2, len(whole) - 1, len(whole):
        Path("out").write_bytes(whole[:length])
        status, _, err = cli(*command)
        assert (status, "1 failed" in err, essence("out")) == (1, True, expected)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--seed", "4"], "seed 3"),
        (["--n-paths", "3"], "n_paths 2"),
        (["--measures", "degree"], "measures"),
        (["--dtype", "bfloat16"], "dtype='float32'"),
        (["--model", "other/model"], "model"),
    ],
)
def test_a_resume_with_other_settings_is_refused(cli, command, more, message):
    cli(*command, "--seed", "3")
    Path("out").write_bytes(torn := Path("out").read_bytes()[:-50])
    status, _, err = cli(*command, *more)
    assert (status, f"began with {message}" in err, Path("out").read_bytes()) == (2, True, torn)


def test_changed_input_and_other_files_are_refused(cli, command):
    cli(*command)
    lines = Path("out").read_text().splitlines(keepends=True)
    for name, text, message in [
        ("out", "".join(lines[1:]), "was edited"),
        ("out", "My notes", "is no result"),
        ("out", "".join(["{\n", *lines]), "is no result"),
        ("in.jsonl", records(6).replace("it 5", "it 7"), "other input"),
        ("out.run.json", "{}", "not a run's"),
    ]:
        Path(name).write_text(text)
        status, _, err = cli(*command)
        assert (status, message in err, Path(name).read_text()) == (2, True, text)


def test_two_runs_cannot_share_an_output(cli, command):
    with Path("out").open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        status, _, err = cli(*command)
    assert (status, "Another run is writing" in err) == (2, True)


@pytest.mark.long
def test_a_pipe_gives_results_before_it_ends_and_resumes(cli, command):
    os.mkfifo("pipe")
    command[1] = "pipe"
    process = start(*command)
    with Path("pipe").open("w") as pipe:
        print(records(3), file=pipe, flush=True)
        while process.is_alive() and (not size() or Path("out").read_text().count("\n") < 3):
            time.sleep(0.01)
        process.kill()
        process.join()
    Path("out").write_bytes(Path("out").read_bytes()[:-9])
    for text, status in (records(5).replace("it 2", "it 7"), 2), (records(5), 0):
        process = start(*command)
        Path("pipe").write_text(text)
        process.join()
        assert process.exitcode == status
    assert [label for label, _ in essence("out")] == [f"r{i}" for i in range(5)]

"""A file that we replace is replaced whole, or not at all."""

import resource
import shutil
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

from pyuqfast import Policy, Probe

STORED = Path(__file__).parents[1] / "data" / "eb3f300"


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # Python ignores its signal
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("kind", "name"), [(Policy, "policy.json"), (Probe, "probe.safetensors")])
def test_a_full_disk_leaves_the_old_file(kind, name, tmp_path):
    fitted = kind.load(file := Path(shutil.copy(STORED / name, tmp_path)))
    with pytest.raises(OSError, match=name), full_disk():
        fitted.save(file)
    assert (file.read_bytes(), [*tmp_path.iterdir()]) == ((STORED / name).read_bytes(), [file])


def test_a_full_disk_leaves_the_old_report(cli):
    command = "eval", str(STORED / "finished.jsonl"), "--report", "report.html"
    assert cli(*command)[0] == 0
    before = Path("report.html").read_bytes()
    with full_disk():
        status, _, message = cli(*command)
    assert (status, "report.html" in message, Path("report.html").read_bytes()) == (2, True, before)


def test_a_link_and_the_files_permissions_are_kept(tmp_path):
    (file := tmp_path / "real.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(file)
    (policy := Policy.load(STORED / "policy.json")).save(link)
    assert (link.is_symlink(), stat.S_IMODE(file.stat().st_mode)) == (True, 0o600)
    assert Policy.load(file).threshold == policy.threshold

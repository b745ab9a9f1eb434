"""Brings the Python packages that `make gpu-check` needs to a machine with no network.

fetch VERSION [NAME...]  downloads wheels for that version of Python on x86-64 Linux: those of
                         the named packages, or else of all but torch and Triton
install FOLDER           installs there those that this Python lacks, or has too old
"""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

WHEELS = "build/gpu-packages"
PROJECT = tomllib.loads(Path("pyproject.toml").read_text())
FOR_TESTS = "hypothesis jsonschema pandas pytest pytest-benchmark pytest-xdist scikit-learn scipy"
NEEDS = [*PROJECT["project"]["dependencies"], *PROJECT["build-system"]["requires"]]
NEEDS += FOR_TESTS.split()
PIP = [sys.executable, "-m", "pip", "--quiet"]


def fetch(version: str, *names: str) -> None:
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 32)]
    target = ["--only-binary=:all:", f"--python-version={version}", *platforms]
    wanted = names or [need for need in NEEDS if not need.startswith("torch")]
    command = [*PIP, "download", *target, "--platform=manylinux2014_x86_64", "--dest", WHEELS]
    subprocess.run([*command, *wanted], check=True)


def install(folder: str) -> None:
    """A dry run says what is missing. The Python's own packages stay as they are."""
    offline = ["--no-index", "--find-links", WHEELS, "--no-compile"]
    plan = [*PIP, "install", *offline, "--dry-run", "--report", "-", *NEEDS, "triton"]
    plan.append("--break-system-packages")  # which a system's Python wants even for a dry run
    report = subprocess.run(plan, stdout=subprocess.PIPE, check=False)
    if report.returncode:
        sys.exit("gpu-check lacks that package: run `make gpu-packages` where there is a network.")
    if missing := [one["download_info"]["url"] for one in json.loads(report.stdout)["install"]]:
        into = ["--no-deps", "--upgrade", "--target", folder]
        subprocess.run([*PIP, "install", *offline, *into, *missing], check=True)


if __name__ == "__main__":
    {"fetch": fetch, "install": install}[sys.argv[1]](*sys.argv[2:])

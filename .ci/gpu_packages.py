"""Brings the Python packages that `make gpu-check` needs to a machine with no network.

fetch VERSION [FREEZE]   downloads wheels for that version of Python on x86-64 Linux. It leaves out
                         torch, Triton, and all that FREEZE, that machine's `pip freeze`, satisfies
install FOLDER           installs there those that this Python lacks, or has too old
with-only-those MODULE   runs a module as if no other package were installed
"""

import email
import importlib.metadata
import json
import runpy
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Callable
from pathlib import Path

from pip._vendor.packaging.requirements import Requirement
from pip._vendor.packaging.utils import canonicalize_name

WHEELS = Path("build/gpu-packages")
PROJECT = tomllib.loads(Path("pyproject.toml").read_text())
FOR_TESTS = "hypothesis pytest pytest-benchmark pytest-xdist"
NEEDS = [*PROJECT["project"]["dependencies"], *PROJECT["build-system"]["requires"]]
NEEDS += FOR_TESTS.split()
PIP = [sys.executable, "-m", "pip", "--quiet"]


def walk(needs_of: Callable[[Requirement], list[str]], environment: dict[str, str]) -> set[str]:
    """Name all that `NEEDS` lead to. `needs_of` gives a package's own requirements."""
    seen = set()
    left = [(text, "") for text in NEEDS]
    while left:
        text, extra = left.pop(0)
        need = Requirement(text)
        applies = not need.marker or need.marker.evaluate(environment | {"extra": extra})
        key = canonicalize_name(need.name), need.specifier, frozenset(need.extras)
        if applies and key not in seen:
            seen.add(key)
            left += [(more, extra) for more in needs_of(need) for extra in ("", *need.extras)]
    return {name for name, *_ in seen}


def frozen(file: str) -> dict[str, str | None]:
    """A package that was installed from a URL has no version there, and is taken to suit."""
    versions: dict[str, str | None] = {}
    for line in Path(file).read_text().splitlines():
        if line.strip() and not line.startswith(("#", "-")):
            need = Requirement(line)
            pinned = [one.version for one in need.specifier if one.operator.startswith("==")]
            versions[canonicalize_name(need.name)] = pinned[0] if pinned else None
    return versions


def fetch(version: str, freeze: str | None = None) -> None:
    there = {"torch": None, "triton": None} | (frozen(freeze) if freeze else {})
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 32)]
    target = ["--only-binary=:all:", f"--python-version={version}", *platforms]
    download = [*PIP, "download", "--no-deps", *target, "--platform=manylinux2014_x86_64"]
    shutil.rmtree(WHEELS, ignore_errors=True)
    WHEELS.mkdir(parents=True)
    fetched: dict[str, email.message.Message] = {}

    def needs_of(need: Requirement) -> list[str]:
        name = canonicalize_name(need.name)
        if name in there and (there[name] is None or need.specifier.contains(there[name], True)):
            return []
        if name not in fetched or not need.specifier.contains(fetched[name]["Version"], True):
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run([*download, "-d", folder, f"{name}{need.specifier}"], check=True)
                (wheel,) = Path(folder).iterdir()
                with zipfile.ZipFile(wheel) as files:
                    about = next(x for x in files.namelist() if x.endswith(".dist-info/METADATA"))
                    fetched[name] = email.message_from_bytes(files.read(about))
                shutil.move(wheel, WHEELS / wheel.name)
        return fetched[name].get_all("Requires-Dist", [])

    linux = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    walk(needs_of, linux | {"python_version": version, "python_full_version": f"{version}.0"})
    size = sum(wheel.stat().st_size for wheel in WHEELS.iterdir())
    print(f"{WHEELS} holds {len(fetched)} packages, in {size / 2**20:.0f} MiB.")


def install(folder: str) -> None:
    """A dry run says what is missing. The Python's own packages stay as they are."""
    offline = ["--no-index", "--find-links", str(WHEELS), "--no-compile"]
    plan = [*PIP, "install", *offline, "--dry-run", "--report", "-", *NEEDS, "triton"]
    plan.append("--break-system-packages")  # which a system's Python wants even for a dry run
    report = subprocess.run(plan, stdout=subprocess.PIPE, check=False)
    if report.returncode:
        sys.exit("gpu-check lacks that package: run `make gpu-packages` where there is a network.")
    if missing := [one["download_info"]["url"] for one in json.loads(report.stdout)["install"]]:
        into = ["--no-deps", "--upgrade", "--target", folder]
        subprocess.run([*PIP, "install", *offline, *into, *missing], check=True)


def with_only_those(module: str, *arguments: str) -> None:
    def needs_of(need: Requirement) -> list[str]:
        installed = importlib.metadata.distributions(name=need.name)
        return [text for package in installed for text in package.requires or ()]

    carried = walk(needs_of, {}) | {"pyuqfast", "triton"}
    for name, packages in importlib.metadata.packages_distributions().items():
        is_ours = Path(name).is_dir() or name in sys.stdlib_module_names
        if not is_ours and carried.isdisjoint(map(canonicalize_name, packages)):
            sys.modules.setdefault(name, None)  # Importing it then fails.
    sys.path[0] = str(Path.cwd())
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    commands = {"fetch": fetch, "install": install, "with-only-those": with_only_those}
    commands[sys.argv[1]](*sys.argv[2:])

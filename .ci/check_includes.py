"""C++ includes point one way: bindings -> cpu | cuda -> core. Only the bindings see Python."""

import re
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "csrc"


def may_include(file: Path, header: str) -> bool:
    layer = file.parent.relative_to(SOURCE).name
    if header[1:].startswith(("pybind11", "Python.h")):
        return layer == "bindings"
    if header.startswith("<"):
        return not header[1:].startswith(("torch", "ATen", "c10"))
    return layer in ("", "bindings") or header[1:].startswith((f"{layer}/", "core/"))


faults = [
    f"{file} may not include {header}"
    for file in SOURCE.rglob("*.*")
    for header in re.findall(r"#include (\S+)", file.read_text())
    if not may_include(file, header)
]
sys.exit("\n".join(faults) or None)

"""Prints pip constraints that pin each dependency to the lower bound in pyproject.toml."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
names = "eval", "images", "math", "parquet", "peft", "serve"
extras = (project["optional-dependencies"][name] for name in names)
for requirement in [*project["dependencies"], *(one for some in extras for one in some)]:
    if (floor := re.match(r"([\w-]+)>=([\d.]+)", requirement)) and floor[1] != "torch":
        print(f"{floor[1]}=={floor[2]}")

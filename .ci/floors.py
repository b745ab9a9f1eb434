"""Prints pip constraints that pin each dependency to the lower bound in pyproject.toml.

The arguments name the extras to include. An extra's bound takes the place of the package's own.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
requirements = project["dependencies"]
for extra in sys.argv[1:]:
    requirements += project["optional-dependencies"][extra]

floors = {}
for requirement in requirements:
    if (floor := re.match(r"([\w-]+)>=([\d.]+)", requirement)) and floor[1] != "torch":
        floors[floor[1]] = floor[2]
for name, version in floors.items():
    print(f"{name}=={version}")

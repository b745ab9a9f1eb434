"""``--help`` describes a command's usual options, and only names the others."""

import copy
import textwrap
from typing import Any

from typer.core import TyperCommand

from pyuqfast.cli.shared_options import CLASSES, flag_of

EVERY_OPTION = "--help-all"
_USUAL = ("model", "server", "n_paths", "seed", "policy", "fallback_model", "fallback_server")


class ShortHelp(TyperCommand):
    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        if arguments[:1] == [EVERY_OPTION]:
            context.meta[EVERY_OPTION] = True
            arguments = ["--help"]
        return super().parse_args(context, arguments)

    def format_options(self, context: Any, formatter: Any) -> None:
        headings: dict[str, str] = {}
        for options in CLASSES:
            headings = dict.fromkeys(options.names(), options.heading) | headings
        rarer = [x for x in self.params if x.name in headings and x.name not in _USUAL]
        if context.meta.get(EVERY_OPTION) or len(rarer) < len(_USUAL):
            super().format_options(context, formatter)
            return

        usual = copy.copy(self)
        usual.params = [parameter for parameter in self.params if parameter not in rarer]
        TyperCommand.format_options(usual, context, formatter)
        flags: dict[str, list[str]] = {}
        for name in (str(parameter.name) for parameter in rarer):
            flags.setdefault(headings[name], []).append(flag_of(name))
        with formatter.section(f"More options, which {EVERY_OPTION} describes"):
            for heading, own in flags.items():
                _write_unbroken(formatter, f"{heading}: {' '.join(own)}")


def _write_unbroken(formatter: Any, text: str) -> None:
    """The formatter itself would break a flag at its hyphens."""
    indents: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "    "}
    formatter.write(textwrap.fill(text, formatter.width, break_on_hyphens=False, **indents) + "\n")

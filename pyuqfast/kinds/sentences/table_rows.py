"""Reads a row of a table in a text together with its header."""

import re

_CELL_BORDER = re.compile(r"(?<!\\)\||\t")
_RULE = re.compile(r"[\s|:=+-]*")  # the line under a header


def first_cell(row: str) -> str:
    return next(iter(_cells(row)), "")


def row_statements(text: str) -> dict[int, str]:
    """Put each row of the text's tables into words. They are keyed by where their text begins."""
    statements = {}
    header: list[str] = []
    lines = list(re.finditer(r"^[^\S\n]*(.*)", text, re.M))
    for number, line in enumerate(lines):
        cells = _cells(line[1])
        below = lines[number + 1][1] if number + 1 < len(lines) else ""
        if not cells:
            header = []
        elif _RULE.fullmatch(line[1]):
            continue
        elif _is_header(cells, below, header):
            header = cells
            statements[line.start(1)] = ", ".join(filter(None, cells)) + ":"
        else:
            statements[line.start(1)] = _in_words(cells, header)
    return statements


def _cells(line: str) -> list[str]:
    inner = line.strip().removeprefix("|").removesuffix("|")
    cells = [cell.strip().strip("*") for cell in _CELL_BORDER.split(inner)]
    return cells if len(cells) > 1 else []


def _is_header(cells: list[str], below: str, header: list[str]) -> bool:
    if _cells(below) and _RULE.fullmatch(below):
        return True
    has_numbers = any(character.isdigit() for cell in cells for character in cell)
    return not header and not has_numbers and len(_cells(below)) == len(cells)


def _in_words(cells: list[str], header: list[str]) -> str:
    names = header if len(header) == len(cells) else [""] * len(cells)
    subject = f"{names[0]} {cells[0]}".strip()
    facts = [
        f"{name} is {cell}" if name else cell
        for name, cell in zip(names[1:], cells[1:], strict=True)
        if cell
    ]
    return f"{subject}: {', '.join(facts).rstrip('.')}."

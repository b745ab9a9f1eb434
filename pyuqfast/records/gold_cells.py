"""Gold answers as spreadsheets write them, where a wrong reading would grade in silence."""

import re

_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_WITH_COMMA = re.compile(r"-?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+)(,\d+)?")
_ACCOUNTING = re.compile(r"\(\d[\d.,]*\)|\d[\d.,]*-")
_FAILED_FORMULA = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")


class GoldCells:
    """Reads one file's column. `decimal` is ``"point"``, ``"comma"``, or None if unknown."""

    def __init__(self, decimal: str | None, delimiter: str) -> None:
        self._decimal = decimal
        self._doubts_thousands = decimal is None and delimiter == ";"  # mostly 3,5 for 3.5
        self._seen: dict[str, str] = {}

    def check_marks(self, place: str, cell: str) -> None:
        """Refuse the file if one cell's decimal comma puts another's reading in doubt."""
        if self._decimal or self._doubts_thousands:
            return
        if _LIKE_THOUSANDS.fullmatch(cell):
            self._seen["either"] = cell
        elif _has_decimal_comma(cell):
            self._seen["comma"] = cell
        if len(self._seen) == 2:
            raise ValueError(
                f"{place}: Beside {self._seen['comma']}, the gold answer {self._seen['either']} is "
                "ambiguous: give --decimal point or comma."
            )

    def read(self, cell: str) -> str | None:
        if cell == "NaN":
            return None
        if _FAILED_FORMULA.fullmatch(cell):
            raise ValueError(f"The gold answer is a spreadsheet's error, {cell}.")
        if _ACCOUNTING.fullmatch(cell):
            raise ValueError(f"The gold answer {cell} may be negative: write it as a plain number.")
        if self._doubts_thousands and _LIKE_THOUSANDS.fullmatch(cell):
            raise ValueError(f"The gold answer {cell} is ambiguous: give --decimal point or comma.")
        if self._decimal == "comma" or (self._decimal is None and _has_decimal_comma(cell)):
            if _WITH_COMMA.fullmatch(cell):
                return re.sub(r"[.\s]", "", cell).replace(",", ".")
            return cell
        return cell


def _has_decimal_comma(cell: str) -> bool:
    return "," in cell and bool(_WITH_COMMA.fullmatch(cell)) and not _LIKE_THOUSANDS.fullmatch(cell)

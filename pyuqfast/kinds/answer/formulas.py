r"""Reads a statement as a formula, and gives it one spelling.

Only rewritings that cannot change a value are made: spacing, braces, ``\dfrac``, the spelling of a
fraction, and the order of a sum. Anything more is for `equality`.
"""

import itertools
import re
from collections.abc import Iterator

from pyuqfast.parsing.numbers import format_number, read_number
from pyuqfast.parsing.reading import STYLES, SWITCHES, Reading, first_clause

_WRAPPED = re.compile(r"(\*\*|)(?:\$\$?|\\[(\[])(.+?)(?:(?<!\\)\$\$?|\\[)\]])\1")
_PROSE = r"\\(?:text[a-z]*|mathrm|mbox|operatorname|begin|end) ?\{[^{}]*\}"
_FUNCTIONS = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|sqrt|log|ln|exp|pi"
_TOKEN = re.compile(
    rf"{_PROSE}|\\[A-Za-z]+|\\.|\d+(?:\.\d+)?|\.\d+|\b(?:and|or|{_FUNCTIONS})\b|[<>]=|\S"
)
_NOT_WORDS = re.compile(rf"{_PROSE}|\\[A-Za-z]+|\b(?:and|or)\b|{_FUNCTIONS}")
_WORD = re.compile(r"[A-Za-z]{3}|(?<![\w\\])[A-Za-z]{2}(?= \w|$)|[^\W\da-zA-Z_α-ω²³]")
# A hyphen or a slash alone does not make mathematics of "B-52", "AC/DC" or a date.
_SIGN = re.compile(
    r"[\\^±∓√π<>≤≥=]|[\w)] ?\+ ?[\w(]|[\w)](?: - |\*)[\w(]|\d_|[\d)]!|[(\[].*,.*[)\]]|\d, ?-?\d"
    r"|\d[a-z(]\b|sqrt|\bpi\b|\d ?(?:ln|log|exp|sin|cos|tan) ?[(\d]|∅|∞|\b[a-z]! ?[-+*/]"
)
# In a box, letters with signs between them are variables, whose case matters.
_OF_VARIABLES = re.compile(
    r"[-+/]?(?:\d*[A-Za-z][-+/*])+\d*[A-Za-z]|\d+[A-Z]|[a-z]!|[A-Za-z]_\{?\w\}?"
)
_SCRIPTS = {"^": "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ", "_": "₀₁₂₃₄₅₆₇₈₉₋₊ₙ"}
_STYLED = re.compile(
    rf"(?:\\(?:{SWITCHES}) ?|\\(?!text[a-z]*\{{|mathrm|mathbb|mbox)(?:{STYLES})(?=\{{))+"
)
_GARBLED = re.compile(r"[\ufffd\x00-\x08\x0e-\x1f]")
_DATE = re.compile(r"\d([-/])\d\d?\1\d")
_IDLE = re.compile(r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|q?quad|[,;:! ])|[~$]")
_SYNONYMS = {
    spelling: usual
    for usual, spellings in {
        r"\frac": r"\dfrac \tfrac",
        r"\le": r"\leq \leqslant <= ≤",
        r"\ge": r"\geq \geqslant >= ≥",
        r"\ne": r"\neq ≠",
        r"\pm": "±",
        r"\pi": "π",
        r"\sqrt": "√",
        r"\infty": "∞",
        r"\times": "×",
        r"\cup": "∪",
        r"\cap": "∩",
        r"\emptyset": r"\varnothing ∅",
        r"\binom": r"\dbinom \tbinom",
        r"\to": r"\rightarrow →",
        "<": r"\lt",
        ">": r"\gt",
        "-": "−",
        ",": r"and \text{and}",
        "i": r"\text{i}",
        "or": r"\text{or}",
    }.items()
    for spelling in spellings.split()
}

_OPENING = ("(", "[", "{", r"\{")
_CLOSING = (")", "]", "}", r"\}")
_SEPARATORS = {",", ";", "=", "<", ">", r"\le", r"\ge", r"\ne", r"\in", "&", "\\\\", "or"}
_SIGNS = {"+", "-", r"\pm", r"\mp"}
_TAKE_A_SIGN = {"*", "/", r"\cdot", r"\times", r"\div", *_SIGNS}
# These reach over a sum's terms, which may then not change places.
_REACHING = re.compile(
    rf"[|:]|\\(?!(?:frac|cdot|times|infty|pm|theta|alpha|beta|{_FUNCTIONS})\b)|\.\."
)
# This stands between a fraction's arguments until its term is spelled. No token holds it.
_FRACTION_BAR = "\n"
_MOST_BRACKETS = 100  # Each may take a level of recursion


def read_formula(statement: str, *, sure: bool, alone: bool) -> Reading | None:
    """Read a formula. If the caller is `sure` of mathematics, a name such as "B-52" is one too."""
    clause = (statement if alone else first_clause(statement)).rstrip(" .")
    inner = clause.removeprefix("**").removesuffix("**")
    wrapped = _WRAPPED.fullmatch(clause)
    if wrapped and "$" not in wrapped[2]:
        inner = wrapped[2]
        sure = True
    if _GARBLED.search(inner):
        return None
    # The spelling stops inside its delimiters, since a closing one is an ending.
    end = clause.rfind(inner.rstrip()) + len(inner.rstrip())
    inner = _plain(inner)
    bare = re.sub(_PROSE, "", inner)
    is_a_number_with_prose = bare != inner and re.search(r"\d", bare)
    is_clearly_one = (
        _SIGN.search(bare) or is_a_number_with_prose or (alone and _OF_VARIABLES.fullmatch(inner))
    )
    may_be_one = re.search(r"[-+/(]|^[a-z]$", inner) and not _DATE.search(inner)
    if not (is_clearly_one or (sure and may_be_one)):
        return None
    # Letters in a row are a product only where nothing else is likely, as in "$abc+1$".
    product = (sure and " " not in inner) or (alone and re.search(r"\\[a-z]{2}", bare))
    if _WORD.search(_NOT_WORDS.sub(" ", inner)) and not product:
        return None
    tokens = [_token(t) for t in _TOKEN.findall(" ".join(inner.split())) if not _IDLE.fullmatch(t)]
    if sum(token in _OPENING for token in tokens) > _MOST_BRACKETS:
        return None
    answer = _group(iter(tokens))
    return Reading(answer, "formula", 0, end) if answer else None


def _plain(formula: str) -> str:
    """Drop styling, write empty braces as ∅, and put raised and lowered digits in LaTeX."""
    if styled := _STYLED.match(formula):
        formula = formula[styled.end() :]
        formula = formula[1:-1] if re.fullmatch(r"\{(?:[^{}]|\{[^{}]*\})*\}", formula) else formula
    formula = re.sub(r"\\\{ ?\\\}", "∅", formula)
    for sign, digits in _SCRIPTS.items():
        plain = str.maketrans(digits, "0123456789-+n")
        formula = re.sub(f"[{digits}]+", rf"{sign}{{\g<0>}}", formula).translate(plain)
    return formula


def _token(token: str) -> str:
    if prose := re.fullmatch(r"\\(text[a-z]*|mathrm|mbox|begin|end) ?\{(.*)\}", token):
        command = prose[1] if prose[1] in ("begin", "end") else "text"
        token = f"\\{command}{{{' '.join(prose[2].split())}}}"
    return f"\\{token}" if re.fullmatch(_FUNCTIONS, token) else _SYNONYMS.get(token, token)


def _group(tokens: Iterator[str], opening: str = "") -> str:
    """Spell the tokens up to the next closing bracket, which in an interval may be of any kind."""
    items = []
    closing = ""
    for token in tokens:
        if opening and token in _CLOSING:
            closing = token
            break
        items.append(_group(tokens, token) if token in _OPENING else token)
    parts = []
    for is_separator, some in itertools.groupby(_with_arguments(items), _is_separator):
        if not is_separator:
            parts.append(_sum(list(some)))
        else:
            parts += [f"{one} " if one in ",;" else f" {one} " for one in some]
    return opening + " ".join("".join(parts).split()) + closing


def _is_separator(item: str) -> bool:
    return item in _SEPARATORS or item.startswith((r"\begin", r"\end"))


def _with_arguments(items: list[str]) -> list[str]:
    """Join each of ``^``, ``_``, ``\\sqrt`` and ``\\frac`` to its arguments."""
    left = items[::-1]
    joined: list[str] = []

    def argument(*, one_digit: bool = False) -> str:
        item = left.pop() if left else ""
        if item == "-" and left:
            return item + left.pop()
        if one_digit and item.isdigit() and len(item) > 1:  # as in \frac12
            left.append(item[1:])
            return item[0]
        return item[1:-1] if item[:1] + item[-1:] in ("{}", "()") and "," not in item else item

    while left:
        item = left.pop()
        if item in ("^", "_"):
            value = argument()
            bare = len(value) == 1 and not (left and left[-1][0].isdigit())
            item += value if bare else f"{{{value}}}"
        elif item == r"\sqrt":
            item += (left.pop() if left and left[-1][0] == "[" else "") + f"{{{argument()}}}"
        elif item == r"\frac":
            item += _FRACTION_BAR.join(f"{{{argument(one_digit=True)}}}" for _ in range(2))
        if item != "," or joined[-1:] != [","]:  # ", and" is one comma
            joined.append(item)
    return joined


def _sum(items: list[str]) -> str:
    """Spell a sum with its terms in one order, where their order cannot matter."""
    terms: list[tuple[str, list[str]]] = [("+", [])]
    for item in items:
        factors = terms[-1][1]
        if item not in _SIGNS or (factors and factors[-1] in _TAKE_A_SIGN):
            factors.append(item)
        elif factors or len(terms) > 1 or terms[0][0] != "+":
            terms.append((item, []))
        else:
            terms[0] = item, []
    spelled = [(sign, _term(factors)) for sign, factors in terms]
    if not any(_REACHING.search(term) or not term for _, term in spelled):
        # Plain numbers go last and keep their order, since "3 - 1" may be a score.
        spelled.sort(key=lambda t: (0, *t[::-1]) if re.search("[A-Za-z]", t[1]) else (1,))
    (sign, first), *others = spelled
    lead = {"+": "", "-": "-"}.get(sign, f"{sign} ")
    return lead + first + "".join(f" {sign} {term}" for sign, term in others)


def _term(factors: list[str]) -> str:
    # A space keeps a command from the letter after it, and a number from the next.
    text = re.sub(r"(\\[A-Za-z]+)\t(?=[A-Za-z])|(\d)\t(?=\d)", r"\1\2 ", "\t".join(factors))
    text = text.replace("\t", "")
    if len(factors) == 1 and text.startswith(r"\frac") and _FRACTION_BAR in text:
        top, bottom = (part[1:-1] for part in text.removeprefix(r"\frac").split(_FRACTION_BAR))
        top = f"({top})" if re.search(r". [-+\\]|/", top) else top
        text = f"{top}/{bottom}" if _TOKEN.fullmatch(bottom) else f"{top}/({bottom})"
    if re.fullmatch(r"-?(?:[1-9]\d*|0?)(?:\.\d+)?(?:/\d+)?", text):
        number = read_number(text)
        if number and number.end == len(text):
            return format_number(number.value)
    return text.replace(_FRACTION_BAR, "")

"""Reads a number as people and models write it, exactly."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

_SMALL_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS_WORDS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {word: i for i, word in enumerate(_SMALL_WORDS.split())}
_TENS = {word: 20 + 10 * i for i, word in enumerate(_TENS_WORDS.split())}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12, "lakh": 10**5, "crore": 10**7}
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "eighth": 8, "tenth": 10}
_PARTS |= {"sixth": 6, "seventh": 7, "ninth": 9, "hundredth": 100, "thousandth": 1000}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")

_SIGN = r"(?:[-−–]|negative\ |minus\ )"
_CURRENCY = r"(?:(?:US)?\\?[$€£¥₹]|Rs\.?|USD|EUR|GBP|INR)"
_COMMA = r"(?:,\\!\ ?|,|\{,\}|\\[,;:\ ]\ ?|[~_](?=\d\d\d))"
_WHOLE = rf"""(?:
    \d{{1,3}}(?:{_COMMA}\d{{3}})+(?!\d)
  | \d{{1,2}}(?:,\d\d)+,\d{{3}}(?!\d)      # 1,25,000
  | \d{{1,3}}(?:\ \d{{3}})+(?![-/\d])
  | \d+)"""
_DECIMAL = rf"(?:{_WHOLE}(?:\.\d+)?|\.\d+)"
_VULGAR = "[¼-¾⅐-⅞]"
_WORD = "|".join([*_SMALL, *_TENS, *_SCALES])

_PREFIX = re.compile(rf"(?:(?P<a>{_SIGN})\ ?|\+)?(?:{_CURRENCY}\ ?)?(?P<b>{_SIGN}\ ?)?", re.I)
_FRACTION = re.compile(
    rf"""(?:(?P<whole>{_WHOLE})(?:\ and\ |\ |(?=\\|{_VULGAR})))?
    (?: (?P<top>{_DECIMAL})\ ?[/⁄]\ ?(?P<bottom>{_DECIMAL})
      | \\[dt]?frac\ ?(?:\{{\ ?(?P<tex_top>-?{_DECIMAL})\ ?\}}|(?P<digit_top>\d))
                   \ ?(?:\{{\ ?(?P<tex_bottom>{_DECIMAL})\ ?\}}|(?P<digit_bottom>\d))
      | (?P<vulgar>{_VULGAR}))""",
    re.X,
)
_PLAIN = re.compile(
    rf"""(?P<digits>{_DECIMAL})
    (?:(?:[eE]|\ ?(?:[x×*·]|\\times|\\cdot)\ ?10(?:\^|(?=[⁻⁺⁰¹²³⁴-⁹])))
       (?P<power>[-+]?\d\d?|\{{[-+]?\d\d?\}}|[⁻⁺]?[⁰¹²³⁴-⁹]{{1,2}})(?![\d⁰¹²³⁴-⁹]))?""",
    re.X,
)
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar|dot) ?(?:\{(\d{1,20})\}|(\d))(?![\d\\])")
_GAP = r"(?: |(?: ?\\[,; ] ?| |~)?\\(?:text|mathrm|mbox)\{ ?)"
_SCALE = re.compile(rf"{_GAP}({'|'.join(_SCALES)})s?\b(?:(?<=\w)\}}(?=[ ,.$}}]|$))?", re.I | re.A)
_OF_DIGITS = re.compile(rf" ({'|'.join(_PARTS.keys() - {'half', 'quarter'})})s\b", re.I | re.A)
_WORDS = re.compile(
    rf"(?:a (?={'|'.join(_SCALES)}))?(?:{_WORD})\b(?:(?:[- ]| and )(?:{_WORD})\b)*", re.I | re.A
)
_AND_A_HALF = re.compile(r" and a half\b", re.I)
_PART = re.compile(rf"[- ]({'|'.join(_PARTS)})s?\b", re.I | re.A)
# A path that is stuck in a loop writes digits or scales without end. Those are no answer.
_MOST_CHARACTERS = 400
_MOST_BITS = 1400  # of a number with so many digits
_GOES_ON = re.compile(r"[.,/]?\d")  # 3,5 and 1.2.3 are not 3 and 1.2


class Number(NamedTuple):
    value: Fraction
    end: int
    in_words: bool = False


def read_number(text: str, start: int = 0) -> Number | None:
    """Read the number that begins at `start`, with its sign and currency."""
    prefix = _PREFIX.match(text, start)
    assert prefix  # every part of it is optional
    number = _read_digits(text, prefix.end()) or _read_words(text, prefix.end())
    if number is None or _GOES_ON.match(text, number.end):
        return None
    value, end, in_words = number
    if half := _AND_A_HALF.match(text, end):
        value += Fraction(1, 2)
        end = half.end()
    if part := _OF_DIGITS.match(text, end):  # "3 quarters" may be coins
        value /= _PARTS[part[1].lower()]
        end = part.end()
    while scale := _SCALE.match(text, end):
        value *= _SCALES[scale[1].lower()]
        end = scale.end()
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > _MOST_BITS:
        return None
    return Number(-value if prefix["a"] or prefix["b"] else value, end, in_words)


def format_number(value: Fraction) -> str:
    """Write a plain decimal, or a reduced fraction where the decimal never ends."""
    places = value.denominator.bit_length()
    scaled = abs(value) * 10**places
    if scaled.denominator != 1:
        return str(value)
    whole, part = divmod(scaled.numerator, 10**places)
    decimal = f"{whole}.{part:0{places}}".rstrip("0").rstrip(".")
    return f"-{decimal}" if value < 0 else decimal


def _decimal(digits: str) -> Fraction:
    return Fraction(re.sub(r"[^-\d.]", "", digits))


def _read_digits(text: str, start: int) -> Number | None:
    if match := _REPEATING.match(text, start):
        if len(match[0]) > _MOST_CHARACTERS:
            return None
        fixed = match[2]
        period = match[3] or match[4]
        tail = Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
        return Number(Fraction(f"{match[1] or 0}.{fixed or 0}") + tail, match.end())
    if match := _FRACTION.match(text, start):
        if len(match[0]) > _MOST_CHARACTERS:
            return None
        if match["vulgar"]:
            top, bottom = unicodedata.normalize("NFKC", match["vulgar"]).split("⁄")
        else:
            top = match["top"] or match["tex_top"] or match["digit_top"]
            bottom = match["bottom"] or match["tex_bottom"] or match["digit_bottom"]
        if _decimal(bottom) == 0:
            return None
        whole = _decimal(match["whole"] or "0")
        return Number(whole + _decimal(top) / _decimal(bottom), match.end())
    if match := _PLAIN.match(text, start):
        if len(match[0]) > _MOST_CHARACTERS:
            return None
        power = int((match["power"] or "0").strip("{}").translate(_SUPERSCRIPTS))
        return Number(_decimal(match["digits"]) * Fraction(10) ** power, match.end())
    return None


def _read_words(text: str, start: int) -> Number | None:
    match = _WORDS.match(text, start)
    if match is None:
        return None
    total = 0
    group = 0  # This is the part since the last scale, such as "thousand".
    room = 100  # The next word must be below this, since "two three" is not 5.
    end = start
    for found in re.compile(r"\w+").finditer(text, start, match.end()):
        word = found[0].lower()
        if word in ("a", "and"):
            room = room if room == 100 else 0
            continue
        if word == "hundred":
            group = max(group, 1) * 100
            room = 100
        elif word in _SCALES:
            total += max(group, 1) * _SCALES[word]
            group = 0
            room = 100
        elif (value := _TENS.get(word) or _SMALL[word]) < room:
            group += value
            room = 10 if word in _TENS else 0
        else:
            break
        end = found.end()
    if part := _PART.match(text, end):
        return Number(Fraction(total + group, _PARTS[part[1].lower()]), part.end(), in_words=True)
    return Number(Fraction(total + group), end, in_words=True)

"""How superscripts, list numbers, table rows and code are written, whatever the format."""

import re
from collections.abc import Sequence

# A reader puts these around raised and lowered text, and `flattened` takes them out again.
# They are noncharacters, which Unicode keeps for such use.
SUPER, SUB, END = "\ufdd0", "\ufdd1", "\ufdd2"
MAX_REPEATED_CHARS = 300  # a longer merged cell is written once

_SCRIPT = re.compile(f"([{SUPER}{SUB}])((?:[^{SUPER}{SUB}{END}]++|{END}\\1)*){END}")
_FRACTION = re.compile(f"{SUPER}(\\d+){END}[/\u2044]{SUB}(\\d+){END}")
_MARKS = dict.fromkeys(map(ord, (SUPER, SUB, END)))
_NUMBER = re.compile(r"[-+\u2212\u2013(]?\d")
_TERM = re.compile(r"[-+\u2212\u2013]?[\w.,]+|\([^()]*\)")
_ENDINGS = "st nd rd th e er re ère ème nde o a os as tm sm"
_ROMAN = (
    "m mm mmm",
    "c cc ccc cd d dc dcc dccc cm",
    "x xx xxx xl l lx lxx lxxx xc",
    "i ii iii iv v vi vii viii ix",
)


def flattened(text: str) -> str:
    """Ten to the sixth is 10^6, and no two numbers run together. H2O and 1st stay words."""
    if END in text:
        text = _FRACTION.sub(lambda m: " " * _before(m).isdigit() + f"{m[1]}/{m[2]}", text)
        for _ in range(3):  # a power may have a power
            text = _SCRIPT.sub(_script, text)
        text = text.translate(_MARKS)
    return text


def styled(text: str, shift: float = 0, *, is_struck: bool = False) -> str:
    """A run of text, marked for `flattened`. Only the sign of `shift`, upwards, counts."""
    if is_struck:
        return ""
    return (SUPER if shift > 0 else SUB) + text + END if shift and text else text


def term(text: str) -> str:
    """As a part of a formula."""
    return text if _TERM.fullmatch(text := text.strip()) else f"({text})"


def list_marker(number: int, first: str = "1") -> str:
    """`first` is how the list would number a first item: 1, a, A, i or I."""
    if first not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return f"{number}."
    if first in "aA":
        letters = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        digits = zip(_ROMAN, f"{number:04}", strict=True)
        letters = "".join(["", *numerals.split()][int(digit)] for numerals, digit in digits)
    return f"{letters.upper() if first.isupper() else letters}."


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |" if any(cells) else ""


def repeated(cell: str) -> str:
    """A merged cell stands in each place that it covers, so that every row is whole."""
    return cell if len(cell) <= MAX_REPEATED_CHARS else ""


def fenced(code: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}\n{code}\n{fence}"


def _before(match: re.Match[str]) -> str:
    return match.string[match.start() - 1 : match.start()]


def _script(match: re.Match[str]) -> str:
    text, before = match[2].translate(_MARKS), _before(match)
    is_number = bool(_NUMBER.match(text))
    is_word = text[:1].isalpha() and text.strip().lower() not in _ENDINGS.split()
    if match[1] == SUPER:
        sign = "^" * bool(before.strip() and (is_number or (is_word and before.isalnum())))
    else:
        sign = "_" * ((is_number and before.isdigit()) or (text[:1].isalpha() and before.isalnum()))
    touches_number = text[-1:].isdigit() and match.string[match.end() : match.end() + 1].isdigit()
    if not sign:
        return text + " " * touches_number
    return sign + term(text) + " " * (touches_number or text[-1].isspace())

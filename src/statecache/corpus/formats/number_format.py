"""A cell's value as Excel shows it in English, by its format code (ECMA-376, part 1, 18.8.31)."""

import calendar
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|y+|m+|d+|h+|s+(?:\.0+)?'
    r"|(?:[#0?]+ +)?[#0?]+/[\d#?]+|[#0?.][#0?,.]*(?:e[-+]0+)?|.",
    re.IGNORECASE,
)
_UNIT = re.compile(r"\[?([ymdhs])+[\].0]*")
# These are shown as the reader's country writes dates.
_LOCAL_DATES = ("mm-dd-yy", "m/d/yy", "m/d/yy h:mm", "general")
_EPOCH = datetime(1899, 12, 31)
_EXACT = Context(prec=700, rounding=ROUND_HALF_UP)


def shown(value: object, code: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, code)
    if isinstance(value, timedelta):
        value = _EPOCH + value
    elif isinstance(value, time):
        value = datetime.combine(_EPOCH, value)
    elif type(value) is date:
        value = datetime.combine(value, time())
    return _datetime(value, code) if isinstance(value, datetime) else str(value)


@lru_cache(1024)
def _sections(code: str) -> list[list[str]]:
    """The tokens for positive numbers, then for negative ones, zero and text."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code[:255]):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token[0] == "[":  # a colour, a condition, or a currency with its locale
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return "" if token[0] in "_*" else token.removeprefix("\\").strip('"')


def _is_digits(token: str) -> bool:
    return token[0] in "#0?." and token != "."


def _number(value: float, code: str) -> str:
    general, sections = f"{value:.15g}", _sections(code)
    at = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens = sections[at]
    patterns = [*filter(_is_digits, tokens)]
    is_plain = not (patterns or "general" in map(str.lower, tokens))
    if is_plain or re.search(r"\[[<>=]", code) or not general[-1].isdigit():
        return general
    if at == 2 and patterns and "0" not in "".join(patterns):  # accountants' dash for nothing
        return "".join(_literal(it) for it in tokens if not _is_digits(it)).strip() or general
    size = abs(Decimal(general)) * 100 ** tokens.count("%")
    if len(patterns) > 1:  # digits among other characters, as in a telephone number
        digits = _digits(size, re.sub(r"[^#0?]", "", "".join(patterns)))
        parts: list[str] = []
        if size % 1 or "." in "".join(patterns):
            return general
        for pattern in patterns[:0:-1]:
            digits, parts = digits[: -len(pattern)], [digits[-len(pattern) :], *parts]
        pieces = iter([digits, *parts])
    else:
        pieces = iter([_digits(size, patterns[0]) if patterns else general.lstrip("-")])
    texts = (
        next(pieces, "") if _is_digits(t) or t.lower() == "general" else _literal(t) for t in tokens
    )
    text = " ".join("".join(texts).split())
    # A sign that is shown by colour alone would be lost.
    return "-" * (value < 0 and not (at and {"-", "("} & {*text})) + text


def _digits(size: Decimal, pattern: str) -> str:
    if "/" in pattern:
        under = pattern.partition("/")[2]
        if under.isdigit() and int(under):
            fraction = Fraction(round(size * int(under)), int(under))
        else:
            fraction = Fraction(size).limit_denominator(10 ** len(under) - 1)
        units = int(fraction) if " " in pattern else 0
        return " ".join(str(part) for part in (units, fraction - units) if part) or "0"
    pattern, _, exponent = pattern.upper().partition("E")
    size /= 1000 ** (len(pattern) - len(pattern := pattern.rstrip(",")))
    whole, _, decimals = pattern.partition(".")
    if exponent:
        return f"{float(size):.{len(decimals)}E}"
    rounded = size.quantize(Decimal(10) ** -len(decimals), context=_EXACT)
    before, _, after = format(rounded, ",f" if "," in whole else "f").partition(".")
    after = after.rstrip("0").ljust(decimals.count("0"), "0")
    return before.zfill(whole.count("0")) + (after and f".{after}")


def _datetime(value: datetime, code: str) -> str:
    value = (value + timedelta(milliseconds=500 * (value.year < 9999))).replace(microsecond=0)
    if code.lower() in _LOCAL_DATES:
        return value.isoformat(" ").removesuffix(" 00:00:00").removesuffix(":00")
    tokens = _sections(code)[0]
    units = [(at, m[1]) for at, it in enumerate(tokens) if (m := _UNIT.fullmatch(it.lower()))]
    minutes = set()  # an m is a month, unless it is after hours or before seconds
    for (at, unit), (next_at, next_unit) in pairwise(units):
        if unit + next_unit in ("hm", "ms"):
            minutes.add(at if unit == "m" else next_at)
    is_twelve_hour = any(token.lower() in ("am/pm", "a/p") for token in tokens)
    hour = (value.hour % 12 or 12) if is_twelve_hour else value.hour
    elapsed = int((value - _EPOCH).total_seconds())
    numbers = {"d": value.day, "m": value.month, "h": hour, "s": value.second}
    words = {
        "yy": f"{value.year % 100:02}",
        "yyyy": str(value.year),
        "mmm": calendar.month_abbr[value.month],
        "mmmm": calendar.month_name[value.month],
        "ddd": calendar.day_abbr[value.weekday()],
        "dddd": calendar.day_name[value.weekday()],
        "am/pm": "AM" if value.hour < 12 else "PM",
        "a/p": "A" if value.hour < 12 else "P",
    }

    def part(at: int, token: str) -> str:
        name = token.lower().partition(".0")[0] or token
        if span := re.fullmatch(r"\[([hms])+\]", name):
            return str(elapsed // {"h": 3600, "m": 60, "s": 1}[span[1]])
        if word := words.get(name) or words.get(name[:4]):
            return word
        if name[0] in numbers:
            return str(value.minute if at in minutes else numbers[name[0]]).zfill(len(name))
        return _literal(token)

    return "".join(part(at, token) for at, token in enumerate(tokens)).strip()

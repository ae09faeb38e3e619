"""Numbers, sizes, times and durations as people and spreadsheets write them."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime

from moorage.model.errors import quoted
from moorage.model.quantity import UNIT, parse_quantity
from moorage.model.text.durations import read_duration
from moorage.simulator.input.traces.trace import BadRow

MAX_SECONDS = 1e11
"""Keeps a submit time plus a run time within the range of an event's time."""
MAX_NUMBER = 1e15
MAX_SIZE_BYTES = 1 << 60
MIB = 1 << 20
_GROUP_MARKS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_FULL_WIDTH_MARKS = str.maketrans("\uff0e\uff0c", ".,")
_GROUPED_ONCE = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_COMMA_GROUPS = re.compile(r"\d{1,3}(,\d{2,3})*,\d{3}(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"(\d{1,3}(\.\d{3})+|\d*)(,\d+([eE][-+]?\d+)?)?")
_SIZE = re.compile(r"(.*?)\s*([KMGTP])(?:i?B?)", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d")
_DAY_AND_MONTH = re.compile(r"(\d\d?)([./-])(\d\d?)\2\d\d")
_DAY_NUMBER = re.compile(r"[345]\d{4}([.,]\d+)?")
_EPOCH = datetime(1970, 1, 1)
_NO_LIMIT = ("unlimited", "infinite", "partition_limit", "invalid")


class AmbiguousCell(Exception):
    """A cell can be read in two ways, so the whole file is refused."""


def number(text: str, decimal_comma: bool = False) -> float:
    """`decimal_comma` says that the file may use a locale in which 1.234 means 1234."""
    if len(text) > 100:
        raise BadRow("is not a number")
    if not text.isdigit() and (decimal_comma or not text.replace(".", "", 1).isdigit()):
        text = _without_marks(text, decimal_comma)
    try:
        value = float(text)
    except ValueError:
        raise BadRow("is not a number") from None
    if not 0 <= value <= MAX_NUMBER:
        raise BadRow("is negative" if value < 0 else "is too large" if value > 0 else "is not a number")
    return value


def _without_marks(text: str, decimal_comma: bool) -> str:
    text = _GROUP_MARKS.sub("", text).translate(_FULL_WIDTH_MARKS)
    if "," not in text and not decimal_comma:
        return text
    if _GROUPED_ONCE.fullmatch(text):
        raise AmbiguousCell(f"`{text}` may be a fraction or thousands; save numbers without a thousands separator")
    if _COMMA_GROUPS.fullmatch(text) and not text.startswith("0"):
        return text.replace(",", "")
    return text.replace(".", "").replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text


def whole(text: str, decimal_comma: bool = False) -> int:
    value = number(text, decimal_comma)
    if not value.is_integer():
        raise BadRow("is not a whole number")
    return int(value)


def priority(text: str, decimal_comma: bool = False) -> int:
    magnitude = whole(text.removeprefix("-"), decimal_comma)
    if magnitude >= 2**31:
        raise BadRow("is too large")
    return -magnitude if text.startswith("-") else magnitude


def text(cell: str, _: bool = False) -> str:
    """A dataframe with a gap in a column of numbered names writes 7 as 7.0."""
    return cell[:-2] if cell.endswith(".0") and cell[:-2].isdigit() else cell


def alternatives(text: str, _: bool = False) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in text.split("|")))


def thousandths(text: str, decimal_comma: bool = False) -> int:
    """A number of CPUs or GPUs in thousandths. A share, which may be written `1/3`, is rounded as in a workload."""
    dividend, slash, divisor = text.partition("/")
    parts = whole(divisor.strip()) if slash else 1
    if not parts:
        raise BadRow("is not a number")
    value = number(dividend.strip(), decimal_comma) / parts
    return parse_quantity(value) if 0 < value < 1 else round(value * UNIT)


def cores(text: str, decimal_comma: bool = False) -> int:
    """In thousandths."""
    return round(number(text[:-1], decimal_comma)) if text.endswith("m") else thousandths(text, decimal_comma)


def size(text: str, decimal_comma: bool = False, bare_unit: int | None = None) -> int:
    """In thousandths of a byte. As in Slurm and on data sheets, G, GB and GiB all mean 2**30."""
    if match := _SIZE.fullmatch(text[:100]):
        amount = number(match[1], decimal_comma) * (1024 << 10 * "KMGTP".index(match[2].upper()))
    else:
        amount = number(text, decimal_comma) * (bare_unit or 1)
        if bare_unit is None and 0 < amount < MIB:
            raise AmbiguousCell(f"`{text}` has no unit; write it like `{text}Gi`")
    if amount > MAX_SIZE_BYTES:
        raise BadRow("is too large")
    return round(amount) * UNIT


def duration(text: str, decimal_comma: bool = False, bare_unit: float = 1) -> float:
    """Seconds in `90`, `1:30:00`, `2-12:00:00` or `1h30m`."""
    seconds = None if text.replace(".", "", 1).isdigit() else read_duration(text)
    if seconds is None:
        if re.fullmatch(r"\d+:\d\d", text[:100]):
            raise AmbiguousCell(f"{quoted(text)} may be hours or minutes; write hours:minutes:seconds")
        if ":" in text:
            raise BadRow("is not a duration")
        seconds = number(text, decimal_comma) * bare_unit
    if seconds > MAX_SECONDS:
        raise BadRow("is too large")
    return seconds


def time_limit(text: str, decimal_comma: bool = False, bare_unit: float = 1) -> float | None:
    return None if text.lower() in _NO_LIMIT else duration(text, decimal_comma, bare_unit) or None


def may_need_whole_column(sample: Sequence[str]) -> bool:
    """Whether these instants cannot be read one by one, without `is_day_first` and `are_day_numbers`."""
    return any(map(_DAY_AND_MONTH.match, sample)) or all(map(_DAY_NUMBER.fullmatch, sample))


def is_day_first(texts: Iterable[str]) -> bool | None:
    """How a file orders day and month, or None if its dates do not tell."""
    orders = set()
    for match in filter(None, map(_DAY_AND_MONTH.match, texts)):
        if match[2] == "." or int(match[1]) > 12:
            orders.add(True)
        elif int(match[3]) > 12:
            orders.add(False)
    return orders.pop() if len(orders) == 1 else None


def are_day_numbers(texts: Iterable[str]) -> bool:
    """Whether these are the dates of a spreadsheet that has lost their format, such as 45719.334."""
    found = list(filter(None, texts))
    return all(map(_DAY_NUMBER.fullmatch, found)) and any(len(text) > len("45719.25") for text in found)


def instant(text: str, decimal_comma: bool = False, bare_unit: float = 1, day_first: bool | None = None) -> float:
    """A number of seconds as it stands, or the Unix time of a date. A date without a zone is taken as UTC."""
    try:
        seconds = _date(text, day_first) if _ISO_DATE.fullmatch(text) else number(text, decimal_comma) * bare_unit
    except BadRow:
        seconds = duration(text) if ":" in text and read_duration(text) is not None else _date(text[:100], day_first)
    if not 0 <= seconds <= MAX_SECONDS:
        raise BadRow("is not a time in seconds or a date since 1970")
    return seconds


def _date(text: str, day_first: bool | None) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = _spelled_date(text, day_first)
    return moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds()


def _spelled_date(text: str, day_first: bool | None) -> datetime:
    from dateutil import parser

    numeric = _DAY_AND_MONTH.match(text)
    if numeric and day_first is None and int(numeric[1]) != int(numeric[3]):
        raise AmbiguousCell(f"`{text}` may have its day or its month first; write dates like 2024-01-31 14:00:00")
    try:
        # What lacks a year comes out in year 1, and is refused as too early.
        moment = parser.parse(text, default=datetime.min, dayfirst=bool(numeric and day_first), tzinfos=_offset_only)
        moment.utcoffset()
    except (ValueError, ArithmeticError):
        raise BadRow("is not a time in seconds or a date") from None
    return moment


def _offset_only(_: str | None, seconds: int | None) -> int | None:
    """A zone's name is not unique, so only an offset such as +0100 counts."""
    return seconds

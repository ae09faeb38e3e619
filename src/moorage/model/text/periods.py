"""Periods of time as people write them. Dates are in the local time zone."""

import re
import time
from datetime import datetime, timedelta

from moorage.model.errors import MoorageError, quoted
from moorage.model.text.durations import read_duration

DEFAULT_PERIOD = "30d"
_LATEST = 1e12
_EXAMPLES = "2026-10, 2026-10-03, 2026-10-03T14:00, 7d, today, yesterday, this-month, last-month or all"


def read_period(period: str | None, since: str | None, until: str | None, now: float) -> tuple[float, float]:
    """`since` and `until` replace the ends of `period`. A day or a month given as `until` is included."""
    start, end = _bounds(period or ("all" if since or until else DEFAULT_PERIOD), now)
    if since:
        start = _bounds(since, now)[0]
    if until:
        first, last = _bounds(until, now)
        end = first if last == _LATEST and until.strip().lower() != "all" else last
    if start > end:
        raise MoorageError(f"the period would end ({format_moment(end)}) before it begins ({format_moment(start)})")
    return start, end


def format_moment(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(min(moment, 2**37)))


def _bounds(text: str, now: float) -> tuple[float, float]:
    """A month or a day has an end. A moment, or a time ago, begins a period that is still going on."""
    try:
        start, end = _parse(text.strip(), now)
    except (ValueError, OverflowError):
        raise MoorageError(f"{quoted(text)} is not a time or a period; write one such as {_EXAMPLES}") from None
    return min(max(start, 0), _LATEST), min(max(end, 0), _LATEST)


def _parse(text: str, now: float) -> tuple[float, float]:
    word = text.lower().replace(" ", "-")
    if word == "all":
        return 0, _LATEST
    if word in ("today", "yesterday"):
        return _day(datetime.fromtimestamp(now) - timedelta(days=word == "yesterday"))
    if word in ("this-month", "last-month"):
        today = datetime.fromtimestamp(now)
        return _months(today.year, today.month - (word == "last-month"), 1)
    if re.fullmatch(r"(19[789]|2[01]\d)\d", text):
        return _months(int(text), 1, 12)
    if re.fullmatch(r"\d+\.\d+|\d{1,7}|\d{9,}", text):  # Eight digits are a date.
        return float(text), _LATEST
    if month := re.fullmatch(r"(\d{4})[-/](0?[1-9]|1[012])", text):
        return _months(int(month[1]), int(month[2]), 1)
    if day := re.fullmatch(r"(\d{4})[-/](\d\d?)[-/](\d\d?)", text) or re.fullmatch(r"(\d{4})(\d\d)(\d\d)", text):
        return _day(datetime(int(day[1]), int(day[2]), int(day[3])))
    if (ago := read_duration(text)) is not None:
        return now - ago, _LATEST
    return datetime.fromisoformat(text).timestamp(), _LATEST


def _day(moment: datetime) -> tuple[float, float]:
    midnight = datetime(moment.year, moment.month, moment.day)
    return midnight.timestamp(), (midnight + timedelta(days=1)).timestamp()


def _months(year: int, month: int, count: int) -> tuple[float, float]:
    first = year * 12 + month - 1
    start, end = (datetime(number // 12, number % 12 + 1, 1).timestamp() for number in (first, first + count))
    return start, end

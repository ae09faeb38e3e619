"""Slurm's ways of writing numbers, times, sizes and lists. Readers raise ValueError."""

import itertools
import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress

from moorage.model.errors import quoted

MIB = 2**20
MAX_HOSTS = 100_000
_SIZES: dict[str, int] = {letter: 1024**power for power, letter in enumerate("KMGTP", 1)}
_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}


def read_integer(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", text):
        raise ValueError(f"{quoted(text)} is not a whole number")
    return int(text)


def read_count(text: str) -> int:
    if (count := read_integer(text)) < 1:
        raise ValueError("it must be at least 1")
    return count


def read_time_limit(text: str) -> int | None:
    """In seconds, or None for no limit."""
    if text.upper() in ("INFINITE", "UNLIMITED", "-1"):
        return None
    if not (match := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)):
        raise ValueError(f"{quoted(text)} is not a time; write minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S")
    parts = list(map(int, match[2].split(":")))
    sizes = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86_400 + sum(part * size for part, size in zip(parts, sizes, strict=False)) or None


def read_memory(text: str) -> int:
    """In bytes, rounded up to whole MiB."""
    if not (match := re.fullmatch(r"([0-9]{1,15})(?:([KMGT])I?B?)?", text.upper())):
        raise ValueError(f"{quoted(text)} is not a size; write MiB, or a whole number with K, M, G or T")
    return math.ceil(int(match[1]) * _SIZES[match[2] or "M"] / MIB) * MIB


def read_moment(text: str) -> float:
    """A Unix time, from the local time."""
    if match := re.fullmatch(r"now(?:([-+][0-9]{1,9})(second|minute|hour|day|week)?s?)?", text.lower()):
        return time.time() + int(match[1] or 0) * _SECONDS[f"{match[2] or 'second'}s"]
    from dateutil import parser

    written = {"today": "00:00", "midnight": "00:00", "noon": "12:00"}.get(text.lower(), text)
    # The parser would read `0131` as a year, and the hyphen of `01/31-18:00` as a time zone's sign.
    written = re.sub(r"^([0-9]{2})[./]?([0-9]{2})(?:[./]?([0-9]{2}))?(?:-(?=[0-9]+:)|$)", r"\1/\2 \3 ", written)
    with suppress(ValueError, OverflowError):
        return parser.parse(written).timestamp()
    raise ValueError(f"{quoted(text)} is not a date; write YYYY-MM-DD[THH:MM[:SS]], HH:MM or now-2days")


def read_indices(text: str, largest: int) -> list[range]:
    """From `1,3-9:2`."""
    spans = []
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,10})(?:-([0-9]{1,10})(?::([1-9][0-9]{0,9}))?)?", part)
        if not (match and (span := range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))):
            raise ValueError(f"{quoted(text)} is not a list of indices; write one such as 0-15, 1,3,5 or 0-15:4")
        if span[-1] > largest:
            raise ValueError(f"an index may be at most {largest:,}")
        spans.append(span)
    return spans


def expand_hosts(text: str) -> list[str]:
    """From `a,gpu[01-03,7].lab`."""
    hosts: list[str] = []
    for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        names = [""]
        for literal, numbers in re.findall(r"([^\[]*)(?:\[([^\]]*)\])?", name):
            spans = zip(read_indices(numbers, 10**9), numbers.split(","), strict=True) if numbers else ()
            padded = (str(number).zfill(len(part.partition("-")[0])) for span, part in spans for number in span)
            endings = list(itertools.islice(padded, MAX_HOSTS + 1)) or [""]
            if len(hosts) + len(names) * len(endings) > MAX_HOSTS:
                raise ValueError(f"a list may have at most {MAX_HOSTS:,} hosts")
            names = [start + literal + ending for start in names for ending in endings]
        hosts += names
    return hosts


def format_indices(ascending: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for index in ascending:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def format_duration(seconds: float | None, *, short: bool = False) -> str:
    """`00:01:05`, or as squeue's `1:05`."""
    if seconds is None:
        return "UNLIMITED"
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}-{hours % 24:02}:{minute:02}:{second:02}"
    if not short:
        return f"{hours:02}:{minute:02}:{second:02}"
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def format_moment(moment: float | None, missing: str = "Unknown") -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(moment)) if moment else missing


def format_memory(size: int) -> str:
    """In the largest unit that holds it exactly."""
    kibibytes = math.ceil(size / 1024) * 1024
    letter = next(letter for letter, unit in reversed(_SIZES.items()) if not kibibytes % unit)
    return f"{kibibytes // _SIZES[letter]}{letter}" if size else "0"

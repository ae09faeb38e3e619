"""Parsing and formatting of durations."""

import re

SECONDS_IN = {"d": 86_400, "h": 3600, "min": 60, "s": 1}

_BY_LETTER = {"w": 7 * SECONDS_IN["d"]} | {unit[0]: size for unit, size in SECONDS_IN.items()}
_CLOCK = r"(?:(\d+)(?:-| days?,? ))?(\d+):(\d\d):(\d\d(?:\.\d+)?)"
_TERM = r"(\d+(?:\.\d+)?|\.\d+) ?(w|d|h|m|s)(?:eeks?|ays?|ours?|rs?|inutes?|ins?|econds?|ecs?)? ?"
_LONGEST_TEXT = 100


def read_duration(text: str) -> float | None:
    """Seconds in `1:30:00`, `2-12:00:00`, `1h30m` or `2 hours`. A bare number has no unit, and so gives None."""
    text = text.strip().lower()
    if not 0 < len(text) <= _LONGEST_TEXT:
        return None
    if clock := re.fullmatch(_CLOCK, text):
        return sum(float(part) * size for part, size in zip(clock.groups("0"), SECONDS_IN.values(), strict=True))
    if re.sub(_TERM, "", text):
        return None
    return sum(float(amount) * _BY_LETTER[letter] for amount, letter in re.findall(_TERM, text))


def describe_duration(seconds: float) -> str:
    """The two largest units of a duration, such as `1 h 5 min`."""
    rest, parts = round(seconds), list[str]()
    for unit, size in SECONDS_IN.items():
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(filter(None, parts[:2])) or "0 s"

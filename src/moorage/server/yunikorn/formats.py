"""YuniKorn's ways of writing amounts, times and empty fields."""

from collections.abc import Mapping
from typing import Any

from moorage.model.quantity import UNIT, VCORE

Fields = dict[str, Any]

LOWEST_PRIORITY = -(2**31)
BUCKETS = 10


def present(**fields: object) -> Fields:
    """The fields that are not empty, zero or false."""
    return {name: value for name, value in fields.items() if value}


def units(thousandths: Mapping[str, int]) -> dict[str, int]:
    """Millicores, and whole units of the rest. Clients read integers, so a share of a GPU shows as one."""
    return {name: amount if name == VCORE else -(-amount // UNIT) for name, amount in thousandths.items()}


def percentages(used: Mapping[str, int], whole: Mapping[str, int]) -> dict[str, int]:
    return {name: 100 * used[name] // amount for name, amount in whole.items() if amount and name in used}


def bucket(used: int, capacity: int) -> int:
    """The tenth that a node's use falls in. An overcommitted node counts as full."""
    return min(max(-(-BUCKETS * used // capacity) - 1, 0), BUCKETS - 1)


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e6) * 1000


def go_duration(seconds: float) -> str:
    minutes, rest = divmod(seconds, 60)
    hours, minutes = divmod(int(minutes), 60)
    return (f"{hours}h" if hours else "") + (f"{minutes}m" if hours or minutes else "") + f"{rest:g}s"

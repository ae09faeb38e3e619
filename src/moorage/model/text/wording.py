"""Plurals, counts and amounts, for the commands, the web pages and the reports."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from moorage.model.quantity import MEMORY, UNIT, VCORE, round_quantity
from moorage.model.topology import is_gpu


def plural(noun: str, number: float) -> str:
    return noun if number == 1 else noun + ("es" if noun.endswith("s") else "s")


def counted(number: int, noun: str = "") -> str:
    """Such as `1 task`, `1,200 tasks`, or without a noun `1,200`."""
    return f"{number:,} {plural(noun, number)}" if noun else f"{number:,}"


def abbreviate(names: Sequence[str], most: int, others: str = "") -> str:
    """The first names, and how many `others` are left out."""
    shown, rest = ", ".join(names[:most]), len(names) - most
    if rest <= 0:
        return shown
    return f"{shown} and {counted(rest, others)}" if others else f"{shown} and {rest:,} more"


def describe_amount(amount: int, resource: str) -> str:
    number = round_quantity(amount, resource)
    if resource == VCORE or is_gpu(resource):
        return f"{number} {plural('CPU' if resource == VCORE else 'GPU', amount / UNIT)}"
    return f"{number} of memory" if resource == MEMORY else f"{number} {resource}"


def describe_amounts(thousandths: Mapping[str, int]) -> str:
    return ", ".join(
        [describe_amount(amount, name) for name in gpus_first(thousandths) if (amount := thousandths[name])]
    )


def natural_key(name: str) -> list[str | int]:
    """Sorts `node2` before `node10`."""
    parts: list[str | int] = list(re.split(r"([0-9]{1,30})", name.casefold()))
    parts[1::2] = map(int, parts[1::2])
    return parts


def number_ranges(numbers: Iterable[int]) -> str:
    """Such as `0-3,8`."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda n: n[1] - n[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def gpus_first(resources: Iterable[str]) -> list[str]:
    """Resource types in display order: GPUs, CPUs, memory, then the rest by name."""
    return sorted(resources, key=lambda name: (not is_gpu(name), name != VCORE, name != MEMORY, name))


def search_text(job: str, user: str, queue: str | None, name: str | None) -> str:
    """What a search for jobs looks in."""
    return f"{job} {user} {queue or ''} {name or ''}".casefold()

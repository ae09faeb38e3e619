"""Plurals, counts and amounts, for the commands, the web pages and the reports."""

from collections.abc import Iterable, Mapping, Sequence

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


def gpus_first(resources: Iterable[str]) -> list[str]:
    """Resource types in display order: GPUs, CPUs, memory, then the rest by name."""
    return sorted(resources, key=lambda name: (not is_gpu(name), name != VCORE, name != MEMORY, name))

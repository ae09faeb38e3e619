"""Quantities as Kubernetes writes them. Unlike `queues.yaml`, any type may use `m`, and exponents are allowed."""

import math
import re
from collections.abc import Mapping
from decimal import ROUND_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

from moorage.model.errors import quoted
from moorage.model.quantity import UNIT, VCORE, largest_amount, parse_each
from moorage.model.resources import Resources

_SCALES = (
    {prefix + "i": Fraction(1024) ** power for power, prefix in enumerate("KMGTPE", 1)}
    | {prefix: Fraction(1000) ** power for power, prefix in enumerate("num kMGTPE", -3)}
    | {"": Fraction(1)}
)
_QUANTITY = re.compile(r"([+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+))(?:([eE][+-]?[0-9]+)|([KMGTPE]i|[numkMGTPE])?)")
# The API server takes any number of digits and any exponent. Whatever lies past these bounds is as good as on them.
_DIGITS = Context(prec=60, rounding=ROUND_UP, Emin=-60, Emax=60, traps=[])
_HUGE = Decimal("1e60")


@lru_cache(maxsize=4096)
def quantity_value(text: str) -> Fraction:
    """The exact value of `500m`, `1.5Gi` or `12e6`. Raises ValueError."""
    match = _QUANTITY.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{quoted(text)} is not a Kubernetes quantity, such as 2, 500m or 4Gi")
    number, exponent, suffix = match.groups("")
    return Fraction(max(-_HUGE, min(_DIGITS.create_decimal(number + exponent), _HUGE))) * _SCALES[suffix]


@lru_cache(maxsize=4096)
def amount_of(text: str, resource: str) -> int:
    """Thousandths of `resource`. As in kube-scheduler, CPU is rounded up to millicores and the rest to whole units."""
    value = quantity_value(text)
    if value < 0:
        raise ValueError(f"{quoted(text)} is negative")
    return math.ceil(value * UNIT) if resource == VCORE else math.ceil(value) * UNIT


def amounts_of(quantities: Mapping[str, str]) -> dict[str, int]:
    return parse_each(quantities, amount_of)


def capped(amounts: Mapping[str, int]) -> Resources:
    """The API server takes sizes past 63 bits. They count as the largest that there is, never as zero or less."""
    return Resources({name: min(amount, largest_amount(name)) for name, amount in amounts.items()})

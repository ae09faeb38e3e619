"""Quantities such as `500m` and `1.5Gi`. Every amount is held as a whole number of thousandths of its unit."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from moorage.model.errors import quoted

T = TypeVar("T")

UNIT = 1000
VCORE = "vcore"
MEMORY = "memory"
GPU = "nvidia.com/gpu"

_LARGEST = 2**63 - 1
_BINARY = {prefix + "i": 1024**power for power, prefix in enumerate("KMGTPE", 1)}
_DECIMAL = {prefix: 1000**power for power, prefix in enumerate("kMGTPE", 1)}
_THOUSANDTHS = {"": UNIT, "m": 1} | {suffix: size * UNIT for suffix, size in (_BINARY | _DECIMAL).items()}
_RATIO = re.compile(r"([0-9]{1,18}) */ *([1-9][0-9]{0,17})")
_FLOAT_SLACK = 10**12  # A float such as 1 / 11 is off by less than one part in this many.
_QUANTITY = re.compile(r"(?=\.?[0-9])([0-9]{0,400})(?:\.([0-9]{0,400}))?\s*([A-Za-z]*)")


def resource_name(name: str) -> str:
    """The canonical name of a resource type: `cpu` is `vcore`."""
    return VCORE if name == "cpu" else name


def thousandths(numerator: int, denominator: int) -> int:
    """A fraction in thousandths, rounded up. A share of one unit is rounded down if just as many of it then fit.

    So three shares of 1/3 fit one unit and sixteen of 0.0625, but three of 0.3334 do not.
    """
    down, remainder = divmod(numerator * UNIT, denominator)
    if not remainder:
        return down
    is_share = 0 < down < UNIT
    if is_share and UNIT // down == denominator * (_FLOAT_SLACK + 1) // (numerator * _FLOAT_SLACK):
        return down
    return down + 1


def parse_quantity(value: object, resource: str = "") -> int:
    """Thousandths of `resource` in a number, or in text such as `4Gi` or `1/3`. Raises ValueError with a hint."""
    if type(value) is int and 0 <= value * UNIT <= _LARGEST:
        return value * UNIT
    text = str(value).strip()
    if isinstance(value, float) and "e" in text:
        text = f"{value:.30f}"
    amount = thousandths(*_fraction_in(text, resource))
    if amount > largest_amount(resource):
        raise ValueError(f"{quoted(text)} is too large; a quantity must fit in 63 bits")
    return amount


def _fraction_in(text: str, resource: str) -> tuple[int, int]:
    match = _QUANTITY.fullmatch(text)
    if not match:
        if ratio := _RATIO.fullmatch(text):
            return int(ratio[1]), int(ratio[2])
        raise ValueError(f"{quoted(text)} is not a quantity; write a number of 0 or more, such as 0.5, 1/3 or 4Gi")
    whole, fraction, suffix = match.groups("")
    if suffix not in _THOUSANDTHS:
        letter = suffix[0].upper()
        hint = f"did you mean `{letter}i`?" if letter + "i" in _BINARY else "use k, M, G, T or Ki, Mi, Gi, Ti"
        raise ValueError(f"{quoted(text)} has an unknown suffix; {hint}")
    if suffix == "m" and resource != VCORE:
        raise ValueError(f"{quoted(text)}: only vcore may use the suffix m; write a fraction, or M or Mi for millions")
    return int(whole + fraction) * _THOUSANDTHS[suffix], UNIT * 10 ** len(fraction)


def parse_each(quantities: Mapping[str, T], parse: Callable[[T, str], int]) -> dict[str, int]:
    """Thousandths by our name for each type. Raises ValueError, naming the type."""
    amounts: dict[str, int] = {}
    for spelling, value in quantities.items():
        name = resource_name(spelling)
        if name in amounts:
            raise ValueError("`cpu` and `vcore` are the same resource; keep one of them")
        try:
            amounts[name] = parse(value, name)
        except ValueError as error:
            raise ValueError(f"{spelling}: {error}") from None
    return amounts


def largest_amount(resource: str) -> int:
    """The limit that Kubernetes and YuniKorn share: 63 bits of millicores, or of whole units."""
    return _LARGEST if resource == VCORE else _LARGEST * UNIT


def format_quantity(amount: int, resource: str = "") -> str:
    """Text that `parse_quantity` reads back to exactly `amount`."""
    whole, rest = divmod(abs(amount), UNIT)
    sign = "-" if amount < 0 else ""
    if rest:
        return f"{sign}{whole}.{rest:03}".rstrip("0")
    if whole and is_bytes(resource):
        for suffix, size in reversed(_BINARY.items()):
            if whole % size == 0:
                return f"{sign}{whole // size}{suffix}"
    return f"{sign}{whole}"


def round_quantity(amount: float, resource: str = "") -> str:
    """Short text for people, such as `1.5Gi`; it may round."""
    units = amount / UNIT
    if is_bytes(resource):
        for suffix, size in reversed(_BINARY.items()):
            if abs(units) >= size:
                return f"{round(units / size, 1):g}{suffix}"
    return f"{units:.3f}".rstrip("0").rstrip(".")


def is_bytes(resource: str) -> bool:
    return resource.endswith((MEMORY, "storage")) or resource.startswith("hugepages-")

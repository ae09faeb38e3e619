"""Consumable capacity: what a request takes of a device that serves many, and what part of the device that is."""

import math
from collections.abc import Mapping

from msgspec import Struct

from moorage.kubernetes.api.quantity import quantity_value
from moorage.kubernetes.plugins.dra.objects import Capacity, RequestPolicy, ValidRange
from moorage.model.errors import quoted
from moorage.model.quantity import MEMORY, UNIT

MAX_AMOUNT = 2**62

Consumption = tuple[tuple[str, int], ...]
"""Thousandths of each capacity, by the name that the device gives it."""


def amount_of(text: str) -> int:
    """A counter's or a capacity's value in thousandths. Raises ValueError."""
    amount = math.ceil(quantity_value(text) * UNIT)
    if not 0 <= amount <= MAX_AMOUNT:
        raise ValueError(f"{quoted(text)} is negative or above Moorage's limit of 4Pi")
    return amount


def clamped_amount(text: str) -> int:
    """Like `amount_of`, but a value out of range counts as the nearest in range."""
    return max(0, min(math.ceil(quantity_value(text) * UNIT), MAX_AMOUNT))


class SharedCapacity(Struct, frozen=True, gc=False):
    """One capacity of a shared device with its request policy, in thousandths."""

    total: int
    default: int
    valid_values: tuple[int, ...]
    min: int
    max: int
    step: int

    @classmethod
    def read(cls, capacity: Capacity) -> "SharedCapacity":
        """Raises ValueError."""
        policy = capacity.request_policy or RequestPolicy()
        bounds = policy.valid_range or ValidRange()
        return cls(
            total=amount_of(capacity.value),
            default=amount_of(policy.default or capacity.value),
            valid_values=tuple(sorted(map(amount_of, policy.valid_values))),
            min=amount_of(bounds.min or "0"),
            max=amount_of(bounds.max or capacity.value),
            step=amount_of(bounds.step or "0") or 1,
        )

    def charge(self, requested: int | None) -> int | None:
        """What a request consumes once it is rounded up to a valid amount, or None if there is no such amount."""
        if requested is None:
            amount: int | None = self.default
        elif self.valid_values:
            amount = next((value for value in self.valid_values if value >= requested), None)
        else:
            amount = self.min + -(-max(0, requested - self.min) // self.step) * self.step
        return amount if amount is not None and amount <= min(self.max, self.total) else None


def part_consumed(capacities: Mapping[str, SharedCapacity], consumed: Mapping[str, int], whole: int) -> int:
    """The thousandths that a share is charged, of a device that is charged `whole`.

    All shares of a device are measured by the same capacity, so those that fit it never add up to more than the device.
    That is `memory`, or else the first by name, among those that a request consumes by default. A share that takes all
    of such a capacity leaves the device to no other, and so is charged all of it.
    """
    sized = {name: each for name, each in capacities.items() if each.total}
    if not any(consumed.get(name) for name in sized):
        return 0
    if any(each.default and consumed.get(name, 0) >= each.total for name, each in sized.items()):
        return whole
    measure = min(sized, key=lambda name: (not sized[name].default, name.rpartition("/")[2] != MEMORY, name))
    return max(1, min(whole, whole * consumed.get(measure, 0) // sized[measure].total))

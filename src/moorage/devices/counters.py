"""The counters that a machine's partitions draw on, and the capacities of its shared devices.

Both are numbered, capacities first. What shares have consumed of each capacity is a field of the machine's usage,
above the fields of the slots. What is consumed of a counter follows from which devices are in use, and is not stored.
"""

from collections.abc import Sequence
from functools import cached_property

from moorage.model.quantity import UNIT
from moorage.model.topology import ClaimRequest, Device

Costs = list[tuple[int, int]]
"""Pairs of a counter's or a capacity's number and an amount."""

_FIELD_BITS = 96
_FIELD = (1 << _FIELD_BITS) - 1


class Counters:
    def __init__(self, devices: Sequence[Device], first_bit: int) -> None:
        """`devices` are by slot, and `first_bit` is where the slots' fields end in a usage."""
        self._first_bit = first_bit
        self.totals: list[int] = []
        self._capacities: dict[int, dict[str, int]] = {}
        """By slot, the number of each capacity of a shared device."""
        self._parts: dict[int, int] = {}
        """By slot, the number of a field that sums the parts of the device's shares."""
        for slot, device in enumerate(devices):
            if device.capacity is not None:
                self._parts[slot] = self._add(0)
                self._capacities[slot] = {name: self._add(total) for name, total in device.capacity}
        self._stored = len(self.totals)

        self.costs: dict[int, Costs] = {}
        """By slot, what a partition consumes while it is in use."""
        numbers: dict[tuple[str, str], int] = {}
        members: dict[str, int] = {}
        for slot, device in enumerate(devices):
            for use in device.counters:
                if (use.counter_set, use.name) not in numbers:
                    numbers[use.counter_set, use.name] = self._add(use.total)
                self.costs.setdefault(slot, []).append((numbers[use.counter_set, use.name], use.amount))
                members[use.counter_set] = members.get(use.counter_set, 0) | 1 << slot

        self.affected = {slot: 1 << slot for slot in (*self._parts, *self.costs)}
        """By slot, the devices that may stop fitting when this one is allocated."""
        for slot in self.costs:
            for use in devices[slot].counters:
                self.affected[slot] |= members[use.counter_set]
        self.devices = sum(1 << slot for slot in self.affected)
        """The slots of all partitions and shared devices."""
        sizes = sorted({devices[slot].part for slot in self.costs}, reverse=True)
        self.by_size = [sum(1 << slot for slot in self.costs if devices[slot].part == size) for size in sizes]
        """The partitions of each size, the largest first."""

    def _add(self, total: int) -> int:
        self.totals.append(total)
        return len(self.totals) - 1

    @cached_property
    def conflicts(self) -> dict[int, int]:
        """By slot, the partitions that cannot be in use at the same time as this one."""
        users: dict[int, list[tuple[int, int]]] = {}
        for slot, costs in self.costs.items():
            for number, amount in costs:
                users.setdefault(number, []).append((slot, amount))
        conflicts = dict.fromkeys(self.costs, 0)
        for slot, costs in self.costs.items():
            for number, amount in costs:
                rest = self.totals[number] - amount
                conflicts[slot] |= sum([1 << other for other, size in users[number] if size > rest])
        return conflicts

    def can_share(self, slot: int, need: ClaimRequest) -> bool:
        """Whether the device is shared, and has each capacity that the request names."""
        return slot in self._capacities and all(name in self._capacities[slot] for name, _ in need.capacity or ())

    def share_costs(self, slot: int, need: ClaimRequest) -> Costs:
        numbers = self._capacities.get(slot, {})
        return [(numbers[name], amount) for name, amount in need.capacity or () if name in numbers]

    def share_load(self, slot: int, need: ClaimRequest) -> int:
        """The usage of one share. Its part counts as at least 1, so that the device is seen to be in use."""
        costs = [(self._parts[slot], max(1, need.part)), *self.share_costs(slot, need)]
        return sum([amount << number * _FIELD_BITS for number, amount in costs]) << self._first_bit

    def shares(self, usage: int) -> dict[int, int]:
        """By slot, the thousandths of a device that its shares add up to. Devices without shares are left out."""
        stored = usage >> self._first_bit
        parts = ((slot, stored >> number * _FIELD_BITS & _FIELD) for slot, number in self._parts.items())
        return {slot: min(part, UNIT) for slot, part in parts if part} if stored else {}

    def left(self, usage: int, active: int) -> list[int]:
        """What remains of each capacity and counter, while the devices in `active` are in use."""
        stored, left = usage >> self._first_bit, self.totals.copy()
        for number in range(self._stored if stored else 0):
            left[number] -= stored >> number * _FIELD_BITS & _FIELD
        for slot, costs in self.costs.items():
            if active >> slot & 1:
                for number, amount in costs:
                    left[number] -= amount
        return left

    def is_overcommitted(self, slot: int, left: Sequence[int]) -> bool:
        numbers = [*self._capacities.get(slot, {}).values(), *(number for number, _ in self.costs.get(slot, ()))]
        return any(left[number] < 0 for number in numbers)

"""The last check of a choice of devices against all other allocations.

The API server would accept one device in two claims. The engine learns of other schedulers' allocations a moment
late, and within one round it may choose a device that many nodes reach for tasks on two of them.
"""

from collections.abc import Collection

from msgspec.structs import replace

from moorage.devices.machine import Machine, machine_for
from moorage.devices.usage import Request, Usage
from moorage.kubernetes.plugins.dra.inventory import Inventory
from moorage.kubernetes.plugins.dra.objects import Address, device_id
from moorage.kubernetes.plugins.dra.tracker import AllocationTracker, Held, InFlight, engine_claim
from moorage.model.errors import MoorageError
from moorage.model.topology import Claim


class Conflicts:
    def __init__(self, inventory: Inventory, tracker: AllocationTracker) -> None:
        self._inventory = inventory
        self._tracker = tracker

    def check(self, in_flight: InFlight) -> None:
        """Raises MoorageError if the allocation would overcommit a device, a capacity or a counter."""
        node, allocation = in_flight.node, in_flight.allocation
        self._inventory.refresh()
        related = self._with_neighbours(allocation.addresses, node)
        others = self._tracker.claims_using(related) - {in_flight.claim.key}
        if not others:
            return
        machine = self._machine(related, node)
        claim, devices = engine_claim([(one.address, self._tracker.taken(one)) for one in allocation.occupying], node)
        grant = machine.force(0, Request(claim.resources, claim=claim), devices)
        is_listed = len(grant.devices) == len(devices)
        if not is_listed or machine.overbooked(self._usage(machine, others, node) + grant.load, grant):
            raise MoorageError(f"its devices have just been allocated to claim {min(others)}")

    def replace_network_devices(self, claim: Claim, granted: tuple[str, ...], node: str) -> tuple[str, ...]:
        """The granted devices, with others in place of those that a task on another node has just taken."""
        usable = self._inventory.usable(node)
        chosen = {address for address in usable if device_id(address, node) in granted}
        network = {address for address, device in usable.items() if not device.nodes.node_name}
        if chosen.isdisjoint(network) or any(need.or_unclaimed for need in claim.needs):
            return granted
        related = self._with_neighbours(chosen | network, node)
        # The engine may have given the node's other devices away, so they only count as using counters.
        machine = self._machine(related, node, selectable=chosen | network)
        usage = self._usage(machine, self._tracker.claims_using(related), node)
        request = Request(claim.resources, claim=claim)
        others = granted[: len(granted) - sum(need.count for need in claim.needs)]
        grant = machine.force(0, request, granted[len(others) :])
        if machine.overbooked(usage + grant.load, grant) and (better := machine.choose(usage, request)):
            return others + better.devices
        return granted

    def _with_neighbours(self, addresses: set[Address], node: str) -> set[Address]:
        """These devices, and those that consume from the same counter sets."""
        listed = self._inventory.listed(node)
        sets = {use.counter_set for address in addresses & listed.keys() for use in listed[address].counters}
        if not sets:
            return addresses
        return addresses | {at for at, device in listed.items() if any(u.counter_set in sets for u in device.counters)}

    def _machine(self, addresses: set[Address], node: str, selectable: set[Address] | None = None) -> Machine:
        ids = {device_id(address, node): selectable is None or address in selectable for address in addresses}
        described = self._inventory.devices(node)
        return machine_for((), [replace(each, healthy=ids[each.id]) for each in described if each.id in ids])

    def _usage(self, machine: Machine, keys: Collection[str], node: str) -> Usage:
        held: Held = [each for key in keys for each in self._tracker.held(key)]
        uses = (engine_claim([each], node) for each in held)
        return sum(machine.force(0, Request(claim.resources, claim=claim), devices).load for claim, devices in uses)

"""What a task asks of one machine's slots, and which slots could serve it."""

from collections.abc import Sequence

from msgspec import Struct

from moorage.devices.layout import Layout, slots_of, union
from moorage.devices.search import Target
from moorage.model.quantity import UNIT, VCORE, thousandths
from moorage.model.resources import Resources
from moorage.model.topology import is_gpu

Amounts = tuple[tuple[str, int], ...]


class SlotRequest(Struct, frozen=True, cache_hash=True):
    """The part of a request that concerns one machine. GPUs come first and CPUs last."""

    amounts: Amounts
    containers: tuple[tuple[Amounts, bool], ...] = ()
    """Each container's amounts, and whether it is an init container."""
    numa: frozenset[int] = frozenset()
    aligned: bool = False
    gpu_memory: int = 0
    beside: int | None = None
    """A share prefers a device of which exactly this much is in use."""
    may_run_unpinned: bool = False
    """Without enough free CPUs, the task gets none of its own instead of being refused."""


class Need(Struct, frozen=True):
    """A number of slots of one resource type, each used whole or in part."""

    resource: str
    count: int
    each: int
    suitable: int
    """The usable slots that would qualify if the machine were idle."""
    free: int
    """The suitable slots that have enough free now."""

    @property
    def met(self) -> bool:
        return self.free.bit_count() >= self.count


def amounts_on(layout: Layout, resources: Resources) -> Amounts:
    """The devices and exclusive CPUs among `resources`. More than one device is rounded up to whole ones."""
    amounts = [
        (name, amount if amount < UNIT else -(-amount // UNIT) * UNIT)
        for name, amount in resources.items()
        if name in layout.pools and (name != VCORE or amount % UNIT == 0)
    ]
    return tuple(sorted(amounts, key=lambda item: (item[0] == VCORE, not is_gpu(item[0]))))


def needs_of(layout: Layout, in_use: Sequence[int], request: SlotRequest, amounts: Amounts | None = None) -> list[Need]:
    idle = layout.free(in_use)
    needs = []
    for resource, amount in request.amounts if amounts is None else amounts:
        each = min(amount, UNIT)
        suitable = layout.pools[resource] & layout.usable
        if request.gpu_memory and is_gpu(resource):
            sizes = ((slot, layout.devices[slot].memory) for slot in slots_of(suitable))
            suitable = union(
                1 << slot for slot, size in sizes if size and thousandths(request.gpu_memory, size) <= each
            )
        free = suitable & idle
        if each < UNIT:
            free |= union([1 << slot for slot in slots_of(suitable & ~idle) if in_use[slot] + each <= UNIT])
            if request.beside is not None:
                free = union([1 << slot for slot in slots_of(free) if in_use[slot] == request.beside]) or free
        needs.append(Need(resource, amount // each, each, suitable, free))
    return needs


def targets_now(layout: Layout, needs: Sequence[Need]) -> list[Target]:
    """The slots that the chosen NUMA nodes should contain. Devices without topology make up the rest."""
    return [_with_numa(layout, need.free, need.count) for need in needs]


def targets_when_idle(layout: Layout, needs: Sequence[Need]) -> list[Target]:
    return [_with_numa(layout, need.suitable, need.count) for need in needs]


def _with_numa(layout: Layout, slots: int, count: int) -> Target:
    slots &= layout.with_numa
    return slots, min(count, slots.bit_count())

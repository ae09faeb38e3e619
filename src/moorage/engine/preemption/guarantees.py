"""What a guarantee entitles a preemptor to, and what it protects a victim from."""

from collections.abc import Collection, Iterable
from functools import cache

from msgspec import Struct

from moorage.engine.state.jobs import Unit
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.preemption_rights import guarantee_queue_of
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import (
    ALL,
    GUARD,
    LANE,
    WIDTH,
    Demand,
    Lanes,
    Types,
    Vector,
    at_least_zero,
    each_type,
    lanes_of,
)
from moorage.engine.victims.victim import Victim, VictimGroup, without_followers
from moorage.model.quantity import MEMORY, VCORE
from moorage.model.topology import is_gpu


class Claim(Struct, frozen=True):
    """How a unit stands with the nearest guarantee that names a type that it asks for."""

    queue: Queue
    named: Types
    devices: Types
    """The device types among `named`."""
    exceeded: Types
    """The types of `named` in which the unit does not fit the guarantee."""

    @property
    def blocking(self) -> Types:
        """A unit that asks for guaranteed devices keeps its claim when it borrows other types."""
        return self.exceeded & (self.devices or self.named)


def claim_of(unit: Unit, plan: Plan) -> Claim | None:
    if (queue := guarantee_queue_of(unit.job.queue, unit.shape.types)) is None:
        return None
    named = queue.guarantee_mask & unit.shape.types
    exceeded = unit.shape.short(queue.guarantee - plan.used(queue)) & named
    return Claim(queue, named, devices_among(named, plan.node_set.lanes), exceeded)


def devices_among(types: Types, lanes: Lanes) -> Types:
    return sum([GUARD << shift for name, shift in lanes.shifts.items() if types >> shift & GUARD and _is_device(name)])


@cache
def _is_device(resource: str) -> bool:
    """As in Kubernetes, a device's resource name has its vendor's domain."""
    return "/" in resource or is_gpu(resource)


def within_device_share(demand: Demand, devices: Types, node: Node, lanes: Lanes) -> Types:
    """CPU and memory, each if `demand` asks for no larger a fraction of the node's than of one of these devices."""
    need, size, within = demand.need, node.size.vector, 0
    shifts = [shift for shift in range(0, devices.bit_length(), WIDTH) if devices >> shift & GUARD]
    fractions = [(need >> shift & LANE, whole) for shift in shifts if (whole := size >> shift & LANE)]
    for name in VCORE, MEMORY:
        if (shift := lanes.shifts.get(name)) is not None and any(
            (need >> shift & LANE) * whole <= part * (size >> shift & LANE) for part, whole in fractions
        ):
            within |= GUARD << shift
    return within


class Guards:
    """The guarantees that stand between one preemptor and its victims."""

    def __init__(self, leaf: Queue, base: Plan, may_straddle: bool = False) -> None:
        self.may_straddle = may_straddle
        """Whether a victim may go that takes its queue from above its guarantee to below it."""
        self._shared = leaf.path_to_root
        self._base = base
        self._guards: dict[Queue, list[Queue]] = {}
        self._affordable: dict[Queue, Types] = {}

    def of(self, leaf: Queue) -> list[Queue]:
        """The queues with a guarantee from a victim's leaf up to, but not including, the preemptor's ancestors."""
        if leaf not in self._guards:
            self._guards[leaf] = [
                each for each in leaf.path_to_root if each.guarantee_mask and each not in self._shared
            ]
        return self._guards[leaf]

    def straddling_types(self, guard: Queue) -> Types:
        """The types in which the guarantees below the shared ancestor add up to no more than it can have."""
        shared = next(each for each in guard.path_to_root if each in self._shared)
        if shared not in self._affordable:
            guaranteed = Demand(_guaranteed_below(shared))
            excess = guaranteed.short(self._base.node_set.capacity)
            for queue in shared.path_to_root:
                excess |= queue.exceeded(guaranteed.need)
            self._affordable[shared] = ~excess
        return self._affordable[shared]

    def most_freed(self, groups: Iterable[VictimGroup], wanted: Demand) -> Vector:
        """For each type that is short, the most that an allowed set of these victims frees, as far as it is wanted."""
        by_leaf: dict[Queue, list[VictimGroup]] = {}
        for group in groups:
            by_leaf.setdefault(group.queue, []).append(group)
        total = 0
        for leaf, own in by_leaf.items():
            most = leaf.used
            for types in each_type(wanted.short(total)) if self.of(leaf) else ():
                if (surplus := self._surplus(leaf, types)) is not None:
                    lane = lanes_of(types)
                    most += _freed_within(own, lane, surplus, wanted.need & lane) - (most & lane)
            total += most
        return total

    def _surplus(self, leaf: Queue, types: Types) -> Vector | None:
        """How much of one type the leaf may lose, or None if no guarantee limits that."""
        surpluses = [
            at_least_zero(self._base.used(guard) - guard.guarantee) & lanes_of(types)
            for guard in self.of(leaf)
            if guard.guarantee_mask & types and not (self.may_straddle and self.straddling_types(guard) & types)
        ]
        return min(surpluses, default=None)

    def refusal(self, victim: Victim, used: dict[Queue, Vector], short: Types, may_be_short: Types) -> Queue | None:
        """The queue whose guarantee protects the victim, given the usage of each of its guards."""
        demand, lanes = victim.demand, self._base.node_set.lanes
        for guard in self.of(victim.group.queue):
            if not (named := guard.guarantee_mask & demand.types):
                continue
            above = guard.above_guarantee(used[guard]) & named
            below = demand.short(used[guard] - guard.guarantee) & named & short
            if not above or (below and not (self.may_straddle and not below & ~(above & self.straddling_types(guard)))):
                return guard
            # A victim within its guarantee of devices could at once claim back their share of CPU and memory.
            if named != above and (devices := devices_among(named, lanes)) and not above & devices:
                claimable = within_device_share(demand, devices, next(iter(victim.holdings)), lanes)
                if not demand.types & may_be_short & ~claimable:
                    return guard
        return None

    def refusal_of_all(self, victims: Collection[Victim], short: Types, may_be_short: Types) -> Queue | None:
        """None if the victims can go in some order, each counted as gone when the next is judged."""
        used: dict[Queue, Vector] = {}
        guarded = [victim for victim in victims if self.of(victim.group.queue)]
        for victim in guarded:
            self.count(victim, used, self._base, -1)
        # Whoever could go last is set aside, which only makes it easier for the others.
        while guarded:
            refusing, refused = None, []
            for victim in guarded:
                self.count(victim, used, self._base, 1)
                if guard := self.refusal(victim, used, short, may_be_short):
                    self.count(victim, used, self._base, -1)
                    refusing = guard
                    refused.append(victim)
            if len(refused) == len(guarded):
                return refusing
            guarded = refused
        return None

    def allows_one_more(self, allowed: Iterable[Victim], victim: Victim, short: Types) -> bool:
        """Whether a victim that may go alone may go with a set that is allowed. Only those under its guards matter."""
        highest = self.of(victim.group.queue)[-1:]
        related = [each for each in allowed if highest and self.of(each.group.queue)[-1:] == highest]
        return not (related and self.refusal_of_all(without_followers([*related, victim]), short, ALL))

    def count(self, victim: Victim, used: dict[Queue, Vector], plan: Plan, times: int) -> None:
        """Add the victim so many times to its guards' usage, which starts at that of the plan."""
        for guard in self.of(victim.group.queue):
            used[guard] = (used[guard] if guard in used else plan.used(guard)) + times * victim.demand.need


class NoGuards(Guards):
    def of(self, leaf: Queue) -> list[Queue]:
        return []


def _freed_within(groups: list[VictimGroup], lane: Vector, surplus: Vector, enough: Vector) -> Vector:
    """A victim that is larger than its queue's surplus frees nothing, as it may not go."""
    freed, enough = 0, min(surplus, enough)
    for group in groups:
        for need, count in group.sizes.items():
            if need & lane <= surplus and (freed := freed + (need & lane) * count) >= enough:
                return enough
    return freed


def _guaranteed_below(queue: Queue) -> Vector:
    return sum(
        child.guarantee + (_guaranteed_below(child) & ~lanes_of(child.guarantee_mask) if child.children else 0)
        for child in queue.children.values()
    )

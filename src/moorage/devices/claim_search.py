"""Devices for a claim whose choices depend on one another: partitions, shares, distinct attributes and admin access.

A backtracking search takes one device at a time for the request with the least choice, and after each step drops the
candidates that no longer fit. The problem contains bin packing, so the search has a budget of steps.
"""

from collections.abc import Iterator
from itertools import combinations, islice

from msgspec import Struct

from moorage.devices.claim_filters import Masks, slots_by_value, suitable_slots
from moorage.devices.counters import Costs
from moorage.devices.layout import Layout, slots_in, slots_of, union
from moorage.model.topology import Claim, ClaimRequest

MAX_STEPS = 10_000
"""For the search that decides whether the claim fits."""
_STEPS_PER_NUMA_SET = 400
_NUMA_SETS_TRIED = 64


class _State(Struct):
    taken: Masks
    candidates: Masks
    left: list[int]
    """Of each counter and capacity."""
    active: int
    """The devices whose counters are already consumed."""
    common: list[list[int]]
    """For each `MatchAttribute`, the devices that have each value that is still possible."""


class ClaimSearch:
    def __init__(self, layout: Layout, usage: int, claim: Claim) -> None:
        self._layout, self._counters, self._claim = layout, layout.counters, claim
        self._shares = layout.counters.shares(usage)
        held = layout.all_devices & ~layout.free(layout.unpack(usage))
        active = layout.active(usage)
        self._unique = [slots_by_value(layout, rule.attribute) for rule in claim.distinct]
        common = [slots_by_value(layout, rule.attribute) for rule in claim.matches]
        candidates = [
            mask if need.admin else mask & ~(active if need.capacity is None else held)
            for need, mask in zip(claim.needs, suitable_slots(layout, claim), strict=True)
        ]
        for match, values in zip(claim.matches, common, strict=True):
            _restrict(candidates, match.needs, union(values))
        for rule, values in zip(claim.distinct, self._unique, strict=True):
            _restrict(candidates, rule.needs, union(values))
        self._start = _State([0] * len(candidates), candidates, self._counters.left(usage, active), active, common)
        self._drop_unfitting(self._start, self._counters.devices)

    @property
    def candidates(self) -> Masks:
        """The devices that each request could take, were it the only one."""
        return self._start.candidates

    def narrowest(self, preferred: int = 0) -> Masks | None:
        """The devices for each request, on the fewest NUMA nodes. Those that contain `preferred` slots go first."""
        anywhere = self._search(-1, MAX_STEPS)
        if anywhere is None:
            return None
        within = (self._search(slots, _STEPS_PER_NUMA_SET) for slots in self._numa_sets(preferred))
        return next(filter(None, islice(within, _NUMA_SETS_TRIED)), anywhere)

    def _numa_sets(self, preferred: int) -> Iterator[int]:
        """The slots of each smaller set of NUMA nodes. The fullest go first, which keeps the others whole."""
        free = union(self.candidates)
        zones = [zone for zone in self._layout.useful_zones if zone.slots & free]
        zones.sort(key=lambda zone: (not zone.slots & preferred, (zone.slots & free).bit_count()))
        for size in range(1, len(zones)):
            for chosen in combinations(zones, size):
                yield slots_in(chosen) | ~self._layout.with_numa

    def _search(self, within: int, budget: int) -> Masks | None:
        start, needs = self._start, self._claim.needs
        masks = [mask & within for mask in start.candidates]
        stack = [_State(start.taken, masks, start.left, start.active, start.common)]
        for _ in range(budget + sum(need.count for need in needs)):
            if not stack:
                break
            state = stack.pop()
            missing = {at: gap for at, need in enumerate(needs) if (gap := need.count - state.taken[at].bit_count())}
            if not missing:
                return state.taken
            if self._may_succeed(state, missing):
                position = min(missing, key=lambda at: state.candidates[at].bit_count() - missing[at])
                slot = self._best_candidate(state, position)
                # Both branches go on without this candidate: the one that takes it, and the one that does not.
                state.candidates[position] &= ~(1 << slot)
                stack += state, self._after_taking(state, position, slot)
        return None

    def _may_succeed(self, state: _State, missing: dict[int, int]) -> bool:
        """Counting bounds, which spare the search from trying each order of too few devices."""
        candidates, needs = state.candidates, self._claim.needs
        if any(candidates[at].bit_count() < count for at, count in missing.items()):
            return False
        exclusive = [at for at in missing if _is_exclusive(needs[at])]
        if union([candidates[at] for at in exclusive]).bit_count() < sum([missing[at] for at in exclusive]):
            return False
        for rule, values in zip(self._claim.distinct, self._unique, strict=True):
            bound = [at for at in missing if at in rule.needs]
            reachable = union([candidates[at] for at in bound])
            if sum([bool(having & reachable) for having in values]) < sum([missing[at] for at in bound]):
                return False
        return True

    def _best_candidate(self, state: _State, position: int) -> int:
        """The best linked to those taken; then the fullest shared device; then the partition that blocks the least."""
        layout, conflicts = self._layout, self._counters.conflicts
        taken = list(slots_of(union(state.taken))) if layout.closeness else []
        blocked = union([conflicts[slot] for slot in slots_of(state.active) if slot in conflicts])

        def rank(slot: int) -> tuple[int, int, list[int]]:
            links = sum([layout.closeness[slot][other] for other in taken])
            lost = conflicts.get(slot, 0) & ~blocked
            return -links, -self._shares.get(slot, 0), [(lost & size).bit_count() for size in self._counters.by_size]

        return min(slots_of(state.candidates[position]), key=rank)

    def _after_taking(self, before: _State, position: int, slot: int) -> _State:
        claim, need, bit = self._claim, self._claim.needs[position], 1 << slot
        state = _State(
            before.taken.copy(), before.candidates.copy(), before.left.copy(), before.active | bit, before.common.copy()
        )
        state.taken[position] |= bit
        for number, amount in self._costs(need, slot, before.active):
            state.left[number] -= amount
        for at, other in enumerate(claim.needs):
            if not (need.admin or other.admin) and (_is_exclusive(need) or _is_exclusive(other)):
                state.candidates[at] &= ~bit
        for number, match in enumerate(claim.matches):
            if position in match.needs:
                state.common[number] = [having for having in before.common[number] if having & bit]
                _restrict(state.candidates, match.needs, union(state.common[number]))
        for rule, values in zip(claim.distinct, self._unique, strict=True):
            if position in rule.needs:
                _restrict(state.candidates, rule.needs, ~union([having for having in values if having & bit]))
        self._drop_unfitting(state, self._counters.affected.get(slot, 0))
        return state

    def _drop_unfitting(self, state: _State, among: int) -> None:
        for position, need in enumerate(self._claim.needs):
            for slot in slots_of(state.candidates[position] & among):
                if any(state.left[number] < amount for number, amount in self._costs(need, slot, state.active)):
                    state.candidates[position] ^= 1 << slot

    def _costs(self, need: ClaimRequest, slot: int, active: int) -> Costs:
        """A device with several shares consumes its counters once."""
        counters = self._counters.costs.get(slot, [])
        if need.capacity is None:
            return counters
        return self._counters.share_costs(slot, need) + ([] if active >> slot & 1 else counters)


def _is_exclusive(need: ClaimRequest) -> bool:
    return need.capacity is None and not need.admin


def _restrict(candidates: Masks, positions: tuple[int, ...], slots: int) -> None:
    for position in range(len(candidates)):
        if position in positions:
            candidates[position] &= slots

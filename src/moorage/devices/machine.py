"""A machine's devices and CPUs, and which of them to give a task. Everything here is pure.

A `Machine` holds no state. What is in use on it is a `Usage`: one integer with a field for each device and CPU, so
that allocating is `usage + grant.load`, a plan is a sum, and a usage is its own cache key. Amounts are thousandths.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from weakref import WeakValueDictionary

from msgspec.structs import replace

from moorage.devices.allocator import Choice, allocate, is_aligned, overcommit, span
from moorage.devices.claim_diagnosis import claim_misalignment
from moorage.devices.claims import claim_slots
from moorage.devices.diagnosis import Diagnosis
from moorage.devices.kubelet import predict
from moorage.devices.layout import Layout, cpu_count, load_of, slots_in, slots_of, union
from moorage.devices.layout import TopologyError as TopologyError
from moorage.devices.needs import Amounts, SlotRequest, amounts_on, needs_of
from moorage.devices.reports import reconcile
from moorage.devices.usage import EMPTY_GRANT, Grant, Request, Usage
from moorage.model.quantity import UNIT, VCORE
from moorage.model.reasons import Misalignment
from moorage.model.resources import Resources
from moorage.model.topology import Claim, ClaimRequest, Device, NumaNode, TopologyPolicy, TopologyScope, is_gpu

_CACHE_SIZE = 4096


class Machine:
    """Get one from `machine_for`."""

    def __init__(
        self,
        numa: tuple[NumaNode, ...],
        devices: tuple[Device, ...],
        policy: TopologyPolicy,
        scope: TopologyScope,
        extra_cores: bool,
    ) -> None:
        self.numa, self.devices, self.policy, self.scope = numa, devices, policy, scope
        self.extra_cores = extra_cores
        """The node's capacity has more cores than the machine has usable CPUs."""
        self.layout = layout = Layout(numa, devices)
        pools = layout.units
        self.capacity = layout.capacity
        self.cpus = (layout.pools.get(VCORE, 0) & layout.usable).bit_count()
        self._gpu_slots = list(slots_of(union(pools[name] for name in pools if is_gpu(name)) & layout.usable))

    def __reduce__(self) -> tuple[object, ...]:
        return machine_for, (self.numa, self.devices, self.policy, self.scope)

    def choose(self, usage: Usage, request: Request, beside: int | None = None) -> Grant | None:
        """What the task would get, or None if it does not fit or would be refused.

        A share goes to the fullest device that holds it, or with `beside` to one of which so much is in use.
        Freeing something never turns a grant into None, except where a kubelet admits several containers one by one.
        """
        if request.claim:
            return _choose_with_claim(self, usage, request, beside)
        wanted = _slot_request(self, request)
        if not wanted.amounts:
            return EMPTY_GRANT
        return _choose(self, usage, wanted if beside is None else replace(wanted, beside=beside))

    def choose_again(self, usage: Usage, request: Request, old: Grant) -> Grant | None:
        """Like `choose`, but the task keeps the devices of its claim, which a kubelet does not pick."""
        claim = _claim_on(self, request.claim)
        own = self.choose(usage, _unclaimed(request, claim))
        if own is None or claim is None:
            return own
        claimed = (device for device in old.devices if self._slots([device]) & self.layout.claimable)
        return self.force(usage, request, (*own.devices, *claimed), own.cpus)

    def force(self, usage: Usage, request: Request, devices: Iterable[str] = (), cpus: Iterable[int] = ()) -> Grant:
        """The grant of a task that already runs: the named devices and CPUs, and a guess at the rest of the request."""
        if request.claim:
            if claim := _claim_on(self, request.claim):
                return self._force_claim(usage, request, claim, tuple(devices), cpus)
            request = _unclaimed(request, None)
        layout, wanted = self.layout, replace(_slot_request(self, request), aligned=False, may_run_unpinned=True)
        named = self._slots(devices, cpus)
        if not named and (grant := _choose(self, usage, wanted)):
            return grant
        units = layout.pools | layout.units
        unnamed = ((name, amount - (named & units[name]).bit_count() * UNIT) for name, amount in wanted.amounts)
        in_use = layout.unpack(usage + load_of(named, UNIT))
        home = frozenset(zone.id for zone in span(layout, named))
        rest = SlotRequest(
            tuple(item for item in unnamed if item[1] > 0),
            numa=home or wanted.numa,
            gpu_memory=wanted.gpu_memory,
            may_run_unpinned=True,
        )
        guessed = allocate(layout, in_use, rest)
        slots = named | (guessed[0] if guessed else overcommit(layout, in_use, rest, named))
        return self._grant(in_use, wanted, (slots, span(layout, slots)))

    def offers(self, claim: Claim) -> bool:
        """Whether the machine could satisfy the claim if it were idle."""
        local = _claim_on(self, claim)
        return local is None or self.choose(0, Request(local.resources, claim=local)) is not None

    def reconcile(
        self, used: Mapping[int, Resources], seen: Sequence[Grant], unseen: Sequence[Grant]
    ) -> tuple[list[Grant], Grant]:
        """The grants that a kubelet's report has seen, moved to agree with it, and one for all that is left over."""
        predicted = [self._slots(grant.devices, grant.cpus) for grant in (*seen, *unseen)]
        places, rest = reconcile(self.layout, used, predicted[: len(seen)], predicted[len(seen) :])
        moves = zip(seen, predicted, places, strict=False)
        return [grant if old == new else self._moved(grant, new) for grant, old, new in moves], self._whole(rest)

    def misalignment(self, usage: Usage, request: Request) -> Misalignment | None:
        """How a refused request finds enough free, but not together. None if something is plainly short."""
        if claim := self._refused_claim(usage, request):
            return claim_misalignment(self.layout, usage, claim)
        return self._diagnose(usage, request).misalignment()

    def short_types(self, usage: Usage, request: Request) -> frozenset[str]:
        """The resource types that an eviction must free for a refused request."""
        if claim := self._refused_claim(usage, request):
            return frozenset(need.resource for need in claim.needs if need.count)
        return self._diagnose(usage, request).short_types()

    def used(self, usage: Usage) -> Mapping[str, int]:
        """By device id; idle devices are left out."""
        in_use, shares = self.layout.unpack(usage), self.layout.counters.shares(usage)
        amounts = ((id, in_use[slot] + shares.get(slot, 0)) for id, slot in self.layout.device_slots.items())
        return {id: amount for id, amount in amounts if amount}

    def gpu_room(self, usage: Usage) -> list[int]:
        """What is left of each healthy GPU."""
        in_use, counters = self.layout.unpack(usage), self.layout.counters
        slots = self._gpu_slots
        if counters.devices:
            # Partitions overlap, so only whole GPUs of which nothing is allocated count.
            active = self.layout.active(usage) & counters.devices
            taken = active | union([counters.conflicts.get(slot, 0) for slot in slots_of(active)])
            slots = [slot for slot in slots if self.layout.devices[slot].part == UNIT and not taken >> slot & 1]
        return [UNIT - in_use[slot] for slot in slots if in_use[slot] < UNIT]

    def overbooked(self, usage: Usage, grant: Grant) -> bool:
        """Whether anything of a grant that `usage` includes is used more than wholly, or has failed."""
        layout = self.layout
        in_use, slots, counters = layout.unpack(usage), layout.active(grant.load), layout.counters
        if slots & ~layout.usable or any(in_use[slot] > UNIT for slot in slots_of(slots)):
            return True
        if not slots & counters.devices:
            return False
        left, shares = counters.left(usage, layout.active(usage)), counters.shares(usage)
        return any(counters.is_overcommitted(s, left) or (in_use[s] and s in shares) for s in slots_of(slots))

    def _refused_claim(self, usage: Usage, request: Request) -> Claim | None:
        """The claim of a refused request, if the rest of the request fits."""
        claim = _claim_on(self, request.claim)
        return claim if claim and self.choose(usage, _unclaimed(request, claim)) else None

    def _diagnose(self, usage: Usage, request: Request) -> Diagnosis:
        wanted = _slot_request(self, _unclaimed(request, _claim_on(self, request.claim)))
        return Diagnosis(self.layout, self.layout.unpack(usage), wanted, self.policy)

    def _slots(self, devices: Iterable[str], cpus: Iterable[int] = ()) -> int:
        slots = [*map(self.layout.device_slots.get, devices), *map(self.layout.cpu_slots.get, cpus)]
        return union([1 << slot for slot in slots if slot is not None])

    def _force_claim(
        self, usage: Usage, request: Request, claim: Claim, devices: tuple[str, ...], cpus: Iterable[int]
    ) -> Grant:
        if not devices and (grant := self.choose(usage, request)):
            return grant
        claimed = self._slots(devices) & self.layout.claimable
        others = [device for device in devices if not self._slots([device]) & claimed]
        # The claim's devices come last, in the order of its requests. Any beyond those are taken whole.
        needs = [need for need in claim.needs for _ in range(need.count)]
        pairs = list(zip(devices[-len(needs) :], needs, strict=True)) if len(devices) >= len(needs) else []
        assigned = [(self.layout.device_slots[id], need) for id, need in pairs if self._slots([id]) & claimed]
        unassigned = self._whole(claimed & ~union([1 << slot for slot, _ in assigned]))
        rest = _joined(self.force(usage, _unclaimed(request, claim), others, cpus), unassigned)
        return _joined(rest, self._claimed(assigned))

    def _moved(self, grant: Grant, slots: int) -> Grant:
        """The grant on other slots. What its claim has stays as it is, since a kubelet does not choose that."""
        layout = self.layout
        devices = tuple([id for id in grant.devices if self._slots([id]) & layout.claimable])
        numa = tuple([zone.id for zone in span(layout, self._slots(devices))])
        return _joined(
            self._whole(slots & ~layout.claimable), Grant(layout.claimed_part(grant.load), devices, (), numa)
        )

    def _claimed(self, assigned: Sequence[tuple[int, ClaimRequest]]) -> Grant:
        """The grant for these slots, each with the request that it serves."""
        layout, load, whole = self.layout, 0, 0
        for slot, need in assigned:
            if need.admin:
                continue
            if need.capacity is not None and layout.devices[slot].capacity is not None:
                load += layout.counters.share_load(slot, need)
            else:
                whole |= 1 << slot
        zones = span(layout, union([1 << slot for slot, _ in assigned]))
        devices = tuple([layout.devices[slot].id for slot, _ in assigned])
        return Grant(load + load_of(whole, UNIT), devices, (), tuple(sorted([zone.id for zone in zones])))

    def _whole(self, slots: int) -> Grant:
        return self._grant(self.layout.unpack(0), SlotRequest(()), (slots, span(self.layout, slots)))

    def _grant(self, in_use: Sequence[int], wanted: SlotRequest, choice: Choice) -> Grant:
        layout, (slots, zones) = self.layout, choice
        load = load_of(slots, UNIT)
        for resource, amount in wanted.amounts:
            if amount < UNIT:
                load -= load_of(slots & layout.pools[resource], UNIT - amount)
        aligned = True
        if layout.with_numa:
            needs = [need for need in needs_of(layout, in_use, wanted) if slots & layout.pools[need.resource]]
            aligned = is_aligned(layout, needs, choice)
        return Grant(
            load,
            tuple([layout.devices[slot].id for slot in slots_of(slots & layout.all_devices)]),
            tuple(sorted([layout.cpu_ids[slot] for slot in slots_of(slots & ~layout.all_devices)])),
            tuple(sorted([zone.id for zone in zones])),
            aligned,
        )


@lru_cache(maxsize=_CACHE_SIZE)
def _slot_request(machine: Machine, request: Request) -> SlotRequest:
    layout = machine.layout
    amounts = amounts_on(layout, request.resources)
    containers: tuple[tuple[Amounts, bool], ...] = ()
    if request.containers and machine.policy != "none":
        # The pod's own total says nothing about which of its CPUs are exclusive.
        parts = [(amounts_on(layout, container.resources), container.init) for container in request.containers]
        containers = tuple(part for part in parts if part[0])
        amounts = amounts_on(layout, _peak(containers))
    wanted = SlotRequest(amounts, containers, gpu_memory=request.gpu_memory, may_run_unpinned=machine.extra_cores)
    return replace(wanted, numa=frozenset(request.numa or ()), aligned=request.aligned) if layout.with_numa else wanted


def _peak(containers: Iterable[tuple[Amounts, bool]]) -> Resources:
    """The most that a pod holds at one time."""
    running: dict[str, int] = {}
    peak: dict[str, int] = {}
    for amounts, init in containers:
        for name, amount in amounts:
            now = running.get(name, 0) + amount
            peak[name] = max(peak.get(name, 0), now)
            if not init:
                running[name] = now
    return Resources(peak)


@lru_cache(maxsize=8 * _CACHE_SIZE)
def _choose(machine: Machine, usage: Usage, wanted: SlotRequest) -> Grant | None:
    layout = machine.layout
    in_use = layout.unpack(usage)
    if machine.policy == "none":
        choice = allocate(layout, in_use, wanted)
    else:
        choice = predict(layout, in_use, wanted, machine.policy, machine.scope)
    if choice is None:
        return None
    grant = machine._grant(in_use, wanted, choice)
    return grant if grant.aligned or not wanted.aligned else None


@lru_cache(maxsize=_CACHE_SIZE)
def _choose_with_claim(machine: Machine, usage: Usage, request: Request, beside: int | None) -> Grant | None:
    """A kubelet does not know of claims, so their devices follow the task's other slots unless that misaligns them."""
    layout, claim = machine.layout, _claim_on(machine, request.claim)
    rest = machine.choose(usage, _unclaimed(request, claim), beside)
    if rest is None or claim is None:
        return rest
    near = slots_in(zone for zone in layout.zones if zone.id in (request.numa or rest.numa))
    found = claim_slots(layout, usage, claim, near)
    if found and near and not found[1] and (request.aligned or not request.numa):
        found = claim_slots(layout, usage, claim, 0)
    if found is None or (request.aligned and not found[1]):
        return None
    assigned = [(slot, need) for slots, need in zip(found[0], claim.needs, strict=True) for slot in slots_of(slots)]
    return _joined(rest, replace(machine._claimed(assigned), aligned=found[1]))


def _claim_on(machine: Machine, claim: Claim | None) -> Claim | None:
    """The claim without the requests that this machine serves from devices that are not claimable, or from a count."""
    if claim is None or not any(need.or_unclaimed for need in claim.needs):
        return claim
    # A type has an empty pool exactly when all its devices are claimable. A count of 0 keeps the others' positions.
    pools = machine.layout.pools
    needs = tuple(replace(n, count=0) if n.or_unclaimed and pools.get(n.resource) != 0 else n for n in claim.needs)
    return replace(claim, needs=needs) if any(need.count for need in needs) else None


def _unclaimed(request: Request, claim: Claim | None) -> Request:
    """The rest of the request. Its containers lose the resource types that the claim serves."""
    if claim is None:
        return replace(request, claim=None)
    resources = request.resources - claim.resources
    containers = tuple(
        replace(each, resources=Resources({name: size for name, size in each.resources.items() if name in resources}))
        for each in request.containers
    )
    return replace(request, resources=resources, containers=containers, claim=None)


def _joined(one: Grant, other: Grant) -> Grant:
    numa = tuple(sorted({*one.numa, *other.numa}))
    return Grant(one.load + other.load, one.devices + other.devices, one.cpus, numa, one.aligned and other.aligned)


_machines: WeakValueDictionary[object, Machine] = WeakValueDictionary()


def machine_for(
    numa: Iterable[NumaNode] = (),
    devices: Iterable[Device] = (),
    policy: TopologyPolicy = "none",
    scope: TopologyScope = "container",
    cores: int = 0,
) -> Machine:
    """The one Machine with this description, so that equal nodes share their cached choices. Raises TopologyError.

    `cores` is the node's declared capacity of `vcore`, in thousandths.
    """
    numa = tuple(numa)
    cpus = sum(cpu_count(node) - node.reserved for node in numa)
    description = numa, tuple(devices), policy, scope, bool(numa) and cores // UNIT > cpus
    machine = _machines.get(description)
    if machine is None:
        machine = _machines[description] = Machine(*description)
    return machine

"""Finding, with its numbers, what keeps a unit from starting."""

from collections import Counter
from math import inf

from moorage.devices.usage import Usage
from moorage.engine.partition.partition import Partition
from moorage.engine.planning.planner import domains, first_without_room, is_possible, members_by_shape, plan_unit
from moorage.engine.preemption.eligibility import GuaranteeRights
from moorage.engine.preemption.preempt import plan_eviction, rights_of
from moorage.engine.state.jobs import Gang, Unit
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Trial
from moorage.engine.state.quota import Account
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import amount_in
from moorage.model.reasons import (
    Cause,
    GangIncomplete,
    Misalignment,
    NoPreemption,
    NoRoom,
    OverQuota,
    Shortage,
    TooManyJobs,
)


def quota_obstacle(partition: Partition, unit: Unit, trial: Trial) -> OverQuota | None:
    """The quota that stops the unit. One that it could never fit in comes first."""
    shape = unit.shape
    short = [
        (account, types) for account in unit.job.accounts if account.limited and (types := trial.short(account, shape))
    ]
    if not short:
        return None
    hopeless = [(account, types) for account, _ in short if (types := shape.short(account.ceiling) & account.limited)]
    account, types = (hopeless or short)[0]
    name = partition.lanes.names(types)[0]
    used = amount_in(trial.used(account), partition.lanes.shift(name))
    return OverQuota(account.path, name, account.max[name], used, shape.resources[name], account.user, account.group)


def slot_obstacle(unit: Unit, ahead: Counter[Account]) -> TooManyJobs | None:
    for account in () if unit.job.has_slot else unit.job.accounts:
        if 0 < account.max_jobs <= account.jobs + ahead[account]:
            return TooManyJobs(
                account.path, account.max_jobs, account.jobs + ahead[account], account.user, account.group
            )
    return None


def room_obstacle(partition: Partition, unit: Unit) -> NoRoom | GangIncomplete | None:
    """None if it would fit, reservations aside."""
    fleet, shape = partition.fleet, unit.shape
    if not isinstance(unit, Gang):
        return None if partition.choice.best(shape) else _no_room(partition, shape, Trial(fleet))
    if plan_unit(partition, unit, Trial(fleet)):
        return None
    members = members_by_shape(fleet, unit)
    furthest: tuple[Trial, Shape] | None = None
    for nodes in list(domains(unit, Trial(fleet))) or [[]]:
        trial = Trial(fleet)
        trial.among = nodes
        stuck = first_without_room(partition, members, trial)
        assert stuck
        if furthest is None or len(trial.placements) > len(furthest[0].placements):
            furthest = trial, stuck.shape
    assert furthest
    trial, member = furthest
    blocker = _no_room(partition, member, trial)
    return GangIncomplete(
        sum(shape.members.values()), len(trial.placements), blocker, shape.same, _never(partition, shape)
    )


def _never(partition: Partition, shape: Shape) -> bool:
    """Foreign use and cordons pass, so they do not make it hopeless."""
    fleet = partition.fleet
    if is_possible(fleet, shape):
        return False
    passing = (node for node in fleet.by_name() if node.foreign or node.refused or not node.schedulable)
    members = shape.members or (shape,)
    return not any(
        member.fits(node.size.vector) and (node.machine is None or node.machine.choose(0, member.request))
        for node in passing
        for member in members
        if node.penalty(member) is not None or not node.schedulable
    ) or not shape.fits(fleet.capacity)


def _no_room(partition: Partition, shape: Shape, trial: Trial) -> NoRoom:
    nodes = partition.fleet.by_name() if trial.among is None else trial.among
    # What is in use now is beside the point for a task that no empty node could take.
    never = _never(partition, shape)
    gate = None if never else trial.gate(shape)
    ruled_out: Counter[str] = Counter()
    rooms: Counter[int] = Counter()
    misalignment = None
    by_devices = "GPU memory that is too little or unknown" if shape.request.gpu_memory else "its devices"
    for node in nodes:
        why = node.exclusion(shape) if node.penalty(shape) is None else gate and gate(node)
        if not why:
            free = node.size.vector if never else trial.free(node)
            rooms[free] += 1
            if shape.fits(free):
                misalignment = _closest(misalignment, node, shape, 0 if never else trial.busy(node))
                why = "an earlier refusal" if shape in node.refused else by_devices
        if why:
            ruled_out[why] += 1
    if misalignment:
        del ruled_out[by_devices]
    shortages = []
    for name, asked in shape.resources.items():
        shift = partition.lanes.shift(name)
        amounts = [(max(0, amount_in(free, shift)), count) for free, count in rooms.items()]
        if lacking := sum(count for amount, count in amounts if amount < asked):
            shortages.append(Shortage(name, asked, lacking, sum(a * count for a, count in amounts), max(amounts)[0]))
    shortages.sort(key=lambda shortage: -shortage.nodes)
    return NoRoom(len(nodes), tuple(shortages), dict(ruled_out.most_common()), misalignment, never)


def _closest(known: Misalignment | None, node: Node, shape: Shape, busy: Usage) -> Misalignment | None:
    found = node.machine.misalignment(busy, shape.request) if node.machine else None
    return found if found and (known is None or found.most_together > known.most_together) else known


def preemption_obstacle(partition: Partition, unit: Unit, cause: Cause) -> NoPreemption | None:
    """None if it is about to preempt. The delay comes last, so that nobody waits it out in vain."""
    rights = rights_of(partition, unit)
    if rights is None:
        return NoPreemption("limit")
    if isinstance(rights, GuaranteeRights):
        if not partition.policy.preemption:
            return NoPreemption("disabled")
        if not unit.spec.may_preempt:
            return NoPreemption("declined")
        if rights.claim is None:
            return NoPreemption("no-guarantee")
        if not rights.has_claim():
            return NoPreemption("guarantee-used", rights.claim.path)
    if plan_eviction(partition, rights) is None:
        short = _short_types(cause)
        if rights.claim and short and short.isdisjoint(partition.lanes.names(rights.named)):
            return NoPreemption("not-guaranteed", rights.claim.path)
        return NoPreemption("no-victims")
    claims_at = partition.backlog.maturity(unit)[1] if rights.claim else inf
    return NoPreemption("delay", until=claims_at) if partition.now < claims_at < inf else None


def _short_types(cause: Cause) -> set[str]:
    room = cause.blocker if isinstance(cause, GangIncomplete) else cause
    return {shortage.resource for shortage in room.shortages} if isinstance(room, NoRoom) else set()

"""Finding, with its numbers, what keeps a unit from starting."""

from collections import Counter

from moorage.devices.usage import Usage
from moorage.engine.explain.node_summary import NodeSummaries
from moorage.engine.partition.partition import Partition
from moorage.engine.planning.planner import (
    first_without_room,
    is_possible,
    members_by_shape,
    plan_unit,
    required_domains,
)
from moorage.engine.state.jobs import Gang, Unit
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.quota import Quota
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import amount_in
from moorage.model.reasons import (
    GangIncomplete,
    Misalignment,
    NoRoom,
    OverQuota,
    TooManyJobs,
)


def quota_cause(partition: Partition, unit: Unit, plan: Plan) -> OverQuota | None:
    """The quota that stops the unit. One that it could never fit in comes first."""
    shape = unit.shape
    short = [(quota, types) for quota in unit.job.quotas if quota.limited_mask and (types := plan.short(quota, shape))]
    if not short:
        return None
    never_fits = [(quota, types) for quota, _ in short if (types := quota.short(shape, 0))]
    quota, types = (never_fits or short)[0]
    name = partition.lanes.names(types)[0]
    used = amount_in(plan.used(quota), partition.lanes.shift(name))
    return OverQuota(quota.path, name, quota.max[name], used, shape.resources[name], quota.user, quota.group)


def job_limit_cause(unit: Unit, ahead: Counter[Quota]) -> TooManyJobs | None:
    for quota in () if unit.job.counts_as_running else unit.job.quotas:
        if 0 < quota.max_jobs <= quota.running_jobs + ahead[quota]:
            return TooManyJobs(quota.path, quota.max_jobs, quota.running_jobs + ahead[quota], quota.user, quota.group)
    return None


def capacity_cause(partition: Partition, unit: Unit, present: NodeSummaries) -> NoRoom | GangIncomplete | None:
    """Why no nodes can take the unit. None if it would fit, reservations aside."""
    node_set, shape = partition.node_set, unit.shape
    if not isinstance(unit, Gang):
        return None if partition.choice.best(shape) else _no_room(partition, shape, present)
    if plan_unit(partition, unit, Plan(node_set)):
        return None
    members = members_by_shape(node_set, unit)
    furthest: tuple[Plan, Shape] | None = None
    for nodes in required_domains(unit, node_set) or [[]]:
        plan = Plan(node_set)
        plan.candidate_nodes = nodes
        stuck = first_without_room(partition, members, plan)
        assert stuck
        if furthest is None or len(plan.placements) > len(furthest[0].placements):
            furthest = plan, stuck.shape
    assert furthest
    plan, member = furthest
    blocker = _no_room(partition, member, NodeSummaries(plan))
    return GangIncomplete(
        sum(shape.members.values()), len(plan.placements), blocker, shape.same, _never(partition, shape)
    )


def _never(partition: Partition, shape: Shape) -> bool:
    """Whether the shape can never fit. Foreign use and cordons are temporary, so they do not count."""
    node_set = partition.node_set
    rules = (member.constraints.nodes for member in shape.members or (shape,) if member.constraints)
    if is_possible(node_set, shape) or any(allowed.temporary for each in rules for allowed in each.storage):
        return False
    temporary = (node for node in node_set.by_name() if node.foreign or node.refused or not node.schedulable)
    members = shape.members or (shape,)
    return not any(
        member.fits(node.size.vector) and (node.machine is None or node.machine.choose(0, member.request))
        for node in temporary
        for member in members
        if node.penalty(member) is not None or not node.schedulable
    ) or not shape.fits(node_set.capacity)


def _no_room(partition: Partition, shape: Shape, summaries: NodeSummaries) -> NoRoom:
    # What is in use now is beside the point for a task that no empty node could take.
    never = _never(partition, shape)
    summary = summaries.of(shape, as_if_empty=never)
    shortages = [each for name, asked in shape.resources.items() if (each := summary.shortage(name, asked))]
    shortages.sort(key=lambda shortage: -shortage.nodes)
    ruled_out, misalignment = summary.ruled_out.copy(), None
    by_devices = "GPU memory that is too little or unknown" if shape.request.gpu_memory else "its devices"
    if shape.request.claim:
        by_devices = "other uses of the devices that it claims"
    if not shortages or shortages[0].nodes < len(summary.free):
        for node in [node for node, free in summary.free.items() if shape.fits(free)]:
            misalignment = _closest(misalignment, node, shape, 0 if never else summaries.plan.device_usage(node))
            ruled_out["an earlier refusal" if shape in node.refused else by_devices] += 1
    if misalignment:
        del ruled_out[by_devices]
    return NoRoom(summary.total, tuple(shortages), dict(ruled_out.most_common()), misalignment, never)


def _closest(known: Misalignment | None, node: Node, shape: Shape, device_usage: Usage) -> Misalignment | None:
    found = node.machine.misalignment(device_usage, shape.request) if node.machine else None
    return found if found and (known is None or found.most_together > known.most_together) else known

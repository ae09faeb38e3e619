"""Why jobs wait. It is worked out when asked, and changes no decision."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from heapq import nsmallest
from itertools import groupby
from math import inf

from msgspec.structs import replace

from moorage.engine.backfill.feasibility import Feasibility
from moorage.engine.backfill.reservations import Rank, Reservations
from moorage.engine.backfill.starvation import units_ahead_of_all
from moorage.engine.explain.causes import capacity_cause, job_limit_cause, quota_cause
from moorage.engine.explain.gated import gated_waits, with_drains
from moorage.engine.explain.no_preemption import preemption_cause
from moorage.engine.explain.node_summary import NodeSummaries
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.classes import JobEntries, PendingClass
from moorage.engine.pending.quota_refusals import QuotaRefusals
from moorage.engine.planning.planner import is_possible, plan_unit
from moorage.engine.state.jobs import GATED, NOMINATED, RUNNING, TERMINATING, WAITING, Job, Task, Unit, tasks_of
from moorage.engine.state.plan import Plan
from moorage.engine.state.quota import Quota
from moorage.engine.state.shapes import Shape
from moorage.model import reasons
from moorage.model.reasons import Cause, Explanation, Wait

MAX_WAITS_EXPLAINED = 20


def explain(partition: Partition, job_id: str) -> Explanation | None:
    job, now = partition.jobs.get(job_id), partition.now
    if job is None:
        past = partition.past.get(job_id)
        if past is None:
            return None
        return Explanation(job_id, now, past.state, past.queue, evictions=past.evictions, message=past.message)
    explainer = _Explainer(partition)
    states = Counter(task.state for task in job.tasks.values() if not task.spec.hold)
    pending = nsmallest(MAX_WAITS_EXPLAINED, job.entries_by_class.values(), key=explainer.rank)
    waits = [*explainer.not_pending(job), *map(explainer.in_depth, pending)]
    waits = [*(with_drains(partition, wait) for wait in waits), *gated_waits(partition, job)]
    place, pending_jobs = explainer.position(pending[0]) if pending else (None, 0)
    running, waiting = states[RUNNING] + states[TERMINATING], states[GATED] + states[WAITING] + states[NOMINATED]
    path = job.queue.path
    return Explanation(
        job_id, now, job.state, path, running, waiting, place, pending_jobs, tuple(waits), job.evictions, job.message
    )


def causes(partition: Partition, job_ids: Iterable[str]) -> Iterator[tuple[str, Cause]]:
    """For each of these jobs that waits, the cause of the first wait that `explain` would give."""
    explainer, firsts = _Explainer(partition), list[JobEntries]()
    for job in filter(None, map(partition.jobs.get, job_ids)):
        if wait := next(explainer.not_pending(job), None):
            yield job.id, with_drains(partition, wait).cause
        elif job.entries_by_class:
            firsts.append(min(job.entries_by_class.values(), key=explainer.rank))
        elif wait := next(iter(gated_waits(partition, job)), None):
            yield job.id, wait.cause
    for first in sorted(firsts, key=explainer.rank):
        yield first.job.id, with_drains(partition, explainer.in_brief([first.units[0]])).cause


def survey(partition: Partition) -> Iterator[Wait]:
    """All waits. Each unit is charged to its quotas in turn, so that only what they would admit asks for nodes."""
    explainer = _Explainer(partition)
    ahead, slots = Plan(partition.node_set), Counter[Quota]()
    admitted: set[Job] = set()

    def cause_of(unit: Unit) -> Cause:
        job = unit.job
        refusal = quota_cause(partition, unit, ahead) or (None if job in admitted else job_limit_cause(unit, slots))
        if refusal:
            return refusal
        cause = explainer.lack_of_room(unit)
        ahead.charge(job, unit.shape.need)
        if not job.counts_as_running and job not in admitted:
            admitted.add(job)
            slots.update(job.quotas)
        return cause

    outside = (*partition.nominations, *partition.degraded_gangs, *partition.replacements)
    jobs = {unit.job: None for unit in outside} | {job: None for job in partition.jobs.values() if job.gangs}
    for job in jobs:
        yield from explainer.not_pending(job)
    pending = [job_entries for each in partition.pending.classes() for *_, job_entries in each.entries()]
    for job_entries in sorted(pending, key=explainer.rank):
        for cause, units in groupby(job_entries.units, cause_of):
            yield with_drains(partition, _wait(list(units), cause))
    for job in partition.jobs.values():
        yield from gated_waits(partition, job)


def _wait(units: list[Unit], cause: Cause, tasks: Iterable[Task] | None = None) -> Wait:
    first = units[0]
    tasks = [task for unit in units for task in tasks_of(unit)] if tasks is None else list(tasks)
    holds = Counter(task.spec.role or "" for task in tasks if task.spec.hold)
    names = tuple(task.name for task in tasks if not task.spec.hold)
    lacks_nodes = isinstance(cause, reasons.NoRoom | reasons.GangIncomplete | reasons.Reserved)
    needs_nodes = lacks_nodes and first.shape.required_node is None
    return Wait(first.job.id, names, first.shape.resources, cause, first.since, dict(holds), needs_nodes)


class _Explainer:
    """What several answers about one moment have in common. It must be asked about classes in their order."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._present = Plan(partition.node_set)
        self._summaries = NodeSummaries(self._present)
        self._capacity_causes: dict[Shape, Cause | None] = {}
        self._reservation_causes: dict[PendingClass, Cause] = {}
        partition.pending.rank_queues()

    def rank(self, job_entries: JobEntries) -> Rank:
        own = job_entries.pending_class
        return [*(each.key for each in own.leaf.path), own.leaf_key(job_entries.present_key(), self._partition.now)]

    def cause(self, unit: Unit) -> Cause:
        partition = self._partition
        return (
            quota_cause(partition, unit, self._present) or job_limit_cause(unit, Counter()) or self.lack_of_room(unit)
        )

    def lack_of_room(self, unit: Unit) -> Cause:
        if unit.shape not in self._capacity_causes:
            self._capacity_causes[unit.shape] = capacity_cause(self._partition, unit, self._summaries)
        if cause := self._capacity_causes[unit.shape]:
            return cause
        if unit.job_entries is None:
            return reasons.AwaitingTurn()
        own = unit.job_entries.pending_class
        if own not in self._reservation_causes:
            self._reservation_causes[own] = self._reserved_against(unit, self.rank(unit.job_entries))
        return self._reservation_causes[own]

    def in_brief(self, units: list[Unit]) -> Wait:
        partition, unit = self._partition, units[0]
        wait = _wait(units, self.cause(unit))
        if not is_possible(partition.node_set, unit.shape) and partition.node_set.by_name():
            # A quota will have room one day, and that will not help.
            room = self.lack_of_room(unit)
            wait = replace(wait, cause=room) if getattr(room, "never", False) else wait
        return wait

    def in_depth(self, job_entries: JobEntries) -> Wait:
        partition, unit, wait = self._partition, job_entries.units[0], self.in_brief(list(job_entries.units))
        if isinstance(wait.cause, reasons.AwaitingTurn) or getattr(wait.cause, "never", False):
            return wait
        may_reserve = job_entries.pending_class.may_reserve
        reservation = self._all_reservations.nodes.by_unit.get(unit) if may_reserve else None
        return replace(
            wait,
            no_preemption=preemption_cause(partition, unit),
            reserved_nodes=tuple(sorted(node.id for node in reservation.shares)) if reservation else (),
        )

    def not_pending(self, job: Job) -> Iterator[Wait]:
        """The tasks that wait, but not for their turn."""
        partition = self._partition
        for unit, tasks in partition.nominations.items():
            if unit.job is job:
                nodes = dict.fromkeys(task.node for task in tasks if task.node)
                leaving = sum(task.node in nodes for task in partition.terminating) or len(partition.terminating)
                yield _wait([unit], reasons.AwaitingVictims(tuple(node.id for node in nodes), leaving), tasks)
        for gang in job.gangs:
            if gang in partition.degraded_gangs:
                yield _wait([gang], self.cause(gang))
            elif not gang.job_entries and gang.waiting():
                yield _wait([gang], reasons.AwaitingGang())
            if elastic_tasks := [task for task in gang.elastic_tasks if task.state is WAITING and not task.job_entries]:
                yield _wait(list[Unit](elastic_tasks), reasons.AwaitingGang())
        if replacements := [task for task in partition.replacements if task.job is job]:
            yield _wait(
                list[Unit](replacements), reasons.AwaitingGang() if partition.terminating else reasons.AwaitingTurn()
            )

    def position(self, job_entries: JobEntries) -> tuple[int, int]:
        """The job's position among the pending jobs of its leaf, and how many those are."""
        now, own = self._partition.now, job_entries.pending_class
        assert job_entries.entry
        key = own.leaf_key(job_entries.entry, now)
        classes = own.leaf.classes.values()
        ahead = {entry[3].job for each in classes for entry in each.entries() if each.leaf_key(entry, now) < key}
        return len(ahead - {job_entries.job}) + 1, len(own.leaf.waiting)

    def _new_reservations(self) -> Reservations:
        partition = self._partition
        refusals, feasibility = QuotaRefusals(partition.pending.index), Feasibility(partition)
        reservations = Reservations(partition, refusals, feasibility, binding=False)
        for unit in units_ahead_of_all(partition):
            reservations.put_ahead_of_all(unit)
        return reservations

    @cached_property
    def _reservations_so_far(self) -> Reservations:
        return self._new_reservations()

    @cached_property
    def _all_reservations(self) -> Reservations:
        reservations = self._new_reservations()
        reservations.reserve_nodes(None)
        return reservations

    def _reserved_against(self, unit: Unit, rank: Rank) -> Cause:
        """The reservation that holds back a unit which fits its nodes and quotas, if any does."""
        partition, reservations = self._partition, self._reservations_so_far
        reservations.reserve_nodes(rank)
        reserved = reservations.nodes.by_node
        if (
            reserved
            and unit not in reservations.nodes.by_unit
            and not plan_unit(partition, unit, reservations.plan_for(unit))
        ):
            wanted = plan_unit(partition, unit, self._present)
            nodes = [node for node in (wanted.touched if wanted else ()) if node in reserved] or list(reserved)
            holder = reserved[nodes[0]]
            names = tuple(sorted(node.id for node in nodes if reserved[node] is holder))
            return reasons.Reserved(holder.job_id, names, self._if_in_future(holder.start))
        if held := reservations.holding_back(unit, rank):
            quota = held.quota
            start = self._if_in_future(held.start)
            return reasons.QuotaReserved(held.holder.job.id, quota.path, quota.user, quota.group, start)
        return reasons.AwaitingTurn()

    def _if_in_future(self, start: float) -> float | None:
        return start if self._partition.now < start < inf else None

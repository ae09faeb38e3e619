"""Why jobs wait. It is worked out when asked, from the accounting alone, and leaves no trace in them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from heapq import nsmallest
from itertools import groupby, islice
from math import inf

from msgspec.structs import replace

from moorage.engine.backfill.reservations import Reservations, may_reserve
from moorage.engine.explain.causes import capacity_cause, job_limit_cause, quota_cause
from moorage.engine.explain.expected_start import forecast
from moorage.engine.explain.gated import gated_waits, with_drains
from moorage.engine.explain.no_preemption import preemption_cause
from moorage.engine.gangs.lifecycle import degraded_in_order
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.heaps import Entry, JobEntries, PendingClass
from moorage.engine.planning.planner import is_possible, plan_unit
from moorage.engine.state.jobs import GATED, NOMINATED, RUNNING, TERMINATING, WAITING, Job, Task, Unit, tasks_of
from moorage.engine.state.plan import Plan
from moorage.engine.state.quota import Quota
from moorage.engine.state.shapes import Shape
from moorage.model import reasons
from moorage.model.reasons import Cause, Explanation, Wait

MAX_WAITS_EXPLAINED = 20
MAX_UNITS_FORECAST = 200


def explain(partition: Partition, job_id: str) -> Explanation | None:
    job, now = partition.jobs.get(job_id), partition.now
    if job is None:
        past = partition.past.get(job_id)
        if past is None:
            return None
        return Explanation(job_id, now, past.state, past.queue, evictions=past.evictions, message=past.message)
    explainer = _Explainer(partition)
    states = Counter(task.state for task in job.tasks.values() if not task.spec.hold)
    entries_by_class = nsmallest(MAX_WAITS_EXPLAINED, job.entries_by_class.values(), key=explainer.strand_key)
    waits = [
        *explainer.out_of_line(job),
        *(
            explainer.in_depth(job_entries, first=job_entries is entries_by_class[0])
            for job_entries in entries_by_class
        ),
    ]
    waits = [*(with_drains(partition, wait) for wait in waits), *gated_waits(partition, job)]
    place, in_line = explainer.place_in_line(entries_by_class[0]) if entries_by_class else (None, 0)
    running, waiting = states[RUNNING] + states[TERMINATING], states[GATED] + states[WAITING] + states[NOMINATED]
    path = job.queue.path
    return Explanation(
        job_id, now, job.state, path, running, waiting, place, in_line, tuple(waits), job.evictions, job.message
    )


def survey(partition: Partition) -> Iterator[Wait]:
    """Each unit is charged to its quotas in turn, so that only what they would really admit asks for nodes."""
    explainer = _Explainer(partition)
    ahead, slots = Plan(partition.node_set), Counter[Quota]()
    admitted: set[Job] = set()

    def judge(unit: Unit) -> Cause:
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
        yield from explainer.out_of_line(job)
    entries_by_class = [job_entries for line in partition.pending.lines() for *_, job_entries in line.entries()]
    for job_entries in sorted(
        entries_by_class,
        key=lambda job_entries: (explainer.path_key(job_entries.pending_class), explainer.strand_key(job_entries)),
    ):
        for cause, units in groupby(job_entries.units, judge):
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
    """What several answers about one moment have in common."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._present = Plan(partition.node_set)
        self._room: dict[Shape, Cause | None] = {}
        self._paths: dict[object, list[Entry]] = {}
        self._behind: dict[PendingClass, Cause] = {}

    def path_key(self, line: PendingClass) -> list[Entry]:
        if line.branch not in self._paths:
            line.branch.rerank()  # The scheduler does so only when it next looks.
            self._paths[line.branch] = [branch.key for branch in line.branch.path]
        return self._paths[line.branch]

    def strand_key(self, job_entries: JobEntries) -> Entry:
        entry = (
            job_entries.lead,
            job_entries.pending_class.branch.order.strand_key(job_entries),
            job_entries.ties,
            job_entries,
        )
        return job_entries.pending_class.sort_key(entry, self._partition.now)

    def cause(self, unit: Unit) -> Cause:
        partition = self._partition
        return (
            quota_cause(partition, unit, self._present) or job_limit_cause(unit, Counter()) or self.lack_of_room(unit)
        )

    def lack_of_room(self, unit: Unit) -> Cause:
        if unit.shape not in self._room:
            self._room[unit.shape] = capacity_cause(self._partition, unit)
        if cause := self._room[unit.shape]:
            return cause
        if unit.job_entries is None:
            return reasons.AwaitingTurn()
        line = unit.job_entries.pending_class
        if line not in self._behind:
            self._behind[line] = self._reserved_against(unit, line)
        return self._behind[line]

    def in_depth(self, job_entries: JobEntries, first: bool) -> Wait:
        partition, unit = self._partition, job_entries.units[0]
        wait = _wait(list(job_entries.units), self.cause(unit))
        if not is_possible(partition.node_set, unit.shape) and partition.node_set.by_name():
            # Capacity under a quota will come, and will not help.
            room = self.lack_of_room(unit)
            wait = replace(wait, cause=room) if getattr(room, "never", False) else wait
        if isinstance(wait.cause, reasons.AwaitingTurn) or getattr(wait.cause, "never", False):
            return wait
        reservation = self._reservations.by_unit.get(unit) if job_entries.pending_class.may_reserve else None
        start = reservation.start if reservation and reservation.start < inf else None
        if start is None and first and partition.deadline_count:
            ahead = list(islice(self._units_ahead(job_entries), MAX_UNITS_FORECAST + 1))
            start = forecast(partition, ahead, unit) if len(ahead) <= MAX_UNITS_FORECAST else None
        return replace(
            wait,
            no_preemption=preemption_cause(partition, unit),
            reserved_nodes=tuple(sorted(node.id for node in reservation.shares)) if reservation else (),
            expected_start=start,
        )

    def out_of_line(self, job: Job) -> Iterator[Wait]:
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

    def place_in_line(self, job_entries: JobEntries) -> tuple[int, int]:
        return len({entry[-1].job for entry in self._ahead_of(job_entries)}) + 1, len(
            job_entries.pending_class.branch.waiting
        )

    def _units_ahead(self, job_entries: JobEntries) -> Iterator[Unit]:
        for entry in nsmallest(MAX_UNITS_FORECAST + 1, self._ahead_of(job_entries)):
            yield from entry[-1].units

    def _ahead_of(self, job_entries: JobEntries) -> list[Entry]:
        """The keys of the strands that rank before this one in its leaf, each ending with its job entry."""
        now, own, ahead = self._partition.now, job_entries.pending_class, []
        assert job_entries.entry
        key = own.sort_key(job_entries.entry, now)
        for line in own.branch.lines.values():
            entries = line.entries()
            if line.fairness_key is not None:
                entries = [line.sort_key(entry, now) for entry in entries]
            ahead += [entry for entry in entries if entry < key]
        return ahead

    def _rank(self, line: PendingClass) -> list[Entry]:
        return [*self.path_key(line), self.strand_key(line.key[3])]

    @cached_property
    def _holders(self) -> list[PendingClass]:
        """Each leaf's first line that may reserve and cannot start, in order."""
        node_set, holders = self._partition.node_set, list[PendingClass]()
        for lines in self._partition.pending.may_reserve.by_leaf():
            holders += islice((line for line in sorted(lines, key=self._rank) if may_reserve(node_set, line)), 1)
        return sorted(holders, key=self._rank)

    @cached_property
    def _reservations(self) -> Reservations:
        reservations = Reservations(self._partition, binding=False)
        reservations.draw_up([*degraded_in_order(self._partition), *(line.first() for line in self._holders)])
        return reservations

    def _reserved_against(self, unit: Unit, line: PendingClass) -> Cause:
        """For a unit that fits."""
        partition, rank = self._partition, self._rank(line)
        ahead = {*partition.degraded_gangs, *(other.first() for other in self._holders if self._rank(other) < rank)}
        binding = [each for holder, each in self._reservations.by_unit.items() if holder in ahead]
        reserved = {node: each for each in binding for node in each.shares}
        if not reserved or plan_unit(partition, unit, Plan.behind(partition.node_set, reserved, unit, partition.now)):
            return reasons.AwaitingTurn()
        wanted = plan_unit(partition, unit, self._present)
        nodes = [node for node in (wanted.touched if wanted else ()) if node in reserved] or list(reserved)
        holder = reserved[nodes[0]]
        names = tuple(sorted(node.id for node in nodes if reserved[node] is holder))
        return reasons.Reserved(holder.job_id, names, holder.start if holder.start < inf else None)

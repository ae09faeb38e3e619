"""Why jobs wait. It is worked out when asked, from the books alone, and leaves no trace in them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from heapq import nsmallest
from itertools import groupby, islice
from math import inf

from msgspec.structs import replace

from moorage.engine.backfill.reservations import Reservations, may_reserve
from moorage.engine.explain.causes import preemption_obstacle, quota_obstacle, room_obstacle, slot_obstacle
from moorage.engine.explain.expected_start import forecast
from moorage.engine.gangs.lifecycle import repairs_in_order
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.heaps import Entry, Line, Strand
from moorage.engine.planning.planner import is_possible, plan_unit
from moorage.engine.state.jobs import LEAVING, PROMISED, RUNNING, WAITING, Job, Task, Unit, tasks_of
from moorage.engine.state.plan import Trial
from moorage.engine.state.quota import Account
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
    inquiry = _Inquiry(partition)
    states = Counter(task.state for task in job.tasks.values() if not task.spec.hold)
    strands = nsmallest(MAX_WAITS_EXPLAINED, job.strands.values(), key=inquiry.strand_key)
    waits = [*inquiry.out_of_line(job), *(inquiry.in_depth(strand, first=strand is strands[0]) for strand in strands)]
    place, in_line = inquiry.place_in_line(strands[0]) if strands else (None, 0)
    running, waiting = states[RUNNING] + states[LEAVING], states[WAITING] + states[PROMISED]
    path = job.queue.path
    return Explanation(
        job_id, now, job.state, path, running, waiting, place, in_line, tuple(waits), job.evictions, job.message
    )


def survey(partition: Partition) -> Iterator[Wait]:
    """Each unit is charged to its quotas in turn, so that only what they would really admit asks for nodes."""
    inquiry = _Inquiry(partition)
    ahead, slots = Trial(partition.fleet), Counter[Account]()
    admitted: set[Job] = set()

    def judge(unit: Unit) -> Cause:
        job = unit.job
        refusal = quota_obstacle(partition, unit, ahead) or (None if job in admitted else slot_obstacle(unit, slots))
        if refusal:
            return refusal
        cause = inquiry.lack_of_room(unit)
        ahead.charge(job, unit.shape.need)
        if not job.has_slot and job not in admitted:
            admitted.add(job)
            slots.update(job.accounts)
        return cause

    outside = (*partition.promises, *partition.repairs, *partition.heirs)
    jobs = {unit.job: None for unit in outside} | {job: None for job in partition.jobs.values() if job.gangs}
    for job in jobs:
        yield from inquiry.out_of_line(job)
    strands = [strand for line in partition.backlog.lines() for *_, strand in line.entries()]
    for strand in sorted(strands, key=lambda strand: (inquiry.path_key(strand.line), inquiry.strand_key(strand))):
        for cause, units in groupby(strand.units, judge):
            yield _wait(list(units), cause)


def _wait(units: list[Unit], cause: Cause, tasks: Iterable[Task] | None = None) -> Wait:
    first = units[0]
    tasks = [task for unit in units for task in tasks_of(unit)] if tasks is None else list(tasks)
    holds = Counter(task.spec.role or "" for task in tasks if task.spec.hold)
    names = tuple(task.name for task in tasks if not task.spec.hold)
    lacks_nodes = isinstance(cause, reasons.NoRoom | reasons.GangIncomplete | reasons.Reserved)
    needs_nodes = lacks_nodes and first.shape.required_node is None
    return Wait(first.job.id, names, first.shape.resources, cause, first.since, dict(holds), needs_nodes)


class _Inquiry:
    """What several answers about one moment have in common."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._present = Trial(partition.fleet)
        self._room: dict[Shape, Cause | None] = {}
        self._paths: dict[object, list[Entry]] = {}
        self._behind: dict[Line, Cause] = {}

    def path_key(self, line: Line) -> list[Entry]:
        if line.branch not in self._paths:
            line.branch.rerank()  # The scheduler does so only when it next looks.
            self._paths[line.branch] = [branch.key for branch in line.branch.path]
        return self._paths[line.branch]

    def strand_key(self, strand: Strand) -> Entry:
        entry = strand.lead, strand.line.branch.order.strand_key(strand), strand.ties, strand
        return strand.line.sort_key(entry, self._partition.now)

    def cause(self, unit: Unit) -> Cause:
        partition = self._partition
        return (
            quota_obstacle(partition, unit, self._present) or slot_obstacle(unit, Counter()) or self.lack_of_room(unit)
        )

    def lack_of_room(self, unit: Unit) -> Cause:
        if unit.shape not in self._room:
            self._room[unit.shape] = room_obstacle(self._partition, unit)
        if cause := self._room[unit.shape]:
            return cause
        if unit.strand is None:
            return reasons.AwaitingTurn()
        line = unit.strand.line
        if line not in self._behind:
            self._behind[line] = self._reserved_against(unit, line)
        return self._behind[line]

    def in_depth(self, strand: Strand, first: bool) -> Wait:
        partition, unit = self._partition, strand.units[0]
        wait = _wait(list(strand.units), self.cause(unit))
        if not is_possible(partition.fleet, unit.shape) and partition.fleet.by_name():
            # Room under a quota will come, and will not help.
            room = self.lack_of_room(unit)
            wait = replace(wait, cause=room) if getattr(room, "never", False) else wait
        if isinstance(wait.cause, reasons.AwaitingTurn) or getattr(wait.cause, "never", False):
            return wait
        reservation = self._reservations.by_unit.get(unit) if strand.line.ripe else None
        start = reservation.start if reservation and reservation.start < inf else None
        if start is None and first and partition.timed:
            ahead = list(islice(self._units_ahead(strand), MAX_UNITS_FORECAST + 1))
            start = forecast(partition, ahead, unit) if len(ahead) <= MAX_UNITS_FORECAST else None
        return replace(
            wait,
            no_preemption=preemption_obstacle(partition, unit, wait.cause),
            reserved_nodes=tuple(sorted(node.id for node in reservation.seats)) if reservation else (),
            expected_start=start,
        )

    def out_of_line(self, job: Job) -> Iterator[Wait]:
        """The tasks that wait, but not for their turn."""
        partition = self._partition
        for unit, tasks in partition.promises.items():
            if unit.job is job:
                nodes = dict.fromkeys(task.node for task in tasks if task.node)
                leaving = sum(task.node in nodes for task in partition.leaving) or len(partition.leaving)
                yield _wait([unit], reasons.AwaitingVictims(tuple(node.id for node in nodes), leaving), tasks)
        for gang in job.gangs:
            if gang in partition.repairs:
                yield _wait([gang], self.cause(gang))
            elif not gang.strand and gang.waiting():
                yield _wait([gang], reasons.AwaitingGang())
            if extras := [task for task in gang.extras if task.state is WAITING and not task.strand]:
                yield _wait(list[Unit](extras), reasons.AwaitingGang())
        if heirs := [task for task in partition.heirs if task.job is job]:
            yield _wait(list[Unit](heirs), reasons.AwaitingGang() if partition.leaving else reasons.AwaitingTurn())

    def place_in_line(self, strand: Strand) -> tuple[int, int]:
        return len({entry[-1].job for entry in self._ahead_of(strand)}) + 1, len(strand.line.branch.waiting)

    def _units_ahead(self, strand: Strand) -> Iterator[Unit]:
        for entry in nsmallest(MAX_UNITS_FORECAST + 1, self._ahead_of(strand)):
            yield from entry[-1].units

    def _ahead_of(self, strand: Strand) -> list[Entry]:
        """The keys of the strands that rank before this one in its leaf, each ending with its strand."""
        now, own, ahead = self._partition.now, strand.line, []
        assert strand.entry
        key = own.sort_key(strand.entry, now)
        for line in own.branch.lines.values():
            entries = line.entries()
            if line.cohort is not None:
                entries = [line.sort_key(entry, now) for entry in entries]
            ahead += [entry for entry in entries if entry < key]
        return ahead

    def _rank(self, line: Line) -> list[Entry]:
        return [*self.path_key(line), self.strand_key(line.key[3])]

    @cached_property
    def _holders(self) -> list[Line]:
        """Each leaf's first line that may reserve and cannot start, in order."""
        fleet, holders = self._partition.fleet, list[Line]()
        for lines in self._partition.backlog.ripe.by_leaf():
            holders += islice((line for line in sorted(lines, key=self._rank) if may_reserve(fleet, line)), 1)
        return sorted(holders, key=self._rank)

    @cached_property
    def _reservations(self) -> Reservations:
        reservations = Reservations(self._partition, binding=False)
        reservations.draw_up([*repairs_in_order(self._partition), *(line.first() for line in self._holders)])
        return reservations

    def _reserved_against(self, unit: Unit, line: Line) -> Cause:
        """For a unit that fits."""
        partition, rank = self._partition, self._rank(line)
        ahead = {*partition.repairs, *(other.first() for other in self._holders if self._rank(other) < rank)}
        binding = [each for holder, each in self._reservations.by_unit.items() if holder in ahead]
        reserved = {node: each for each in binding for node in each.seats}
        if not reserved or plan_unit(partition, unit, Trial.behind(partition.fleet, reserved, unit, partition.now)):
            return reasons.AwaitingTurn()
        wanted = plan_unit(partition, unit, self._present)
        nodes = [node for node in (wanted.touched if wanted else ()) if node in reserved] or list(reserved)
        holder = reserved[nodes[0]]
        names = tuple(sorted(node.id for node in nodes if reserved[node] is holder))
        return reasons.Reserved(holder.job_id, names, holder.start if holder.start < inf else None)

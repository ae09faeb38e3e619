"""Everything that waits: putting units in line, taking them out, and keeping the order true."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from operator import attrgetter

from moorage.engine.pending.active_set import Agenda
from moorage.engine.pending.heaps import Branch, Identity, Line, Strand
from moorage.engine.pending.ordered_subset import Selection
from moorage.engine.state.jobs import Gang, Job, Unit, by_number
from moorage.engine.state.queues import Queue
from moorage.engine.state.shapes import Shape

_priority = attrgetter("priority")


class Backlog:
    def __init__(self, root: Queue, preemption: bool, now: float) -> None:
        self.now = now
        self.root = Branch(root, None)
        self.branches = {root: self.root}
        self.agenda = Agenda(self.root)
        self.ripe = Selection(self.root)
        """The lines that have waited long enough to reserve."""
        self.maturing: list[tuple[Strand, float, Sequence[Unit]]] = []
        """Units that belong in a riper line from some time on. If they wait when scheduling stops, they get a timer."""
        self._preemption = preemption
        self._moved = self.agenda.moved

    def lines(self) -> Iterator[Line]:
        for branch in self.branches.values():
            yield from branch.lines.values()

    def maturity(self, unit: Unit) -> tuple[float, float]:
        """From when the unit may reserve, and from when it may preempt, which is infinite if it never may."""
        queue = unit.job.queue
        ripe_at = unit.since + queue.order.reserve_after
        if unit.shape.required_node:
            return ripe_at, unit.since
        if self._preemption and unit.spec.may_preempt and claim_queue(queue, unit.shape):
            return ripe_at, unit.since + queue.policy.properties.preemption_delay
        return ripe_at, inf

    def enqueue(self, units: Sequence[Unit]) -> None:
        """Put in line units of one job that differ only in their numbers, which ascend."""
        unit = units[0]
        job = unit.job
        ripe_at, claims_at = self.maturity(unit)
        line = self._line_for(unit, self.now >= ripe_at, self.now >= claims_at)
        is_new = not line.units
        strand = job.strands.get(line)
        if strand is None:
            strand = job.strands[line] = Strand(job, line)
            line.strands += 1
        line.units += len(units)
        waiting = strand.units
        for each in units:
            each.strand = strand
        if not waiting or waiting[-1].number < unit.number:
            waiting += units
        else:
            for each in units:
                waiting.insert(bisect_left(waiting, each.number, key=by_number), each)
        matures_at = claims_at if line.ripe or self.now < claims_at < ripe_at else ripe_at
        if self.now < matures_at < inf:
            self.maturing.append((strand, matures_at, units))

        if job.priority is None or line.priority > job.priority:
            self._set_priority(job, line.branch, line.priority)
        elif len(job.strands) == 1 and not line.branch.order.follows_age:
            return  # Its place does not depend on its units.
        else:
            strand.reorder(self.now)
            # The key of a job's only strand is not kept up to date with the numbers that have gone.
            if len(job.strands) == 2 and (other := next(iter(job.strands.values()))).is_behind():
                other.reorder(self.now)
        if is_new:
            self.agenda.open(line, urgent=True)
        self._moved[line.branch] = None
        self.root.epoch += 1

    def withdraw(self, unit: Unit) -> None:
        """Take a unit out of line."""
        strand = unit.strand
        assert strand is not None
        unit.strand = None
        line, units = strand.line, strand.units
        line.units -= 1
        if units[0] is unit:
            units.popleft()
        else:
            del units[bisect_left(units, unit.number, key=by_number)]
        if not units:
            self._end_strand(strand)
        elif len(strand.job.strands) > 1 or (line.ripe and line.branch.order.follows_age):
            strand.reorder(self.now)

    def refile(self, units: Iterable[Unit]) -> None:
        """Move units to the lines where they now belong."""
        for batch in batches([unit for unit in units if unit.strand]):
            strand = batch[0].strand
            if strand and len(strand.units) == len(batch) and list(strand.units) == batch:
                strand.line.units -= len(batch)
                self._end_strand(strand)
            else:
                for unit in batch:
                    self.withdraw(unit)
            self.enqueue(batch)

    def rerank(self, job: Job) -> None:
        """The job's usage has changed."""
        branch = self.branches.get(job.queue)
        if branch is None:
            branch = next(self.branches[above] for above in job.queue.lineage if above in self.branches)
        elif branch.follows_usage:
            branch.rerank_job(job, self.now)
        if self._moved:
            self._moved[branch] = None
        else:
            branch.rerank()

    def rerank_each(self, jobs: Iterable[Job]) -> None:
        self._moved[self.root] = None  # So that each leaf is only noted, and ranked once.
        for job in jobs:
            self.rerank(job)

    def rerank_all(self) -> None:
        """The measure of every share has changed."""
        for branch in self.branches.values():
            self._moved[branch] = None
            for cohort in branch.cohorts:
                branch.rerank_cohort(cohort, self.now)
            if branch.order.follows_usage:
                self.rerank_each(job for job in branch.queue.residents.values() if job.used)

    def forget(self, queue: Queue) -> None:
        if branch := self.branches.pop(queue, None):
            branch.entry = None
            if branch.parent and branch in self._moved:
                self._moved[branch.parent] = self._moved.pop(branch)

    def dissolve(self) -> list[Unit]:
        """Empty the backlog for good, and return its units in the order of jobs and numbers."""
        jobs = {entry[3].job for line in self.lines() for entry in line.entries()}
        units = [unit for job in sorted(jobs, key=attrgetter("serial")) for unit in units_in_line(job)]
        for line in self.lines():
            shape = line.shape
            shape.full, shape.lines, shape.open_lines, shape.parked, shape.crowd = False, {}, 0, {}, None
            for waitlist in line.waitlists.values():
                waitlist.clear()
        for job in jobs:
            job.strands, job.priority = {}, None
        for unit in units:
            unit.strand = None
        return units

    def _branch(self, queue: Queue) -> Branch:
        if queue not in self.branches:
            assert queue.parent
            self.branches[queue] = Branch(queue, self._branch(queue.parent))
        return self.branches[queue]

    def _line_for(self, unit: Unit, ripe: bool, claims: bool) -> Line:
        job, spec, shape = unit.job, unit.spec, unit.shape
        cohort = job.queue.order.cohort(job)
        identity: Identity = (
            shape,
            job.quotas,
            job.is_capped and not job.has_slot,
            spec.priority,
            spec.time_limit,
            cohort,
            ripe,
            claims,
            type(unit) is Gang and unit.rules.style is not None,
        )
        branch = self.branches.get(job.queue) or self._branch(job.queue)
        line = branch.lines.get(identity)
        if line is None:
            line = branch.lines[identity] = Line(branch, identity)
            limit = inf if spec.time_limit is None else spec.time_limit
            shape.lines[limit] = shape.lines.get(limit, 0) + 1
            if line.ripe:
                self.ripe.add(line)
            if cohort is not None:
                branch.cohorts.setdefault(cohort, {})[line] = None
        return line

    def _end_strand(self, strand: Strand) -> None:
        job, line = strand.job, strand.line
        strand.entry = None
        del job.strands[line]
        line.strands -= 1
        if line.strands:
            line.rerank(self.now)
        else:
            self._end_line(line)
        if not job.strands:
            self._set_priority(job, line.branch, None)
        elif line.priority == job.priority and (priority := max(map(_priority, job.strands))) != job.priority:
            self._set_priority(job, line.branch, priority)
        self._moved[line.branch] = None

    def _end_line(self, line: Line) -> None:
        branch, shape = line.branch, line.shape
        self.agenda.forget(line)
        del branch.lines[line.identity]
        if line.ripe:
            self.ripe.discard(line)
        if line.cohort is not None:
            cohort = branch.cohorts[line.cohort]
            del cohort[line]
            if not cohort:
                del branch.cohorts[line.cohort]
        limit = inf if line.time_limit is None else line.time_limit
        if others := shape.lines.pop(limit) - 1:
            shape.lines[limit] = others
        elif shape.full and not shape.lines:
            self.agenda.mark_hopeful(shape)
        # Without these the line is freed at once, even while the cycle collector is off.
        del line.key, line.heap

    def _set_priority(self, job: Job, branch: Branch, priority: int | None) -> None:
        old, job.priority = job.priority, priority
        branch.count_job(job.serial, old, priority)
        for strand in job.strands.values():
            strand.reorder(self.now)


def claim_queue(leaf: Queue, shape: Shape) -> Queue | None:
    """The nearest queue whose guarantee names a type that the shape asks for."""
    for queue in leaf.lineage:
        if queue.guaranteed & shape.types:
            return queue
    return None


def units_in_line(job: Job) -> list[Unit]:
    return sorted((unit for strand in job.strands.values() for unit in strand.units), key=by_number)


def batches(units: Iterable[Unit]) -> Iterator[list[Unit]]:
    """Runs of units that may be put in line together."""
    batch: list[Unit] = []
    for unit in units:
        if batch and not (
            unit.spec is (last := batch[-1]).spec
            and unit.job is last.job
            and unit.shape is last.shape
            and unit.since == last.since
            and unit.number > last.number
        ):
            yield batch
            batch = []
        batch.append(unit)
    if batch:
        yield batch

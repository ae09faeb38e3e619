"""Everything that waits: putting units in the pending queue, taking them out, and keeping the order true."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from operator import attrgetter

from moorage.engine.pending.active_set import ActiveSet
from moorage.engine.pending.heaps import Identity, JobEntries, PendingClass, QueueHeap
from moorage.engine.pending.ordered_subset import OrderedSubset
from moorage.engine.state.jobs import Gang, Job, Unit, by_number
from moorage.engine.state.preemption_rights import preemption_delay
from moorage.engine.state.queues import Queue

_priority = attrgetter("priority")


class PendingQueue:
    def __init__(self, root: Queue, preemption: bool, now: float) -> None:
        self.now = now
        self.root = QueueHeap(root, None)
        self.branches = {root: self.root}
        self.active_set = ActiveSet(self.root)
        self.may_reserve = OrderedSubset(self.root)
        """The lines that have waited long enough to reserve."""
        self.maturing: list[tuple[JobEntries, float, Sequence[Unit]]] = []
        """Units that belong in a riper line from some time on. If they wait when scheduling stops, they get a timer."""
        self._preemption = preemption
        self._moved = self.active_set.moved

    def lines(self) -> Iterator[PendingClass]:
        for branch in self.branches.values():
            yield from branch.lines.values()

    def eligible_at(self, unit: Unit) -> tuple[float, float]:
        """From when the unit may reserve, and from when it may preempt, which is infinite if it never may."""
        queue = unit.job.queue
        reserve_at = unit.since + queue.order.reserve_after
        return reserve_at, unit.since + preemption_delay(unit, self._preemption)

    def enqueue(self, units: Sequence[Unit]) -> None:
        """Put in the pending queue units of one job that differ only in their numbers, which ascend."""
        unit = units[0]
        job = unit.job
        reserve_at, preempt_at = self.eligible_at(unit)
        line = self._line_for(unit, self.now >= reserve_at, self.now >= preempt_at)
        is_new = not line.units
        job_entries = job.entries_by_class.get(line)
        if job_entries is None:
            job_entries = job.entries_by_class[line] = JobEntries(job, line)
            line.job_count += 1
        line.units += len(units)
        waiting = job_entries.units
        for each in units:
            each.job_entries = job_entries
        if not waiting or waiting[-1].number < unit.number:
            waiting += units
        else:
            for each in units:
                waiting.insert(bisect_left(waiting, each.number, key=by_number), each)
        matures_at = preempt_at if line.may_reserve or self.now < preempt_at < reserve_at else reserve_at
        if self.now < matures_at < inf:
            self.maturing.append((job_entries, matures_at, units))

        if job.priority is None or line.priority > job.priority:
            self._set_priority(job, line.branch, line.priority)
        elif len(job.entries_by_class) == 1 and not line.branch.order.follows_age:
            return  # Its place does not depend on its units.
        else:
            job_entries.reorder(self.now)
            # The key of a job's only job entry is not kept up to date with the numbers that have gone.
            if len(job.entries_by_class) == 2 and (other := next(iter(job.entries_by_class.values()))).is_behind():
                other.reorder(self.now)
        if is_new:
            self.active_set.open(line, urgent=True)
        self._moved[line.branch] = None
        self.root.epoch += 1

    def withdraw(self, unit: Unit) -> None:
        """Take a unit out of line."""
        job_entries = unit.job_entries
        assert job_entries is not None
        unit.job_entries = None
        line, units = job_entries.pending_class, job_entries.units
        line.units -= 1
        if units[0] is unit:
            units.popleft()
        else:
            del units[bisect_left(units, unit.number, key=by_number)]
        if not units:
            self._end_strand(job_entries)
        elif len(job_entries.job.entries_by_class) > 1 or (line.may_reserve and line.branch.order.follows_age):
            job_entries.reorder(self.now)

    def refile(self, units: Iterable[Unit]) -> None:
        """Move units to the lines where they now belong."""
        for batch in batches([unit for unit in units if unit.job_entries]):
            job_entries = batch[0].job_entries
            if job_entries and len(job_entries.units) == len(batch) and list(job_entries.units) == batch:
                job_entries.pending_class.units -= len(batch)
                self._end_strand(job_entries)
            else:
                for unit in batch:
                    self.withdraw(unit)
            self.enqueue(batch)

    def rerank(self, job: Job) -> None:
        """The job's usage has changed."""
        branch = self.branches.get(job.queue)
        if branch is None:
            branch = next(self.branches[above] for above in job.queue.path_to_root if above in self.branches)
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
            for fairness_key in branch.by_fairness_key:
                branch.rerank_cohort(fairness_key, self.now)
            if branch.order.follows_usage:
                self.rerank_each(job for job in branch.queue.jobs.values() if job.used)

    def forget(self, queue: Queue) -> None:
        if branch := self.branches.pop(queue, None):
            branch.entry = None
            if branch.parent and branch in self._moved:
                self._moved[branch.parent] = self._moved.pop(branch)

    def dissolve(self) -> list[Unit]:
        """Empty the backlog for good, and return its units in the order of jobs and numbers."""
        jobs = {entry[3].job for line in self.lines() for entry in line.entries()}
        units = [unit for job in sorted(jobs, key=attrgetter("serial")) for unit in pending_units(job)]
        for line in self.lines():
            shape = line.shape
            shape.full, shape.lines, shape.open_lines, shape.parked, shape.crowd = False, {}, 0, {}, None
            for waitlist in line.waitlists.values():
                waitlist.clear()
        for job in jobs:
            job.entries_by_class, job.priority = {}, None
        for unit in units:
            unit.job_entries = None
        return units

    def _branch(self, queue: Queue) -> QueueHeap:
        if queue not in self.branches:
            assert queue.parent
            self.branches[queue] = QueueHeap(queue, self._branch(queue.parent))
        return self.branches[queue]

    def _line_for(self, unit: Unit, ripe: bool, claims: bool) -> PendingClass:
        job, spec, shape = unit.job, unit.spec, unit.shape
        fairness_key = job.queue.order.fairness_key(job)
        identity: Identity = (
            shape,
            job.limiting_quotas,
            job.is_capped and not job.counts_as_running,
            spec.priority,
            spec.time_limit,
            fairness_key,
            ripe,
            claims,
            type(unit) is Gang and unit.rules.style is not None,
        )
        branch = self.branches.get(job.queue) or self._branch(job.queue)
        line = branch.lines.get(identity)
        if line is None:
            line = branch.lines[identity] = PendingClass(branch, identity)
            limit = inf if spec.time_limit is None else spec.time_limit
            shape.lines[limit] = shape.lines.get(limit, 0) + 1
            if line.may_reserve:
                self.may_reserve.add(line)
            if fairness_key is not None:
                branch.by_fairness_key.setdefault(fairness_key, {})[line] = None
        return line

    def _end_strand(self, job_entries: JobEntries) -> None:
        job, line = job_entries.job, job_entries.pending_class
        job_entries.entry = None
        del job.entries_by_class[line]
        line.job_count -= 1
        if line.job_count:
            line.rerank(self.now)
        else:
            self._end_line(line)
        if not job.entries_by_class:
            self._set_priority(job, line.branch, None)
        elif line.priority == job.priority and (priority := max(map(_priority, job.entries_by_class))) != job.priority:
            self._set_priority(job, line.branch, priority)
        self._moved[line.branch] = None

    def _end_line(self, line: PendingClass) -> None:
        branch, shape = line.branch, line.shape
        self.active_set.forget(line)
        del branch.lines[line.identity]
        if line.may_reserve:
            self.may_reserve.discard(line)
        if line.fairness_key is not None:
            fairness_key = branch.by_fairness_key[line.fairness_key]
            del fairness_key[line]
            if not fairness_key:
                del branch.by_fairness_key[line.fairness_key]
        limit = inf if line.time_limit is None else line.time_limit
        if others := shape.lines.pop(limit) - 1:
            shape.lines[limit] = others
        elif shape.full and not shape.lines:
            self.active_set.mark_hopeful(shape)
        # Without these the line is freed at once, even while the cycle collector is off.
        del line.key, line.heap

    def _set_priority(self, job: Job, branch: QueueHeap, priority: int | None) -> None:
        old, job.priority = job.priority, priority
        branch.count_job(job.serial, old, priority)
        for job_entries in job.entries_by_class.values():
            job_entries.reorder(self.now)


def pending_units(job: Job) -> list[Unit]:
    return sorted((unit for job_entries in job.entries_by_class.values() for unit in job_entries.units), key=by_number)


def batches(units: Iterable[Unit]) -> Iterator[list[Unit]]:
    """Runs of units that may be put in the pending queue together."""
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

"""Everything that waits for its turn: adding units, withdrawing them, and keeping their order up to date."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from math import inf

from moorage.engine.pending.active_set import activate, first_active
from moorage.engine.pending.class_index import ClassIndex
from moorage.engine.pending.classes import JobEntries, PendingClass, QueueHeap
from moorage.engine.pending.eligibility_timer import Eligibility
from moorage.engine.state.jobs import Gang, Job, Unit, by_number
from moorage.engine.state.preemption_rights import preemption_delay
from moorage.engine.state.queues import Queue


class PendingQueue:
    """A class starts in the active set, where a start costs least, and moves to the class index once it is blocked."""

    def __init__(self, root: Queue, preemption: bool, now: float) -> None:
        self.class_count = 0
        self.preemptor_count = 0
        """How many of the classes may preempt."""
        self.now = now
        self.preemption = preemption
        self.root = QueueHeap(root, None)
        self.heaps = {root: self.root}
        self.index = ClassIndex(self.root)
        self.without_timer: list[Eligibility] = []
        """Units that have yet to gain a right. They get a timer only if they still wait when scheduling stops."""
        self._moved: dict[QueueHeap, None] = {}
        """Leaves whose paths have yet to be ranked again. Many changes to one leaf then cost one ranking."""

    def classes(self) -> Iterator[PendingClass]:
        for queue_heap in self.heaps.values():
            yield from queue_heap.classes.values()

    def rank_queues(self) -> None:
        """Bring the queues' keys up to date, which `PendingClass.rank` and the index rely on."""
        while self._moved:
            self._moved.popitem()[0].rerank()

    def first_active(self) -> PendingClass | None:
        if self._moved:
            self.rank_queues()
        return first_active(self.root) if self.root.heap else None

    def block(self, pending_class: PendingClass) -> None:
        """Move a class from the active set to the index."""
        pending_class.entry = None
        self.index.add(pending_class, self.now)

    def enqueue(self, units: Sequence[Unit]) -> None:
        """Add units of one job that differ only in their numbers, which ascend."""
        unit = units[0]
        job, spec, since, now = unit.job, unit.spec, unit.since, self.now
        leaf = self.heaps.get(job.queue) or self._heap_of(job.queue)
        delay = preemption_delay(unit, self.preemption)
        class_key = (
            unit.shape,
            job.limiting_quotas,
            job.is_capped and not job.counts_as_running,
            spec.priority,
            inf if spec.time_limit is None else spec.time_limit,
            job.user if job.queue.tracks_usage else "",
            spec.critical,
            type(unit) is Gang and unit.rules.style is not None,
            leaf.generation,
            delay,
            now >= since + job.queue.order.reserve_after,
            now >= since + delay,
        )
        pending_class = leaf.classes.get(class_key)
        if is_new := pending_class is None:
            pending_class = leaf.classes[class_key] = PendingClass(leaf, class_key)
            self.class_count += 1
            self.preemptor_count += pending_class.may_preempt
            unit.shape.pending_classes += 1
        assert pending_class
        job_entries = job.entries_by_class.get(pending_class)
        if job_entries is None:
            job_entries = job.entries_by_class[pending_class] = JobEntries(job, pending_class)
            pending_class.job_count += 1
        pending_class.unit_count += len(units)
        if since > pending_class.latest_since:
            pending_class.latest_since = since
        waiting = job_entries.units
        for each in units:
            each.job_entries = job_entries
        if not waiting or waiting[-1].number < unit.number:
            waiting += units
        else:
            for each in units:
                waiting.insert(bisect_left(waiting, each.number, key=by_number), each)
        if not pending_class.may_reserve or (delay < inf and not pending_class.may_preempt):
            self.without_timer.append(Eligibility(units, job_entries, since))

        if job.priority is None or pending_class.priority > job.priority:
            self._set_priority(job, leaf, pending_class.priority)
        elif len(job.entries_by_class) == 1 and not job.queue.order.follows_age:
            return  # The place of a job's only class does not depend on its units.
        else:
            job_entries.reorder()
            # The key of a job's only class is not kept up to date with the numbers that have gone.
            if (
                len(job.entries_by_class) == 2
                and (other := next(iter(job.entries_by_class.values()))).has_stale_number()
            ):
                other.reorder()
        if is_new and pending_class.user:
            # A change of one user's key would move each of the user's classes in a heap, but is one step in the index.
            self.index.add(pending_class, self.now)
        elif is_new:
            activate(pending_class)
        self._moved[leaf] = None

    def withdraw(self, unit: Unit) -> None:
        job_entries = unit.job_entries
        assert job_entries is not None
        unit.job_entries = None
        pending_class, units = job_entries.pending_class, job_entries.units
        pending_class.unit_count -= 1
        if units[0] is unit:
            units.popleft()
        else:
            del units[bisect_left(units, unit.number, key=by_number)]
        if not units:
            self._remove_job_entries(job_entries)
        elif len(unit.job.entries_by_class) > 1 or (pending_class.may_reserve and unit.job.queue.order.follows_age):
            job_entries.reorder()

    def refile(self, units: Iterable[Unit]) -> None:
        """Move units to the classes where they now belong."""
        for batch in batches([unit for unit in units if unit.job_entries]):
            job_entries = batch[0].job_entries
            if job_entries and len(job_entries.units) == len(batch) and list(job_entries.units) == batch:
                job_entries.pending_class.unit_count -= len(batch)
                self._remove_job_entries(job_entries)
            else:
                for unit in batch:
                    self.withdraw(unit)
            self.enqueue(batch)

    def grant_rights(self, timer: Eligibility) -> None:
        """If all the units of the class have now waited long enough, the class gains the right, and none need move."""
        pending_class = timer.job_entries.pending_class
        leaf, old, rights = pending_class.leaf, pending_class.class_key, pending_class.rights_at(self.now, timer.since)
        if (new := old[:-2] + rights) != old:
            follows_age = leaf.queue.order.follows_age
            if (
                rights != pending_class.rights_at(self.now, pending_class.latest_since)
                or (follows_age and pending_class.job_count > 1)
                or new in leaf.classes
            ):
                return self.refile(timer.waiting())
            leaf.classes[new] = leaf.classes.pop(old)
            self.preemptor_count += rights[1] - pending_class.may_preempt
            pending_class.class_key, (pending_class.may_reserve, pending_class.may_preempt) = new, rights
            if pending_class.slot is not None:
                self.index.note_rights(pending_class, 1 << pending_class.slot)
            if follows_age:
                timer.job_entries.reorder()
        if not rights[0] or (pending_class.preemption_delay < inf and not rights[1]):
            self.without_timer.append(timer)
        return None

    def rerank(self, job: Job, at_once: bool = False) -> None:
        """The job's usage has changed."""
        queue = job.queue
        if (leaf := self.heaps.get(queue)) is None:
            leaf = next(self.heaps[above] for above in queue.path_to_root if above in self.heaps)
        elif queue.order.follows_usage:
            for job_entries in job.entries_by_class.values():
                job_entries.rerank()
        elif queue.tracks_usage:
            self.index.reorder_user(leaf, job.user)
        if at_once and not self._moved:
            leaf.rerank()
        else:
            self._moved[leaf] = None

    def rerank_all(self) -> None:
        """The measure of every share has changed."""
        self.index.order.reorder_all()
        for queue, queue_heap in self.heaps.items():
            self._moved[queue_heap] = None
            if queue.order.follows_usage or queue.tracks_usage:
                for job in filter(None, map(queue.jobs.get, queue.running_job_ids)):
                    self.rerank(job)

    def rerank_users(self, queue: Queue) -> None:
        """The leaf's order has lost or regained what it knew of its users."""
        if queue in self.heaps:
            self.index.order.reorder_users(self.heaps[queue])
            self.index.note_change((queue,))

    def reconfigure(self, preemption: bool, changed_leaves: Iterable[Queue]) -> None:
        """Follow a reload. The jobs of the changed leaves must be refiled before anything is scheduled."""
        self.preemption = preemption
        for queue_heap in sorted(self.heaps.values(), key=lambda each: -len(each.path)):
            queue_heap.reconfigure()
        for queue in changed_leaves:
            if queue in self.heaps:
                self.heaps[queue].generation += 1
        self.rerank_all()

    def forget(self, queue: Queue) -> None:
        """The queue is gone."""
        if queue_heap := self.heaps.pop(queue, None):
            queue_heap.entry = None
            self.index.order.forget(queue_heap)
            if queue_heap.parent and queue_heap in self._moved:
                self._moved[queue_heap.parent] = self._moved.pop(queue_heap)

    def _heap_of(self, queue: Queue) -> QueueHeap:
        if queue not in self.heaps:
            assert queue.parent
            self.heaps[queue] = QueueHeap(queue, self._heap_of(queue.parent))
        return self.heaps[queue]

    def _remove_job_entries(self, job_entries: JobEntries) -> None:
        job, pending_class = job_entries.job, job_entries.pending_class
        leaf = pending_class.leaf
        job_entries.entry = None
        del job.entries_by_class[pending_class]
        pending_class.job_count -= 1
        if pending_class.job_count:
            pending_class.rerank()
        else:
            self._remove_class(pending_class)
        if not job.entries_by_class:
            self._set_priority(job, leaf, None)
        elif pending_class.priority == job.priority and all(
            each.priority < job.priority for each in job.entries_by_class
        ):
            self._set_priority(job, leaf, max(each.priority for each in job.entries_by_class))
        self._moved[leaf] = None

    def _remove_class(self, pending_class: PendingClass) -> None:
        if pending_class.slot is not None:
            self.index.remove(pending_class)
        pending_class.entry = None
        del pending_class.leaf.classes[pending_class.class_key]
        self.class_count -= 1
        self.preemptor_count -= pending_class.may_preempt
        pending_class.shape.pending_classes -= 1
        # Without these the class is freed at once, even while the cycle collector is off.
        del pending_class.key, pending_class.heap

    def _set_priority(self, job: Job, leaf: QueueHeap, priority: int | None) -> None:
        old, job.priority = job.priority, priority
        leaf.count_job(job.serial, old, priority)
        for job_entries in job.entries_by_class.values():
            job_entries.reorder()


def pending_units(job: Job) -> list[Unit]:
    return sorted((unit for each in job.entries_by_class.values() for unit in each.units), key=by_number)


def batches(units: Iterable[Unit]) -> Iterator[list[Unit]]:
    """Runs of units that may be enqueued together."""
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

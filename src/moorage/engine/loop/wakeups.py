"""Between rounds: bringing the order up to date, and reopening just the lines that a change may have helped."""

from collections.abc import Collection, Sequence

from moorage.engine.partition.partition import Partition
from moorage.engine.pending.heaps import JobEntries
from moorage.engine.state.jobs import Unit, by_number
from moorage.engine.state.node import Node
from moorage.engine.state.quota import Quota, first_refusing
from moorage.engine.state.shapes import Shape
from moorage.engine.state.timers import Eligibility

# Past this many changed nodes, trying a shape again costs less than asking each of them.
MAX_NODES_ASKED = 100


class Wakeups:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._pending = partition.pending
        self._active_set = partition.pending.active_set
        self._change_seq = partition.node_set.change_seq
        self._capacity: int | None = None
        self.reserved: dict[Shape, None] = {}
        """Shapes that count as full for this round only, because all the capacity for them is reserved."""
        self.filtered: dict[Shape, None] = {}
        """Full shapes that their inter-task rules may have kept out, so that any start or end can let them in."""

    def found_reserved(self, shape: Shape) -> None:
        self._active_set.mark_full(shape)
        self.reserved[shape] = None

    def found_full(self, shape: Shape) -> None:
        self._active_set.mark_full(shape)
        inter_task = self._partition.node_set.inter_task
        for member in shape.members or (shape,):
            if inter_task.filter_for(member.constraints):
                self.filtered[shape] = None

    def catch_up(self) -> None:
        partition, active_set, node_set = self._partition, self._active_set, self._partition.node_set
        self._pending.root.epoch += 1
        if node_set.capacity != self._capacity:
            self._capacity = node_set.capacity
            partition.tree.set_capacity(partition.capacity, partition.now)
            self._pending.rerank_all()
        if partition.usage_changed:
            self._wake_quotas()

        if self.reserved:
            self._reconsider(self.reserved)
        change_seq = node_set.change_seq
        if active_set.full_shapes and change_seq != self._change_seq:
            changed = node_set.changed_since(self._change_seq)
            for shape in [shape for shape in active_set.full_shapes if _may_fit(shape, changed)]:
                active_set.mark_hopeful(shape)
        self._change_seq = change_seq
        if node_set.inter_task_changed:
            node_set.inter_task_changed = False
            self._reconsider(self.filtered)

    def _reconsider(self, shapes: dict[Shape, None]) -> None:
        for shape in shapes:
            if shape.full:
                self._active_set.mark_hopeful(shape)
        shapes.clear()

    def _wake_quotas(self) -> None:
        active_set = self._active_set
        quotas: dict[Quota, None] = {}
        self._pending.rerank_each(self._partition.usage_changed)
        for job in self._partition.usage_changed:
            for quota in job.quotas:
                if quota.parked:
                    quotas[quota] = None
            for queue in job.queue.path_to_root:
                if queue.blocked_preemptors:
                    active_set.wake(queue.blocked_preemptors)
        self._partition.usage_changed.clear()
        for quota in quotas:
            for line in [line for line in quota.parked if not first_refusing((quota,), line.shape, line.needs_slot)]:
                del quota.parked[line]
                active_set.open(line, urgent=True)

    def set_timers(self) -> None:
        """For the units that still wait, so that they move to another line when they may reserve or preempt."""
        due: dict[tuple[JobEntries, float], list[Unit]] = {}
        for job_entries, at, units in self._pending.maturing:
            if job_entries.entry and (waiting := _still_in(job_entries, units)):
                due.setdefault((job_entries, at), []).extend(waiting)
        self._pending.maturing.clear()
        for (job_entries, at), units in reversed(due.items()):
            self._partition.timers.add(at, Eligibility(sorted(dict.fromkeys(units), key=by_number), job_entries))


def _still_in(job_entries: JobEntries, units: Sequence[Unit]) -> list[Unit]:
    return [unit for unit in units if unit.job_entries is job_entries]


def _may_fit(shape: Shape, nodes: Collection[Node]) -> bool:
    if len(nodes) > MAX_NODES_ASKED:
        return True
    return any(member.fits(node.free) for member in shape.members or (shape,) for node in nodes)

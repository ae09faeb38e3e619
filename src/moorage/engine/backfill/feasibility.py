"""Whether a unit could start once the tasks that are expected to end had ended. Only then may it reserve."""

from itertools import islice

from moorage.engine.backfill.earliest_start import earliest, earliest_among
from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.classes import PendingClass
from moorage.engine.planning.planner import is_possible
from moorage.engine.state.jobs import Unit


def is_feasible(partition: Partition, unit: Unit) -> bool:
    shape, node_set = unit.shape, partition.node_set
    for quota in unit.job.limiting_quotas:
        if quota.short(shape, quota.used_by_services):
            return False
    if not is_possible(node_set, shape):
        return False
    if not (partition.tree.root.used_by_services or shape.has_constraints or node_set.inter_task.barred):
        return True
    # Any start will do, and nearly always the first few nodes have one.
    few = islice(node_set.pool_of(shape), shape.count)
    return bool(earliest_among(partition, unit, few, {}) or earliest(partition, unit, bool, {}))


class Feasibility:
    """What is known of the indexed classes. The owner clears the bits that a change makes doubtful."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self.feasible: Bitmap = 0
        self.infeasible: Bitmap = 0

    def holds_for(self, pending_class: PendingClass) -> bool:
        assert pending_class.slot is not None
        bit = 1 << pending_class.slot
        if not self.feasible & bit:
            if not is_feasible(self._partition, pending_class.first()):
                self.infeasible |= bit
                return False
            self.feasible |= bit
        return True

    def forget(self, slots: Bitmap) -> None:
        self.feasible = except_for(self.feasible, slots)
        self.infeasible = except_for(self.infeasible, slots)

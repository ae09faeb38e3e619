"""Whether and when a unit may preempt, as far as the unit and its queues decide that."""

from math import inf

from moorage.engine.state.jobs import Unit
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import Types


def preemption_delay(unit: Unit, policy_preemption: bool) -> float:
    """How long the unit must have waited before it may preempt. Infinite if it never may."""
    if unit.shape.required_node:
        return 0.0
    if not (policy_preemption and unit.spec.may_preempt):
        return inf
    if unit.spec.critical:
        return 0.0
    leaf = unit.job.queue
    if leaf.guaranteed_on_path & unit.shape.types or leaf.policy.properties.priority_preemption:
        return leaf.policy.properties.preemption_delay
    return inf


def has_priority_rights(unit: Unit) -> bool:
    return unit.spec.critical or unit.job.queue.policy.properties.priority_preemption


def guarantee_queue_of(leaf: Queue, types: Types) -> Queue | None:
    """The nearest queue whose guarantee names one of the types."""
    for queue in leaf.path_to_root:
        if queue.guarantee_mask & types:
            return queue
    return None


def priority_scope_of(leaf: Queue) -> Queue | None:
    """The queue under which units of this leaf may evict lower priorities."""
    if not leaf.policy.properties.priority_preemption:
        return None
    return next(queue for queue in reversed(leaf.path_to_root) if queue.policy.properties.priority_preemption)

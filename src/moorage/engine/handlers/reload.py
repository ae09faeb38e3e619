"""Putting a new configuration in force. It equals a fresh load, with every job left where it is."""

from moorage.config.policy import PartitionPolicy, QueuePolicy
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import retire
from moorage.engine.pending.pending_queue import PendingQueue, batches
from moorage.engine.placement.node_order import node_choice
from moorage.engine.placement.soft_rule_order import SoftRuleOrder
from moorage.engine.vectors import MAX_TYPES, Lanes


def obstacle(partition: Partition | None, policy: PartitionPolicy | None) -> str | None:
    """Why the partition cannot take this policy, where None for either is a partition that is added or removed."""
    if policy is None:
        if partition and (partition.node_set.nodes or any(job.tasks for job in partition.jobs.values())):
            return f"partition {partition.policy.name} still has nodes or tasks, so it cannot be removed"
        return None
    if not (partition.lanes if partition else Lanes()).has_room_for(_types_in(policy.root)):
        return f"partition {policy.name} would have more than {MAX_TYPES} resource types"
    if partition and (stranded := next(partition.tree.stranded_by(policy.root), None)):
        return f"queue {stranded.path} still has tasks, so it cannot become a parent; let them finish first"
    return None


def reload(partition: Partition, policy: PartitionPolicy) -> None:
    old, tree = partition.policy, partition.tree
    units = partition.pending.dissolve()
    orders = {queue.order for queue in tree.by_path.values()}
    for order in orders:
        order.flush_usage(partition.now)
    partition.policy = policy
    tree.load(policy.root)
    for job in list(partition.jobs.values()):
        tree.open_quotas(job)
        if job.queue.order not in orders:
            job.queue.order.charge(job, job.used, partition.now)
        if not job.queue.policy.is_leaf:
            retire(partition, job, partition.now)

    if (old.node_order, old.node_weights) != (policy.node_order, policy.node_weights):
        partition.node_set.set_policy(policy)
        if old.node_order != policy.node_order:
            choice, is_scored = (
                node_choice(partition.node_set, policy.node_order),
                isinstance(partition.choice, SoftRuleOrder),
            )
            partition.choice = SoftRuleOrder(partition.node_set, choice) if is_scored else choice
    partition.pending = PendingQueue(tree.root, policy.preemption, partition.now)
    for batch in batches(units):
        partition.pending.enqueue(batch)
    partition.maybe_over_quota.update(dict.fromkeys(tree.by_path.values()))


def _types_in(queue: QueuePolicy) -> set[str]:
    limits = [
        queue.max,
        queue.guaranteed,
        *(a.max for a in (*queue.user_limits.values(), *queue.group_limits.values())),
    ]
    if queue.template:
        limits += queue.template.max, queue.template.guaranteed
    return set[str]().union(*limits, *map(_types_in, queue.children))

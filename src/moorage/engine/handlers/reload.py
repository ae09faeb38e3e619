"""Putting a new configuration in force. It equals a fresh load, with every job left where it is."""

from moorage.config.policy import Allowance, PartitionPolicy, QueuePolicy
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import retire
from moorage.engine.pending.pending_queue import batches, pending_units
from moorage.engine.placement.node_order import node_choice
from moorage.engine.placement.soft_rule_order import SoftRuleOrder
from moorage.engine.state.jobs import Job, Unit
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import MAX_TYPES, Lanes

_UNITS_PER_STEP = 200


def reload_error(partition: Partition | None, policy: PartitionPolicy | None) -> str | None:
    """Why the partition cannot take this policy, where None for either is a partition that is added or removed."""
    if policy is None:
        if partition and (partition.node_set.nodes or any(job.tasks for job in partition.jobs.values())):
            return f"partition {partition.policy.name} still has nodes or tasks, so it cannot be removed"
        return None
    if not (partition.lanes if partition else Lanes()).has_room_for(_types_in(policy.root)):
        return f"partition {policy.name} would have more than {MAX_TYPES} resource types"
    if partition and (leaf := next(partition.tree.busy_leaves_made_parents(policy.root), None)):
        return f"queue {leaf.path} still has tasks, so it cannot become a parent; let them finish first"
    return None


def reload(partition: Partition, policy: PartitionPolicy) -> None:
    old, tree = partition.policy, partition.tree
    before = {queue: (queue.order, _classing_rules(queue)) for queue in tree.by_path.values()}
    for order, _ in before.values():
        order.flush_usage(partition.now)
    partition.policy = policy
    tree.load(policy.root)
    changed: dict[Queue, None] = {}
    for queue, (order, rules) in before.items():
        if queue.path not in tree.by_path:
            partition.pending.forget(queue)
        elif old.preemption != policy.preemption or queue.parent in changed or rules != _classing_rules(queue):
            changed[queue] = None
        if queue.order is not order:
            partition.pending.rerank_users(queue)
            for job in filter(None, map(queue.jobs.get, queue.running_job_ids)):
                queue.order.charge(job.user, job.used, partition.now)
        for job in () if queue.policy.is_leaf else list(queue.jobs.values()):
            retire(partition, job, partition.now)
    partition.pending.reconfigure(policy.preemption, changed)
    for queue in changed:
        partition.to_refile += queue.jobs.values()

    if (old.node_order, old.node_weights) != (policy.node_order, policy.node_weights):
        partition.node_set.set_policy(policy)
        if old.node_order != policy.node_order:
            choice, is_scored = (
                node_choice(partition.node_set, policy.node_order),
                isinstance(partition.choice, SoftRuleOrder),
            )
            partition.choice = SoftRuleOrder(partition.node_set, choice) if is_scored else choice
    partition.maybe_over_quota.update(dict.fromkeys(tree.by_path.values()))


def refile_some(partition: Partition) -> int:
    """Put the next job that a reload concerns in its new quotas, or some of its units in their new classes.

    Returns the steps that this counts as.
    """
    to_refile = partition.to_refile
    if isinstance(job := to_refile[0], Job):
        to_refile.popleft()
        if partition.jobs.get(job.id) is job:
            partition.tree.close_quotas(job)
            partition.tree.open_quotas(job)
            to_refile.extendleft(reversed(pending_units(job)))
        return 1
    units: list[Unit] = []
    while to_refile and len(units) < _UNITS_PER_STEP and not isinstance(unit := to_refile[0], Job):
        units.append(unit)
        to_refile.popleft()
    partition.pending.refile(units)
    return len(list(batches(units)))


def _classing_rules(queue: Queue) -> object:
    """All that decides which quotas and classes the jobs below a queue are in. The amounts of limits do not."""
    policy = queue.policy
    limits = (Allowance(policy.max, policy.max_jobs), *policy.user_limits.values(), *policy.group_limits.values())
    in_force = [(bool(limit.max), bool(limit.max_jobs)) for limit in limits]
    return policy.properties, queue.guarantee_mask, list(policy.user_limits), list(policy.group_limits), in_force


def _types_in(queue: QueuePolicy) -> set[str]:
    limits = [
        queue.max,
        queue.guaranteed,
        *(a.max for a in (*queue.user_limits.values(), *queue.group_limits.values())),
    ]
    if queue.template:
        limits += queue.template.max, queue.template.guaranteed
    return set[str]().union(*limits, *map(_types_in, queue.children))

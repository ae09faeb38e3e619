"""Checks the accounting against the task records, added up afresh in plain `Resources`. No running sum is trusted."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from math import inf

from moorage.engine.bitmaps.slots import slots_in
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import DONE, GATED, NOMINATED, PLACEHOLDER, RUNNING, TERMINATING, WAITING, Job, Task
from moorage.engine.state.node import Node
from moorage.engine.state.queues import chosen_group
from moorage.engine.state.quota import Quota
from moorage.model.resources import Resources


def violations(partition: Partition) -> Iterator[str]:
    tasks = [task for job in partition.jobs.values() for task in job.tasks.values()]
    yield from _tasks(partition, tasks)
    yield from _nodes(partition, tasks)
    yield from _quotas(partition)
    yield from _order(partition)


def _total(requests: Iterable[Resources]) -> Resources:
    total: Counter[str] = Counter()
    for resources, count in Counter(requests).items():
        for name, amount in resources.items():
            total[name] += amount * count
    return Resources(total)


def _differs(what: str, kept: object, counted: object) -> Iterator[str]:
    if kept != counted:
        yield f"{what}: the running total is {kept}, but the records give {counted}"


def _tasks(partition: Partition, tasks: list[Task]) -> Iterator[str]:
    nominated = {task for members in partition.nominations.values() for task in members}
    for task in tasks:
        allocated = task.state not in (GATED, WAITING, DONE)
        checks = {
            "is done but still listed": task.state is DONE,
            "is allocated without a node, or waits with one": allocated != (task.node is not None),
            "is wrongly in or out of the terminating set": (task.state is TERMINATING)
            != (task in partition.terminating),
            "is wrongly in or out of the nominations": (task.state is NOMINATED) != (task in nominated),
            "is a placeholder although it exists, or runs although it does not": task.state
            is (RUNNING if task.spec.hold else PLACEHOLDER),
            "is pending although it is allocated": allocated and task.job_entries is not None,
            "is wrongly behind or past its gate": (task.state is GATED)
            != (task.job.gate is not None and task.job.gate.tasks.get(task.number) is task),
            "waits, but nothing will ever start it": task.state is WAITING and not _can_be_scheduled(partition, task),
        }
        yield from (f"task {task.name} {error}" for error, found in checks.items() if found)
    yield from _differs(
        "terminating tasks", len(partition.terminating), sum(task.state is TERMINATING for task in tasks)
    )
    yield from _differs("nominated tasks", len(nominated), sum(task.state is NOMINATED for task in tasks))
    yield from _differs("tasks with a deadline", partition.deadline_count, sum(task.deadline < inf for task in tasks))


def _can_be_scheduled(partition: Partition, task: Task) -> bool:
    if gang := task.gang:
        in_transition = (member.state in (TERMINATING, NOMINATED, GATED) for member in gang.members)
        return task in gang.members and (
            gang.job_entries is not None or gang in partition.degraded_gangs or any(in_transition)
        )
    behind_gang = task.elastic_gang and any(
        member.state not in (RUNNING, PLACEHOLDER) for member in task.elastic_gang.members
    )
    return bool(task.job_entries or behind_gang or task in partition.replacements)


def _nodes(partition: Partition, tasks: list[Task]) -> Iterator[str]:
    node_set, unpack = partition.node_set, partition.lanes.unpack
    on_node: defaultdict[Node, list[Task]] = defaultdict(list)
    for task in tasks:
        if task.node:
            on_node[task.node].append(task)
    yield from (
        f"node {node.id} has tasks but is not listed" for node in on_node if node_set.nodes.get(node.id) is not node
    )
    for node in node_set.nodes.values():
        ours, others = on_node[node], node.foreign.values()
        allocatable = node.capacity - _total(use.report.resources for use in others) if others else node.capacity
        yield from _differs(f"tasks on node {node.id}", node.tasks.keys(), set(ours))
        yield from _differs(f"node {node.id} without our tasks", unpack(node.allocatable), allocatable)
        yield from _differs(
            f"use of node {node.id}", unpack(node.allocatable - node.free), _total(t.shape.resources for t in ours)
        )
        grants = [*(task.grant for task in ours), *(use.grant for use in others)]
        yield from _differs(
            f"devices of node {node.id}", node.device_usage, sum(grant.load for grant in grants if grant)
        )
        yield from _differs(
            f"deadlines on node {node.id}", node.deadline_count, sum(task.deadline < inf for task in ours)
        )
        yield from _differs(f"rank of node {node.id}", node.rank, node.size.rank(node.free))
    yield from _differs("capacity", partition.capacity, _total(node.capacity for node in node_set.nodes.values()))


def _quotas(partition: Partition) -> Iterator[str]:
    tree, unpack = partition.tree, partition.lanes.unpack
    used: defaultdict[Quota, list[Resources]] = defaultdict(list)
    slots: Counter[Quota] = Counter()
    for job in partition.jobs.values():
        allocated = [task.shape.resources for task in job.tasks.values() if task.node]
        total = allocated[0] if len(allocated) == 1 else _total(allocated)
        yield from _differs(f"use by job {job.id}", unpack(job.used), total)
        if (allocated and not job.counts_as_running) or (job.counts_as_running and not job.tasks):
            yield f"job {job.id} is wrongly counted, or not counted, as running"
        if job.counts_as_running and not allocated and job not in partition.once_idle:
            yield f"job {job.id} holds nothing, and is not known to be idle"
        if tree.by_path.get(job.queue.path) is not job.queue or job.id not in job.queue.jobs:
            yield f"job {job.id} is not in the tree of queues"
        if not partition.to_refile:
            yield from _differs(f"quotas of job {job.id}", set(job.quotas), set(_quotas_of(job)))
        for quota in job.quotas:
            used[quota].append(total)
            slots[quota] += job.counts_as_running
    for queue in tree.by_path.values():
        for quota in (queue, *queue.user_quotas.values()):
            name = " ".join(filter(None, (quota.path, quota.user, quota.group)))
            yield from _differs(f"use of {name}", unpack(quota.used), _total(used[quota]))
            yield from _differs(f"running jobs of {name}", quota.running_jobs, slots[quota])


def _quotas_of(job: Job) -> Iterator[Quota | None]:
    group = chosen_group(job)
    for queue in job.queue.path_to_root:
        yield queue
        if job.user in queue.policy.user_limits or "*" in queue.policy.user_limits:
            yield queue.user_quotas.get((job.user, None))
        if group in queue.policy.group_limits:
            yield queue.user_quotas.get((None, group))


def _order(partition: Partition) -> Iterator[str]:
    pending = partition.pending
    units: Counter[object] = Counter()
    for job in partition.jobs.values():
        priorities = (each.priority for each in job.entries_by_class)
        yield from _differs(f"priority of job {job.id}", job.priority, max(priorities, default=None))
        for pending_class, job_entries in job.entries_by_class.items():
            units[pending_class] += len(job_entries.units)
            numbers = [unit.number for unit in job_entries.units if unit.job_entries is job_entries]
            if not numbers or len(numbers) != len(job_entries.units) or numbers != sorted(numbers):
                yield f"job {job.id} has pending units that are missing or out of order"
    classes, index = list(pending.classes()), pending.index
    yield from _differs("pending units", {each: each.unit_count for each in classes}, dict(units))
    indexed = {each.slot: each for each in classes if each.slot is not None}
    yield from _differs("indexed classes", {slot: each for slot, each in enumerate(index.classes) if each}, indexed)
    yield from _differs("slots in use", set(slots_in(index.all)), indexed.keys())
    for each in classes:
        if (each.entry is None) == (each.slot is None):
            yield f"a class of queue {each.leaf.queue.path} is in both or neither of the active set and the index"

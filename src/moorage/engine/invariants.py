"""Checks the books against the task records, added up afresh in plain `Resources`. No running sum is trusted."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from math import inf

from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import DONE, HELD, LEAVING, PROMISED, RUNNING, WAITING, Job, Task
from moorage.engine.state.node import Node
from moorage.engine.state.queues import chosen_group
from moorage.engine.state.quota import Account
from moorage.model.resources import Resources


def violations(partition: Partition) -> Iterator[str]:
    tasks = [task for job in partition.jobs.values() for task in job.tasks.values()]
    yield from _tasks(partition, tasks)
    yield from _nodes(partition, tasks)
    yield from _accounts(partition)
    yield from _order(partition)


def _total(requests: Iterable[Resources]) -> Resources:
    total: Counter[str] = Counter()
    for resources, count in Counter(requests).items():
        for name, amount in resources.items():
            total[name] += amount * count
    return Resources(total)


def _differs(what: str, kept: object, counted: object) -> Iterator[str]:
    if kept != counted:
        yield f"{what}: the books say {kept}, but the records give {counted}"


def _tasks(partition: Partition, tasks: list[Task]) -> Iterator[str]:
    promised = {task for members in partition.promises.values() for task in members}
    for task in tasks:
        booked = task.state not in (WAITING, DONE)
        facts = {
            "is done but still listed": task.state is DONE,
            "is booked without a node, or waits with one": booked != (task.node is not None),
            "is wrongly in or out of the leaving": (task.state is LEAVING) != (task in partition.leaving),
            "is wrongly in or out of the promises": (task.state is PROMISED) != (task in promised),
            "is held although it exists, or runs although it does not": task.state
            is (RUNNING if task.spec.hold else HELD),
            "is in line although it is booked": booked and task.strand is not None,
            "waits, but nothing will ever start it": task.state is WAITING and not _has_a_way(partition, task),
        }
        yield from (f"task {task.name} {fault}" for fault, found in facts.items() if found)
    tiers = {tier: tier.booked for queue in partition.tree.by_path.values() for tier in queue.tiers.values()}
    yield from _differs("tasks by tier", +Counter(tiers), Counter(task.tier for task in tasks if task.node))
    yield from _differs("leaving tasks", len(partition.leaving), sum(task.state is LEAVING for task in tasks))
    yield from _differs("promised tasks", len(promised), sum(task.state is PROMISED for task in tasks))
    yield from _differs("tasks with a deadline", partition.timed, sum(task.deadline < inf for task in tasks))


def _has_a_way(partition: Partition, task: Task) -> bool:
    if gang := task.gang:
        in_flux = (member.state in (LEAVING, PROMISED) for member in gang.members)
        return task in gang.members and (gang.strand is not None or gang in partition.repairs or any(in_flux))
    behind_gang = task.follows and any(member.state not in (RUNNING, HELD) for member in task.follows.members)
    return bool(task.strand or behind_gang or task in partition.heirs)


def _nodes(partition: Partition, tasks: list[Task]) -> Iterator[str]:
    fleet, unpack = partition.fleet, partition.lanes.unpack
    on_node: defaultdict[Node, list[Task]] = defaultdict(list)
    for task in tasks:
        if task.node:
            on_node[task.node].append(task)
    yield from (
        f"node {node.id} has tasks but is not listed" for node in on_node if fleet.nodes.get(node.id) is not node
    )
    for node in fleet.nodes.values():
        ours, others = on_node[node], node.foreign.values()
        emptied = node.capacity - _total(use.report.resources for use in others) if others else node.capacity
        yield from _differs(f"tasks on node {node.id}", node.tasks.keys(), set(ours))
        yield from _differs(f"node {node.id} without our tasks", unpack(node.emptied), emptied)
        yield from _differs(
            f"use of node {node.id}", unpack(node.emptied - node.free), _total(t.shape.resources for t in ours)
        )
        grants = [*(task.grant for task in ours), *(use.grant for use in others)]
        yield from _differs(f"devices of node {node.id}", node.busy, sum(grant.load for grant in grants if grant))
        yield from _differs(f"deadlines on node {node.id}", node.timed, sum(task.deadline < inf for task in ours))
        yield from _differs(f"rank of node {node.id}", node.rank, node.size.rank(node.free))
    yield from _differs("capacity", partition.capacity, _total(node.capacity for node in fleet.nodes.values()))


def _accounts(partition: Partition) -> Iterator[str]:
    tree, unpack = partition.tree, partition.lanes.unpack
    used: defaultdict[Account, list[Resources]] = defaultdict(list)
    slots: Counter[Account] = Counter()
    for job in partition.jobs.values():
        booked = [task.shape.resources for task in job.tasks.values() if task.node]
        total = booked[0] if len(booked) == 1 else _total(booked)
        yield from _differs(f"use by job {job.id}", unpack(job.used), total)
        if (booked and not job.has_slot) or (job.has_slot and not job.tasks):
            yield f"job {job.id} is wrongly counted, or not counted, as running"
        if tree.by_path.get(job.queue.path) is not job.queue or job.id not in job.queue.residents:
            yield f"job {job.id} is not in the tree of queues"
        yield from _differs(f"accounts of job {job.id}", set(job.accounts), set(_accounts_of(job)))
        for account in job.accounts:
            used[account].append(total)
            slots[account] += job.has_slot
    for queue in tree.by_path.values():
        for account in (queue, *queue.allowances.values()):
            name = " ".join(filter(None, (account.path, account.user, account.group)))
            yield from _differs(f"use of {name}", unpack(account.used), _total(used[account]))
            yield from _differs(f"running jobs of {name}", account.jobs, slots[account])


def _accounts_of(job: Job) -> Iterator[Account | None]:
    group = chosen_group(job)
    for queue in job.queue.lineage:
        yield queue
        if job.user in queue.policy.user_limits or "*" in queue.policy.user_limits:
            yield queue.allowances.get((job.user, None))
        if group in queue.policy.group_limits:
            yield queue.allowances.get((None, group))


def _order(partition: Partition) -> Iterator[str]:
    backlog = partition.backlog
    units: Counter[object] = Counter()
    for job in partition.jobs.values():
        priorities = (line.priority for line in job.strands)
        yield from _differs(f"priority of job {job.id}", job.priority, max(priorities, default=None))
        for line, strand in job.strands.items():
            units[line] += len(strand.units)
            numbers = [unit.number for unit in strand.units if unit.strand is strand]
            if not numbers or len(numbers) != len(strand.units) or numbers != sorted(numbers):
                yield f"job {job.id} has a line that is empty or out of order"
    lines = list(backlog.lines())
    yield from _differs("units in line", {line: line.units for line in lines}, dict(units))
    yield from _differs(
        "hopeful lines", backlog.agenda.hopeful, sum(bool(line.entry) and not line.shape.full for line in lines)
    )
    for line in lines:
        if line.entry is None and not any(
            line in waitlist for waitlist in (*line.waitlists.values(), line.shape.crowd or ())
        ):
            yield f"a line of queue {line.branch.queue.path} is parked where nothing will wake it"

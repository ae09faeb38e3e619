"""Who may evict whom, by docs/scheduling.md. A unit and a victim are lists of tasks, and `placed` is all that runs."""

from collections import defaultdict
from math import inf

from moorage.model.quantity import MEMORY, VCORE
from tests.engine.support.reference_rules import minus, plus, total


def whole_gangs(tasks):
    """What goes as one. An elastic task goes with its gang, or by itself if the gang stays."""
    gangs, victims = {task.gang for task in tasks} - {None}, defaultdict(list)
    for task in tasks:
        victims[task.gang or (task.elastic_gang if task.elastic_gang in gangs else task)].append(task)
    return list(victims.values())


def usage(quota, tasks):
    return total(task for task in tasks if quota in task.job.quotas)


def room(node, tasks):
    uses = (use.report.resources for use in node.foreign.values())
    return minus(node.capacity, total(task for task in tasks if task.node is node), *uses)


def over_quota(quotas, need, others):
    return {
        name for q in quotas for name in need if name in q.max and usage(q, others)[name] + need[name] > q.max[name]
    }


def is_exposed(leaf):
    return not leaf.policy.properties.preemption_disabled


def priority_of(tasks):
    gang = next((task.gang for task in tasks if task.gang), None)
    return max(task.spec.priority for task in (*tasks, *(gang.members if gang else ())))


def apart(tasks, others):
    """The queues of the first, up to the ancestor that they share with the others."""
    return [queue for queue in tasks[0].job.queue.path_to_root if queue not in others[0].job.queue.path_to_root]


def devices_in(names):
    return {name for name in names if "/" in name}


def claim_of(unit, placed):
    """The queue whose guarantee the unit may preempt for, and the types in which it fits that guarantee."""
    need = total(unit)
    for queue in unit[0].job.queue.path_to_root:
        if named := queue.policy.guaranteed.keys() & need:
            after = plus(need, usage(queue, placed))
            fitting = {name for name in named if after[name] <= queue.policy.guaranteed[name]}
            return (queue, fitting) if (devices_in(named) or named) <= fitting else (None, set())
    return None, set()


def device_share(need, devices, node):
    """CPU and memory, where `need` is no more of the node's than it is of one of the devices."""
    return {
        name
        for name in (VCORE, MEMORY)
        for device in devices & node.capacity.keys()
        if need.get(name, 0) * node.capacity[device] <= need[device] * node.capacity.get(name, 0)
    }


def causes_of(unit, placed):
    """The grounds on which the unit may preempt, once it has waited."""
    job, tied = unit[0].job, unit[0].spec.required_node and not unit[0].gang
    personal = job.quotas if tied else job.quotas[len(job.queue.path_to_root) :]
    lacks_slot = not job.counts_as_running and any(quota.has_no_slot() for quota in job.quotas)
    if over_quota(personal, total(unit), placed) or lacks_slot:
        return []
    if tied:
        return ["required-node"]
    if not all(task.spec.may_preempt for task in unit):
        return []
    by_priority = job.queue.policy.properties.priority_preemption or all(task.spec.critical for task in unit)
    return ["guarantee"] * bool(claim_of(unit, placed)[0]) + ["priority"] * by_priority


def may_reach(cause, unit, victim, placed):
    """Whether the victim is eligible by class, queue, fences and priority."""
    leaf, priority = victim[0].job.queue, priority_of(unit)
    if any(task.spec.required_node or (task.gang and task.gang is unit[0].elastic_gang) for task in victim):
        return False
    if cause == "required-node":
        return priority_of(victim) <= priority
    if cause == "priority" and all(task.spec.critical for task in unit):
        return priority_of(victim) < priority
    if cause == "guarantee":
        if claim_of(unit, placed)[0] in leaf.path_to_root or over_quota(apart(unit, victim), total(unit), placed):
            return False
    elif not any(
        q.policy.properties.priority_preemption and q in leaf.path_to_root for q in unit[0].job.queue.path_to_root
    ):
        return False
    for queue in apart(unit, victim):
        properties = queue.policy.properties
        if properties.preemption_fence:
            return False
        priority = properties.priority_offset + (0 if properties.priority_fence else priority)
    priority -= cause == "priority"
    for queue in reversed(apart(victim, unit)):
        properties = queue.policy.properties
        if properties.priority_fence and properties.priority_offset > priority:
            return False
        priority = inf if properties.priority_fence else priority - properties.priority_offset
    return is_exposed(leaf) and priority_of(victim) <= priority


def claim_covers(unit, short_by_node, placed):
    """A quota's shortage is listed for every node."""
    queue, fitting = claim_of(unit, placed)
    short, need = set().union(*short_by_node.values()), total(unit)
    devices = devices_in(queue.policy.guaranteed.keys() & need)
    return bool(short & fitting) or all(types <= device_share(need, devices, n) for n, types in short_by_node.items())


def keeps_guarantees(unit, victims, short, placed, capacity=None):
    """Whether the victims can go one by one. With the cluster's `capacity`, one may straddle a guarantee."""

    def may_go(victim, left):
        held = total(victim)
        for queue in apart(victim, unit):
            guaranteed, used = queue.policy.guaranteed, usage(queue, left)
            named = guaranteed.keys() & held
            above = {name for name in named if used[name] > guaranteed[name]}
            below = {name for name in named & short if used[name] - held[name] < guaranteed[name]}
            shared = apart(victim, unit)[-1].parent
            if (named and not above) or not all(
                capacity and n in above and can_afford(shared, n, capacity) for n in below
            ):
                return False
            if (devices := devices_in(named)) and not devices & above:
                first = min(victim, key=lambda task: (task.gang is None, task.number))
                if held.keys() & short <= device_share(held, devices, first.node):
                    return False
        return True

    def in_some_order(rest, left):
        return not rest or any(
            may_go(victim, left)
            and in_some_order([other for other in rest if other is not victim], [t for t in left if t not in victim])
            for victim in rest
        )

    return in_some_order(victims, placed)


def can_afford(queue, name, capacity):
    def below(parent):
        return sum(child.policy.guaranteed.get(name) or below(child) for child in parent.children.values())

    return below(queue) <= min([capacity.get(name, 0), *(each.max.get(name, inf) for each in queue.path_to_root)])

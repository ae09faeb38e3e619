"""A world that judges every preemption from the raw records, by the rules as they are written."""

from collections import defaultdict
from itertools import combinations, product
from math import inf

from moorage.engine.state.jobs import TERMINATING, WAITING
from moorage.model.decisions import Nominate, Preempt
from tests.engine.support.harness import World
from tests.engine.support.preemption_rules import (
    apart,
    causes_of,
    claim_of,
    is_exposed,
    keeps_guarantees,
    may_reach,
    over_quota,
    room,
    usage,
    whole_gangs,
)
from tests.engine.support.reference_rules import fits, total

MOST_VICTIMS_TRIED = 3


class PreemptionOracle(World):
    def __init__(self, *events, **options):
        self.plans_checked = defaultdict(int)
        super().__init__(*events, **options)

    @property
    def tasks(self):
        return [task for job in self.engine.partitions["default"].jobs.values() for task in job.tasks.values()]

    def observe(self, decisions, chosen):
        super().observe(decisions, chosen)
        plans = defaultdict(list)
        for decision in decisions:
            if isinstance(decision, Preempt) and decision.cause != "broken-gang":
                plans[decision.cause, decision.for_job, decision.queue, decision.short].append(self._task(decision))
        for (cause, for_job, path, short), evicted in plans.items():
            self.plans_checked[cause] += 1
            staying = [task for task in self.tasks if task.node and task.state is not TERMINATING]
            victims = whole_gangs(evicted)
            assert not any(task.spec.required_node for task in evicted), "a tied task is evicted"
            assert all(total(victim).keys() & short for victim in victims), "a victim holds nothing that is short"
            gangs = {task.gang for task in evicted} - {None}
            assert not any((task.gang or task.elastic_gang) in gangs for task in staying), "a gang is split"
            if cause == "quota":
                queue = self.engine.partitions["default"].tree.by_path[path]
                judge_quota_eviction(queue, victims, short, staying, alone=len(plans) == 1)
            else:
                last_plan = decisions[max(i for i, d in enumerate(decisions) if isinstance(d, Preempt)) :]
                unit = [self._task(d) for d in last_plan if isinstance(d, Nominate) and d.node and d.job == for_job]
                judge_plan(unit, victims, staying)
                judge_rights(unit, victims, short, staying, cause, self.engine.partitions["default"].capacity)

    def _task(self, decision):
        return self.engine.job(decision.job).tasks[decision.task]

    def demand_liveness(self):
        """At rest, brute force finds no plan that a waiting unit is entitled to, and no queue left over its maximum."""
        partition = self.engine.partitions["default"]
        running = [task for task in self.tasks if task.node]
        candidates = [v for v in whole_gangs(running) if not any(task.spec.required_node for task in v)]
        units = {
            task.gang or task: None for task in self.tasks if task.state is WAITING and (task.gang or task).job_entries
        }
        for unit in units:
            tasks = list(unit.members) if hasattr(unit, "members") else [unit]
            plan = entitled_plan(tasks, candidates, running, partition.node_set.by_name())
            assert plan is None, f"{tasks} could evict {plan}"
        for queue in partition.tree.by_path.values():
            over = {name for name, amount in usage(queue, running).items() if amount > queue.max.get(name, inf)}
            for victim in candidates if over and queue.policy.properties.quota_preemption_delay else ():
                leaf = victim[0].job.queue
                if queue in leaf.path_to_root and total(victim).keys() & over and is_exposed(leaf):
                    path = leaf.path_to_root[: leaf.path_to_root.index(queue) + 1]
                    left = [task for task in running if task not in victim]
                    assert not stays_guaranteed(path, total(victim), left), f"{queue.path} could shed {victim}"


def stays_guaranteed(queues, types, left):
    return all(usage(q, left)[name] >= q.policy.guaranteed.get(name, 0) for q in queues for name in types)


def node_holds(node, tasks, others):
    if not fits(total(tasks), room(node, others)):
        return False
    busy = node.foreign_device_usage + sum(task.grant.load for task in others if task.node is node and task.grant)
    for task in tasks if node.machine else ():
        if not (grant := node.machine.choose(busy, task.shape.request)):
            return False
        busy += grant.load
    return True


def judge_plan(unit, victims, staying):
    assert unit and not (unit[0].gang and unit[0].gang.waiting()), "room is made for less than the whole unit"
    others = [task for task in staying if task not in unit]
    by_node = {task.node: [other for other in unit if other.node is task.node] for task in unit}
    quotas, need = unit[0].job.quotas, total(unit)
    for node, tasks in by_node.items():
        assert fits(total(tasks), room(node, others)), "the victims are not enough"
        busy = node.foreign_device_usage + sum(task.grant.load for task in staying if task.node is node and task.grant)
        assert not any(task.grant and node.machine.overbooked(busy, task.grant) for task in tasks)
    assert not over_quota(quotas, need, others), "the quota is still short"
    for victim in victims:
        spared = others + victim
        is_needed = over_quota(quotas, need, spared) or not all(node_holds(*s, spared) for s in by_node.items())
        assert is_needed, f"{victim} need not go"


def judge_rights(unit, victims, short, staying, cause, capacity):
    before = [task for task in staying if task not in unit] + [task for victim in victims for task in victim]
    assert cause in causes_of(unit, before), "the preemptor has no such right"
    for victim in victims:
        assert may_reach(cause, unit, victim, before), f"{victim} is out of reach"
    straddling = capacity if cause == "guarantee" else None
    assert cause == "required-node" or keeps_guarantees(unit, victims, set(short), before, straddling)


def judge_quota_eviction(queue, victims, short, staying, alone):
    for victim in victims:
        leaf = victim[0].job.queue
        assert queue in leaf.path_to_root and is_exposed(leaf)
        if alone:
            types = total(victim).keys() & short
            assert stays_guaranteed(leaf.path_to_root[: leaf.path_to_root.index(queue) + 1], types, staying)
            assert any(usage(queue, staying + victim)[name] > queue.max[name] for name in types), f"{victim} may stay"


def entitled_plan(unit, candidates, running, nodes):
    """It asks more than the rules do, so whatever it finds is surely allowed: no guarantee suffers in any type."""
    job, need = unit[0].job, total(unit)
    for cause in causes_of(unit, running):
        if cause == "guarantee" and not need.keys() <= claim_of(unit, running)[1]:
            continue
        eligible = [victim for victim in candidates if may_reach(cause, unit, victim, running)]
        for size in range(cause == "priority", MOST_VICTIMS_TRIED + 1):
            for victims in combinations(eligible, size):
                left = [task for task in running if not any(task in victim for victim in victims)]
                is_fair = cause == "required-node" or all(
                    stays_guaranteed(apart(v, unit), total(v), left) for v in victims
                )
                if is_fair and not over_quota(job.quotas, need, left) and can_be_placed(unit, nodes, left):
                    # By priority alone, a unit that fits beside everybody waits for the reservation that holds it back.
                    return (
                        None
                        if cause == "priority"
                        and can_be_placed(unit, nodes, running)
                        and not over_quota(job.quotas, need, running)
                        else victims
                    )
    return None


def can_be_placed(unit, nodes, others):
    same = unit[0].gang and unit[0].gang.rules.same
    options = [[n for n in nodes if n.penalty(t.shape) is not None and node_holds(n, [t], others)] for t in unit]
    return any(
        all(node_holds(node, [t for t, on in zip(unit, choice, strict=True) if on is node], others) for node in choice)
        for choice in product(*options)
        if not same or len({node.labels[same] for node in choice}) == 1
    )

"""Holds starts, preemption and `why` to a brute-force search, on small random clusters.

    python -m tests.engine.oracle --cases 100000

Each case fills a cluster, with gangs, constraints, devices and quotas, and then submits one more task or gang:

- it starts at once exactly when some placement of it exists;
- it preempts exactly when some allowed set of victims would make room;
- its victims are such a set, and no proper subset of them would make room;
- `why` has said beforehand which of these it would be.
"""

import argparse
import sys
from collections import Counter
from functools import cache
from itertools import combinations
from random import Random

from moorage.engine.state.jobs import WAITING
from moorage.model import reasons
from moorage.model.constraints import UNCONSTRAINED, Constraints, HostPort, Identity, Peers, Requirement, Spread
from moorage.model.decisions import Nominate, Preempt
from tests.engine.support import builders, constraints_reference
from tests.engine.support import preemption_rules as rules
from tests.engine.support.harness import World
from tests.engine.support.reference_rules import fits, minus, total

LEAVES = ("a", "b", "p.x", "p.y")
MOST_RUNNING = 7


class Case(Random):
    def some(self, **options):
        """Each option is `(one in so many, its possible values)`."""
        return {key: self.choice(values) for key, (times, values) in options.items() if self.random() * times < 1}

    def config(self, *owners):
        def leaf(name):
            own = (4, 8, 8, {"cpu": 8, "gpu": 4}, {"gpu": 4}, {"cpu": 2, "gpu": 3})
            other = (1, 2, 3, {"gpu": 1}, {"cpu": 2, "gpu": 1})
            fields = self.some(guaranteed=(1.1, own) if name in owners else (2, other), max=(12, (8,)))
            return builders.queue(**fields, **properties())

        def properties():
            return self.some(
                evict_lower=(7, ("enabled",)),
                preemption=(16, ("fence", "disabled")),
                priority=(20, ("fence",)),
                offset=(10, (-1, 1)),
            )

        a, b, x, y = map(leaf, LEAVES)
        below = sum(each.get("resources", {}).get("guaranteed", {}).get("vcore", 0) for each in (x, y))
        parent = self.some(max=(2, (max(below, 8),))) or self.some(guaranteed=(4, (below + 1,)))
        p = builders.queue(**parent, **properties(), x=x, y=y)
        return builders.config(nodes=self.choice(("fair", "binpacking")), a=a, b=b, p=p, **properties())

    def node(self, name):
        fields = {"cpu": self.choice((2, 4, 4, 6)), "labels": {"host": name, "rack": self.choice("rs")}}
        if self.random() < 0.3:
            policy = self.choice(("none", "restricted", "single-numa-node"))
            return builders.machine(name, self.choice((2, 4)), topology_policy=policy, **fields)
        return builders.node(name, gpu=self.choice((0, 2, 4)), **fields)

    def constraints(self):
        def peers():
            app = Requirement("app", values=frozenset(self.choice("uv")))
            return Peers((app,), self.choice(("host", "host", "rack")))

        fields = self.some(anti_affinity=(2, [(peers(),)]), affinity=(7, [(peers(),)]), ports=(8, [(HostPort(80),)]))
        return Constraints(
            Identity(labels={"app": self.choice("uv")}), **fields, **self.some(spread=(5, [(Spread(peers()),)]))
        )

    def tasks(self, count, is_new):
        fields = {
            "cpu": self.choice((1, 1, 1, 2, 2, 2, 3, 4)),
            "priority": self.choice((0, 1, 1) if is_new else (-1, 0, 0, 0, 1)),
        }
        fields |= self.some(gpu=(2.5, (1, 1, 2, 0.5)), aligned=(10, (True,)), selector=(12, ({"rack": ["r"]},)))
        fields |= self.some(originator=(10, (True,)), preemptible=(10, (False,)))
        fields |= self.some(critical=(12, (True,))) if is_new else {}
        return builders.tasks(count, **fields, **self.some(constraints=(3, (self.constraints(),))))

    def job(self, name, queue, is_gang, at=0):
        if not is_gang:
            return builders.job(name, self.tasks(1, at > 0), queue=queue, at=at)
        counts = self.choice(((2,), (2,), (3,), (1, 1), (2, 1), (1, 1, 1)))
        fields = self.some(same=(5, ("rack",)), prefer_same=(6, ("rack", ("host", "rack"))))
        fields |= {} if at else self.some(min=(4, (1, 2)))
        return builders.gang(name, *(self.tasks(count, at > 0) for count in counts), queue=queue, at=at, **fields)

    def world(self):
        """A cluster on which nothing waits but the job `new`, which has just arrived."""
        asking, names = self.choice(LEAVES), [f"n{number}" for number in range(self.choice((1, 2, 2, 3, 3, 3, 4)))]
        world = World(self.config(asking), *map(self.node, names), checked=False, shutdown=1000)
        others = [asking, *self.choices([leaf for leaf in LEAVES if leaf != asking], k=2) * 3]
        for number in range(self.choice((0, 2, 5, 8, 8, 8))):
            if len(world.runs) < MOST_RUNNING:
                world.apply(self.job(f"old{number}", self.choice(others), self.random() < 0.3))
                if (job := world.engine.job(f"old{number}")) and any(not task.node for task in job.tasks.values()):
                    world.apply(builders.cancel(job.id))
        new = self.job("new", asking, self.random() < 0.6, at=1)
        if not new.gang and self.random() < 0.1:
            new = builders.job("new", queue=asking, at=1, cpu=self.choice((1, 2, 4)), required_node=self.choice(names))
        world.until(1).deliver(new)
        return world


class Search:
    """Every placement of a unit and every set of victims, by brute force."""

    def __init__(self, partition, unit):
        self.unit, self.nodes, self.capacity = unit, partition.node_set.by_name(), partition.capacity
        self.placed = [task for node in self.nodes for task in node.tasks]
        self.usages = {node: node.device_usage for node in self.nodes}
        self.quota_short = rules.over_quota(unit[0].job.quotas, total(unit), self.placed)
        self.placements = cache(self._placements)

    def _placements(self, gone):
        """Each is a tuple of tasks with their nodes, in an order in which they are admitted one by one."""
        left = [task for task in self.placed if task not in gone]
        if rules.over_quota(self.unit[0].job.quotas, total(self.unit), left):
            return []
        same, found, seen = self.unit[0].gang and self.unit[0].gang.rules.same, [], set()

        def extend(chosen, rest, rooms, usages, neighbours):
            if not rest:
                found.append(chosen)
            for task in {task.shape: task for task in rest}.values():
                own = task.spec.constraints or UNCONSTRAINED
                for node in self.nodes:
                    if not fits(task.spec.resources, rooms[node]) or node.penalty(task.shape) is None:
                        continue
                    if same and chosen and node.labels[same] != chosen[0][1].labels[same]:
                        continue
                    grant = node.machine and node.machine.choose(usages[node], task.shape.request)
                    if (node.machine and not grant) or not constraints_reference.admits(
                        own, node, self.nodes, neighbours
                    ):
                        continue
                    after = usages | {node: usages[node] + (grant.load if grant else 0)}
                    if (state := (frozenset((*chosen, (task, node))), *after.values())) not in seen:
                        seen.add(state)
                        less = rooms | {node: minus(rooms[node], task.spec.resources)}
                        others = [other for other in rest if other is not task]
                        extend((*chosen, (task, node)), others, less, after, [*neighbours, (own, node)])

        rooms = {node: rules.room(node, left) for node in self.nodes}
        usages = {node: sum(t.grant.load for t in left if t.node is node and t.grant) for node in self.nodes}
        extend((), self.unit, rooms, usages, [(t.spec.constraints, t.node) for t in left if t.spec.constraints])
        return found

    def minimal_sets(self, tasks):
        """The sets of these tasks, with gangs whole, that make room while no proper subset does."""
        parts = {task.gang or task: [] for task in tasks}
        for task in tasks:
            parts[task.gang or task].append(task)
        found = []
        for size in range(len(parts) + 1):
            for chosen in combinations(parts, size):
                gone = frozenset(task for part in chosen for task in parts[part])
                is_whole = all(task in gone for task in self.placed if task.elastic_gang in chosen)
                if is_whole and not any(other <= gone for other in found) and self.placements(gone):
                    found.append(gone)
        return found

    def reachable(self, cause):
        lone = [[task] for task in self.placed if not task.gang]
        gangs = [victim for victim in rules.whole_gangs(self.placed) if any(task.gang for task in victim)]
        victims = [victim for victim in lone + gangs if rules.may_reach(cause, self.unit, victim, self.placed)]
        return list({task: None for victim in victims for task in victim})

    def short_by_node(self, placement):
        short = {}
        for node in {node: None for _, node in placement}:
            here, free = [task for task, on in placement if on is node], rules.room(node, self.placed)
            short[node] = self.quota_short | {name for name, amount in total(here).items() if amount > free[name]}
            usage = self.usages[node]
            for task in here if node.machine else ():
                if grant := node.machine.choose(usage, task.shape.request):
                    usage += grant.load
                else:
                    short[node] |= node.machine.short_types(usage, task.shape.request)
        return short

    def allows(self, cause, gone, placement, guarantees="straddle"):
        by_node, victims = self.short_by_node(placement), rules.whole_gangs(sorted(gone, key=self.placed.index))
        serve = (
            total(victim).keys() & self.quota_short or any(t.node in by_node for t in victim) for victim in victims
        )
        if not (self.unit[0].gang or all(serve)):
            return False
        if cause == "guarantee" and not rules.claim_covers(self.unit, by_node, self.placed):
            return False
        if cause == "required-node" or guarantees == "ignore":
            return True
        capacity = self.capacity if cause == "guarantee" and guarantees == "straddle" else None
        return rules.keeps_guarantees(self.unit, victims, set().union(*by_node.values()), self.placed, capacity)

    def can_preempt(self, cause, guarantees="straddle"):
        """True or False. None if it depends on where a gang's members go, since that decides which types are short."""
        verdicts = [
            {self.allows(cause, gone, placement, guarantees) for placement in self.placements(gone)}
            for gone in self.minimal_sets(self.reachable(cause))
        ]
        if any(True in each for each in verdicts):
            return True if {True} in verdicts or not self.unit[0].gang else None
        return False


def judge(seed):
    """Returns what kind of case it was."""
    world = Case(seed).world()
    partition, job = world.engine.partitions["default"], world.engine.job("new")
    if job is None:
        return ["rejected"]
    unit = list(job.tasks.values())
    search = Search(partition, unit)
    fits_now = bool(search.placements(frozenset()))
    causes = rules.causes_of(unit, search.placed)
    possible = {} if fits_now else {cause: search.can_preempt(cause) for cause in causes}
    unguarded = [] if fits_now or any(possible.values()) else [search.can_preempt(cause, "ignore") for cause in causes]
    strict = possible.get("guarantee") and search.can_preempt("guarantee", "strict")
    told = world.wait("new")
    world.settle()
    if fits_now:
        assert world.running()["new"] == len(unit) and not world.victims(), "it fits, but has not started"
        assert isinstance(told.cause, reasons.AwaitingTurn), told
        nodes = {task: task.node for task in unit}
        assert any(_by_shape(dict(each)) == _by_shape(nodes) for each in search.placements(frozenset())), nodes
        return ["started"]
    assert "new" not in world.running(), "it has started, but does not fit"

    why = told.no_preemption.why if told.no_preemption else "never" if getattr(told.cause, "never", 0) else "delay"
    evictions = [each for each in world.until(32).decided(Preempt) if each.for_job == "new"]
    depends = ["depends on the placement"] * (None in possible.values())
    assert (why == "delay") == bool(evictions), told
    if not evictions:
        assert not any(possible.values()), f"it could preempt, but says {why}"
        assert all(task.state is WAITING for task in unit)
        assert depends or None in unguarded or (why == "protected") == any(unguarded), told
        return [f"waited: {why}", *depends]
    cause, gone = evictions[0].cause, frozenset(world.engine.job(e.job).tasks[e.task] for e in evictions)
    assert cause in causes and not any(possible[earlier] for earlier in causes[: causes.index(cause)]), possible
    assert gone <= set(search.reachable(cause)), "a victim is out of its reach"
    assert gone in search.minimal_sets([task for task in search.placed if task in gone]), "too few or too many victims"
    nominated = {job.tasks[each.task]: partition.node_set.nodes[each.node] for each in world.decided(Nominate)}
    taken = [each for each in search.placements(gone) if _by_shape(dict(each)) == _by_shape(nominated)]
    guarantees = "strict" if strict else "straddle"
    assert any(search.allows(cause, gone, each, guarantees) for each in taken), "the victims are not allowed"
    return [f"preempted: {cause}", *depends, *["straddled"] * (cause == "guarantee" and strict is False)]


def _by_shape(nodes):
    return Counter((task.shape, node) for task, node in nodes.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="that of the first case")
    parser.add_argument("--cases", type=int, default=100_000)
    options = parser.parse_args()
    seen = Counter()
    for seed in range(options.seed, options.seed + options.cases):
        try:
            seen.update(judge(seed))
        except AssertionError as failure:
            seen["failed"] += 1
            print(f"seed {seed}: {failure}", flush=True)
    print(*(f"{count:7,} {kind}" for kind, count in sorted(seen.items())), sep="\n")
    sys.exit(seen["failed"] > 0)


if __name__ == "__main__":
    main()

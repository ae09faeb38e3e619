"""Seeded random clusters and event sequences. Everything is small, so that things collide."""

from collections import Counter
from random import Random

from msgspec.structs import replace

from moorage.model.constraints import Constraints, HostPort, Identity, Peers, Requirement, Spread
from moorage.model.events import Configure, Observe, RemoveForeign
from moorage.model.topology import Claim, ClaimRequest, Device
from tests.engine.support import builders

LEAVES = ("a", "b", "p.x", "p.y", "made.one", "made.two")
USERS = ("user1", "user2", "user3")
ORDERS = ("fifo", "fifo", "fair", "user-fair", "responsive")

PLAIN = frozenset()
"""What the reference scheduler knows."""
EVERYTHING = frozenset({"preemption", "devices", "claims", "constraints", "holds"})

_WEB = Identity(labels={"app": "web"})
_WEB_BY = {key: Peers((Requirement("app", values=frozenset({"web"})),), key) for key in ("host", "rack")}
CONSTRAINTS = (
    Constraints(_WEB),
    Constraints(_WEB, anti_affinity=(_WEB_BY["host"],)),
    Constraints(_WEB, spread=(Spread(_WEB_BY["rack"]),)),
    Constraints(_WEB, affinity=(_WEB_BY["rack"],)),
    Constraints(ports=(HostPort(80),)),
)

NIC = "example.com/nic"
NICS = tuple(
    Device(f"nic{n}", NIC, (n % 2,), claimable=True, traits=(t,)) for n, t in enumerate(("fast", "slow", "slow"))
)
_FAST, _SLOW, _TWO = (Claim((ClaimRequest(NIC, *pick),)) for pick in ((1, "fast"), (1, "slow"), (2,)))
CLAIMS = (_FAST,), (_FAST, _TWO), (_TWO, _SLOW)


class EventGenerator(Random):
    """For one partition. The ids of its nodes, jobs and foreign users begin with `prefix`."""

    def __init__(self, seed, features=PLAIN, prefix=""):
        super().__init__(seed)
        self.features, self.prefix = features, prefix
        self.node_ids = [f"{prefix}n{number}" for number in range(self.choice((1, 2, 3, 4, 4, 12)))]
        self.leaves = self.sample(LEAVES, self.choice((1, 2, 3, 6)))
        self.timed = self.choice((0, 0.5, 1))
        self.jobs = 0

    def one_in(self, times):
        return self.random() * times < 1

    def some(self, **options):
        """Each option is `(one in so many, its possible values)`."""
        return {key: self.choice(values) for key, (times, values) in options.items() if self.one_in(times)}

    def script(self, length):
        events, now = [self.config(), *map(self.node, self.node_ids)], 0
        for _ in range(length):
            now += self.pause()
            events.append(self.event(now))
            if self.one_in(15):
                events.append(self.choice(events[-6:]))
        return events

    def pause(self):
        return 150_000 if self.one_in(60) else self.choice((0, 0, 0, 0, 1, 7, 20, 45, 70, 300, 2500))

    def event(self, at):
        job = f"{self.prefix}j{max(0, self.jobs - self.randrange(12))}"
        task, node, kind = f"{job}-{self.randrange(3)}", self.choice(self.node_ids), self.randrange(32)
        if kind < 16:
            self.jobs += 1
            return self.job(job if kind == 0 else f"{self.prefix}j{self.jobs}", at)
        return self.choice(
            (
                lambda: builders.finish(job, self.choice((None, 1)), at),
                lambda: builders.finish(job, self.choice((None, 1)), at),
                lambda: builders.cancel(job, at),
                lambda: builders.end(task, at, vacate="holds" in self.features and self.one_in(2)),
                lambda: builders.requeue(task, at),
                lambda: builders.remove(node, at),
                lambda: self.node(node, at),
                lambda: self.node(node, at),
                lambda: builders.node(node, at, schedulable=self.one_in(2)),
                lambda: builders.foreign(f"{self.prefix}f{self.randrange(3)}", node, at, **self.request()),
                lambda: RemoveForeign(at=at, id=f"{self.prefix}f{self.randrange(3)}"),
                lambda: Configure(at=at, yaml="partitions: [") if self.one_in(5) else self.config(at),
            )
        )()

    def config(self, at=0):
        return builders.config(self.partition(), at=at)

    def partition(self):
        preempt = "preemption" in self.features
        x, y = self.leaf(), self.leaf()
        below = sum(leaf.get("resources", {}).get("guaranteed", {}).get("vcore", 0) for leaf in (x, y))
        parent = self.some(guaranteed=(2, (below, below + 2)), max=(3, (max(below, 8), max(below, 12))))
        if "max" in parent and "guaranteed" in parent:
            parent["max"] = max(parent.values())
        queues = {
            "a": self.leaf(),
            "b": self.leaf(),
            "p": builders.queue(**parent, **self.properties(), x=x, y=y),
            "made": builders.queue(parent=True, template=self.leaf(limits=False), **self.properties()),
        }
        if self.one_in(4):
            del queues[self.choice(sorted(queues))]
        orders = ("fair", "binpacking", "least-fragmentation")[: 2 + ("devices" in self.features)]
        options = self.some(weights=(4, ({"cpu": 1, "gpu": 3}, {"mem": 1})), by_priority=(5, ("disabled",)))
        return builders.partition(nodes=self.choice(orders), preempt=preempt, create=True, **options, **queues)

    def leaf(self, limits=True):
        guarantees = (2, 4, 4, {"cpu": 4, "gpu": 2}, {"gpu": 2}, {"cpu": 2, "mem": 4})
        fields = self.some(guaranteed=(1.6, guarantees), max=(3, (4, 6, 8, {"cpu": 8, "gpu": 2})), jobs=(6, (2, 3)))
        if limits and self.one_in(4):
            bounds = {"max": 4} if self.one_in(2) else {"jobs": self.choice((1, 2))}
            who = self.choice(([{"user": "*"}], [{"user": "user1"}], [{"group": "dev"}, {"group": "*"}]))
            fields["limits"] = [builders.limit(**each, **bounds) for each in who]
        return builders.queue(order=self.choice(ORDERS), **fields, **self.properties())

    def properties(self):
        fields = self.some(by_priority=(6, ("disabled",)), priority=(8, ("fence",)), offset=(5, (-1, 1, 2**31 - 1)))
        if "preemption" in self.features:
            fields |= self.some(evict_lower=(6, ("enabled",)))
            fields |= self.some(preemption=(6, ("fence", "disabled")), delay=(3, ("1s", "90s")), grace=(2, ("20s",)))
        return fields

    def node(self, id, at=0):
        fields = {"at": at, "schedulable": True, "labels": {"host": id, "rack": self.choice("rs")}}
        fields |= {"cpu": self.choice((4, 4, 8)), "mem": self.choice((8, 16))}
        # Whether a node lists its devices goes by its name, so that it never has both those and a plain count.
        if "devices" in self.features and int(id[-1]) % 2 == 0:
            policy = self.choice(("none", "none", "best-effort", "restricted", "single-numa-node"))
            machine = builders.machine(id, self.choice((2, 4)), topology_policy=policy, **fields)
            return replace(machine, devices=machine.devices + NICS) if "claims" in self.features else machine
        return builders.node(id, gpu=self.choice((0, 2, 4)), **fields)

    def observation(self, node, at):
        """A kubelet's report. It has seen most users of the node, and put some of their devices elsewhere."""
        users = {task.name: task.grant for task in node.tasks} | {id: use.grant for id, use in node.foreign.items()}
        started = tuple(name for name in users if not self.one_in(5))
        given = {id for name in started if users[name] for id in users[name].devices}
        used = {zone.id: Counter(cpu=self.choice((0, 0, 0, 1))) for zone in node.numa}
        for device in node.devices:
            if (device.id in given) != self.one_in(10):
                used[self.choice(node.numa).id if self.one_in(3) else device.numa[0]][device.resource] += 1
        return Observe(node.id, {zone: builders.resources(**counts) for zone, counts in used.items()}, started, at=at)

    def request(self):
        gpus = (1, 1, 2, 0.5, 0.25) if "devices" in self.features else (1, 1, 2)
        return {"cpu": self.choice((1, 1, 1, 2, 2, 3, 4, 6))} | self.some(mem=(3, (1, 4, 8)), gpu=(4, gpus))

    def traits(self):
        fields = self.request() | self.some(priority=(4, (-1, 1, 2)), selector=(8, ({"rack": ["r"]},)))
        if self.random() < self.timed:
            fields["time_limit"] = self.choice((30, 100, 400, 3000, 20_000))
        fields |= self.some(duration=(2, (10, 90, 500, 5000)))
        fields |= self.some(service=(12, (True,)))
        if "preemption" in self.features:
            fields |= self.some(originator=(8, (True,)), preemptible=(8, (False,)), may_preempt=(12, (False,)))
        if "devices" in self.features:
            fields |= self.some(aligned=(10, (True,)), numa=(12, ((1,),)))
        if "claims" in self.features:
            fields |= self.some(claims=(10, CLAIMS))
        if "constraints" in self.features:
            fields |= self.some(constraints=(6, CONSTRAINTS))
        return fields

    def job(self, id, at=0):
        fields = {"at": at, "queue": self.choice(self.leaves), "user": self.choice(USERS)}
        fields |= self.some(groups=(2, (("dev",), ("ops",))), patience=(10, (0, 50, 1000)))
        if self.one_in(4):
            return self.gang(id, fields)
        groups = [self.traits() for _ in range(self.choice((1, 1, 2)))]
        groups[0] |= self.some(node=(10, self.node_ids))
        if "preemption" in self.features:
            groups[-1] |= self.some(required_node=(12, self.node_ids))
        return builders.job(id, *(builders.tasks(self.choice((1, 1, 2, 4)), **group) for group in groups), **fields)

    def gang(self, id, fields):
        fields |= self.some(min=(5, (1, 2)), timeout=(2, (40, 200)))
        fields |= self.some(same=(5, ("rack",))) or self.some(prefer_same=(6, ("rack",)))
        traits = self.traits()
        groups = [builders.tasks(self.choice((2, 2, 3)), **traits)]
        if "holds" in self.features:
            fields |= self.some(style=(4, ("hard", "soft")))
            if self.one_in(2):
                held = builders.tasks(groups[0].count, hold=True, role="worker", **traits)
                groups = [held, builders.tasks(self.randrange(3), role="worker", **traits)]
        if self.one_in(3):
            groups.append(builders.tasks(**self.traits()))
        return builders.gang(id, *groups, **fields)


def over_seeds(holds, count):
    """Check a property for each seed, and add up what it says that it has seen."""
    seen = Counter()
    for seed in range(count):
        try:
            seen.update(holds(seed))
        except Exception as failure:
            failure.add_note(f"in {holds.__name__}({seed})")
            raise
    return seen

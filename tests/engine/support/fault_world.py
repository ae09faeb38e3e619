"""A world with every feature on at once that misbehaves, then heals and demands that all feasible work runs."""

from collections import deque
from heapq import heappop, heappush

from msgspec.structs import replace

from moorage.engine.engine import Engine
from moorage.engine.state.jobs import PLACEHOLDER
from moorage.model.events import End, Requeue, SetForeign, SetNode, Submit, Update
from tests.engine.support import audit, builders, explanation_oracle
from tests.engine.support.generators import EVERYTHING, Chance
from tests.engine.support.harness import World

BURSTS = (1, 1, 1, 3, 6, 12)
"""How many events a driver hears between two chances to schedule."""
CROWDS = (3, 3, 4, 4, 6, 6, 6, 8, 12, 25)
"""How many jobs may have tasks before the oldest are cancelled."""
STEPS_PER_QUESTIONING = 5


class Region(Chance):
    """The chance of one among several partitions, which share one configuration."""

    def __init__(self, seed, name, policies):
        super().__init__(f"{seed} {name}", EVERYTHING, prefix=f"{name}.")
        self.name, self._policies = name, policies
        policies[name] = self.partition()

    def partition(self):
        return super().partition() | {"name": self.name}

    def config(self, at=0):
        self._policies[self.name] = self.partition()
        kept = [policy for name, policy in self._policies.items() if name == "default" or not self.one_in(10)]
        return builders.config(*kept, at=at)

    def address(self, event):
        return replace(event, partition=self.name) if isinstance(event, SetNode | Submit) else event

    def nodes(self):
        return [self.address(self.node(id)) for id in self.node_ids]


class Storm(World):
    """No check draws on its chance, so a seed plays the same whatever `check_every` is."""

    def __init__(self, seed, check_every=1, is_steady=False):
        self.chance = Chance(seed)
        policies, names = {}, ("default", "other")[: 1 + self.chance.one_in(3)]
        self.regions = [Region(seed, name, policies) for name in names]
        self._most_jobs = self.chance.choice(CROWDS) / len(names)
        self.check_every = check_every
        self.is_steady = is_steady
        self.events = 0
        self.is_healed = False
        self._checks = self._steps = 0
        self._recent = deque(maxlen=50)
        self._delayed = []
        super().__init__(builders.config(*policies.values()), *(region.nodes() for region in self.regions))

    def rage(self, steps):
        chance = self.chance
        for _ in range(steps):
            step = self._steps = self._steps + 1
            self.budget = chance.choice((None, None, 1, 5))
            is_lull = chance.one_in(3) and not self.is_steady
            pause = chance.pause() if is_lull else chance.choice((0, 1, 5, 20, 120))
            (self.stall if chance.one_in(2) else self.go_to)(self.now + pause)
            for _ in range(chance.choice(BURSTS)):
                region, is_repeat = chance.choice(self.regions), self._recent and chance.one_in(20)
                self.send(chance.choice(self._recent) if is_repeat else region.address(self.next_event(region)), step)
            while self._delayed and self._delayed[0][0] <= step:
                self.deliver(heappop(self._delayed)[2])
            if chance.one_in(200) and not self.is_steady:
                self.restart()
            if chance.one_in(4):
                self.observe(self.engine.schedule(self.now, 1), chosen=True)  # The next event cuts into this round.
            else:
                self.settle()
                if step % (STEPS_PER_QUESTIONING * self.check_every) == 0:
                    explanation_oracle.explanations(self)
            self.log.clear()

    def stall(self, time):
        """The scheduler gets no turn until then, so tasks end and timers run out behind its back."""
        self.now = time
        self._do_what_is_due()

    def send(self, event, step):
        if self.chance.one_in(20):
            heappush(self._delayed, (step + self.chance.randrange(1, 30), next(self._serial), event))
        else:
            self.deliver(event)
        if not isinstance(event, Submit | Update):
            self._recent.append(event)

    def next_event(self, region):
        kind, partition = region.randrange(1, 20), self.engine.partitions.get(region.name)
        busy = [job for job in partition.jobs.values() if job.tasks] if partition else []
        if len(busy) > self._most_jobs:
            return builders.cancel(region.choice(busy[:5]).id, self.now)
        if kind > 4 or not busy:
            return region.event(self.now)
        if kind == 4 and (machines := [node for node in partition.node_set.nodes.values() if node.machine]):
            return region.observation(region.choice(machines), self.now)
        job = region.choice(busy)
        task = region.choice(list(job.tasks.values()))
        if task.spec.hold:
            heir = replace(task.spec, hold=False, name=None, node=None, since=None, count=1)
            if region.one_in(3):
                heir = replace(heir, resources=builders.resources(**region.request()))
            return builders.job(job.id, replace(heir, **region.some(node=(6, region.node_ids))), at=self.now)
        if kind == 1:
            return End(at=self.now, job=job.id, task=task.name, vacate=region.one_in(2))
        where = self.runs[task.name].node if task.name in self.runs else None
        changes = {"node": where} | region.some(node=(6, region.node_ids), priority=(3, (0, 2)))
        spec = replace(task.spec, name=task.name, count=1, since=None, devices=(), cpus=(), leaving=False, **changes)
        return Update(at=self.now, job=job.id, task=replace(spec, resources=builders.resources(**region.request())))

    def deliver(self, event):
        if not self._is_astray(event):
            self.events += 1
            super().deliver(event)

    def _is_astray(self, event):
        """Foreign use names no partition, so outside the main one it must not come before its node."""
        if not (isinstance(event, SetForeign) and event.node.startswith("other.")):
            return False
        return not any(event.node in partition.node_set.nodes for partition in self.engine.partitions.values())

    def start(self, place):
        run = super().start(place)
        if not self.is_healed and self.chance.one_in(15):
            at = self.now + self.chance.choice((1, 10))
            self.later(run, Requeue(at=at, job=run.job, task=run.task, avoid_node=self.chance.one_in(2)))
        return run

    def stop(self, run):
        self.shutdown = self.chance.choice((0, 5, 30, 30, 200))
        super().stop(run)
        if self.chance.one_in(3):
            self.later(run, End(at=self.now + 2, job=run.job, task=run.task, vacate=self.chance.one_in(2)))

    def check(self):
        self._checks += 1
        (audit.tally if self._checks % self.check_every else audit.books)(self.engine, self.runs)

    def restart(self):
        """A new engine is told all the facts, in a random order, and then the old one's memory."""
        old, facts = self.engine, []
        for name, partition in old.partitions.items():
            fleet = partition.node_set
            facts += [[self.report_node(node, name)] for node in fleet.by_name()]
            facts += [[use.report] for node in fleet.nodes.values() for use in node.foreign.values()]
            facts += [list(self.report_job(job, name)) for job in partition.jobs.values()]
        self.chance.shuffle(facts)
        self.engine = Engine(old.policy)
        for event in [*(event for fact in facts for event in fact), old.memory()]:
            if not self._is_astray(event):
                self.events += 1
                self.engine.apply(replace(event, at=self.now))
        audit.books(self.engine, self.runs)

    def report_node(self, node, partition):
        described = {key: getattr(node, key) for key in ("labels", "schedulable", "numa", "devices", "topology_policy")}
        return SetNode(at=self.now, id=node.id, capacity=node.declared, partition=partition, **described)

    def report_job(self, job, partition):
        def report(task):
            where = {"node": None, "devices": (), "cpus": (), "leaving": False, "since": task.since}
            if run := self.runs.get(task.name):
                where |= {"node": run.node, "since": run.started, "leaving": run.leaving}
                where |= {"devices": task.grant.devices, "cpus": task.grant.cpus} if task.grant else {}
            return replace(task.spec, name=task.name, count=1, **where)

        # What runs comes first, so that the job is taken in whatever the configuration now says.
        by_gang = sorted(job.tasks.values(), key=lambda task: task.name not in self.runs)
        fields = {"id": job.id, "queue": job.queue.path, "user": job.user, "groups": job.groups, "partition": partition}
        gangs = {task.gang: [] for task in by_gang}
        for task in by_gang:
            gangs[task.gang].append(report(task))
        for gang, groups in gangs.items():
            yield Submit(at=self.now, tasks=groups, gang=replace(gang.rules, min=None) if gang else False, **fields)

    def heal(self):
        """Nodes come back, all tasks come to an end, and so whatever can run at all must get its turn."""
        self.is_healed, self.budget = True, None
        self.apply(*(region.nodes() for region in self.regions))
        for _ in range(1000):
            self.until(self.now + 1000)
            holds = any(
                task.state is PLACEHOLDER
                for _, job in explanation_oracle.jobs_of(self.engine)
                for task in job.tasks.values()
            )
            if not self.runs and not holds and self.engine.next_wakeup() is None:
                break
            self.apply(*(End(at=self.now, job=run.job, task=run.task) for run in self.runs.values()))
        else:
            raise AssertionError("the work never comes to an end")
        audit.books(self.engine, self.runs)
        explanation_oracle.explanations(self)
        explanation_oracle.only_hopeless_work_waits(self)
        self.apply(*(builders.cancel(job.id) for _, job in explanation_oracle.jobs_of(self.engine)))
        audit.emptiness(self)

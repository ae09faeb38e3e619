"""A world with every feature on at once that misbehaves, then heals and demands that all feasible work runs."""

from collections import deque
from heapq import heappop, heappush

from msgspec.structs import replace

from moorage.engine.engine import Engine
from moorage.engine.state.jobs import PLACEHOLDER
from moorage.model.events import End, Requeue, SetForeign, SetNode, Submit, Update
from tests.engine.support import audit, builders, explanation_oracle
from tests.engine.support.generators import EVERYTHING, EventGenerator
from tests.engine.support.harness import World

BURSTS = (1, 1, 1, 3, 6, 12)
"""How many events a driver gets between two calls to schedule."""
JOB_LIMITS = (3, 3, 4, 4, 6, 6, 6, 8, 12, 25)
"""How many jobs may have tasks before the oldest are cancelled."""
STEPS_PER_EXPLANATION_CHECK = 5


class PartitionGenerator(EventGenerator):
    """The events of one among several partitions, which share one configuration."""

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


class FaultWorld(World):
    """No check draws a random number, so a seed plays the same whatever `check_every` is."""

    def __init__(self, seed, check_every=1, is_steady=False):
        self.generator = EventGenerator(seed)
        policies, names = {}, ("default", "other")[: 1 + self.generator.one_in(3)]
        self.sources = [PartitionGenerator(seed, name, policies) for name in names]
        self._most_jobs = self.generator.choice(JOB_LIMITS) / len(names)
        self.check_every = check_every
        self.is_steady = is_steady
        self.events = 0
        self.is_healed = False
        self._checks = self._steps = 0
        self._recent = deque(maxlen=50)
        self._delayed = []
        super().__init__(builders.config(*policies.values()), *(source.nodes() for source in self.sources))

    def play(self, steps):
        generator = self.generator
        for _ in range(steps):
            step = self._steps = self._steps + 1
            self.budget = generator.choice((None, None, 1, 5))
            is_long_pause = generator.one_in(3) and not self.is_steady
            pause = generator.pause() if is_long_pause else generator.choice((0, 1, 5, 20, 120))
            (self.stall if generator.one_in(2) else self.go_to)(self.now + pause)
            for _ in range(generator.choice(BURSTS)):
                source, is_repeat = generator.choice(self.sources), self._recent and generator.one_in(20)
                self.send(
                    generator.choice(self._recent) if is_repeat else source.address(self.next_event(source)), step
                )
            while self._delayed and self._delayed[0][0] <= step:
                self.deliver(heappop(self._delayed)[2])
            if generator.one_in(200) and not self.is_steady:
                self.restart()
            if generator.one_in(4):
                self.observe(self.engine.schedule(self.now, 1), chosen=True)  # The next event cuts into this round.
            else:
                self.settle()
                if step % (STEPS_PER_EXPLANATION_CHECK * self.check_every) == 0:
                    explanation_oracle.explanations(self)
            self.log.clear()

    def stall(self, time):
        """The scheduler gets no turn until then, so tasks end and timers run out behind its back."""
        self.now = time
        self._do_what_is_due()

    def send(self, event, step):
        if self.generator.one_in(20):
            heappush(self._delayed, (step + self.generator.randrange(1, 30), next(self._serial), event))
        else:
            self.deliver(event)
        if not isinstance(event, Submit | Update):
            self._recent.append(event)

    def next_event(self, source):
        kind, partition = source.randrange(1, 20), self.engine.partitions.get(source.name)
        busy = [job for job in partition.jobs.values() if job.tasks] if partition else []
        if len(busy) > self._most_jobs:
            return builders.cancel(source.choice(busy[:5]).id, self.now)
        if kind > 4 or not busy:
            return source.event(self.now)
        if kind == 4 and (machines := [node for node in partition.node_set.nodes.values() if node.machine]):
            return source.observation(source.choice(machines), self.now)
        job = source.choice(busy)
        task = source.choice(list(job.tasks.values()))
        if task.spec.hold:
            replacement = replace(task.spec, hold=False, name=None, node=None, since=None, count=1)
            if source.one_in(3):
                replacement = replace(replacement, resources=builders.resources(**source.request()))
            return builders.job(job.id, replace(replacement, **source.some(node=(6, source.node_ids))), at=self.now)
        if kind == 1:
            return End(at=self.now, job=job.id, task=task.name, vacate=source.one_in(2))
        where = self.runs[task.name].node if task.name in self.runs else None
        changes = {"node": where} | source.some(node=(6, source.node_ids), priority=(3, (0, 2)))
        spec = replace(task.spec, name=task.name, count=1, since=None, devices=(), cpus=(), leaving=False, **changes)
        return Update(at=self.now, job=job.id, task=replace(spec, resources=builders.resources(**source.request())))

    def deliver(self, event):
        if not self._precedes_its_node(event):
            self.events += 1
            super().deliver(event)

    def _precedes_its_node(self, event):
        """Foreign use names no partition, so outside the main one it must not come before its node."""
        if not (isinstance(event, SetForeign) and event.node.startswith("other.")):
            return False
        return not any(event.node in partition.node_set.nodes for partition in self.engine.partitions.values())

    def start(self, place):
        run = super().start(place)
        if not self.is_healed and self.generator.one_in(15):
            at = self.now + self.generator.choice((1, 10))
            self.later(run, Requeue(at=at, job=run.job, task=run.task, avoid_node=self.generator.one_in(2)))
        return run

    def stop(self, run):
        self.shutdown = self.generator.choice((0, 5, 30, 30, 200))
        super().stop(run)
        if self.generator.one_in(3):
            self.later(run, End(at=self.now + 2, job=run.job, task=run.task, vacate=self.generator.one_in(2)))

    def check(self):
        self._checks += 1
        (audit.quick_recount if self._checks % self.check_every else audit.full_recount)(self.engine, self.runs)

    def restart(self):
        """A new engine gets a report of every node and job, in a random order, and then the old one's memory."""
        old, reports = self.engine, []
        for name, partition in old.partitions.items():
            node_set = partition.node_set
            reports += [[self.report_node(node, name)] for node in node_set.by_name()]
            reports += [[use.report] for node in node_set.nodes.values() for use in node.foreign.values()]
            reports += [list(self.report_job(job, name)) for job in partition.jobs.values()]
        self.generator.shuffle(reports)
        self.engine = Engine(old.policy)
        for event in [*(event for report in reports for event in report), old.memory()]:
            if not self._precedes_its_node(event):
                self.events += 1
                self.engine.apply(replace(event, at=self.now))
        audit.full_recount(self.engine, self.runs)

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
        self.apply(*(source.nodes() for source in self.sources))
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
        audit.full_recount(self.engine, self.runs)
        explanation_oracle.explanations(self)
        explanation_oracle.only_infeasible_work_waits(self)
        self.apply(*(builders.cancel(job.id) for _, job in explanation_oracle.jobs_of(self.engine)))
        audit.emptiness(self)

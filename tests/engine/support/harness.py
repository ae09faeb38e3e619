"""A driver for tests. Tasks end by their durations, victims take their time, and every step is checked."""

from collections import Counter
from heapq import heappop, heappush
from itertools import count
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from moorage.engine.engine import Engine
from moorage.model.decisions import Finished, Lost, Place, Preempt
from moorage.model.events import End, Requeue, TaskGroup, Update
from moorage.model.text import sentences
from tests.engine.support import audit

MAX_SLICES_PER_INSTANT = 20_000


class Run(Struct, eq=False):
    """A task on a node, as the world knows it."""

    job: str
    task: str
    node: str
    spec: TaskGroup
    started: float
    devices: tuple[str, ...]
    cpus: tuple[int, ...]
    leaving: bool = False


class World:
    """`shutdown` is how long a victim takes to stop, and `budget` the length of a slice."""

    def __init__(self, *events, shutdown=0, budget=None, engine=None, checked=True):
        self.engine = engine or Engine()
        self.shutdown, self.budget, self.checked = shutdown, budget, checked
        self.now = 0.0
        self.log = []
        self.runs = {}
        self._due_events = []
        self._serial = count()
        self.apply(*events)

    def apply(self, *events):
        """Each event, or list of them, happens at its time, or now if that is past."""
        for event in (each for item in events for each in (item if isinstance(item, list) else [item])):
            if event.at > self.now:
                self.settle()
                self.go_to(event.at)
            self.deliver(replace(event, at=self.now))
        self.settle()
        return self

    def until(self, time=inf):
        """Without a time, until nothing more happens."""
        self.go_to(time)
        return self.apply()

    def running(self):
        """How many tasks each job has on nodes."""
        return Counter(run.job for run in self.runs.values())

    def where(self, job):
        return [run.node for _, run in sorted(self.runs.items()) if run.job == job]

    def decided(self, kind):
        return [decision for decision in self.log if isinstance(decision, kind)]

    def starts(self):
        """When each job first had a task placed, in that order."""
        first = {}
        for place in self.decided(Place):
            first.setdefault(place.job, place.at)
        return first

    def victims(self):
        return [eviction.task for eviction in self.decided(Preempt)]

    def wait(self, job):
        return self.engine.explain(job).waits[0]

    def why(self, job):
        return sentences.describe_wait(self.wait(job), "{:g} s".format)

    def used(self, path):
        partition = self.engine.partitions["default"]
        return partition.lanes.unpack(partition.tree.by_path[path].used)

    def deliver(self, event):
        if isinstance(event, Requeue):
            self.runs.pop(event.task, None)
        elif isinstance(event, Update) and event.task.name in self.runs:
            self.runs[event.task.name].spec = event.task
        self.observe(self.engine.apply(event), chosen=False)

    def settle(self):
        for _ in range(MAX_SLICES_PER_INSTANT):
            self.observe(self.engine.schedule(self.now, self.budget), chosen=True)
            self._do_what_is_due()
            if self._next_instant() > self.now:
                return
        raise AssertionError(f"scheduling never comes to rest at {self.now}")

    def observe(self, decisions, chosen):
        for decision in decisions:
            if isinstance(decision, Place):
                run = self.start(decision)
                if chosen and self.checked:
                    audit.placement(self.engine, self.runs, run)
            elif isinstance(decision, Preempt):
                self.stop(self.runs[decision.task])
            elif isinstance(decision, Finished | Lost):
                self.runs.pop(decision.task, None)
        self.log += decisions
        self.check()

    def check(self):
        if self.checked:
            audit.full_recount(self.engine, self.runs)

    def start(self, place):
        assert place.task not in self.runs, f"{place.task} is placed twice"
        spec = self.engine.job(place.job).tasks[place.task].spec
        run = self.runs[place.task] = Run(place.job, place.task, place.node, spec, self.now, place.devices, place.cpus)
        length = min(inf if seconds is None else seconds for seconds in (spec.duration, spec.time_limit))
        if length < inf:
            self.later(run, End(at=self.now + length, job=run.job, task=run.task))
        return run

    def stop(self, run):
        assert not run.leaving, f"{run.task} is evicted twice"
        run.leaving = True
        self.later(run, Requeue(at=self.now + self.shutdown, job=run.job, task=run.task))

    def later(self, run, event):
        """The event happens only if the run is still going on by then."""
        heappush(self._due_events, (event.at, next(self._serial), run, event))

    def go_to(self, time):
        """Play all the instants before `time`, and at `time` end what is due but schedule nothing yet."""
        while (instant := self._next_instant()) < time:
            self.now = max(self.now, instant)
            self._do_what_is_due()
            self.settle()
        if time < inf:
            self.now = time
            self._do_what_is_due()

    def _next_instant(self):
        while self._due_events and self.runs.get((run := self._due_events[0][2]).task) is not run:
            heappop(self._due_events)
        wakeup = self.engine.next_wakeup()
        return min(inf if wakeup is None else wakeup, self._due_events[0][0] if self._due_events else inf)

    def _do_what_is_due(self):
        while self._due_events and self._due_events[0][0] <= self.now:
            _, _, run, event = heappop(self._due_events)
            if self.runs.get(run.task) is run:
                self.deliver(event)

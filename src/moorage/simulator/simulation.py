"""The driver that applies a workload to an engine in simulated time.

Within one instant, tasks that are due end first, then the workload's events are applied, then scheduling runs until it
makes no progress. A victim stops at once. A recording already contains its ends and slices, so none is added to it.
"""

from collections.abc import Callable, Sequence
from math import inf

from moorage.config.policy import Policy
from moorage.engine.engine import Engine
from moorage.engine.views.capacity import total_capacity
from moorage.engine.views.runs import open_runs
from moorage.model.decisions import Decision
from moorage.model.events import End, Event, Finish, RemoveNode, Requeue, SetNode, Slice, Submit, UpdateJob
from moorage.model.resources import NOTHING, Resources
from moorage.model.runs import Run
from moorage.simulator.decision_totals import DecisionTotals
from moorage.simulator.input.policy import configure
from moorage.simulator.input.workload import Workload
from moorage.simulator.task_ends import TaskEnds, tasks_may_end

# Steps of scheduling between two reports to the listeners, so that a huge burst streams out and shows its progress.
_BUDGET = 50_000


class Simulation:
    """`policy` replaces every configuration in the workload."""

    def __init__(self, workload: Workload, policy: Policy | None = None) -> None:
        self.workload = workload
        first_policy, self._events = configure(workload, policy)
        self.engine = Engine(first_policy)
        self.totals = DecisionTotals()
        self.ended_runs: list[Run] = []
        """In the order of their ends. `open_runs(engine)` has the others."""
        self.listeners: list[Callable[[Event, Sequence[Decision]], None]] = []
        """Called as in a live runtime: with each event or slice, and its decisions. `engine.runs` has its runs."""
        self.log: Callable[[Sequence[Decision]], object] | None = None
        """Called with the decisions alone, which costs less than a listener."""
        self.before_instant: Callable[[float], None] | None = None
        """Called with each instant before anything happens in it."""
        self.begin = next((event.at for event in self._events if type(event) is Submit), 0.0)
        self.end = 0.0
        """The last instant at which anything happened, or that at which the run was stopped."""
        self.is_cut_short = False
        """Whether the run was stopped while more could have happened."""
        self.capacities: list[tuple[float, Resources]] = [(0.0, NOTHING)]
        """The size of the cluster, from each instant at which it changed."""
        self.applied = 0
        """How many of the workload's events have happened."""
        self._ends = TaskEnds(self.engine)
        self._tasks_end = not workload.is_recording and tasks_may_end(first_policy, self._events)

    def run(self, until: float | None = None) -> None:
        """Go on to the end of the instant `until`, or until nothing can change any more."""
        last = inf if until is None else until
        is_over = self._replay(last) if self.workload.is_recording else self._simulate(last)
        self.is_cut_short = not is_over or self.workload.is_recording
        if until is not None and (not is_over or any(open_runs(self.engine))):
            self.end = until
        if until is not None and not self.workload.is_recording:
            self._begin_instant(until)
            self._schedule(until)  # Nothing is due, but waits and explanations are now reported as of `until`.

    def _begin_instant(self, now: float) -> None:
        if self.before_instant:
            self.before_instant(now)

    def _replay(self, last: float) -> bool:
        while self.applied < len(self._events) and (now := self._next_event()) <= last:
            self._begin_instant(now)
            self._apply_events(now)
        return self.applied == len(self._events)

    def _simulate(self, last: float) -> bool:
        engine, ends = self.engine, self._ends
        wakeup, next_event = engine.next_wakeup(), self._next_event()
        while True:
            next_end = ends.next_end()
            now = next_end if next_end < next_event else next_event
            if wakeup is not None and wakeup < now:
                now = max(wakeup, engine.now)
            if now > last or now == inf:
                return now == inf
            if self.before_instant:
                self.before_instant(now)
            if next_end <= now:
                self._apply_ends(ends.due(now))
            if next_event <= now:
                next_event = self._apply_events(now)
            while True:
                self._schedule(now)
                wakeup = engine.next_wakeup()
                if wakeup is None or wakeup > now:
                    break

    def _next_event(self) -> float:
        return self._events[self.applied].at if self.applied < len(self._events) else inf

    def _apply_events(self, now: float) -> float:
        """At least one must be due. Returns the time of the next."""
        events, nodes_changed, next_event = self._events, False, now
        while next_event <= now:
            event = events[self.applied]
            self.applied += 1
            next_event = events[self.applied].at if self.applied < len(events) else inf
            self._apply(event)
            if type(event) is SetNode or type(event) is RemoveNode:
                nodes_changed = True
        self.end = self.engine.now
        if nodes_changed:
            self.capacities.append((self.end, self._capacity()))
        return next_event

    def _capacity(self) -> Resources:
        return total_capacity(self.engine)

    def _apply_ends(self, ends: list[End | Finish]) -> None:
        """An end starts nothing, so the decisions of all of them can be handled at once."""
        engine = self.engine
        finished: list[Decision] = []
        for end in ends:
            decisions = engine.apply(end)
            for listener in self.listeners:
                listener(end, decisions)
            finished += decisions
            self.ended_runs += engine.runs.ended
        self._handle_decisions(finished)

    def _apply(self, event: Event) -> None:
        decisions = self.engine.apply(event)
        for listener in self.listeners:
            listener(event, decisions)
        if self.engine.runs.ended or self.engine.runs.started_tasks:
            self._handle_runs()
        if type(event) is UpdateJob and event.time_limit is not None and self._tasks_end:
            self._ends.follow_time_limits(event.job)
        if decisions:
            self._handle_decisions(decisions)

    def _schedule(self, now: float) -> None:
        decisions = self.engine.schedule(now, _BUDGET)
        for listener in self.listeners:
            listener(Slice(at=now, budget=_BUDGET), decisions)
        if decisions:
            self._handle_runs()
            self._handle_decisions(decisions)

    def _handle_runs(self) -> None:
        runs = self.engine.runs
        self.ended_runs += runs.ended
        if self._tasks_end:
            self._ends.record()

    def _handle_decisions(self, decisions: Sequence[Decision]) -> None:
        self.end = self.engine.now
        if self.log:
            self.log(decisions)
        for victim in self.totals.add(decisions):
            if not self.workload.is_recording:
                self._apply(Requeue(at=victim.at, job=victim.job, task=victim.task))

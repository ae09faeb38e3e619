"""Finds the fewest nodes that meet a target for waits, and the effect of guarantees on them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from math import floor, inf

from msgspec import Struct
from msgspec.structs import replace

from moorage.config.load import ConfigError, default_policy, load_policy
from moorage.config.policy import Policy
from moorage.model.errors import MoorageError
from moorage.model.events import SetNode, Submit, TaskGroup
from moorage.model.quantity import MEMORY, UNIT, VCORE, is_bytes
from moorage.model.resources import NOTHING, Resources
from moorage.model.text.wording import gpus_first
from moorage.simulator.capacity.early_stop import run_unless_late
from moorage.simulator.capacity.guarantees import divide, with_guarantees, without_preemption
from moorage.simulator.capacity.pool import Progress, parallel
from moorage.simulator.capacity.search import Search
from moorage.simulator.input.demand import Demand
from moorage.simulator.input.policy import configure
from moorage.simulator.input.traces.nodes import MAX_NODES, capacity_of, read_nodes
from moorage.simulator.input.workload import Workload
from moorage.simulator.output.comparison import changes
from moorage.simulator.output.plan import CurvePoint, Plan, Proposal
from moorage.simulator.output.summary import Summary, summarise_with_waits
from moorage.simulator.scenario import Scenario
from moorage.simulator.simulation import Simulation

EXHAUSTIVE_UP_TO_STARTS = 1_000_000
"""Every size below the answer is replayed if that takes no more starts than this."""
STOP_EARLY_FROM_TASKS = 30_000
"""On a trace this large, a replay stops once it has twice the late jobs that the target allows, and 2% of all."""
WITHOUT_PROPOSAL, WITH_PROPOSAL = "as it is", "proposed guarantees"


class Target(Struct, frozen=True):
    """So many percent of the jobs must wait at most so many seconds."""

    wait: float
    percent: float


class _Replayed(Struct, frozen=True):
    jobs: int
    late: int
    summary: Summary
    queue_of: dict[str, str]
    """By job, if the target was met."""


class Planner:
    """`node` is one node as `--nodes` describes it. Its copies are added to the `existing` nodes."""

    def __init__(
        self, scenario: Scenario, node: str, existing: Sequence[str], policy: Policy | None, target: Target
    ) -> None:
        described = read_nodes([node])
        if len(described) != 1:
            raise MoorageError(f"--node {node[:100]} is {len(described):,} nodes; describe one, such as gpus=8")
        self._scenario, self._node, self._existing, self._policy, self._target = (
            scenario,
            node,
            existing,
            policy,
            target,
        )
        self._node_size = capacity_of(described[0])
        self._on_one_node = self._workload(1)
        scenario.check_columns()
        self._existing_nodes = [event for event in self._on_one_node.events if type(event) is SetNode][:-1]
        for name, field in (VCORE, "cpus"), (MEMORY, "memory"):
            if name not in self._node_size and any(name in capacity_of(each) for each in self._existing_nodes):
                raise MoorageError(f"--nodes state their {field}, so --node must too, or no job could use it")
        self._jobs = [event for event in self._on_one_node.events if type(event) is Submit and event.tasks]
        if not self._jobs:
            raise MoorageError(f"{self._on_one_node.source} has no jobs to plan for")
        self._job_count = len({job.id for job in self._jobs})
        self._allowed_late = floor(round(self._job_count * (100 - target.percent) / 100, 6))
        self._period = self._jobs[0].at, max(job.at + (_run_time(group) or 0) for job, group in self._groups()) + 1

    def simulation(self, size: int, config: str | None = None) -> Simulation:
        return Simulation(self._workload(size), load_policy(config) if config else self._policy)

    def plan(self, exhaustive: bool, progress: Progress) -> Plan:
        tasks = sum(group.count for _, group in self._groups())
        is_large = tasks >= STOP_EARLY_FROM_TASKS and not exhaustive
        most_late = max(2 * self._allowed_late, self._job_count // 50) if is_large else self._job_count
        replays: dict[int, _Replayed | None] = {}
        with parallel(partial(self._replay_or_stop, most_late), progress) as replay_all:

            def late_jobs(sizes: Collection[int]) -> dict[int, int]:
                replays.update(replay_all(sizes))
                return {size: replayed.late if (replayed := replays[size]) else most_late + 1 for size in sizes}

            search = self._search(late_jobs, tasks, exhaustive)
        fewest = search.fewest
        shown = max(replays) if fewest is None else fewest
        replays[shown] = result = replays[shown] or self._replay(shown)
        bound = 100 * (1 - most_late / self._job_count)
        curve = [
            self._point(size, replayed) if replayed else CurvePoint(size, bound, None, {}, stopped_early=True)
            for size, replayed in sorted(replays.items())
        ]
        target = self._target
        plan = Plan(fewest, self._node, target.wait, target.percent, search.is_exhaustive, curve, result.summary)
        return plan if fewest is None else self._with_proposal(plan, fewest, result.queue_of, progress)

    def _search(self, late_jobs: Callable[[Collection[int]], dict[int, int]], tasks: int, exhaustive: bool) -> Search:
        existing = self._existing_nodes
        largest = max(1, min(tasks, MAX_NODES - len(existing)))
        search = Search(late_jobs, self._allowed_late, 0 if existing else 1, largest)
        holds = (
            (job.at, _run_time(group), group.count * self._share(group.resources)) for job, group in self._groups()
        )
        demand = Demand(holds, *self._period)
        present = self._share(sum(map(capacity_of, existing), NOTHING))
        search.run(
            demand.mean - present,
            demand.covering(1) - present,
            inf if exhaustive else EXHAUSTIVE_UP_TO_STARTS / max(tasks, 1),
        )
        return search

    def _share(self, resources: Resources) -> float:
        """How many nodes' worth this is, in the resource type of which it takes most."""
        return max(resources.get(name, 0) / amount for name, amount in self._node_size.items())

    def _groups(self) -> Iterator[tuple[Submit, TaskGroup]]:
        return ((job, group) for job in self._jobs for group in job.tasks)

    def _workload(self, size: int) -> Workload:
        return self._scenario.workload([*self._existing, f"{size}x{self._node}"], replace_nodes=True)

    def _replay(self, size: int, config: str | None = None) -> _Replayed:
        simulation = self.simulation(size, config)
        simulation.run()
        return self._result(simulation)

    def _replay_or_stop(self, most_late: int, size: int) -> _Replayed | None:
        simulation = self.simulation(size)
        return self._result(simulation) if run_unless_late(simulation, self._target.wait, most_late) else None

    def _result(self, simulation: Simulation) -> _Replayed:
        summary, by_queue = summarise_with_waits(simulation)
        waits = [wait for queue in by_queue.values() for wait in queue.values()]
        late = sum(wait > self._target.wait for wait in waits)
        return _Replayed(len(waits), late, summary, simulation.totals.queue_of if late <= self._allowed_late else {})

    def _point(self, size: int, replayed: _Replayed) -> CurvePoint:
        total, capacity = replayed.summary.total, replayed.summary.capacity
        use = {
            name: (total.use.get(name, 0) - total.lost.get(name, 0)) / amount
            for name, amount in capacity.items()
            if amount
        }
        return CurvePoint(size, 100 * (replayed.jobs - replayed.late) / (replayed.jobs or 1), total.job_waits, use)

    def _with_proposal(self, plan: Plan, size: int, queue_of: dict[str, str], progress: Progress) -> Plan:
        demanded = {name for _, group in self._groups() for name in group.resources} & plan.summary.capacity.keys()
        if sum(queue.jobs > 0 for queue in plan.summary.queues.values()) < 2 or not demanded:
            return plan
        resource = gpus_first(demanded)[0]
        step = UNIT << 30 if is_bytes(resource) else UNIT
        amounts = divide(round(plan.summary.capacity[resource] * UNIT), step, self._demand_by_queue(resource, queue_of))
        policy = configure(self._on_one_node, self._policy)[0] or default_policy()
        text, amounts = with_guarantees(policy.text, resource, step, amounts)
        try:
            load_policy(text)
        except ConfigError as error:
            note = f"No guarantees are proposed, because they do not fit the configuration: {error.problems[0].message}"
            return replace(plan, summary=replace(plan.summary, notes=(*plan.summary.notes, note)))
        # An evicted task starts from the beginning, which can cost the cluster more than the guarantees gain.
        lenient = without_preemption(text)
        with parallel(partial(self._replay, size), progress) as replay_all:
            replays = replay_all([text, lenient])
        is_harmful = replays[text].late > max(self._allowed_late, replays[lenient].late)
        replayed = replays[lenient if is_harmful else text]
        proposal = Proposal(
            lenient if is_harmful else text,
            resource,
            {path: amount / UNIT for path, amount in amounts.items()},
            self._point(size, replayed).percent,
            changes(plan.summary, replayed.summary),
            replace(replayed.summary, name=WITH_PROPOSAL),
            self._point(size, replays[text]).percent if is_harmful else None,
        )
        return replace(plan, summary=replace(plan.summary, name=WITHOUT_PROPOSAL), guarantees=proposal)

    def _demand_by_queue(self, resource: str, queue_of: dict[str, str]) -> dict[str, Demand]:
        holds: dict[str, list[tuple[float, float | None, float]]] = {}
        for job, group in self._groups():
            if job.id in queue_of:
                amount = group.count * group.resources.get(resource, 0)
                holds.setdefault(queue_of[job.id], []).append((job.at, _run_time(group), amount))
        return {path: Demand(holds[path], *self._period) for path in sorted(holds)}


def _run_time(group: TaskGroup) -> float | None:
    return min((seconds for seconds in (group.duration, group.time_limit) if seconds is not None), default=None)

"""The result of capacity planning, as values and as text."""

from math import floor

from msgspec import Struct

from moorage.model.text.wording import abbreviate, counted
from moorage.simulator.output.comparison import Change
from moorage.simulator.output.summary import Summary
from moorage.simulator.output.text import (
    format_amounts,
    format_duration,
    format_wait,
    main_resources,
    not_started,
    resource_title,
)
from moorage.simulator.output.waits import JobWaits

_BAR_WIDTH = 25


class CurvePoint(Struct, frozen=True):
    nodes: int
    percent: float
    """Of the jobs, those that started in time."""
    job_waits: JobWaits | None
    use: dict[str, float]
    """By resource type, the fraction of the cluster that did useful work."""
    stopped_early: bool = False
    """The replay was stopped when it had clearly missed, so `percent` is an upper bound."""


class Proposal(Struct, frozen=True):
    yaml: str
    resource: str
    amounts: dict[str, float]
    """By queue, in whole units."""
    percent: float
    changes: dict[str, Change]
    summary: Summary
    percent_with_preemption: float | None
    """Given if the proposal turns preemption off, because evictions would make the cluster miss the target."""


class Plan(Struct, frozen=True):
    nodes: int | None
    """None if no size meets the target."""
    node: str
    wait: float
    percent: float
    exhaustive: bool
    """Whether every smaller size was replayed."""
    curve: list[CurvePoint]
    summary: Summary
    """Of the replay on `nodes`, or else of the largest."""
    guarantees: Proposal | None = None

    def meets_target(self, percent: float) -> bool:
        return percent >= self.percent - 1e-9


def format_percent(percent: float) -> str:
    """Rounded down, so that a miss never reads as the target."""
    return f"{floor(percent * 10 + 1e-9) / 10:.1f}%"


def curve_table(plan: Plan) -> tuple[list[str], list[list[str]]]:
    resources, rows = main_resources([plan.summary]), []
    for point in plan.curve:
        waits, bar = point.job_waits, "#" * floor(point.percent * _BAR_WIDTH / 100)
        mark = "<- fewest" if point.nodes == plan.nodes else "ok" if plan.meets_target(point.percent) else ""
        rows.append(
            [
                f"{point.nodes:,}",
                "< " * point.stopped_early + format_percent(point.percent),
                f"{waits.not_started:,}" if waits else "-",
                *(format_wait(getattr(waits, name), plan.summary) if waits else "-" for name in ("mean", "p95")),
                *(f"{point.use[resource]:.1%}" if resource in point.use else "-" for resource in resources[:1]),
                "stopped early" if point.stopped_early else f"{bar:.<{_BAR_WIDTH}} {mark}",
            ]
        )
    use = [f"{resource_title(resource, resources)} use" for resource in resources[:1]]
    return ["Nodes", "In time", "Not started", "Mean wait", "95%", *use, ""], rows


def conclusions(plan: Plan, adds_to_cluster: bool) -> list[str]:
    target = f"{plan.percent:g}% of the jobs start within {format_duration(plan.wait)}"
    if plan.nodes is None:
        best = max((point for point in plan.curve if not point.stopped_early), key=lambda point: point.percent)
        return [
            f"On no number of nodes of {plan.node} do {target}. The best is {format_percent(best.percent)}, on "
            f"{counted(best.nodes, 'node')}; more do not help."
        ]
    nodes = counted(plan.nodes, "more node" if adds_to_cluster else "node")
    lines = [f"With {nodes} of {plan.node} ({format_amounts(plan.summary.capacity)} in all), {target}."]
    if missing := not_started(plan.summary.total):
        lines.append(f"Among the others, {counted(missing, 'job')} would never start.")
    if not plan.exhaustive:
        lines.append(
            "The sizes just below it clearly miss. Not every smaller size was replayed; --exhaustive does that."
        )
    if worse := [
        str(point.nodes) for point in plan.curve if point.nodes > plan.nodes and not plan.meets_target(point.percent)
    ]:
        lines.append(f"The margin is thin: these larger sizes miss the target: {abbreviate(worse, 8)}.")
    return lines


def proposal_sentence(plan: Plan, proposal: Proposal) -> str:
    verdict = "meets" if plan.meets_target(proposal.percent) else "misses"
    sentence = f"With the proposed guarantees, {format_percent(proposal.percent)} of the jobs start in time"
    if proposal.percent_with_preemption is None:
        return f"{sentence}, which {verdict} the target."
    return (
        f"{sentence}, which {verdict} the target. They decide who starts next and evict nobody: with preemption on, "
        f"only {format_percent(proposal.percent_with_preemption)} would start in time."
    )

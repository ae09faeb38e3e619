"""The plots of a report. Each run has its own image, on the same axes, so that a narrow page can stack them."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter
from msgspec import Struct
from numpy.typing import NDArray

from moorage.engine.views.jobs import unstarted_tasks
from moorage.model.quantity import GPU, MEMORY, UNIT, VCORE, is_bytes
from moorage.model.text.durations import SECONDS_IN
from moorage.simulator.output.plan import Plan
from moorage.simulator.output.report.history import History, Steps
from moorage.simulator.output.summary import Summary
from moorage.simulator.output.text import format_duration, main_resources, time_unit

Floats = NDArray[np.float64]
INTERVALS = 300
EVICTION_BARS = 60
CAPACITY_LINE_FROM = 0.4
"""The cluster's size is drawn only if use reaches this part of it, or it would flatten the plot."""
OTHERS = "other queues"
PALETTE = ("#3b82c4", "#e8903a", "#3aa981", "#d1566a", "#8e72c7", "#c9ae2f", "#4bb6cf", "#c276b0")
# Greys that read on both a light and a dark page.
INK, FAINT = "#7d8694", "#9aa3b0"
_TITLES = {GPU: "GPUs", VCORE: "CPU cores", MEMORY: "memory"}
_WAIT_TICKS = {0: "0", 10: "10 s", 60: "1 min", 600: "10 min", 3600: "1 h", 86_400: "1 d", 604_800: "7 d"}
_STYLE = {
    "font.family": "sans-serif",
    "font.size": 10.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "moorage",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "ytick.major.size": 0,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), INK
    ),
}


class Side(Struct, frozen=True):
    summary: Summary
    job_waits: dict[str, dict[str, float]]
    history: History


class Plot(Struct, frozen=True):
    title: str
    caption: str
    svgs: list[str] = []
    """Empty if there is nothing to draw, which the caption then says."""
    legend: dict[str, str] = {}


class Plotter:
    def __init__(self, runs: Sequence[Side]) -> None:
        self._runs = runs
        self._begin = min(run.summary.begin for run in runs)
        # A run of one instant is drawn as the second that follows it.
        self._length = max(run.summary.end for run in runs) - self._begin or 1.0
        self._edges = self._begin + np.linspace(0, self._length, INTERVALS + 1)
        self._unit = time_unit(self._length)
        shares: defaultdict[str, float] = defaultdict(float)
        for run in runs:
            for path, queue in run.summary.queues.items():
                shares[path] += queue.share
        largest = sorted(shares, key=lambda path: -shares[path])[: len(PALETTE)]
        self.colours = dict(zip(sorted(largest), PALETTE, strict=False))
        if len(shares) > len(largest):
            self.colours[OTHERS] = FAINT

    def plots(self) -> list[Plot]:
        resources = main_resources([run.summary for run in self._runs])
        with rc_context(_STYLE):  # type: ignore[arg-type]
            return [
                *map(self._use, resources),
                self._waiting(),
                self._waits(),
                self._evictions(),
                *map(self._fragmentation, resources[:1]),
            ]

    def curve(self, plan: Plan) -> Plot:
        with rc_context(_STYLE):  # type: ignore[arg-type]
            axes = _new_axes("jobs in time")
            for stopped, style in (False, ".-"), (True, "v"):
                points = [point for point in plan.curve if point.stopped_early == stopped]
                axes.plot([each.nodes for each in points], [each.percent for each in points], style, color=PALETTE[0])
            axes.axhline(plan.percent, color=INK, ls="--")
            if plan.nodes is not None:
                axes.axvline(plan.nodes, color=PALETTE[2])
            axes.set_xlabel("nodes")
            axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
            axes.yaxis.set_major_formatter(PercentFormatter())
            caption = "Each dot is a replay. The dashed line is the target."
            if any(point.stopped_early for point in plan.curve):
                caption += " A triangle is a replay that was stopped early: its true value is lower."
            return Plot("Jobs that start in time", caption, [_svg(axes)])

    def _use(self, resource: str) -> Plot:
        def draw(axes: Axes, run: Side) -> None:
            use = ((queue, steps) for (queue, name), steps in run.history.use.items() if name == resource)
            self._stack(axes, self._by_colour((queue, self._means(steps) / scale) for queue, steps in use))
            if peak >= CAPACITY_LINE_FROM:
                capacity = self._capacity(run, resource) / scale
                axes.stairs(capacity, self._x(self._edges), baseline=None, color=INK, ls="--")

        scale, label = _scale(resource)
        title = f"Use of {_TITLES.get(resource, resource)}"
        peak = max(self._used(run, resource).max() / (self._capacity(run, resource).max() or 1) for run in self._runs)
        if not peak:
            return Plot(title, "No task used any.")
        caption = (
            "By queue, with the work that was later lost. "
            if any(r.summary.total.lost for r in self._runs)
            else "By queue. "
        )
        if peak >= CAPACITY_LINE_FROM:
            caption += "The dashed line is the size of the cluster."
        else:
            caption += f"The cluster is far larger than the plot: use peaks at {peak:.1%} of it."
        return Plot(title, caption, self._svgs(draw, label), self.colours)

    def _used(self, run: Side, resource: str) -> Floats:
        by_queue = (self._means(steps) for (_, name), steps in run.history.use.items() if name == resource)
        return sum(by_queue, np.zeros(INTERVALS))

    def _waiting(self) -> Plot:
        def draw(axes: Axes, run: Side) -> None:
            unstarted: defaultdict[str, Steps] = defaultdict(Steps)
            for _, queue, waiting_since in unstarted_tasks(run.history.simulation.engine):
                for since in waiting_since:
                    unstarted[queue].add(since, 1)
            series = (*run.history.waiting.items(), *unstarted.items())
            self._stack(axes, self._by_colour((queue, self._means(steps)) for queue, steps in series))

        if not any(run.history.waiting or run.summary.total.waiting for run in self._runs):
            return Plot("Tasks waiting", "No task waited.")
        caption = "By queue. Tasks that were cancelled or dropped before they started are not shown."
        return Plot("Tasks waiting", caption, self._svgs(draw, "tasks"), self.colours)

    def _waits(self) -> Plot:
        real = np.fromiter(self._runs[0].history.simulation.workload.real_waits.values(), float)
        waits = np.array([wait for run in self._runs for jobs in run.job_waits.values() for wait in jobs.values()])
        longest = max(real.max(initial=0), waits[np.isfinite(waits)].max(initial=0))
        if not (longest or waits.any()):
            return Plot("Waits", "Every job started at once.")
        limits = np.concatenate([[0], np.geomspace(0.1, max(longest * 1.3, 2), INTERVALS)])

        def within(waits: Iterable[float]) -> Floats:
            """How many are within each limit, and last how many there are."""
            return np.searchsorted(np.sort(np.fromiter(waits, float)), [*limits, np.inf], "right").astype(float)

        def draw(axes: Axes, run: Side) -> None:
            by_queue = self._by_colour((queue, within(jobs.values())) for queue, jobs in run.job_waits.items())
            for name, counts in by_queue.items():
                axes.step(limits, counts[:-1] / counts[-1], where="post", color=self.colours[name], lw=1.6)
            if real.size:
                axes.step(limits, within(real)[:-1] / real.size, where="post", color=INK, ls="--")
            axes.set_xscale("symlog", linthresh=1, linscale=0.4)
            axes.set_xticks(list(_WAIT_TICKS), list(_WAIT_TICKS.values()))
            axes.minorticks_off()
            axes.set(xlim=(0, limits[-1]), ylim=(0, 1.03), xlabel="wait")
            axes.yaxis.set_major_formatter(PercentFormatter(1))

        caption = "The share of each queue's jobs that started within a given wait."
        caption += " A line ends below 100% if jobs did not start." if np.isinf(waits).any() else ""
        caption += " The dashed line is the real waits of all jobs." if real.size else ""
        return Plot("Waits", caption, self._svgs(draw, "of jobs", over_time=False), self.colours)

    def _evictions(self) -> Plot:
        edges = self._edges[:: INTERVALS // EVICTION_BARS]

        def draw(axes: Axes, run: Side) -> None:
            times = defaultdict(list)
            for eviction in run.history.simulation.totals.evictions:
                times[run.history.simulation.totals.queue_of[eviction.job]].append(eviction.at)
            x, below = self._x(edges), np.zeros(EVICTION_BARS)
            counts = ((queue, np.histogram(np.minimum(at, edges[-1]), edges)[0] * 1.0) for queue, at in times.items())
            for name, bars in self._by_colour(counts).items():
                some = bars > 0
                axes.bar(
                    x[:-1][some],
                    bars[some],
                    np.diff(x)[some] * 0.85,
                    below[some],
                    align="edge",
                    color=self.colours[name],
                )
                below += bars
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))

        causes = sorted({eviction.cause for run in self._runs for eviction in run.history.simulation.totals.evictions})
        if not causes:
            return Plot("Evictions", "No task was evicted.")
        step = format_duration(self._length / EVICTION_BARS)
        caption = f"By the victim's queue, in steps of {step}. Causes: {', '.join(causes)}."
        return Plot("Evictions", caption, self._svgs(draw, "tasks"), self.colours)

    def _fragmentation(self, resource: str) -> Plot:
        legend = {"free on partly used nodes": PALETTE[3]}

        def draw(axes: Axes, run: Side) -> None:
            self._stack(axes, dict.fromkeys(legend, self._means(run.history.stranded[resource]) / scale), legend)

        scale, label = _scale(resource)
        title = f"Fragmentation of {_TITLES.get(resource, resource)}"
        if not any(self._means(run.history.stranded[resource]).any() for run in self._runs):
            return Plot(title, "Every node was either full or unused.")
        caption = "What is free on a partly used node cannot serve a task that needs a whole one."
        return Plot(title, caption, self._svgs(draw, label), legend)

    def _svgs(self, draw: Callable[[Axes, Side], None], label: str, over_time: bool = True) -> list[str]:
        panels = [_new_axes(label) for _ in self._runs]
        for axes, run in zip(panels, self._runs, strict=True):
            draw(axes, run)
            if over_time:
                axes.set(xlim=self._x(self._edges[[0, -1]]), xlabel=f"time from the first job ({self._unit})")
        top = max(axes.get_ylim()[1] for axes in panels)
        for axes in panels:
            axes.set_ylim(0, top)
        return list(map(_svg, panels))

    def _x(self, times: Floats) -> Floats:
        return (times - self._begin) / SECONDS_IN[self._unit]

    def _means(self, steps: Steps) -> Floats:
        """The exact mean in each interval, so that a short peak between two samples is not lost."""
        order = np.argsort(steps.times, kind="stable")
        times = np.append(np.clip(np.asarray(steps.times)[order], *self._edges[[0, -1]]), self._edges[-1])
        # Amounts are whole thousandths, so anything finer is the error of adding floats.
        levels = np.cumsum(np.asarray(steps.changes)[order]).round(4)
        areas = np.append(0, np.cumsum(levels * np.diff(times)))
        means: Floats = np.diff(np.interp(self._edges, times, areas)) / (self._length / INTERVALS)
        return means.clip(0)

    def _capacity(self, run: Side, resource: str) -> Floats:
        steps = Steps()
        for (_, before), (at, after) in pairwise(run.history.simulation.capacities):
            steps.add(at, (after.get(resource, 0) - before.get(resource, 0)) / UNIT)
        return self._means(steps)

    def _by_colour(self, series: Iterable[tuple[str, Floats]]) -> dict[str, Floats]:
        """Sums by queue, with the queues that have no colour of their own taken together."""
        sums: dict[str, Floats] = {}
        for queue, values in series:
            name = queue if queue in self.colours else OTHERS
            sums[name] = sums.get(name, 0) + values
        return {name: sums[name] for name in self.colours if name in sums}

    def _stack(self, axes: Axes, series: dict[str, Floats], colours: dict[str, str] | None = None) -> None:
        below = np.zeros(INTERVALS)
        for name, values in series.items():
            colour = (colours or self.colours)[name]
            axes.stairs(below + values, self._x(self._edges), baseline=below, fill=True, color=colour, lw=0, alpha=0.9)
            below = below + values


def _new_axes(label: str) -> Axes:
    axes = Figure(figsize=(5.2, 2.8), layout="constrained").subplots()
    axes.set_ylabel(label)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    return axes


def _svg(axes: Axes) -> str:
    text, figure = io.StringIO(), axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _scale(resource: str) -> tuple[float, str]:
    return (2**30, "GiB") if is_bytes(resource) else (1, _TITLES.get(resource, "units"))

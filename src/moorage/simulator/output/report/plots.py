"""The plots of a report. Each has one panel for each run, on the same axes."""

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
from moorage.model.text.wording import gpus_first
from moorage.simulator.output.report.history import History, Steps
from moorage.simulator.output.summary import Summary
from moorage.simulator.output.text import format_duration, time_unit

Floats = NDArray[np.float64]
INTERVALS = 300
EVICTION_BARS = 60
MAX_RESOURCES = 4
OTHERS = "other queues"
PALETTE = ("#3b82c4", "#e8903a", "#3aa981", "#d1566a", "#8e72c7", "#c9ae2f", "#4bb6cf", "#c276b0")
# Greys that read on both a light and a dark page.
INK, FAINT = "#7d8694", "#9aa3b0"
_TITLES = {GPU: "GPUs", VCORE: "CPU cores", MEMORY: "memory"}
_STYLE = {
    "font.family": "sans-serif",
    "font.size": 9.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "moorage",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "grid.alpha": 0.25,
    "ytick.major.size": 0,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), INK
    ),
}


class Run(Struct, frozen=True):
    name: str
    summary: Summary
    history: History


class Plot(Struct, frozen=True):
    title: str
    caption: str
    svg: str = ""
    """Empty if there is nothing to draw, which the caption then says."""
    legend: dict[str, str] = {}


class Plotter:
    def __init__(self, runs: Sequence[Run]) -> None:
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
        used = {resource for run in self._runs for _, resource in run.history.use}
        resources = gpus_first(used)[:MAX_RESOURCES]
        with rc_context(_STYLE):  # type: ignore[arg-type]
            return [
                *map(self._use, resources),
                self._waiting(),
                self._waits(),
                self._evictions(),
                *map(self._fragmentation, resources[:1]),
            ]

    def _use(self, resource: str) -> Plot:
        def draw(axes: Axes, run: Run) -> None:
            use = ((queue, steps) for (queue, name), steps in run.history.use.items() if name == resource)
            self._stack(axes, self._by_colour((queue, self._means(steps) / scale) for queue, steps in use))
            axes.stairs(self._capacity(run, resource) / scale, self._x(self._edges), baseline=None, color=INK, ls="--")

        scale, label = _scale(resource)
        caption = "By queue. The dashed line is the size of the cluster."
        return Plot(f"Use of {_TITLES.get(resource, resource)}", caption, self._svg(draw, label), self.colours)

    def _waiting(self) -> Plot:
        def draw(axes: Axes, run: Run) -> None:
            unstarted: defaultdict[str, Steps] = defaultdict(Steps)
            for _, queue, waiting_since in unstarted_tasks(run.history.simulation.engine):
                for since in waiting_since:
                    unstarted[queue].add(since, 1)
            series = (*run.history.waiting.items(), *unstarted.items())
            self._stack(axes, self._by_colour((queue, self._means(steps)) for queue, steps in series))

        if not any(run.history.waiting or run.summary.total.waiting for run in self._runs):
            return Plot("Tasks waiting", "No task that started had to wait.")
        caption = "By queue. Tasks that were cancelled or dropped before they started are not shown."
        return Plot("Tasks waiting", caption, self._svg(draw, "tasks"), self.colours)

    def _waits(self) -> Plot:
        longest = max((run.summary.total.waits.max for run in self._runs if run.summary.total.waits), default=0)
        if not longest:
            return Plot("Waits", "Every task that started did so at once.")
        limits = np.concatenate([[0], np.geomspace(0.1, max(longest * 1.3, 2), INTERVALS)])

        def draw(axes: Axes, run: Run) -> None:
            started = self._by_colour(
                (queue, np.searchsorted(np.sort(waits), limits, "right").astype(float))
                for queue, waits in run.history.waits.items()
            )
            for name, counts in started.items():
                axes.step(limits, counts / counts[-1], where="post", color=self.colours[name], lw=1.8)
            axes.set_xscale("symlog", linthresh=1, linscale=0.4)
            marks = {
                0: "0",
                1: "1 s",
                10: "10 s",
                60: "1 min",
                600: "10 min",
                3600: "1 h",
                86_400: "1 d",
                604_800: "7 d",
            }
            axes.set_xticks(list(marks), list(marks.values()))
            axes.minorticks_off()
            axes.set(xlim=(0, limits[-1]), ylim=(0, 1.03), xlabel="wait")
            axes.yaxis.set_major_formatter(PercentFormatter(1))

        caption = f"The share of each queue's starts within a given wait. The longest was {format_duration(longest)}."
        return Plot("Waits", caption, self._svg(draw, "of starts", over_time=False), self.colours)

    def _evictions(self) -> Plot:
        edges = self._edges[:: INTERVALS // EVICTION_BARS]

        def draw(axes: Axes, run: Run) -> None:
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
        return Plot("Evictions", caption, self._svg(draw, "tasks"), self.colours)

    def _fragmentation(self, resource: str) -> Plot:
        legend = {"free on partly used nodes": PALETTE[3], "free on unused nodes": FAINT}

        def draw(axes: Axes, run: Run) -> None:
            stranded = self._means(run.history.stranded[resource])
            used = sum(self._means(steps) for (_, name), steps in run.history.use.items() if name == resource)
            unused = np.maximum(0, self._capacity(run, resource) - used - stranded)
            self._stack(axes, dict(zip(legend, (stranded / scale, unused / scale), strict=True)), legend)

        scale, label = _scale(resource)
        caption = "What is free on a partly used node cannot serve a task that needs a whole one."
        return Plot(f"Fragmentation of {_TITLES.get(resource, resource)}", caption, self._svg(draw, label), legend)

    def _svg(self, draw: Callable[[Axes, Run], None], label: str, over_time: bool = True) -> str:
        figure = Figure(figsize=(11, 2.7), layout="constrained")
        panels = figure.subplots(1, len(self._runs), sharey=True, squeeze=False)[0]
        panels[0].set_ylabel(label)
        panels[0].yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        for axes, run, letter in zip(panels, self._runs, "AB", strict=False):
            draw(axes, run)
            axes.set_title(letter if len(self._runs) > 1 else "")
            if over_time:
                axes.set(xlim=self._x(self._edges[[0, -1]]), xlabel=f"time from the first job ({self._unit})")
        panels[0].set_ylim(bottom=0)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
        return "<svg" + text.getvalue().partition("<svg")[2]

    def _x(self, times: Floats) -> Floats:
        return (times - self._begin) / SECONDS_IN[self._unit]

    def _means(self, steps: Steps) -> Floats:
        """The exact mean in each interval, so that a short peak between two samples is not lost."""
        order = np.argsort(steps.times, kind="stable")
        times = np.append(np.clip(np.asarray(steps.times)[order], *self._edges[[0, -1]]), self._edges[-1])
        areas = np.append(0, np.cumsum(np.cumsum(np.asarray(steps.changes)[order]) * np.diff(times)))
        means: Floats = np.diff(np.interp(self._edges, times, areas)) / (self._length / INTERVALS)
        return means.clip(0)

    def _capacity(self, run: Run, resource: str) -> Floats:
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


def _scale(resource: str) -> tuple[float, str]:
    return (2**30, "GiB") if is_bytes(resource) else (1, _TITLES.get(resource, "units"))

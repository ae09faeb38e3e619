"""The report's page."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from moorage.simulator.output.report.plots import Plotter, Run
from moorage.simulator.output.summary import Summary
from moorage.simulator.output.text import ALL_QUEUES, CHANGE, format_duration, headline, queue_table, remarks

__all__ = ["Run", "write_report"]


def write_report(path: str, runs: Sequence[Run]) -> None:
    summaries = [run.summary for run in runs]
    plotter = Plotter(runs)
    headings, rows = queue_table(summaries)
    figures = list(map(_figures, summaries))
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("page.html").render(
        source=Path(summaries[0].source).name,
        headlines=[(run.name, headline(run.summary)) for run in runs],
        tiles={name: list(dict.fromkeys(figure[name] for figure in figures)) for name in figures[0]},
        plots=plotter.plots(),
        colours=plotter.colours,
        headings=headings,
        rows=rows,
        all_queues=ALL_QUEUES,
        change=CHANGE,
        remarks=remarks(summaries),
    )
    Path(path).write_text(page, encoding="utf-8", errors="replace")


def _figures(summary: Summary) -> dict[str, str]:
    total = summary.total
    return {
        "Mean wait": format_duration(total.waits.mean) if total.waits else "-",
        "95% start within": format_duration(total.waits.p95) if total.waits else "-",
        "Cluster in use": f"{total.share:.0%}",
        "Evictions": f"{total.evictions:,}",
        "Length of the run": format_duration(summary.end - summary.begin),
    }

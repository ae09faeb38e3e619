"""The report's page."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from moorage.simulator.output import text
from moorage.simulator.output.comparison import ALL_QUEUES
from moorage.simulator.output.plan import Plan
from moorage.simulator.output.report.history import History
from moorage.simulator.output.report.plots import Plotter, Side
from moorage.simulator.output.summary import Summary, summarise_with_waits


def write_report(path: str, histories: Sequence[History], plan: Plan | None = None, answer: Sequence[str] = ()) -> None:
    sides = [Side(*summarise_with_waits(history.simulation, history.name), history) for history in histories]
    summaries = [side.summary for side in sides]
    is_comparison = len(sides) > 1
    names = text.side_names(summaries) if is_comparison else [""]
    plotter = Plotter(sides)
    headings, rows = text.queue_table(summaries)
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("page.html").render(
        kind="plan" if plan else "comparison" if is_comparison else "simulation",
        source=Path(summaries[0].source).name,
        answer=answer,
        curve=plan and plotter.curve(plan),
        proposal=plan and plan.guarantees,
        names=names,
        headlines=[text.headline(summary) for summary in summaries],
        verdict=text.comparison_sentence(*summaries) if is_comparison else "",
        tiles=_tiles(summaries),
        plots=plotter.plots(),
        colours=plotter.colours,
        headings=headings,
        text_columns=text.TEXT_COLUMNS,
        rows=rows,
        all_queues=ALL_QUEUES,
        change=text.CHANGE,
        remarks=text.remarks(summaries),
    )
    Path(path).write_text(page, encoding="utf-8", errors="replace")


def _tiles(summaries: Sequence[Summary]) -> dict[str, list[str]]:
    """Each headline figure, twice if the runs differ in it."""
    cells: dict[str, text.Cell] = {}
    if any(text.not_started(summary.total) for summary in summaries):
        cells["Jobs not started"] = lambda total, _: f"{text.not_started(total):,} of {total.jobs + total.rejected:,}"
    cells["Mean wait of a job"] = text.job_wait_cell("mean")
    cells["95% of jobs start within"] = text.job_wait_cell("p95")
    if summaries[0].total.real_waits:
        cells["In reality, 95% within"] = text.job_wait_cell("p95", "real_waits")
    resources = text.main_resources(summaries)
    for resource in resources:
        cells[f"{text.resource_title(resource, resources)} use"] = text.use_cell(resource)
    if lost := text.lost_resource(summaries):
        cells[f"{text.resource_title(lost, resources)} time lost"] = text.use_cell(lost, is_lost=True)
    cells["Evictions"] = lambda total, _: f"{total.evictions:,}"
    return {name: list(dict.fromkeys(cell(each.total, each) for each in summaries)) for name, cell in cells.items()}

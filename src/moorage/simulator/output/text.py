"""A summary as text and table cells, shared by the terminal and the report."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from moorage.model.decisions import RejectConfig
from moorage.model.quantity import UNIT
from moorage.model.text.durations import SECONDS_IN
from moorage.model.text.sentences import describe
from moorage.model.text.wording import counted, describe_amounts, plural
from moorage.simulator.output.summary import QueueSummary, Summary

ALL_QUEUES = "all"
CHANGE = " -> "
_MAX_LISTED = 5


def time_unit(seconds: float) -> str:
    """The largest unit of which there are at least two."""
    return next((unit for unit, size in SECONDS_IN.items() if seconds >= 2 * size), "s")


@lru_cache(maxsize=256)
def format_duration(seconds: float) -> str:
    unit = time_unit(seconds)
    amount = seconds / SECONDS_IN[unit]
    return f"{round(amount, 1 if amount < 100 else 0):,g} {unit}"


def format_time(seconds: float) -> str:
    """An instant, as `--until` takes it."""
    return f"{round(seconds, 2):.14g} s"


def format_amounts(units: Mapping[str, float]) -> str:
    rounded = {
        name: round(round(amount, 0 if amount >= 100 else 1 if amount >= 1 else 2) * UNIT)
        for name, amount in units.items()
    }
    return describe_amounts(rounded) or "-"


def _wait(statistic: str) -> Callable[[QueueSummary], str]:
    return lambda queue: format_duration(getattr(queue.waits, statistic)) if queue.waits else "-"


def _count(field: str) -> Callable[[QueueSummary], str]:
    return lambda queue: f"{getattr(queue, field):,}"


_COLUMNS: dict[str, Callable[[QueueSummary], str]] = {
    "Jobs": _count("jobs"),
    "Starts": _count("starts"),
    "Mean wait": _wait("mean"),
    "Median": _wait("p50"),
    "95%": _wait("p95"),
    "Longest": _wait("max"),
    "Evicted": _count("evictions"),
    "Dropped": _count("dropped"),
    "Running": _count("running"),
    "Waiting": _count("waiting"),
    "Share": lambda queue: f"{queue.share:.1%}",
    "Mean use": lambda queue: format_amounts(queue.use),
}
_SHOWN_IF_ANY = ("Evicted", "Dropped", "Running", "Waiting")
_NOT_COMPARED = ("Starts", "Median", "Mean use")


def queue_table(summaries: Sequence[Summary]) -> tuple[list[str], list[list[str]]]:
    """Headings and rows. Where two runs differ, a cell holds both: `3 h -> 20 min`."""
    columns = {
        heading: cell
        for heading, cell in _COLUMNS.items()
        if (heading not in _SHOWN_IF_ANY or any(cell(summary.total) != "0" for summary in summaries))
        and (heading not in _NOT_COMPARED or len(summaries) == 1)
    }
    paths = sorted({path for summary in summaries for path in summary.queues})
    lines = [(path, [summary.queues.get(path) for summary in summaries]) for path in paths]
    if len(paths) > 1:
        lines.append((ALL_QUEUES, [summary.total for summary in summaries]))
    rows = []
    for name, queues in lines:
        runs = [[cell(queue) if queue else "-" for cell in columns.values()] for queue in queues]
        rows.append([name, *(runs[0] if len(runs) == 1 else map(_change, *runs))])
    return ["Queue", *columns], rows


def _change(*values: str) -> str:
    return CHANGE.join(dict.fromkeys(values))


def headline(summary: Summary) -> str:
    time = f"over {format_duration(summary.end - summary.begin)}" if summary.end > summary.begin else "at one instant"
    cluster = format_amounts(summary.capacity) if summary.capacity else "no nodes"
    return f"{counted(summary.total.jobs, 'job')} {time}, on {cluster}"


def remarks(summaries: Sequence[Summary]) -> list[str]:
    """Where two runs are compared, a remark on one of them starts with its letter."""
    marks = ("A: ", "B: ") if len(summaries) > 1 else ("",)
    of_runs = (
        mark + remark for mark, summary in zip(marks, summaries, strict=True) for remark in _run_remarks(summary)
    )
    return [*_reading_remarks(summaries[0]), *of_runs]


def _reading_remarks(summary: Summary) -> list[str]:
    """What was assumed about the input, and what of it was left out."""
    remarks = list(summary.notes)
    for skipped in summary.skipped:
        lines = ", ".join(map(str, skipped.lines)) + (", ..." if skipped.rows > len(skipped.lines) else "")
        where = f"{plural('line', skipped.rows)} {lines}"
        remarks.append(f"Left out {counted(skipped.rows, 'row')} ({where}): {skipped.cause}.")
    return remarks


def _run_remarks(summary: Summary) -> list[str]:
    """What the scheduler refused, and what it never started."""
    remarks = [
        f"Rejected {counted(rejections.jobs, 'job')}, such as {rejections.example}: {rejections.reason}"
        for rejections in summary.rejections[:_MAX_LISTED]
    ]
    if others := sum(rejections.jobs for rejections in summary.rejections[_MAX_LISTED:]):
        remarks.append(f"Rejected {others:,} more for other reasons, which --json lists.")
    for refusal in summary.refusals[:_MAX_LISTED]:
        what = "a configuration" if isinstance(refusal, RejectConfig) else f"node {refusal.node}"
        remarks.append(f"Refused {what} at {format_time(refusal.at)}: {' '.join(refusal.reason.split())}")
    if len(summary.refusals) > _MAX_LISTED:
        remarks.append(f"Refused {len(summary.refusals) - _MAX_LISTED:,} more, which --json lists.")
    if longest := summary.longest_waiting:
        remarks.append(f"Still waiting, and so not counted in the waits: {counted(summary.total.waiting, 'task')}.")
        why = (
            describe(longest.cause, format_time) if longest.cause else "`moorage simulate --why JOB` gives the reason."
        )
        remarks.append(f"Job {longest.job} has waited longest, for {format_duration(longest.waited)}. {why}")
    return remarks

"""A summary as text and table cells, shared by the terminal and the report."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter

from moorage.model.decisions import RejectConfig
from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.model.text.durations import SECONDS_IN
from moorage.model.text.sentences import describe
from moorage.model.text.wording import abbreviate, counted, describe_amounts, gpus_first, plural
from moorage.model.topology import is_gpu
from moorage.simulator.output.comparison import ALL_QUEUES, changes
from moorage.simulator.output.summary import QueueSummary, Summary

CHANGE = " -> "
MAX_RESOURCES = 3
TEXT_COLUMNS = ("Queue", "In B", "Mean held")
_MAX_LISTED = 5
_VERDICTS = {"gains": "better for", "loses": "worse for", "mixed": "mixed for", "same": "the same for"}
Cell = Callable[[QueueSummary, Summary], str]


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


def format_wait(seconds: float | None, summary: Summary) -> str:
    return format_duration(seconds) if seconds is not None else "not yet" if summary.is_cut_short else "never"


def main_resources(summaries: Sequence[Summary]) -> list[str]:
    """GPUs come first, and are shown even if they were idle."""
    used = {name for summary in summaries for name in summary.capacity if is_gpu(name) or name in summary.total.use}
    return gpus_first(used)[:MAX_RESOURCES]


def resource_title(resource: str, among: Sequence[str]) -> str:
    is_only_gpu = is_gpu(resource) and sum(map(is_gpu, among)) == 1
    return "GPU" if is_only_gpu else {VCORE: "CPU", MEMORY: "Memory"}.get(resource, resource)


def job_wait_cell(statistic: str, field: str = "job_waits") -> Cell:
    def cell(queue: QueueSummary, summary: Summary) -> str:
        waits = getattr(queue, field)
        return format_wait(getattr(waits, statistic), summary) if waits else "-"

    return cell


def use_cell(resource: str, is_lost: bool = False) -> Cell:
    """The share of the cluster that did useful work, or work that was lost."""

    def cell(queue: QueueSummary, summary: Summary) -> str:
        lost, size = queue.lost.get(resource, 0), summary.capacity.get(resource)
        return f"{(lost if is_lost else max(0, queue.use.get(resource, 0) - lost)) / size:.1%}" if size else "-"

    return cell


def not_started(queue: QueueSummary) -> int:
    return queue.job_waits.not_started if queue.job_waits else 0


def _columns(summaries: Sequence[Summary]) -> dict[str, Cell]:
    totals, is_single = [summary.total for summary in summaries], len(summaries) == 1

    def counts(functions: dict[str, Callable[[QueueSummary], int]]) -> dict[str, Cell]:
        def cell(count: Callable[[QueueSummary], int]) -> Cell:
            return lambda queue, _: f"{count(queue):,}"

        return {heading: cell(count) for heading, count in functions.items() if any(map(count, totals))}

    columns = counts({"Jobs": lambda queue: queue.jobs + queue.rejected, "Not started": not_started})
    statistics = {"Mean wait": "mean", "Median": "p50", "95%": "p95", "Longest": "max"}
    columns |= {heading: job_wait_cell(name) for heading, name in statistics.items() if is_single or name != "p50"}
    if any(total.real_waits for total in totals):
        columns |= {"Real mean": job_wait_cell("mean", "real_waits"), "Real 95%": job_wait_cell("p95", "real_waits")}
    fields = {"Evicted": "evictions", "Dropped": "dropped", "Running": "running", "Waiting": "waiting"}
    columns |= counts({heading: attrgetter(field) for heading, field in fields.items()})
    resources = main_resources(summaries)
    for resource in resources if is_single else resources[:1]:
        columns[f"{resource_title(resource, resources)} use"] = use_cell(resource)
    if lost := lost_resource(summaries):
        columns[f"{resource_title(lost, resources)} lost"] = use_cell(lost, is_lost=True)
    if is_single and resources:
        columns["Mean held"] = lambda queue, _: format_amounts({resources[0]: queue.use.get(resources[0], 0)})
    return columns


def lost_resource(summaries: Sequence[Summary]) -> str | None:
    """The first resource type of which any work was lost."""
    return next((name for name in main_resources(summaries) if any(s.total.lost.get(name) for s in summaries)), None)


def queue_table(summaries: Sequence[Summary]) -> tuple[list[str], list[list[str]]]:
    """Headings and rows. Where two runs differ, a cell holds both: `3 h -> 20 min`."""
    columns = _columns(summaries)
    paths = sorted({path for summary in summaries for path in summary.queues})
    lines = [(path, [summary.queues.get(path) for summary in summaries]) for path in paths]
    if len(paths) > 1:
        lines.append((ALL_QUEUES, [summary.total for summary in summaries]))
    verdicts = changes(*summaries) if len(summaries) > 1 else None
    rows = []
    for name, queues in lines:
        runs = [
            [cell(queue, summary) if queue else "-" for cell in columns.values()]
            for queue, summary in zip(queues, summaries, strict=True)
        ]
        verdict = [] if verdicts is None else [verdicts.get(name, "-")]
        rows.append([name, *verdict, *map(_change, *runs)])
    return ["Queue", *([] if verdicts is None else ["In B"]), *columns], rows


def _change(*values: str) -> str:
    return CHANGE.join(dict.fromkeys(values))


def headline(summary: Summary) -> str:
    total, length = summary.total, summary.end - summary.begin
    time = f"over {format_duration(length)}" if length else "at one instant"
    cluster = format_amounts(summary.capacity) if summary.capacity else "no nodes"
    missing = not_started(total)
    fate = f"; {missing:,} {'had not started' if summary.is_cut_short else 'never started'}" if missing else ""
    return f"{counted(total.jobs + total.rejected, 'job')} {time}, on {cluster}{fate}"


def side_names(summaries: Sequence[Summary]) -> list[str]:
    return [f"{letter} ({summary.name})" for letter, summary in zip("AB", summaries, strict=True)]


def comparison_sentence(before: Summary, after: Summary) -> str:
    verdicts = changes(before, after)
    overall = _VERDICTS[verdicts.pop(ALL_QUEUES, "same")]
    parts = [
        f"{words} {abbreviate(paths, _MAX_LISTED)}"
        for change, words in _VERDICTS.items()
        if change != "same" and (paths := [path for path in verdicts if verdicts[path] == change])
    ]
    a, b = side_names([before, after])
    return f"Compared with {a}, waiting in {b} is {'; '.join([*parts, f'{overall} all jobs together'])}."


def remarks(summaries: Sequence[Summary]) -> list[str]:
    """Where two runs are compared, a remark on only one of them starts with its letter."""
    each = [[*_reading_remarks(summary), *_run_remarks(summary, len(summaries) == 1)] for summary in summaries]
    common = [remark for remark in each[0] if remark in each[-1]]
    own = (
        f"{letter}: {remark}" for letter, run in zip("AB", each, strict=False) for remark in run if remark not in common
    )
    return [*common, *own]


def _reading_remarks(summary: Summary) -> list[str]:
    """What was assumed about the input, and what of it was left out."""
    remarks = list(summary.notes)
    for skipped in summary.skipped:
        lines = ", ".join(map(str, skipped.lines)) + (", ..." if skipped.rows > len(skipped.lines) else "")
        where = f"{plural('line', skipped.rows)} {lines}"
        remarks.append(f"Left out {counted(skipped.rows, 'row')} ({where}): {skipped.cause}.")
    return remarks


def _run_remarks(summary: Summary, in_full: bool) -> list[str]:
    """What the table does not show: other views of the waits, what was refused, and what never started."""
    remarks, by_job, by_start = [], summary.total.job_waits, summary.total.waits
    if by_job and by_job.not_started and by_job.mean_of_started is not None:
        started = counted(by_job.jobs - by_job.not_started, "job")
        remarks.append(f"The {started} that started waited {format_duration(by_job.mean_of_started)} on average.")
    if in_full and by_job and by_start and summary.total.starts > by_job.jobs and not by_job.not_started:
        mean, p95 = format_duration(by_start.mean), format_duration(by_start.p95)
        starts = counted(summary.total.starts, "start")
        remarks.append(f"Counted by task or gang ({starts}), the mean wait is {mean}, and 95% wait at most {p95}.")
    remarks += [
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
        remarks.append(f"Still waiting: {counted(summary.total.waiting, 'task')}.")
        why = (
            describe(longest.cause, format_time) if longest.cause else "`moorage simulate --why JOB` gives the reason."
        )
        remarks.append(f"Job {longest.job} has waited longest, for {format_duration(longest.waited)}. {why}")
    return remarks

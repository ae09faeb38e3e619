"""A CSV of jobs: a plain one, or one of the public Alibaba, Philly, Helios and Eagle traces."""

from collections import defaultdict
from functools import partial
from itertools import tee
from typing import Any

from moorage.model.errors import MoorageError
from moorage.model.events import MAX_TASKS_PER_EVENT
from moorage.model.quantity import UNIT
from moorage.simulator.input.traces import cells
from moorage.simulator.input.traces.table import RESOURCE_COLUMNS, Columns, Table, columns, is_total, text
from moorage.simulator.input.traces.trace import EIGHT_GPUS, BadRow, Trace, TraceJob

_UNITS = {"": 1, "s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "min": 60, "minutes": 60, "h": 3600, "hours": 3600}
_INSTANTS = ("submit", "start", "end")
_UNSTATED = {"cpus": "take one CPU on each node", "memory": "take no memory", "gpus": "take no GPU"}


def _timed(field: str, reader: Any, headings: str) -> Columns:
    """Each heading may end in a unit of time."""
    return {
        name + unit: (field, partial(reader, bare_unit=seconds))
        for name in columns(field, reader, headings)
        for unit, seconds in _UNITS.items()
    }


def _priority(cell: str, decimal_comma: bool) -> int:
    magnitude = cells.whole(cell.removeprefix("-"), decimal_comma)
    if magnitude >= 2**31:
        raise BadRow("is too large")
    return -magnitude if cell.startswith("-") else magnitude


def _models(cell: str, _: bool) -> tuple[str, ...]:
    return tuple(dict.fromkeys(model.strip() for model in cell.split("|")))


JOB_COLUMNS: Columns = {
    **columns("id", text, "id job_id job job_number name job_name"),
    **_timed("submit", cells.instant, "submit submit_time submitted arrival arrival_time creation_time timestamp at"),
    **_timed("duration", cells.duration, "duration run_time elapsed"),
    **{unit: ("duration", partial(cells.duration, bare_unit=_UNITS[unit])) for unit in ("hours", "minutes", "seconds")},
    **_timed("start", cells.instant, "start start_time scheduled_time"),
    **_timed("end", cells.instant, "end end_time deletion_time"),
    **_timed("time_limit", cells.time_limit, "time_limit limit walltime wallclock_req"),
    **columns("queue", text, "queue tenant team account project vc cluster partition"),
    **columns("user", text, "user user_name owner"),
    **columns("group", text, "group"),
    **RESOURCE_COLUMNS,
    **columns("gpu_milli", cells.whole, "gpu_milli"),
    **columns("gpu_models", _models, "gpu_model gpu_spec"),
    **columns("nodes", cells.whole, "nodes num_nodes node_num nnodes nodes_req"),
    **columns("copies", cells.whole, "count tasks"),
    **columns("priority", _priority, "priority"),
}


def read_job_table(table: Table) -> Trace:
    """`table` is bound to `JOB_COLUMNS`."""
    trace = Trace(table.source)
    fields = table.fields
    if "duration" in fields or "end" not in fields:
        fields.pop("end", None)
        if "submit" in fields:
            fields.pop("start", None)
    if "submit" not in fields and "start" in fields:
        fields["submit"] = fields["start"]
    _detect_date_order(table)
    _adapt_to_public_traces(table, trace)
    trace.notes += _assumptions(table)
    gaps: dict[str, list[int]] = defaultdict(list)
    rows, later_rows = tee(table.rows())
    next(later_rows, None)
    for line, row in rows:
        try:
            if next(later_rows, None) is None and is_total(row):
                raise BadRow("the row is a total")
            values = table.read(line, row)
            trace.jobs.append(_job(values, table, trace))
        except BadRow as cause:
            trace.skip(line, cause)
            continue
        for field in _UNSTATED:
            # Most jobs have no GPU, and people leave that cell blank.
            if field not in values and field in fields and (field != "gpus" or row[fields[field][0]].strip()):
                gaps[field].append(line)
    for field, lines in gaps.items():
        heading, where = table.headings[fields[field][0]], f"{len(lines):,}, the first on line {lines[0]}"
        trace.notes.append(f"Jobs with no number under `{heading}` {_UNSTATED[field]}: {where}.")
    return trace


def _detect_date_order(table: Table) -> None:
    timed = {field: table.fields[field] for field in _INSTANTS if field in table.fields}
    texts = [row[place].strip() for _, row in table.rows() for place, _ in timed.values()]
    if cells.are_day_numbers(texts) and not any(table.keys[place].endswith("s") for place, _ in timed.values()):
        raise MoorageError(
            f"{table.source}: times such as `{max(texts)}` look like a spreadsheet's day numbers; save them as dates, "
            "or if they are seconds, call the column submit_s"
        )
    day_first = cells.is_day_first(texts)
    for field, (place, reader) in timed.items():
        table.fields[field] = place, partial(reader, day_first=day_first)  # type: ignore[call-arg]


def _adapt_to_public_traces(table: Table, trace: Trace) -> None:
    if {"numchips", "walltimelimits", "submittime"} <= set(table.keys):
        table.fields["submit"] = table.keys.index("submittime"), partial(cells.instant, bare_unit=1e-6)
        trace.machine = EIGHT_GPUS
        trace.notes.append("As in Helios, `submit_time` is in microseconds and `walltime_limit_s` is no real limit.")
    elif {"numgpus", "gputime", "cluster"} <= set(table.keys):
        trace.machine = EIGHT_GPUS


def _assumptions(table: Table) -> list[str]:
    notes = []
    if unused := table.unbound().values():
        notes.append(f"Columns that are not used: {', '.join(unused)[:300]}.")
    if "submit" not in table.fields:
        notes.append("There is no `submit` column, so all jobs arrive at once, in the order of their rows.")
    if not table.fields.keys() & {"duration", "end", "time_limit"}:
        notes.append("There is no `duration` column, so jobs never end.")
    if not table.fields.keys() & {"cpus", "memory", "gpus"}:
        notes.append("There is no `cpus`, `memory` or `gpus` column, so each task takes one CPU.")
    return notes


def _job(values: dict[str, Any], table: Table, trace: Trace) -> TraceJob:
    if "submit" in table.fields and "submit" not in values:
        raise BadRow("there is no submit time")
    start, end, gpu_milli = (values.pop(field, None) for field in ("start", "end", "gpu_milli"))
    if "end" in table.fields:
        values["duration"] = _between(start if "start" in table.fields else values.get("submit", 0.0), end)
    if "duration" in table.fields and "duration" not in values:
        raise BadRow("there is no run time")
    # A job larger than the machine that the format implies must have spanned several.
    nodes = values.pop("nodes", None) or (None if trace.machine else 1)
    job = TraceJob(**{"id": str(len(trace.jobs) + 1), "submit": 0.0, "duration": None, **values}, nodes=nodes)
    if gpu_milli is not None:
        job.gpus = job.gpus * gpu_milli // UNIT
    if not table.fields.keys() & {"cpus", "memory", "gpus"}:
        job.cpus = (nodes or 1) * UNIT
    if not (job.cpus or job.memory or job.gpus) or not job.copies:
        raise BadRow("the job asks for nothing")
    if "cpus" in table.fields and "cpus" not in values:
        job.cpus = (nodes or 1) * UNIT
    if job.copies * (nodes or 1) > MAX_TASKS_PER_EVENT:
        raise BadRow(f"the job has more than {MAX_TASKS_PER_EVENT:,} tasks")
    return job


def _between(start: float | None, end: float | None) -> float:
    if start is None or end is None:
        raise BadRow("the job never started" if start is None else "the job has no end time")
    if end < start:
        raise BadRow("the job ends before it starts")
    return end - start

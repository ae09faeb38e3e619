"""A CSV of jobs: a plain one, or one of the public Alibaba, Philly, Helios and Eagle traces."""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from typing import Any

from msgspec.structs import replace

from moorage.model.errors import MoorageError
from moorage.model.events import MAX_TASKS_PER_EVENT
from moorage.model.quantity import UNIT
from moorage.simulator.input.column_options import IGNORE, ColumnOptions
from moorage.simulator.input.traces import cells
from moorage.simulator.input.traces.fields import Fields, option_for
from moorage.simulator.input.traces.headings import JOBS, RESOURCES, unit_of
from moorage.simulator.input.traces.job_times import JobTimes
from moorage.simulator.input.traces.table import Table, is_total
from moorage.simulator.input.traces.trace import EIGHT_GPUS, BadRow, Trace, TraceJob

MAX_NUMBERED_QUEUES = 100
_UNSTATED = {"cpus": "take one CPU on each node", "memory": "take no memory", "gpus": "take no GPU"}
_ONLY_IN_NODE_LISTS = {"sn", "node", "nodename", "hostname", "host", "nodenum", "rack", "model"}


def read_job_table(table: Table, options: ColumnOptions) -> Trace:
    trace = Trace(table.source)
    fields = _bind(table, options, trace)
    times = JobTimes(fields.places)
    read_row, builder = fields.row_reader(times.optional), _JobBuilder(fields, trace)
    for row, following in pairwise(chain(table.rows(), [None])):
        assert row
        try:
            if following is None and is_total(row[1]):
                raise BadRow("the row is a total")
            values = read_row(*row)
            times.add(row[0], builder.job(values, *row), values)
        except BadRow as cause:
            trace.skip(row[0], cause)
    times.finish(trace)
    for field, lines in builder.gaps.items():
        where = f"{len(lines):,}, the first on line {lines[0]}"
        trace.notes.append(f"Jobs with no number under `{fields.heading(field)}` {_UNSTATED[field]}: {where}.")
    return trace


def _bind(table: Table, options: ColumnOptions, trace: Trace) -> Fields:
    fields = Fields(table, JOBS, options)
    _adapt_to_public_traces(fields, trace)
    fields.bind_known_headings()
    if _ONLY_IN_NODE_LISTS.intersection(table.keys) and not fields.places.keys() & {"submit", "duration", "end"}:
        raise MoorageError(f"{table.source} lists nodes and not jobs; give it to --nodes, beside a trace of jobs")
    if (
        "workers" in fields
        and "workers" not in fields.given
        and fields.places.keys() & {"nodes", "copies", "gang_size"}
    ):
        fields.unbind("workers")
    substitutes = {"submit": "start", "duration": "end"}
    fields.refuse_unused([*RESOURCES, *(field for field, other in substitutes.items() if other not in fields)])
    for field, column in fields.columns.items():
        if column.per in RESOURCES and column.per not in fields:
            raise MoorageError(f"{table.source}: `{fields.heading(field)}` needs --column {column.per}=HEADING")
    _detect_date_order(fields)
    if "queue" in fields and "queue" not in fields.given and table.keys[fields.places["queue"]] == "queue":
        _check_numeric_queues(fields, trace)
    trace.notes += _assumptions(fields)
    return fields


def _adapt_to_public_traces(fields: Fields, trace: Trace) -> None:
    keys = fields.table.keys
    if {"numchips", "walltimelimits", "submittime"} <= set(keys):
        fields.bind("submit_us", keys.index("submittime"))
        trace.machine = EIGHT_GPUS
        trace.notes.append("As in Helios, `submit_time` is in microseconds and `walltime_limit_s` is no real limit.")
    elif {"numgpus", "gputime", "cluster"} <= set(keys):
        trace.machine = EIGHT_GPUS
    elif {"instancesn", "rdmarequest", "memoryrequest"} <= set(keys):
        fields.bind("id", keys.index("instancesn"))
        fields.bind("memory_gib", keys.index("memoryrequest"))
        trace.notes.append("As in Alibaba's trace of 2025, `memory_request` is in GiB.")


def _detect_date_order(fields: Fields) -> None:
    timed = [field for field in ("submit", "start", "end") if field in fields]
    places = [fields.places[field] for field in timed]
    sample = [text for place in places for text in fields.texts(place).values()]
    if not cells.may_need_whole_column(sample):
        return
    texts = [row[place].strip() for _, row in fields.table.rows() for place in places]
    has_unit = any(field in fields.given or unit_of(fields.heading(field)) for field in timed)
    if cells.are_day_numbers(texts) and not has_unit:
        raise MoorageError(
            f"{fields.table.source}: times such as `{max(texts)}` look like a spreadsheet's day numbers; save them as "
            f"dates, or if they are seconds, say so with {option_for(timed[0] + '_s', fields.heading(timed[0]))}"
        )
    day_first = cells.is_day_first(texts)
    for field in timed:
        column = fields.columns[field]
        fields.columns[field] = replace(column, read=partial(column.read, day_first=day_first))


def _check_numeric_queues(fields: Fields, trace: Trace) -> None:
    """In some traces, `queue` is the time that the job spent in the queue."""
    heading, place = fields.heading("queue"), fields.places["queue"]
    texts = set(fields.texts(place).values())
    if not texts or not all(text.replace(".", "", 1).replace(",", "", 1).isdigit() for text in texts):
        return
    others = [(column.field, other) for other in fields.unbound() if (column := JOBS.column(fields.table.keys[other]))]
    if any(field == "queue" and fields.texts(other) for field, other in others) or _queue_equals_wait(fields):
        fields.unbind("queue")
        fields.ignored.add(place)
        fields.bind_known_headings()
        instead = f"; the queues are those of `{fields.heading('queue')}`" if "queue" in fields else ""
        trace.notes.append(
            f"`{heading}` holds numbers and not names, so it is not used{instead}. "
            f"{option_for('queue', heading)} uses it."
        )
    elif len(texts) > MAX_NUMBERED_QUEUES or not all(map(str.isdigit, texts)):
        raise MoorageError(
            f"{fields.table.source}: `{heading}` holds numbers that look like times, not queues. Say what they are "
            f"with {option_for('wait', heading)}, {option_for('queue', heading)} or {option_for(IGNORE, heading)}"
        )


def _queue_equals_wait(fields: Fields) -> bool:
    read, agreements = fields.row_reader(optional=fields.places), []
    for row in fields.sample:
        with suppress(KeyError, ValueError, BadRow):
            values = read(*row)
            agreements.append(abs(values["start"] - values["submit"] - float(values["queue"])) < 1)
    return 2 * sum(agreements) > len(agreements)


def _assumptions(fields: Fields) -> list[str]:
    notes, bound = [], fields.places.keys()
    if unused := fields.unbound().values():
        notes.append(f"Columns that are not used: {', '.join(unused)[:300]}. --column NAME=HEADING reads one.")
    if not bound & {"submit", "start"}:
        notes.append("There is no `submit` column, so all jobs arrive at once, in the order of their rows.")
    if not bound & {"duration", "end"}:
        end = "run until their time limits" if "time_limit" in fields else "never end"
        notes.append(f"There is no `duration` column, so jobs {end}.")
    if not bound & set(RESOURCES):
        notes.append("There is no `cpus`, `memory` or `gpus` column, so each task takes one CPU.")
    if "workers" in fields:
        notes.append(
            f"A job has `{fields.heading('workers')}` tasks, each with the row's resources. They start one by one; "
            f"{option_for('gang_size', fields.heading('workers'))} starts them together."
        )
    return notes


class _JobBuilder:
    """Makes a row's job, apart from its times."""

    def __init__(self, fields: Fields, trace: Trace) -> None:
        self.gaps: dict[str, list[int]] = defaultdict(list)
        """By resource, the lines that state no amount."""
        self._resources = {field: fields.places[field] for field in _UNSTATED if field in fields}
        self._multiplied = [
            (field, per) for field in RESOURCES if field in fields and (per := fields.columns[field].per)
        ]
        # A job larger than the machine that the format implies must have spanned several.
        self._default_nodes = None if trace.machine else 1
        self._count = 0

    def job(self, values: dict[str, Any], line: int, row: list[str]) -> TraceJob:
        get = values.get
        nodes = get("nodes") or self._default_nodes
        for field, per in self._multiplied:
            if field in values:
                values[field] *= (nodes or 1) if per == "nodes" else get(per, 0) / UNIT
                values[field] = round(values[field])
        cpus, memory, gpus = get("cpus", 0), get("memory", 0), get("gpus", 0) * get("gpu_milli", UNIT) // UNIT
        copies = get("copies", get("workers", 1)) * get("gang_size", 1)
        if not copies or (self._resources and not (cpus or memory or gpus)):
            raise BadRow("the job asks for nothing")
        if copies * (nodes or 1) > MAX_TASKS_PER_EVENT:
            raise BadRow(f"the job has more than {MAX_TASKS_PER_EVENT:,} tasks")
        if self._multiplied and (max(cpus, gpus) > cells.MAX_NUMBER or memory > cells.MAX_SIZE_BYTES * UNIT):
            raise BadRow("the job's total is too large")
        if "cpus" not in values and ("cpus" in self._resources or not self._resources):
            cpus = (nodes or 1) * UNIT
        for field, place in self._resources.items():
            # Most jobs have no GPU, and people leave that cell blank.
            if field not in values and (field != "gpus" or row[place].strip()):
                self.gaps[field].append(line)
        self._count += 1
        return TraceJob(
            get("id") or str(self._count),
            0.0,
            None,
            get("time_limit"),
            get("queue", ""),
            get("user", ""),
            get("group", ""),
            cpus,
            memory,
            gpus,
            nodes,
            copies,
            get("gang_size", 1) > 1,
            get("priority", 0),
            get("gpu_models", ()),
        )

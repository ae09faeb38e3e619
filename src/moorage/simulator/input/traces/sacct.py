"""Dumps of Slurm's `sacct --parsable2`.

sacct escapes nothing, so a job's name or command line may hold bars and line breaks. Such a row is matched like a
glob: the free-text columns are the stars, and the columns between them must have the form that they always have.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby

from moorage.model.errors import MoorageError
from moorage.model.events import MAX_TASKS_PER_EVENT
from moorage.model.quantity import UNIT
from moorage.simulator.input.column_options import IGNORE, ColumnOptions, key
from moorage.simulator.input.traces import cells
from moorage.simulator.input.traces.fields import option_for, unused_column_error
from moorage.simulator.input.traces.headings import resembled_field
from moorage.simulator.input.traces.table import Table
from moorage.simulator.input.traces.trace import BadRow, Trace, TraceJob, truncated_error

MAX_LINES_PER_ROW = 1000
MAX_EXTRA_SEPARATORS = 1000
# Without --duplicates, sacct shows only the last run of a job that was requeued.
COMMAND = (
    "sacct -aXP --duplicates -S 2024-01-01 "
    "-o JobID,User,Group,Account,Submit,Start,End,Elapsed,Timelimit,AllocTRES,ReqTRES"
)

_FREE_TEXT = frozenset(
    ("jobname", "comment", "admincomment", "systemcomment", "constraints", "submitline", "workdir", "extra")
) | {"stdin", "stdout", "stderr", "container"}
_TIME = r"\d{4}-\d\d-\d\d[T ][\d:]+|\d{9,}|Unknown|None"
_CLOCK = r"[\d:-]+:\d\d(\.\d+)?|INVALID"
_FORMS = {
    column: re.compile(form)
    for columns, form in {
        "jobid jobidraw": r"\d[^\s]*",
        "submit": _TIME,
        "start end eligible": _TIME + "|",
        "elapsed": _CLOCK,
        "cputime totalcpu usercpu systemcpu suspended": _CLOCK + "|",
        "timelimit": _CLOCK + "|UNLIMITED|Partition_Limit|",
        "timelimitraw": r"\d*|UNLIMITED|Partition_Limit|INVALID",
        "uid gid": r"\d*",
        "user": r"\S*",
        "elapsedraw alloccpus ncpus allocnodes nnodes": r"[\d.]+[KM]?",
        "state": r"[A-Z_]+\+?( by \d+)?",
        "exitcode": r"\d+:\d+|",
        "alloctres reqtres": r"(\S+=\S+)?",
    }.items()
    for column in columns.split()
}
_MEMORY_PER = re.compile(r"(.*?)([cn]?)\??")
# Some databases hold the id of the gpu plugin in place of its name.
_GPU_GRES = re.compile(r"(?:^|[,:/])(?:gpu|7696487)(?::[^:,(]*?[A-Za-z][^:,(]*)?(?:[:=](\d+))?(?=$|[,(])")
_SLURM_ONLY = frozenset(
    ("jobidraw", "elapsedraw", "alloctres", "reqtres", "allocgres", "reqgres", "alloccpus", "reqcpus", "reqmem")
)
_SOURCES = {
    "id": ("jobid", "jobidraw"),
    "submit": ("submit",),
    "start": ("start",),
    "end": ("end",),
    "duration": ("elapsedraw", "elapsed"),
    "timelimit": ("timelimitraw", "timelimit"),
    "queue": ("account", "partition"),
    "user": ("user", "uid"),
    "group": ("group",),
    "nodes": ("allocnodes", "nnodes", "reqnodes"),
    "cpus": ("alloccpus", "ncpus", "reqcpus"),
    "memory": ("reqmem",),
    "gpus": ("allocgres",),
    "gpuspernode": ("reqgres",),
    "tres": ("alloctres", "reqtres"),
}
"""For each field, the columns of which the first with a value gives it. A value in `tres` goes before them."""
_TRES_NAMES = {"nodes": "node", "cpus": "cpu", "memory": "mem", "gpus": "gres/gpu"}


def is_field(heading: str) -> bool:
    return heading in _SLURM_ONLY


def is_dump(table: Table) -> bool:
    """A dump that went through a spreadsheet has another separator, and is known by the names that only Slurm uses."""
    columns = {heading.lower() for heading in table.headings}
    if table.separator == "|":
        return bool(columns & {"jobid", *_SLURM_ONLY})
    return bool(columns & _SLURM_ONLY) and "submit" in columns and "duration" not in columns


def _columns(line: str) -> list[str]:
    return [column.strip().lower() for column in line.split("|")]


def read_sacct(table: Table, options: ColumnOptions) -> Trace:
    trace, columns = Trace(table.source), [heading.lower() for heading in table.headings]
    sources, given = _sources(table, columns, options)
    needs = {
        "Submit": sources["submit"],
        "Elapsed, the run time": sources["duration"] or (sources["start"] and sources["end"]),
        "AllocTRES": sources["tres"] or sources["cpus"],
    }
    if missing := [name for name, found in needs.items() if not found]:
        place = f"{table.source}, line {table.header_line}"
        raise MoorageError(f"{place}: this dump of sacct lacks {' and '.join(missing)}; use `{COMMAND}`")
    if not (sources["tres"] or sources["gpus"] or sources["gpuspernode"]):
        ignored = {table.headings[place] for _, place in options.matching(table.headings)}
        for heading in table.headings:
            if resembled_field(heading) == "gpus" and heading not in ignored:
                raise unused_column_error(table, heading, "gpus")
        trace.notes.append("The dump has neither AllocTRES nor AllocGRES, so no job takes a GPU.")
    lines = table.content.split("\n")
    rows: Iterable[tuple[int, dict[str, str]]]
    if _columns(lines[table.header_line - 1]) == columns:
        rows = _Rows(lines, table.header_line - 1, trace)
    else:
        rows = _spreadsheet_rows(table, columns, trace)
    for line, row in rows:
        values = {field: cell for field, names in sources.items() for name in names if (cell := row[name].strip())}
        try:
            trace.jobs.append(_job(values, given, str(len(trace.jobs) + 1)))
        except BadRow as cause:
            trace.skip(line, cause)
    return trace


def _sources(table: Table, columns: list[str], options: ColumnOptions) -> tuple[dict[str, list[str]], set[str]]:
    """Each field's columns, the preferred one last, and the fields that options name."""
    chosen = [(key(name), columns[place]) for name, place in options.matching(table.headings)]
    usable = set(columns) - {column for name, column in chosen if name == IGNORE}
    sources = {field: [name for name in reversed(names) if name in usable] for field, names in _SOURCES.items()}
    for name, column in chosen:
        if name in sources:
            sources[name] = [column]
        elif name != IGNORE:
            raise MoorageError(f"{table.source}: {option_for(name, column)} names none of: {', '.join(_SOURCES)}")
    return sources, {name for name, _ in chosen}


def _spreadsheet_rows(table: Table, columns: list[str], trace: Trace) -> Iterator[tuple[int, dict[str, str]]]:
    for line, row in table.rows():
        if "".join(row[len(columns) :]).strip():
            trace.skip(line, "there are more cells than headings; dump with bars, because commas occur in values")
        else:
            yield line, dict(zip(columns, row, strict=False))


class _Rows:
    def __init__(self, lines: list[str], header: int, trace: Trace) -> None:
        self._lines = lines
        self._header = header
        self._trace = trace
        self._columns = _columns(lines[header])
        self._runs = [(free, list(run)) for free, run in groupby(self._columns, _FREE_TEXT.__contains__)]

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        lines, start = self._lines, self._header + 1
        while start < len(lines):
            row, end = self._row_from(start) if lines[start].strip() else (None, start + 1)
            if row:
                yield start + 1, row
            else:
                self._skip_lines(start, end)
            start = end

    def _row_from(self, start: int) -> tuple[dict[str, str] | None, int]:
        """The row that begins on a line, and the line after it."""
        fields, end = self._lines[start].split("|"), start + 1
        while not (row := self._match(fields)) and end < min(len(self._lines), start + MAX_LINES_PER_ROW):
            following = self._lines[end].split("|")
            if self._match(following):
                break
            fields += following[1:]  # A line break lies inside free text, which is not read.
            end += 1
        return row, end

    def _skip_lines(self, start: int, end: int) -> None:
        for index in range(start, end):
            line = self._lines[index]
            fields = line.count("|") + 1
            continues_last_column = self._runs[-1][0] and not re.match(r"[^|]*\|\S*\|", line)
            if not line.strip() or continues_last_column:
                continue
            if index == len(self._lines) - 1 and fields < len(self._columns):
                raise truncated_error(self._trace.source, index + 1)
            is_header = _columns(line) == self._columns
            self._trace.skip(index + 1, "the header is repeated" if is_header else "the fields do not match the header")

    def _match(self, fields: list[str]) -> dict[str, str] | None:
        spare = len(fields) - len(self._columns)
        if not 0 <= spare <= MAX_EXTRA_SEPARATORS:
            return None
        row: dict[str, str] = {}
        place, follows_free_text = 0, False
        for is_free, run in self._runs:
            if not is_free:
                shifts = range(spare + 1 if follows_free_text else 1)
                if run is self._runs[-1][1]:
                    shifts = shifts[spare:]
                shift = next((shift for shift in shifts if _has_form(run, fields, place + shift)), None)
                if shift is None:
                    return None
                place, spare = place + shift, spare - shift
                row.update(zip(run, fields[place : place + len(run)], strict=True))
            place, follows_free_text = place + len(run), is_free
        return row


def _has_form(run: list[str], fields: list[str], start: int) -> bool:
    return all(
        _FORMS[column].fullmatch(fields[place].strip()[:1000])
        for place, column in enumerate(run, start)
        if column in _FORMS
    )


def _job(values: dict[str, str], given: set[str], default_id: str) -> TraceJob:
    get = values.get
    if "." in get("id", ""):
        raise BadRow("the row is a step, which runs inside its job")
    try:
        values.update((field, amount) for field, amount in _parse_tres(get("tres", "")) if field not in given)
        submit, start = cells.instant(get("submit", "")), _instant(get("start", ""))
        seconds = _run_time(get("duration"), start, get("end", ""))
        nodes, cpus = max(1, _count(get("nodes", ""))), _count(get("cpus", ""))
        job = TraceJob(
            get("id", default_id),
            submit,
            seconds,
            time_limit=cells.time_limit(_with_hours(get("timelimit", "0")), bare_unit=60),
            queue=get("queue", ""),
            user=get("user", ""),
            group=get("group", ""),
            cpus=cpus * UNIT,
            memory=_memory(get("memory", ""), cpus, nodes),
            gpus=(_gpus(get("gpus", "")) or nodes * _gpus(get("gpuspernode", ""))) * UNIT,
            nodes=nodes,
            wait=start - submit if start is not None and start >= submit else None,
        )
    except (BadRow, cells.AmbiguousCell) as error:
        raise BadRow(f"a field {error if isinstance(error, BadRow) else 'is ambiguous'}") from None
    if not seconds:
        raise BadRow("the job did not run")
    if not cpus:
        raise BadRow("the job has no CPUs")
    if (
        nodes > MAX_TASKS_PER_EVENT
        or max(job.cpus, job.gpus) > cells.MAX_NUMBER
        or job.memory > cells.MAX_SIZE_BYTES * UNIT
    ):
        raise BadRow("a field is too large")
    return job


@lru_cache(maxsize=4096)
def _parse_tres(text: str) -> tuple[tuple[str, str], ...]:
    amounts = dict(part.partition("=")[::2] for part in text.split(","))
    if typed := sum(_count(count) for name, count in amounts.items() if name.startswith("gres/gpu:")):
        amounts.setdefault("gres/gpu", str(typed))
    return tuple((field, amounts[name]) for field, name in _TRES_NAMES.items() if amounts.get(name))


def _gpus(text: str) -> int:
    """A plain number, or GRES such as `gpu`, `gpu:2` or `gpu:v100:2(IDX:0-1),nic:1`."""
    if not text or text.removesuffix("K").isdigit():
        return _count(text)
    return sum(_count(match[1] or "1") for match in _GPU_GRES.finditer(text[:1000]))


def _instant(text: str) -> float | None:
    return cells.instant(text) if text[:1].isdigit() else None


def _run_time(elapsed: str | None, start: float | None, end: str) -> float:
    if elapsed:
        return cells.duration(_with_hours(elapsed))
    ended = _instant(end)
    return 0.0 if start is None or ended is None else max(0.0, ended - start)


def _with_hours(clock: str) -> str:
    return "0:" + clock if clock.count(":") == 1 else clock


@lru_cache(maxsize=4096)
def _count(text: str) -> int:
    """sacct shortens 2048 to 2K."""
    return cells.size(text or "0", bare_unit=1) // UNIT


def _memory(text: str, cpus: int, nodes: int) -> int:
    """Before Slurm 21.08, a final `c` meant for each CPU and `n` for each node."""
    amount, each = _MEMORY_PER.fullmatch(text[:100]).groups()  # type: ignore[union-attr]
    return cells.size(amount or "0", bare_unit=cells.MIB) * {"c": cpus, "n": nodes, "": 1}[each]

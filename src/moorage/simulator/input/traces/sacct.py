"""Dumps of Slurm's `sacct --parsable2`.

sacct escapes nothing, so a job's name or command line may hold bars and line breaks. Such a row is matched like a
glob: the free-text columns are the stars, and the columns between them must have the form that they always have.
"""

import re
from collections.abc import Iterator
from itertools import groupby

from moorage.model.errors import MoorageError
from moorage.model.events import MAX_TASKS_PER_EVENT
from moorage.model.quantity import UNIT
from moorage.simulator.input.traces import cells
from moorage.simulator.input.traces.table import HEADER_WITHIN_LINES
from moorage.simulator.input.traces.trace import BadRow, Trace, TraceJob, truncated_error

MAX_LINES_PER_ROW = 1000
MAX_EXTRA_SEPARATORS = 1000
COMMAND = "sacct -aXP -S 2024-01-01 -o JobID,User,Group,Account,Submit,Start,End,Elapsed,Timelimit,AllocTRES,ReqTRES"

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


def find_header(content: str) -> int | None:
    for index, line in enumerate(content[:1_000_000].split("\n")[:HEADER_WITHIN_LINES]):
        if "|" in line and {"jobid", "jobidraw"} & set(_columns(line)):
            return index
    return None


def _columns(line: str) -> list[str]:
    return [column.strip().lower() for column in line.split("|")]


def read_sacct(content: str, header: int, source: str) -> Trace:
    lines = content.split("\n")
    trace, columns = Trace(source), _columns(lines[header])
    needs = {
        "Submit": {"submit"},
        "Elapsed": {"elapsed", "elapsedraw", "end"} if "start" in columns else {"elapsed", "elapsedraw"},
        "AllocTRES": {"alloctres", "reqtres", "alloccpus", "ncpus", "reqcpus"},
    }
    if missing := [name for name, choices in needs.items() if choices.isdisjoint(columns)]:
        raise MoorageError(f"{source}, line {header + 1}: the dump lacks {' and '.join(missing)}; use `{COMMAND}`")
    for line, row in _Rows(lines, header, trace):
        try:
            trace.jobs.append(_job(row))
        except BadRow as cause:
            trace.skip(line, cause)
    return trace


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


def _job(row: dict[str, str]) -> TraceJob:
    def first(*columns: str) -> str:
        return next((cell for column in columns if (cell := row.get(column, "").strip())), "")

    job_id = first("jobid", "jobidraw")
    if "." in job_id:
        raise BadRow("the row is a step, which runs inside its job")
    try:
        seconds = _run_time(first("elapsedraw"), first("elapsed"), first("start"), first("end"))
        tres = dict(part.partition("=")[::2] for part in first("alloctres", "reqtres").split(","))
        nodes = max(1, _count(tres.get("node") or first("allocnodes", "nnodes", "reqnodes")))
        cpus = _count(tres.get("cpu") or first("alloccpus", "ncpus", "reqcpus"))
        typed_gpus = (_count(count) for name, count in tres.items() if name.startswith("gres/gpu:"))
        job = TraceJob(
            job_id,
            cells.instant(first("submit")),
            seconds,
            time_limit=cells.time_limit(_with_hours(first("timelimitraw", "timelimit")) or "0", bare_unit=60),
            queue=first("account", "partition"),
            user=first("user", "uid"),
            group=first("group"),
            cpus=cpus * UNIT,
            memory=_memory(tres.get("mem") or first("reqmem"), cpus, nodes),
            gpus=(_count(tres.get("gres/gpu", "")) or sum(typed_gpus)) * UNIT,
            nodes=nodes,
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


def _run_time(raw: str, elapsed: str, start: str, end: str) -> float:
    if raw or elapsed:
        return cells.duration(raw or _with_hours(elapsed))
    return max(0.0, cells.instant(end) - cells.instant(start)) if start[:1].isdigit() and end[:1].isdigit() else 0.0


def _with_hours(clock: str) -> str:
    return "0:" + clock if clock.count(":") == 1 else clock


def _count(text: str) -> int:
    """sacct shortens 2048 to 2K."""
    return cells.size(text or "0", bare_unit=1) // UNIT


def _memory(text: str, cpus: int, nodes: int) -> int:
    """Before Slurm 21.08, a final `c` meant for each CPU and `n` for each node."""
    amount, each = _MEMORY_PER.fullmatch(text[:100]).groups()  # type: ignore[union-attr]
    return cells.size(amount or "0", bare_unit=cells.MIB) * {"c": cpus, "n": nodes, "": 1}[each]

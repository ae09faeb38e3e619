"""The Standard Workload Format of the Parallel Workloads Archive."""

import re

from moorage.model.quantity import UNIT, VCORE
from moorage.model.resources import Resources
from moorage.simulator.input.traces.cells import MAX_SECONDS
from moorage.simulator.input.traces.trace import BadRow, Trace, TraceJob, truncated_error

FIELDS = 18
_ROW = re.compile(r"^[ \t]*(?:-?[\d.]+[ \t]+){17}-?[\d.]+[ \t]*$", re.MULTILINE)
_COMMENT = re.compile(r"\s*; ?\s*(Version|Computer|MaxProcs|MaxNodes|MaxJobs):")
_SIZE = re.compile(r";\s*(MaxProcs|MaxNodes):\s*(\d{1,9})\b", re.IGNORECASE)
_QUEUE = re.compile(r";\s*Queue:\s*(\d+)\s+([A-Za-z][\w-]*)$")


def is_swf(content: str) -> bool:
    return bool(_COMMENT.match(content[:1000]) or _ROW.search(content[:100_000]))


def read_swf(content: str, source: str) -> Trace:
    trace = Trace(source)
    sizes: dict[str, int] = {}
    queues: dict[str, str] = {}
    lines = content.split("\n")
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.startswith(";"):
            if size := _SIZE.match(line):
                sizes[size[1].lower()] = int(size[2])
            elif queue := _QUEUE.match(line):
                queues[queue[1]] = queue[2]
        elif fields := line.split():
            if len(fields) < FIELDS and number == len(lines):
                raise truncated_error(source, number)
            try:
                trace.jobs.append(_job(fields, queues))
            except BadRow as cause:
                trace.skip(number, cause)
    widest = max((job.cpus for job in trace.jobs), default=0)
    trace.machine = Resources({VCORE: sizes.get("maxprocs", 0) * UNIT or max(sizes.get("maxnodes", 0) * UNIT, widest)})
    trace.is_single_pool = True
    return trace


def _job(fields: list[str], queues: dict[str, str]) -> TraceJob:
    if len(fields) < FIELDS:
        raise BadRow(f"there are fewer than {FIELDS} fields")
    try:
        submit, wait, run, limit = float(fields[1]), float(fields[2]), float(fields[3]), float(fields[8])
        given, asked = float(fields[4]), float(fields[7])
    except ValueError:
        raise BadRow("a field is not a number") from None
    processors = asked if asked > 0 else given
    if submit < 0:
        raise BadRow("the submit time is unknown")
    if run <= 0:
        raise BadRow("the job did not run, or its run time is unknown")
    if processors < 1:
        raise BadRow("the number of processors is unknown")
    if not (submit + run + abs(limit) < MAX_SECONDS and processors < 1e9):
        raise BadRow("a number is too large")
    user, group, queue = fields[11], fields[12], fields[14]
    return TraceJob(
        fields[0],
        submit,
        run,
        time_limit=limit if limit > 0 else None,
        queue="" if queue == "-1" else queues.get(queue) or f"q{queue}",
        user="" if user == "-1" else f"u{user}",
        group="" if group == "-1" else f"g{group}",
        cpus=int(processors) * UNIT,
        nodes=None,
        wait=wait if 0 <= wait < MAX_SECONDS else None,
    )

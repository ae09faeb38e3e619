"""Lists jobs, also those that have ended: sacct [OPTION...]"""

import math
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from moorage.model.errors import quoted
from moorage.slurm import CLUSTER_NAME
from moorage.slurm.columns import escaped
from moorage.slurm.ids import read_target, split_list
from moorage.slurm.options import Given, Options, refuse_arguments, unsupported
from moorage.slurm.records import Record, find
from moorage.slurm.session import client, print_lines
from moorage.slurm.units import format_duration, format_memory, format_moment, read_moment

T = TypeVar("T")

OPTIONS = Options("""
    --jobs,-j=+ --user,--uid,-u=+ --allusers,-a --name= --partition,-r=+ --account,--accounts,-A=+
    --states,--state,-s=+ --starttime,-S= --endtime,-E= --format,--fields,-o=+ --brief,-b --helpformat,-e --noheader,-n
    --parsable,-p --parsable2,-P --delimiter= --allocations,-X --clusters,-M= --allclusters,-L --local --duplicates,-D
    --noconvert
""")
DEFAULT_FORMAT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"


class Field(NamedTuple, Generic[T]):
    width: int
    """A negative one sets the value to the left."""
    value: Callable[[T], object]


def resources(record: Record) -> str:
    amounts = {
        "cpu": record.cpus(),
        "gres/gpu": record.gpus(),
        "mem": record.memory() and format_memory(record.memory()),
    }
    return ",".join(f"{name}={amount}" for name, amount in (amounts | {"node": record.nodes()}).items() if amount)


def _cpu_time(record: Record) -> str:
    seconds = record.source.cpu_seconds
    return f"{int(seconds // 60):02}:{seconds % 60:06.3f}" if 0 < seconds < 3600 else format_duration(seconds)


FIELDS: dict[str, Field[Record]] = {
    "JobID": Field(-12, Record.id),
    # Snakemake looks for each task under `12_3` here, and takes the array's own row for those that have none.
    "JobIDRaw": Field(-12, lambda r: r.job.id if r.is_group else r.id()),
    "JobName": Field(10, lambda r: r.job.name),
    "User": Field(9, lambda r: r.job.user),
    "Partition": Field(10, Record.partition),
    "Account": Field(10, Record.account),
    "WCKey": Field(10, Record.wckey),
    "Comment": Field(14, lambda r: r.job.request.comment or ""),
    "WorkDir": Field(20, Record.directory),
    "Cluster": Field(10, lambda _: CLUSTER_NAME),
    "QOS": Field(10, lambda _: "normal"),
    "Priority": Field(10, lambda r: r.job.request.priority),
    "State": Field(10, lambda r: "RUNNING" if r.state == "COMPLETING" else r.state),
    "ExitCode": Field(8, Record.exit_code),
    "DerivedExitCode": Field(15, Record.exit_code),
    "Reason": Field(22, Record.reason),
    "NodeList": Field(15, lambda r: r.node_list() or "None assigned"),
    "NNodes": Field(8, Record.nodes),
    "AllocNodes": Field(10, lambda r: r.nodes() if r.start else 0),
    "NTasks": Field(8, lambda r: r.tasks()),
    "NCPUS": Field(10, Record.cpus),
    "AllocCPUS": Field(10, Record.cpus),
    "ReqCPUS": Field(8, Record.cpus),
    "ReqMem": Field(10, lambda r: format_memory(r.memory())),
    "ReqTRES": Field(10, resources),
    "AllocTRES": Field(10, lambda r: resources(r) if r.start else ""),
    "Submit": Field(19, lambda r: format_moment(r.job.submitted)),
    "Start": Field(19, lambda r: format_moment(r.start, "None" if r.end else "Unknown")),
    "End": Field(19, lambda r: format_moment(r.end)),
    "Elapsed": Field(10, lambda r: format_duration(r.elapsed())),
    "ElapsedRaw": Field(10, lambda r: int(r.elapsed())),
    "Timelimit": Field(10, lambda r: format_duration(r.job.request.time)),
    "TimelimitRaw": Field(12, lambda r: math.ceil(r.job.request.time / 60) if r.job.request.time else "UNLIMITED"),
    "CPUTime": Field(10, lambda r: format_duration(int(r.elapsed()) * r.cpus())),
    "CPUTimeRAW": Field(10, lambda r: int(r.elapsed()) * r.cpus()),
    "TotalCPU": Field(10, _cpu_time),
    "MaxRSS": Field(10, lambda r: f"{r.source.peak_memory // 1024}K" if r.source.peak_memory else ""),
}


def main(given: Given, arguments: list[str]) -> None:
    refuse_arguments(arguments)
    if "helpformat" in given:
        return print_lines(sorted(FIELDS))
    default = "JobID,State,ExitCode" if "brief" in given else os.environ.get("SACCT_FORMAT") or DEFAULT_FORMAT
    return print_lines(format_report(given, given.get("format", default), FIELDS, _records(given)))


def _records(given: Given) -> list[Record]:
    """Steps are not recorded, so an id such as `12.0` has no record."""
    targets = [read_target(text) for text in split_list(given.get("jobs", "")) if "." not in text]
    if "jobs" in given and not targets:
        return []
    is_root = os.geteuid() == 0 and client().is_local
    if "allusers" in given:
        given.pop("user", None)
    elif not (targets or "user" in given or is_root):
        given["me"] = ""
    since, until = given.read("starttime", read_moment), given.read("endtime", read_moment) or math.inf
    if since is None and not targets:
        since = time.time() if "states" in given else time.mktime((*time.localtime()[:3], 0, 0, 0, 0, 0, -1))
    if given.get("endtime") == "now":
        until = math.inf  # The server's clock may be ahead.
    return [record for record in find(given, targets or None, since=since) if record.job.submitted <= until]


def format_report(given: Given, layout: str, fields: dict[str, Field[T]], rows: Sequence[T]) -> list[str]:
    """By --noheader, --parsable, --parsable2 and --delimiter. `layout` is such as `JobID,State%20`."""
    columns = [_column(text, fields) for text in re.findall(r"[^,\s]+", layout)]
    is_parsable, delimiter = given.keys() & {"parsable", "parsable2"}, given.get("delimiter", "|")
    marks = "".join(mark for mark in delimiter if not mark.isalnum()) if is_parsable else ""
    lines = [[escaped(str(field.value(row)), marks) for _, field in columns] for row in rows]
    if "noheader" not in given:
        rule = [] if is_parsable else [["-" * abs(field.width) for _, field in columns]]
        lines = [[name if is_parsable else name[: abs(field.width) or None] for name, field in columns], *rule, *lines]
    if is_parsable:
        return [delimiter.join(line) + delimiter * ("parsable2" not in given) for line in lines]
    return ["".join(_fit(text, field.width) for text, (_, field) in zip(line, columns, strict=True)) for line in lines]


def _column(text: str, fields: dict[str, Field[T]]) -> tuple[str, Field[T]]:
    """A name may be shortened."""
    if match := re.fullmatch(r"(\w+)(?:%(-?[0-9]{1,4}))?", text.lower()):
        for name in sorted(fields, key=lambda name: name.lower() != match[1]):
            if name.lower().startswith(match[1]):
                return name, Field(int(match[2] or fields[name].width), fields[name].value)
    raise unsupported(f"the field {quoted(text)}", f"it has {', '.join(fields)}")


def _fit(text: str, width: int) -> str:
    if 0 < abs(width) < len(text):
        text = text[: abs(width) - 1] + "+"
    return f"{text.rjust(width) if width > 0 else text.ljust(-width)} "

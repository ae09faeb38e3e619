"""Lists the jobs that wait or run: squeue [OPTION...]"""

import time
from collections.abc import Callable
from typing import Any

from moorage.model.errors import MoorageError, quoted
from moorage.slurm.columns import Field, format_table
from moorage.slurm.ids import read_targets
from moorage.slurm.options import Given, Options, refuse_arguments, unsupported
from moorage.slurm.records import CODES, MIN_JOB_AGE, Record, find
from moorage.slurm.session import client, print_lines
from moorage.slurm.units import format_duration, format_memory, format_moment

OPTIONS = Options("""
    --jobs,-j=+ --user,-u=+ --me --name,-n= --partition,-p=+ --account,-A=+ --states,-t=+ --format,-o= --Format,-O=
    --long,-l --noheader,-h --array,-r --sort,-S= --all,-a --local --clusters,-M= --only-job-state --noconvert
""")

DEFAULT_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
LONG_FORMAT = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"

FIELDS: dict[str, Field[Record]] = {
    "i": Field("JOBID", Record.id, "JobArrayID"),
    "A": Field("JOBID", lambda r: r.job.id, "JobID"),
    "F": Field("ARRAY_JOB_ID", lambda r: r.job.id, "ArrayJobID"),
    "K": Field("ARRAY_TASK_ID", lambda r: r.index() or "N/A", "ArrayTaskID"),
    "j": Field("NAME", lambda r: r.job.name, "Name", is_text=True),
    "u": Field("USER", lambda r: r.job.user, "UserName", is_text=True),
    "P": Field("PARTITION", Record.partition, "Partition", is_text=True),
    "a": Field("ACCOUNT", lambda r: r.account() or "(null)", "Account", is_text=True),
    "w": Field("WCKEY", lambda r: r.wckey() or "(null)", "WCKey", is_text=True),
    "k": Field("COMMENT", lambda r: r.job.request.comment or "(null)", "Comment", is_text=True),
    "Z": Field("WORK_DIR", lambda r: r.directory() or "(null)", "WorkDir", is_text=True),
    "q": Field("QOS", lambda _: "normal", "QOS"),
    "t": Field("ST", lambda r: CODES[r.state], "StateCompact"),
    "T": Field("STATE", lambda r: r.state, "State"),
    "r": Field("REASON", Record.reason, "Reason"),
    "R": Field("NODELIST(REASON)", lambda r: r.node_list() or f"({r.reason()})", "ReasonList"),
    "E": Field("DEPENDENCY", lambda r: r.dependencies() or "(null)", "Dependency"),
    "N": Field("NODELIST", Record.node_list, "NodeList"),
    "B": Field("EXEC_HOST", lambda r: r.node_list() or "n/a", "BatchHost"),
    "D": Field("NODES", Record.nodes, "NumNodes"),
    "C": Field("CPUS", Record.cpus, "NumCPUs"),
    "c": Field("MIN_CPUS", Record.cpus, "MinCpus"),
    "m": Field("MIN_MEMORY", lambda r: format_memory(r.memory()), "MinMemory"),
    "b": Field("TRES_PER_NODE", lambda r: f"gres:gpu:{r.gpus()}" if r.gpus() else "N/A", "tres-per-node"),
    "Q": Field("PRIORITY", lambda r: r.job.request.priority, "PriorityLong"),
    "M": Field("TIME", lambda r: format_duration(r.elapsed(), short=True) if r.start else "0:00", "TimeUsed"),
    "l": Field("TIME_LIMIT", lambda r: format_duration(r.job.request.time, short=True), "TimeLimit"),
    "L": Field("TIME_LEFT", lambda r: format_duration(r.time_left(), short=True), "TimeLeft"),
    "V": Field("SUBMIT_TIME", lambda r: format_moment(r.job.submitted), "SubmitTime"),
    "S": Field("START_TIME", lambda r: format_moment(r.start, "N/A"), "StartTime"),
    "e": Field("END_TIME", lambda r: format_moment(r.expected_end(), "N/A"), "EndTime"),
}

_STATE_ORDER = {state: position for position, state in enumerate(CODES)}
_SORT_KEYS: dict[str, Callable[[Record], Any]] = {
    "i": lambda r: (r.job.id, r.indices[:1]),
    "t": lambda r: _STATE_ORDER[r.state],
    "T": lambda r: _STATE_ORDER[r.state],
    "p": lambda r: r.job.request.priority,
    "m": Record.memory,
    "M": Record.elapsed,
    "l": lambda r: r.job.request.time or float("inf"),
    "L": lambda r: (r.time_left() is None, r.time_left()),
}


def main(given: Given, arguments: list[str]) -> None:
    refuse_arguments(arguments)
    targets = read_targets(given["jobs"]) if "jobs" in given else None
    since = time.time() - MIN_JOB_AGE if "states" in given else None
    records = find(given, targets, since=since, unfinished=since is None, each_task="array" in given)
    if targets and len(targets) == 1 and not records and not client().jobs(ids=[targets[0].job]).jobs:
        raise MoorageError("slurm_load_jobs error: Invalid job id specified")
    for key in reversed(given.list("sort") or ["P", "t", "-p"]):
        if (letter := key.lstrip("+-")) not in _SORT_KEYS.keys() | FIELDS.keys():
            raise unsupported(f"sorting by {quoted(key)}")
        records.sort(key=_SORT_KEYS.get(letter) or FIELDS[letter].value, reverse=key.startswith("-"))  # type: ignore[arg-type]
    date = [time.ctime()] if "long" in given and "noheader" not in given else []
    print_lines(date + format_table(given, LONG_FORMAT if "long" in given else DEFAULT_FORMAT, FIELDS, records))

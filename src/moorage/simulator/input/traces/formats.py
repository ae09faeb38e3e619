"""Detects the format of a trace."""

import re

from moorage.model.errors import MoorageError
from moorage.simulator.input.column_options import ColumnOptions
from moorage.simulator.input.traces import sacct
from moorage.simulator.input.traces.headings import JOBS
from moorage.simulator.input.traces.job_table import read_job_table
from moorage.simulator.input.traces.swf import is_swf, read_swf
from moorage.simulator.input.traces.table import Table
from moorage.simulator.input.traces.trace import Trace

_CSV = "a CSV with a header such as `id,submit,duration,queue,cpus,memory,gpus`"
_UNSUPPORTED = {
    r"\A\s*(?=([^|\n]*\|){3})(?:.*\d{4}-\d\d-\d\dT\d\d:)": (
        "this looks like a dump of sacct without its header (--noheader). Add a first line with the names of its "
        f"fields, separated by bars, or dump again with `{sacct.COMMAND}`"
    ),
    r"^ *JobID .*\n-+ -+": f"this is the aligned output of sacct, which cuts values short; use `{sacct.COMMAND}`",
    r"^\d\d/\d\d/\d{4} \d\d:\d\d:\d\d;[A-Za-z];": (
        f"this is a PBS or Torque accounting log. Convert its `E` records to {_CSV}, from ctime, "
        "resources_used.walltime, queue and Resource_List"
    ),
    r'^"JOB_FINISH2?" ': f"this is an LSF accounting log (lsb.acct). Convert it to {_CSV}",
    r"^JobId=\d+ ": f"this is the output of scontrol, or Slurm's job completion log; use `{sacct.COMMAND}`",
    r"^apiVersion: ": "this is a Kubernetes manifest; give a ConfigMap to --config, or take a `moorage snapshot`",
    r"^partitions:": "this is a configuration; give it to --config, beside a trace of jobs",
}


def read_trace(content: str, source: str, options: ColumnOptions) -> Trace:
    trace = _read(content, source, options)
    trace.finish()
    return trace


def _read(content: str, source: str, options: ColumnOptions) -> Trace:
    if is_swf(content):
        return read_swf(content, source)
    table = Table.find(content, source, lambda key: key in options.keys or JOBS.column(key) or sacct.is_field(key))
    if table:
        return sacct.read_sacct(table, options) if sacct.is_dump(table) else read_job_table(table, options)
    for form, advice in _UNSUPPORTED.items():
        if match := re.search(form, content[:20_000], re.MULTILINE):
            line = content.count("\n", 0, match.start()) + 1
            raise MoorageError(f"{source}, line {line}: {advice}")
    raise MoorageError(
        f"{source}, line 1: this is no format that can be replayed. Expected a workload (one JSON object a line), an "
        f"SWF log, a dump of `sacct --parsable2` with its header, or {_CSV}. --column NAME=HEADING reads other headings"
    )

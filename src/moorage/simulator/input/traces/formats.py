"""Detects the format of a trace."""

from collections.abc import Sequence

from moorage.model.errors import MoorageError
from moorage.simulator.input.traces import sacct
from moorage.simulator.input.traces.convert import to_workload
from moorage.simulator.input.traces.job_table import JOB_COLUMNS, read_job_table
from moorage.simulator.input.traces.nodes import read_nodes
from moorage.simulator.input.traces.swf import is_swf, read_swf
from moorage.simulator.input.traces.table import Table
from moorage.simulator.input.traces.trace import Trace
from moorage.simulator.input.workload import Workload

_ONLY_IN_NODE_LISTS = {"sn", "node", "nodename", "hostname", "host", "nodenum", "rack", "model"}


def read_trace(content: str, source: str, nodes: Sequence[str]) -> Workload:
    cluster = read_nodes(nodes)
    return to_workload(_trace(content, source), cluster)


def _trace(content: str, source: str) -> Trace:
    if is_swf(content):
        return read_swf(content, source)
    if (header := sacct.find_header(content)) is not None:
        return sacct.read_sacct(content, header, source)
    if table := Table.find(content, source, JOB_COLUMNS):
        table.bind(JOB_COLUMNS)
        if _ONLY_IN_NODE_LISTS.intersection(table.keys) and not table.fields.keys() & {"submit", "duration"}:
            raise MoorageError(f"{source} lists nodes and not jobs; give it to --nodes, beside a trace of jobs")
        return read_job_table(table)
    raise MoorageError(
        f"{source}, line 1: this is no format that can be replayed. Expected a workload (one JSON object a line), an "
        "SWF log, a dump of `sacct --parsable2` with its header, or a CSV with a header such as "
        "`id,submit,duration,queue,cpus,memory,gpus`"
    )

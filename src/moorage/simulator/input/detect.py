"""Reading a workload or a trace, whose format is recognised from its content."""

import codecs
import re
from collections.abc import Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING

from msgspec.structs import replace

from moorage.model.errors import MoorageError
from moorage.model.events import SetNode
from moorage.simulator.input.column_options import ColumnOptions
from moorage.simulator.input.files import decode_text, read_bytes
from moorage.simulator.input.workload import Workload, parse_workload

# The readers of traces are imported late, because they would add a twentieth to the time of a plain workload.
if TYPE_CHECKING:
    from moorage.simulator.input.traces.trace import Trace


def read_workload(path: str | PathLike[str], nodes: Sequence[str] = (), columns: Sequence[str] = ()) -> Workload:
    """`nodes` and `columns` are as `--nodes` and `--column` take them."""
    options = ColumnOptions(columns)
    cluster = read_cluster(nodes, options)
    content = read_input(fspath(path), options)
    options.check_all_found()
    return on_nodes(content, cluster)


def read_input(path: str, options: ColumnOptions) -> "Workload | Trace":
    content = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    if not content or content.isspace():
        raise MoorageError(f"{path} is empty")
    if re.match(rb"\s*\{", content):
        return parse_workload(content, path)
    text = decode_text(content, path)
    if re.match(r"\s*\[\s*\{", text):
        raise MoorageError(f"{path}, line 1: this is a JSON array; write each event on its own line, without commas")
    if re.search(r'^\{\s*"(at|type)"', text[:1000], re.MULTILINE):
        return parse_workload(text.encode(), path)
    from moorage.simulator.input.traces.formats import read_trace

    return read_trace(text, path, options)


def read_cluster(descriptions: Sequence[str], options: ColumnOptions | None = None) -> list[SetNode]:
    if not descriptions:
        return []
    from moorage.simulator.input.traces.nodes import read_nodes

    return read_nodes(descriptions, options)


def on_nodes(content: "Workload | Trace", nodes: list[SetNode]) -> Workload:
    """The nodes are a trace's cluster, or an addition to a workload's."""
    if isinstance(content, Workload):
        return replace(content, events=[*nodes, *content.events]) if nodes else content
    from moorage.simulator.input.traces.convert import to_workload

    return to_workload(content, nodes)

"""Reading a workload or a trace, whose format is recognised from its content."""

import codecs
import re
from collections.abc import Sequence
from os import PathLike, fspath

from msgspec.structs import replace

from moorage.model.errors import MoorageError
from moorage.simulator.input.files import decode_text, read_bytes
from moorage.simulator.input.workload import Workload, parse_workload


def read_workload(path: str | PathLike[str], nodes: Sequence[str] = ()) -> Workload:
    """`nodes` are descriptions as `--nodes` takes them: a trace's cluster, or an addition to a workload's."""
    return parse_file(read_bytes(fspath(path)), fspath(path), nodes)


def parse_file(content: bytes, path: str, nodes: Sequence[str] = ()) -> Workload:
    content = content.removeprefix(codecs.BOM_UTF8)
    if not content or content.isspace():
        raise MoorageError(f"{path} is empty")
    if re.match(rb"\s*\{", content):
        return with_nodes(parse_workload(content, path), nodes)
    text = decode_text(content, path)
    if re.match(r"\s*\[\s*\{", text):
        raise MoorageError(f"{path}, line 1: this is a JSON array; write each event on its own line, without commas")
    if re.search(r'^\{\s*"(at|type)"', text[:1000], re.MULTILINE):
        return with_nodes(parse_workload(text.encode(), path), nodes)
    # The readers of traces would add a twentieth to the time of a plain workload.
    from moorage.simulator.input.traces.formats import read_trace

    return read_trace(text, path, nodes)


def with_nodes(workload: Workload, nodes: Sequence[str]) -> Workload:
    if not nodes:
        return workload
    from moorage.simulator.input.traces.nodes import read_nodes

    return replace(workload, events=[*read_nodes(nodes), *workload.events])

"""The cluster that `--nodes` describes: a CSV list, an hwloc description, or sizes written out."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from moorage.model.errors import MoorageError, quoted
from moorage.model.events import SetNode
from moorage.model.quantity import GPU, MEMORY, UNIT, VCORE
from moorage.model.resources import NOTHING, Resources
from moorage.model.topology import Device
from moorage.simulator.input.column_options import ColumnOptions, key
from moorage.simulator.input.files import decode_text, read_bytes
from moorage.simulator.input.traces import cells
from moorage.simulator.input.traces.fields import Fields
from moorage.simulator.input.traces.headings import NODES, RESOURCES
from moorage.simulator.input.traces.table import Table, is_total
from moorage.simulator.input.traces.trace import EIGHT_GPUS, BadRow

MAX_NODES = 200_000
MAX_GPUS_PER_NODE = 1024
MODEL_LABEL = "model"
OWNER_LABEL = "guaranteed_to"
_USAGE = (
    "write a file or sizes, with a count in front if you like: nodes.csv, 4xdgx.xml or 16xcpus=64,memory=256Gi,gpus=8"
)
_COUNTED = re.compile(r"(\d{1,9})\s*x\s*(.+)", re.DOTALL)


def read_nodes(descriptions: Sequence[str], options: ColumnOptions | None = None) -> list[SetNode]:
    """Nodes of a type are numbered after its name: `node1`, `node2`."""
    nodes: dict[str, SetNode] = {}
    numbers: Counter[str] = Counter()
    for description in descriptions:
        for place, node, count in _types(description, options or ColumnOptions()):
            if len(nodes) + (count or 0) > MAX_NODES:
                raise MoorageError(f"{place}: a simulated cluster may have at most {MAX_NODES:,} nodes")
            for name in [node.id] if count is None else _numbered(node.id, count, numbers):
                if name in nodes:
                    raise MoorageError(f"{place}: there already is a node called `{name}`")
                nodes[name] = replace(node, id=name)
    if descriptions and not nodes:
        raise MoorageError("--nodes gives no node at all")
    return list(nodes.values())


def _numbered(stem: str, count: int, numbers: Counter[str]) -> list[str]:
    numbers[stem] += count
    joint = "" if stem == "node" else "-"
    return [f"{stem}{joint}{number + 1}" for number in range(numbers[stem] - count, numbers[stem])]


def _types(description: str, options: ColumnOptions) -> Iterator[tuple[str, SetNode, int | None]]:
    """Each kind of node, after the place that describes it, and with its count unless it is one named node."""
    place = f"--nodes {description[:100]}"
    counted = None if Path(description).exists() else _COUNTED.fullmatch(description)
    count, what = (int(counted[1]), counted[2]) if counted else (None, description)
    if not Path(what).exists():
        if "=" not in what:
            raise MoorageError(f"{place}: there is no such file; {_USAGE}")
        yield place, _parse_sizes(what, place), 1 if count is None else count
        return
    path = Path(what)
    content = decode_text(read_bytes(what), what)
    if content.lstrip().startswith("<"):
        from moorage.devices.hwloc import read_hwloc

        yield place, read_hwloc(path).node_event(path.stem, 0), 1 if count is None else count
    elif count is None:
        yield from _parse_node_list(content, str(path), options)
    else:
        raise MoorageError(f"{place}: a list of nodes takes no count; give it a `count` column")


def _parse_sizes(sizes: str, place: str) -> SetNode:
    values: dict[str, Any] = {}
    for part in sizes.split(","):
        name, _, value = map(str.strip, part.partition("="))
        column = NODES.column(key(name))
        if not column or column.field in ("count", *values) or not value:
            raise MoorageError(f"{place}: {quoted(part)} is not one each of cpus=, memory=, gpus=, model= and name=")
        try:
            values[column.field] = column.read(value, False)
        except (BadRow, cells.AmbiguousCell) as error:
            raise MoorageError(f"{place}: {name}: {error}") from None
    return _node(values, {}, place)


def _parse_node_list(content: str, source: str, options: ColumnOptions) -> Iterator[tuple[str, SetNode, int | None]]:
    table = Table.find(content, source, lambda heading: heading in options.keys or NODES.column(heading))
    if table is None:
        raise MoorageError(
            f"{source}: found no header of a node list, such as `name,count,cpus,memory,gpus`; --column NAME=HEADING "
            "reads other headings"
        )
    fields = Fields(table, NODES, options)
    fields.bind_known_headings()
    fields.refuse_unused(RESOURCES)
    read_row = fields.row_reader()
    is_philly = table.keys[:2] == ["vc", "nodenum"]
    label_columns = {place: heading.lower() for place, heading in fields.unbound().items()}
    stated: set[str] = set()
    first_gaps: dict[str, str] = {}
    for line, row in table.rows():
        if is_total(row):
            continue
        place = f"{source}, line {line}"
        try:
            values = read_row(line, row)
        except BadRow as error:
            raise MoorageError(f"{place}: {error}") from None
        if "count" in fields and "count" not in values and row[fields.places["count"]].strip():
            raise MoorageError(f"{place}: the count is not a number")
        stated.update(values)
        first_gaps = {field: place for field in ("cpus", "memory") if field not in values} | first_gaps
        if is_philly:
            values.setdefault("gpus", EIGHT_GPUS[GPU])
        labels = {name: row[column].strip() for column, name in label_columns.items() if row[column].strip()}
        if is_philly and "name" in values:
            values[OWNER_LABEL] = values["name"]
        yield place, _node(values, labels, place), values.get("count", None if "name" in values else 1)
    for field, place in first_gaps.items():
        if field in stated:
            raise MoorageError(
                f"{place}: other nodes state their `{field}` and this one does not; fill it in, or write 0"
            )


def _node(values: dict[str, Any], labels: dict[str, str], place: str) -> SetNode:
    size = Resources({VCORE: values.get("cpus", 0), MEMORY: values.get("memory", 0), GPU: values.get("gpus", 0)})
    if not size:
        raise MoorageError(f"{place}: the node has no `cpus`, `memory` or `gpus`")
    labels = labels | {name: values[name] for name in (MODEL_LABEL, OWNER_LABEL) if name in values}
    return plain_node(values.get("name", "node")[:200], size, labels, place)


def plain_node(name: str, size: Resources, labels: dict[str, str], place: str) -> SetNode:
    """A node without NUMA structure. Its GPUs are devices, so that a share of one cannot straddle two."""
    gpus, fraction = divmod(size.get(GPU, 0), UNIT)
    if fraction or gpus > MAX_GPUS_PER_NODE:
        raise MoorageError(f"{place}: a node has a whole number of GPUs, at most {MAX_GPUS_PER_NODE:,}")
    capacity = Resources({**size, GPU: 0})
    return SetNode(at=0, id=name, capacity=capacity, labels=labels or None, devices=_gpus(gpus) or None)


@lru_cache
def _gpus(count: int) -> tuple[Device, ...]:
    return tuple(Device(f"gpu{number}", GPU) for number in range(count))


def capacity_of(node: SetNode) -> Resources:
    devices = Counter(device.resource for device in node.devices or ())
    return (node.capacity or NOTHING) + Resources(devices) * UNIT

"""`moorage topology`: draw a machine."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import click

from moorage.cli.output import print_json, print_table
from moorage.devices.hardware import Hardware
from moorage.devices.links import nvlinks, shared_bridges
from moorage.model.errors import MoorageError
from moorage.model.quantity import MEMORY, UNIT, round_quantity
from moorage.model.resources import Resources
from moorage.model.text.escaping import plain
from moorage.model.text.wording import counted, number_ranges
from moorage.model.topology import Device, NumaNode, is_gpu

TreeNode = tuple[str, list["TreeNode"]]

_LEGEND = "NVn: n NVLinks   PCI: one PCIe root   NODE: one NUMA node   SYS: farther, or unknown"
_MAX_COLUMNS = 24


@click.command()
@click.option("--from", "source", type=Path, metavar="FILE", help="Read `lstopo --of xml` output, not this machine.")
@click.option("--json", "as_json", is_flag=True, help="Print the fields of a workload's node.")
def topology(source: Path | None, as_json: bool) -> None:
    """Draw a machine's sockets, NUMA nodes, devices and the links between its GPUs."""
    if source:
        from moorage.devices.hwloc import read_hwloc

        hardware = read_hwloc(source)
    else:
        from moorage.devices.discovery import discover

        hardware = discover()
    if as_json:
        print_json(hardware)
        return

    devices = sum((Resources({device.resource: UNIT}) for device in hardware.devices), Resources())
    click.echo(click.style(plain(", ".join(map(str, filter(None, (hardware.capacity, devices))))), bold=True))
    click.echo("\n".join(_draw(_branches(hardware))))
    _print_links(hardware)
    if not source:
        click.echo(f"\nConfinement: {_confinement()}")


def _confinement() -> str:
    """What the running server does. Its cgroup decides that, not the caller's."""
    from moorage.host.client.client import Client
    from moorage.host.supervisor.cgroups import describe_confinement

    try:
        return Client(start_server=False).server_info().confinement
    except MoorageError:
        return f"{describe_confinement(None)}, unless `moorage serve` is started in a delegated cgroup"


def _draw(branches: list[TreeNode], indent: str = "") -> Iterator[str]:
    for position, (text, children) in enumerate(branches, 1):
        last = position == len(branches)
        yield f"{indent}{'└─' if last else '├─'} {plain(text)}"
        yield from _draw(children, indent + ("   " if last else "│  "))


def _branches(hardware: Hardware) -> list[TreeNode]:
    labels = _labels(hardware)

    def devices_on(id: int | None) -> list[TreeNode]:
        here = (device for device in hardware.devices if min(device.numa, default=None) == id)
        return [(_describe_device(device, labels[device.id]), []) for device in here]

    branches: list[TreeNode] = []
    nodes = sorted(hardware.numa, key=lambda node: (node.socket is None, node.socket))
    for socket, members in groupby(nodes, key=lambda node: node.socket):
        inside = [(_describe_node(node), devices_on(node.id)) for node in members]
        branches += inside if socket is None else [(f"socket {socket}", inside)]
    if elsewhere := devices_on(None):
        branches.append(("no known NUMA node", elsewhere))
    return branches


def _labels(hardware: Hardware) -> dict[str, str]:
    """A UUID is too long to head a column."""
    gpus = [device.id for device in hardware.devices if is_gpu(device.resource)]
    short = {id: f"gpu{position}" for position, id in enumerate(gpus) if id.startswith("GPU-")}
    return {device.id: short.get(device.id, device.id) for device in hardware.devices}


def _describe_node(node: NumaNode) -> str:
    cpus = "no CPUs"
    if node.cores:
        cpus = f"CPUs {number_ranges(cpu for core in node.cores for cpu in core)} in {counted(len(node.cores), 'core')}"
    return f"NUMA node {node.id}: {cpus}, {round_quantity(node.memory * UNIT, MEMORY)}"


def _describe_device(device: Device, label: str) -> str:
    details = (
        label,
        device.resource,
        device.address,
        device.model,
        round_quantity(device.memory * UNIT, MEMORY) if device.memory else "",
        device.id if device.id != label else "",
        f"on NUMA nodes {number_ranges(device.numa)}" if len(device.numa) > 1 else "",
        "" if device.healthy else "UNHEALTHY",
    )
    return "  ".join(filter(None, details))


def _print_links(hardware: Hardware) -> None:
    gpus = [device for device in hardware.devices if is_gpu(device.resource)]
    if 1 < len(gpus) <= _MAX_COLUMNS:
        labels = _labels(hardware)
        click.echo()
        rows = ([labels[gpu.id], *(_path(gpu, other) for other in gpus)] for gpu in gpus)
        print_table(["", *(plain(labels[gpu.id]) for gpu in gpus)], rows)
        click.echo(_LEGEND)


def _path(one: Device, other: Device) -> str:
    if one is other:
        return "-"
    if links := nvlinks(one, other):
        return f"NV{links}"
    if shared_bridges(one, other):
        return "PCI"
    return "SYS" if set(one.numa).isdisjoint(other.numa) else "NODE"

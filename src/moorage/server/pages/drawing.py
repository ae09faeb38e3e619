"""The geometry of what the pages draw. Lengths are percentages."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec import Struct

from moorage.config.names import parent_path
from moorage.model.quantity import MEMORY, UNIT, VCORE, is_bytes, round_quantity
from moorage.model.resources import Resources
from moorage.model.text.wording import gpus_first, natural_key
from moorage.model.topology import is_gpu
from moorage.model.views import DeviceView, NodeView, NumaView, QueueView, Sample
from moorage.server.api.node_lists import ListedNode

COLOURS = 10
_MOST_BANDS = 9
_COLUMNS = 400
_GRID_LINES = 4


class Palette:
    """Gives queues colours in the order that it meets them, so that neighbours differ."""

    def __init__(self, first: Iterable[str]) -> None:
        self._numbers = {path: number for number, path in enumerate(first)}

    def __call__(self, path: str | None) -> str:
        if path is None:
            return "other"
        return f"c{self._numbers.setdefault(path, len(self._numbers)) % COLOURS}"


def main_resources(*wanted: Iterable[str], offered: Iterable[str] = ()) -> list[str]:
    """The types that are worth a column, the scarcest kind first. Unusual ones must be wanted to count."""
    names = {name for name in offered if name in (VCORE, MEMORY) or is_gpu(name)}.union(*wanted)
    return gpus_first(names)


class Gauge(Struct, frozen=True):
    """A queue's use against its guarantee and its maximum."""

    within: float
    borrowed: float
    guarantee: float | None
    scale: int
    over: bool
    limited_by: str | None
    """The queue above whose maximum makes `scale` less than the queue's own."""


def gauge(queue: QueueView, resource: str, capacity: Resources) -> Gauge:
    used, guaranteed = queue.used.get(resource, 0), queue.guaranteed.get(resource)
    scale = queue.max.get(resource, capacity.get(resource, 0))
    if parent := queue.limited_by.get(resource):
        scale = min(scale, used + parent.left)
    full = max(scale, used, guaranteed or 0, 1) / 100
    within = used if guaranteed is None else min(used, guaranteed)
    mark = guaranteed / full if guaranteed else None
    return Gauge(within / full, (used - within) / full, mark, scale, used > scale, parent.queue if parent else None)


class Band(Struct, frozen=True):
    queue: str | None
    """None for all the rest."""
    outline: str
    latest: int


class Chart(Struct, frozen=True):
    bands: list[Band]
    capacity: str | None
    levels: list[tuple[float, float]]
    """Heights and the amounts that they stand for."""
    times: list[float]


def use_over_time(samples: Sequence[Sample], under: str, resource: str, start: float, end: float) -> Chart | None:
    """Stacked use of the queues below `under`, or None if they used none."""
    times = [start + (end - start) * column / _COLUMNS for column in range(_COLUMNS + 1)]
    starts = [sample.at for sample in samples]

    def amount(sample: Sample) -> int:
        return sample.used[under].get(resource, 0) if under in sample.used else 0

    # Each column shows its fullest sample, so that a short run is seen however long the period is.
    steps: list[tuple[float, Sample]] = []
    for column, (left, right) in enumerate(pairwise(times)):
        within = samples[max(0, bisect_right(starts, left) - 1) : bisect_right(starts, right)]
        if within and (fullest := max(reversed(within), key=amount)) is not (steps[-1][1] if steps else None):
            steps.append((100 * column / _COLUMNS, fullest))
    if steps and steps[-1][1] is not samples[-1]:
        steps.append((100, samples[-1]))

    def use(queue: str) -> list[int]:
        return [sample.used[queue].get(resource, 0) if queue in sample.used else 0 for _, sample in steps]

    total = use(under)
    if not any(total):
        return None
    capacity = [sample.capacity.get(resource, 0) for _, sample in steps]
    shows_capacity = max(capacity) <= 3 * max(total)
    top = _round_up(max(total + capacity if shows_capacity else total), resource)

    def line(amounts: Sequence[int]) -> str:
        heights = [100 - 100 * amount / top for amount in amounts]
        corners = "".join(f"H{x:g}V{y:.2f}" for (x, _), y in zip(steps, heights, strict=True))
        return f"M{steps[0][0]:g} {heights[0]:.2f}{corners}H100"

    def band(queue: str | None, heights: Sequence[int], latest: int) -> Band:
        return Band(queue, f"{line(heights)}V100H{steps[0][0]:g}Z", latest)

    uses = {queue: use(queue) for queue in _queues_to_stack(under, {q for _, sample in steps for q in sample.used})}
    largest = sorted(uses, key=lambda queue: -sum(uses[queue]))[:_MOST_BANDS]
    bands, stacked = [], [0] * len(steps)
    for queue in sorted((queue for queue in largest if any(uses[queue])), key=natural_key):
        stacked = [below + own for below, own in zip(stacked, uses[queue], strict=True)]
        bands.append(band(queue, stacked, uses[queue][-1]))
    if stacked != total:
        bands.append(band(None, total, total[-1] - stacked[-1]))
    levels = [(100 - 100 * n / _GRID_LINES, top * n / _GRID_LINES) for n in range(_GRID_LINES + 1)]
    return Chart(bands, line(capacity) if shows_capacity else None, levels, times[:: _COLUMNS // 4])


def _queues_to_stack(under: str, paths: set[str]) -> list[str]:
    """The leaves if they are few, or else the queues one level down."""
    below = {path for path in paths if f"{path}.".startswith(f"{under}.")}
    leaves = below - {parent_path(path) for path in below}
    while len(leaves) > _MOST_BANDS and len(children := [p for p in below if parent_path(p) == under]) == 1:
        under = children[0]
    return sorted(leaves if len(leaves) <= _MOST_BANDS else children)


def _round_up(amount: int, resource: str) -> float:
    """A top for the axis whose grid lines fall on round numbers."""
    step = amount / _GRID_LINES / UNIT
    base = 2 if is_bytes(resource) else 10
    power = float(base ** math.floor(math.log(step, base)))
    return next(n for n in (1, 2, 3, 4, 5, 6, 8, 10) if n * power >= step) * power * _GRID_LINES * UNIT


class Cell(Struct, frozen=True, gc=False):
    """A node's square in the overview of the cluster."""

    node: str
    shade: str
    title: str


def node_cell(listed: ListedNode) -> Cell:
    """It is shaded by its free GPUs or, if it has none, by its free CPUs."""
    node, free, total = listed.node, listed.free_gpus, listed.total_gpus
    if total:
        title = f"{free} of {total} {', '.join(count.model for count in listed.gpus)} free"
    else:
        free, total = max(0, node.free.get(VCORE, 0)), node.capacity.get(VCORE, 0)
        title = f"{round_quantity(free)} of {round_quantity(total)} CPUs free"
    shade = "f4" if free == total else f"f{math.ceil(3 * free / total)}"
    return Cell(node.id, shade if node.schedulable and not listed.failed_gpus else "down", f"{node.id}: {title}")


class Zone(Struct, frozen=True):
    numa: NumaView | None
    devices: list[DeviceView]


def sockets_of(node: NodeView) -> dict[int | None, list[Zone]]:
    """The node's NUMA nodes with their devices, by socket. Devices without a known place come last, under None."""
    zones = {numa.id: Zone(numa, []) for numa in node.numa}
    elsewhere = Zone(None, [])
    for device in sorted(
        node.devices, key=lambda device: (not is_gpu(device.resource), device.resource, device.number)
    ):
        (zones.get(device.numa[0], elsewhere) if device.numa else elsewhere).devices.append(device)
    sockets: dict[int | None, list[Zone]] = {}
    for numa in node.numa:
        sockets.setdefault(numa.socket, []).append(zones[numa.id])
    return sockets | ({None: [elsewhere]} if elsewhere.devices else {})

"""Drains: from some time on, no task starts on a node, or on some of its devices. Running tasks continue.

A drained node is cordoned, and a drained device counts as in foreign use. Once every node has a drain, the jobs' gates
also hold back the tasks whose time limits would take them past it.
"""

from math import inf

from msgspec.structs import replace

from moorage.engine.gates.review import gate_of
from moorage.engine.partition.partition import Partition
from moorage.engine.planning.commit import recheck
from moorage.engine.state.timers import DrainStart
from moorage.model.events import Drain, Resume, SetForeign, SetNode


def drain(partition: Partition, event: Drain) -> None:
    """It replaces an earlier drain of the same node or device."""
    start = max(event.start or 0, partition.now)
    for device in event.devices or (None,):
        _remove(partition, event.node, device)
        one = partition.drains[event.node, device] = replace(event, devices=(device,) if device else (), start=start)
        partition.timers.add(start, DrainStart(one, partition.drains))
    update_drained_from(partition)


def resume(partition: Partition, event: Resume) -> None:
    for node, device in list(partition.drains):
        if node == event.node and (not event.devices or device in event.devices):
            _remove(partition, node, device)
    update_drained_from(partition)


def begin_drain(partition: Partition, one: Drain) -> None:
    node_set = partition.node_set
    if one.devices:
        name = _foreign_id(one.node, one.devices[0])
        node_set.add_foreign(SetForeign(name, one.node, devices=one.devices, at=partition.now))
    else:
        node_set.set_node(SetNode(one.node, schedulable=False, at=partition.now), partition.now)
    recheck(partition, node_set.nodes[one.node])


def update_drained_from(partition: Partition) -> None:
    """Called when the drains change, or the nodes while there are drains."""
    drains = (partition.drains.get((node.id, None)) for node in partition.node_set.by_name())
    drained_from = max((inf if one is None or one.start is None else one.start for one in drains), default=inf)
    if drained_from != partition.drained_from:
        partition.drained_from = drained_from
        for job in partition.jobs.values():
            gate_of(partition, job)


def _remove(partition: Partition, node: str, device: str | None) -> None:
    if partition.drains.pop((node, device), None) is None:
        return
    if device:
        partition.node_set.remove_foreign(_foreign_id(node, device), partition.now)
    else:
        partition.node_set.set_node(SetNode(node, schedulable=True, at=partition.now), partition.now)


def _foreign_id(node: str, device: str) -> str:
    return f"drain of {device} on {node}"

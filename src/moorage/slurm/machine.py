"""This machine as Slurm's one node, and its queues as partitions."""

from functools import cache
from typing import NamedTuple

from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.slurm.session import client


class Machine(NamedTuple):
    cpus: int
    used_cpus: int
    memory: int
    gpus: int
    queues: list[str]
    """The paths of those that take jobs."""


@cache
def machine() -> Machine:
    root, *_ = queues = client().queues()
    total = {name: amount // UNIT for name, amount in root.max.items()}
    gpus = sum(amount for name, amount in total.items() if name.endswith("/gpu"))
    used = -(-root.used.get(VCORE, 0) // UNIT)
    leaves = [queue.path for queue in queues if queue.leaf and not queue.draining]
    return Machine(total.get(VCORE, 0), used, total.get(MEMORY, 0), gpus, leaves)

"""The size of the cluster. It is apart from the other views because every simulation needs it, and few need those."""

from moorage.engine.engine import Engine
from moorage.model.resources import NOTHING, Resources


def total_capacity(engine: Engine) -> Resources:
    return sum((partition.capacity for partition in engine.partitions.values()), NOTHING)

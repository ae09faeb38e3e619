"""The nodes on which capacity is kept free for a gang."""

from moorage.engine.engine import Engine
from moorage.engine.state.jobs import RUNNING, TERMINATING


def nodes_held_for_gangs(engine: Engine) -> set[str]:
    """The nodes with a gang's placeholder, nominated member or reservation."""
    held: set[str] = set()
    for partition in engine.partitions.values():
        for gang in [gang for job in partition.jobs.values() if job.gangs for gang in job.gangs]:
            held.update(task.node.id for task in gang.members if task.node and task.state not in (RUNNING, TERMINATING))
            if reservation := partition.reservations.get(gang):
                held.update(node.id for node in reservation.shares)
    return held

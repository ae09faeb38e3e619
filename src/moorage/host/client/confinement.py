"""Which kind of confinement is in force, in words."""

from pathlib import Path

from moorage.host.client.client import Client
from moorage.host.supervisor.cgroups import limits_memory
from moorage.model.errors import MoorageError


def describe() -> str:
    """What the running server does. Its cgroup decides that, not the caller's."""
    try:
        return Client(start_server=False).about().confinement
    except MoorageError:
        return f"{describe_subtree(None)}, unless `moorage serve` is started in a delegated cgroup"


def describe_subtree(subtree: Path | None) -> str:
    if subtree is None:
        return "CPUs are pinned, memory is watched, and a supervisor ends each job's descendants (no cgroup v2)"
    if limits_memory(subtree):
        return f"CPUs are pinned, and cgroup v2 limits memory and ends each job's descendants ({subtree})"
    return f"CPUs are pinned, memory is watched, and cgroup v2 ends each job's descendants ({subtree})"

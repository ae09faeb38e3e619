"""The states of a gang. Each follows from the states of its members, so any event about a member can change it."""

from enum import StrEnum

from moorage.model.reasons import TaskState


class GangState(StrEnum):
    GATED = "gated"
    """Members are behind their job's gate, so none may start."""
    PENDING = "pending"
    """No member is placed, and it is in the pending queue as one unit."""
    NOMINATED = "nominated"
    """Members wait for their victims to leave."""
    RUNNING = "running"
    """Every member runs, or has a placeholder. Only now may its elastic tasks start."""
    DEGRADED = "degraded"
    """Some members are placed and others wait. Those go ahead of the pending queue."""
    TERMINATING = "terminating"
    """Members are being evicted. It waits again when the last has left."""


_PLACED = {TaskState.RUNNING, TaskState.PLACEHOLDER}

# The first row applies for which the gang has a member in each of the row's sets of states.
GANG_TRANSITIONS: tuple[tuple[tuple[set[TaskState], ...], GangState], ...] = (
    (({TaskState.TERMINATING},), GangState.TERMINATING),
    (({TaskState.NOMINATED},), GangState.NOMINATED),
    (({TaskState.GATED},), GangState.GATED),
    (({TaskState.WAITING}, _PLACED), GangState.DEGRADED),
    (({TaskState.WAITING},), GangState.PENDING),
    ((), GangState.RUNNING),
)


def gang_state(members: set[TaskState]) -> GangState:
    return next(state for needed, state in GANG_TRANSITIONS if all(members & each for each in needed))

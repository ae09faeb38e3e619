"""Why a job waits, as values with their numbers. `text.sentences` formats them. Amounts are in thousandths."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from moorage.model.decisions import Preempt
from moorage.model.events import Dependency
from moorage.model.resources import Resources

JobState = Literal["new", "accepted", "running", "completing", "completed", "failed", "rejected"]


class TaskState(StrEnum):
    """A task is allocated, on a node and in its quotas, in every state but the first two and the last."""

    GATED = "gated"
    """A hold, a dependency, a throttle or a drain keeps it out of the pending queue."""
    WAITING = "waiting"
    NOMINATED = "promised"
    """It starts when its victims have left."""
    PLACEHOLDER = "held"
    """A declared gang member that does not exist yet."""
    RUNNING = "running"
    TERMINATING = "leaving"
    """Evicted, but not yet reported gone."""
    DONE = "done"


class Reason(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    pass


class OverQuota(Reason, frozen=True, tag="quota"):
    """A queue's maximum, or a user's or group's limit in that queue, has too little left."""

    queue: str
    resource: str
    limit: int
    used: int
    asked: int
    user: str | None = None
    group: str | None = None


class TooManyJobs(Reason, frozen=True, tag="max-applications"):
    queue: str
    limit: int
    running: int
    user: str | None = None
    group: str | None = None


class Shortage(Struct, frozen=True, omit_defaults=True):
    """How one resource type is short on the nodes that the task may use."""

    resource: str
    asked: int
    nodes: int
    """How many nodes have too little of the resource."""
    free: int
    most_on_one_node: int


class Misalignment(Struct, frozen=True, omit_defaults=True):
    """A node has enough of a resource, but not where or how the task needs it."""

    resource: str
    asked: int
    free: int
    most_together: int
    within: Literal["socket", "NUMA node", "NUMA set", "device"]


class NoRoom(Reason, frozen=True, tag="no-room"):
    """No node can take the task now."""

    nodes: int
    shortages: tuple[Shortage, ...] = ()
    ruled_out: dict[str, int] = {}
    """Node counts by the constraint that excludes them."""
    misalignment: Misalignment | None = None
    never: bool = False
    """The task would fit no present node even if nothing ran there. The amounts are then those of empty nodes."""


class GangIncomplete(Reason, frozen=True, tag="gang"):
    members: int
    fitting: int
    blocker: NoRoom
    """Why the first member without a place has none."""
    same: str | None = None
    never: bool = False


class Reserved(Reason, frozen=True, tag="reserved"):
    """There is free capacity, but it is reserved for a job that ranks earlier."""

    holder: str
    nodes: tuple[str, ...]
    start: float | None = None


class QuotaReserved(Reason, frozen=True, tag="quota-reserved"):
    """A queue's maximum, or a user's or group's limit there, has enough left, but that is kept for a job ahead."""

    holder: str
    queue: str
    user: str | None = None
    group: str | None = None
    start: float | None = None


class AwaitingVictims(Reason, frozen=True, tag="victims-leaving"):
    nodes: tuple[str, ...]
    leaving: int


class AwaitingGang(Reason, frozen=True, tag="gang-first"):
    """A task beyond an elastic gang's minimum waits for that minimum to start."""


class AwaitingTurn(Reason, frozen=True, tag="turn"):
    """Nothing blocks the task; the scheduler has not reached it yet."""


class Held(Reason, frozen=True, tag="held"):
    pass


class AwaitingJobs(Reason, frozen=True, tag="dependency"):
    dependencies: tuple[Dependency, ...]


class Throttled(Reason, frozen=True, tag="max-running"):
    limit: int


class DrainedPart(Struct, frozen=True, omit_defaults=True):
    node: str
    device: str | None = None
    reason: str = ""


class Drained(Reason, frozen=True, tag="drained"):
    parts: tuple[DrainedPart, ...]
    blocker: NoRoom | GangIncomplete | None = None
    """Why the nodes that are not drained have no room now."""
    start: float | None = None
    """The drain is still to come, but the task's time limit would take it past this time."""


Cause = (
    OverQuota
    | TooManyJobs
    | NoRoom
    | GangIncomplete
    | Reserved
    | QuotaReserved
    | AwaitingVictims
    | AwaitingGang
    | AwaitingTurn
    | Held
    | AwaitingJobs
    | Throttled
    | Drained
)


class NoPreemption(Struct, frozen=True, omit_defaults=True):
    """Why preemption does not help."""

    why: Literal[
        "disabled",
        "declined",
        "no-guarantee",
        "guarantee-used",
        "not-guaranteed",
        "delay",
        "limit",
        "protected",
        "reserved",
        "no-victims",
    ]
    queue: str | None = None
    until: float | None = None


class Wait(Struct, frozen=True, omit_defaults=True):
    """Tasks of one job that wait for the same reason."""

    job: str
    tasks: tuple[str, ...]
    resources: Resources
    """What one of the tasks asks for, or for a gang all of them."""
    cause: Cause
    since: float
    holds: dict[str, int] = {}
    """Declared gang members that do not exist yet, by role."""
    needs_nodes: bool = False
    """Quota admits these tasks even after all that waits ahead of them, so more nodes would start them."""
    no_preemption: NoPreemption | None = None
    reserved_nodes: tuple[str, ...] = ()
    expected_start: float | None = None


class Explanation(Struct, frozen=True, omit_defaults=True):
    job: str
    at: float
    state: JobState
    queue: str | None = None
    running: int = 0
    waiting: int = 0
    place_in_line: int | None = None
    """Among the waiting jobs of its queue, from 1."""
    jobs_in_line: int = 0
    waits: tuple[Wait, ...] = ()
    """In the order that they would start; the first has the cause that blocks the job."""
    evictions: tuple[Preempt, ...] = ()
    """The most recent evictions of the job's tasks."""
    message: str | None = None
    """Why the job was rejected or failed, or the last notice."""

    def with_starts(self, starts: Mapping[str, float]) -> "Explanation":
        """`starts` are by task. Those that are not in the future are left out."""
        now = self.at
        waits = (
            replace(wait, expected_start=at) if wait.tasks and (at := starts.get(wait.tasks[0], now)) > now else wait
            for wait in self.waits
        )
        return replace(self, waits=tuple(waits))

"""The raw records of jobs, tasks and gangs. Every other figure in the engine can be recounted from these.

A `Struct` is the quicker to make and a class with slots the quicker to change, so what each start changes has slots.
"""

from __future__ import annotations

from math import inf
from operator import attrgetter
from typing import TYPE_CHECKING, Final

from msgspec import Struct

from moorage.engine.state.gang_states import GangState
from moorage.engine.state.gates import Gate
from moorage.engine.vectors import Vector
from moorage.model.decisions import Preempt
from moorage.model.events import GangSpec, Submit, TaskGroup
from moorage.model.reasons import JobState, TaskState
from moorage.model.runs import Run

if TYPE_CHECKING:
    from moorage.devices.usage import Grant
    from moorage.engine.pending.classes import JobEntries, PendingClass
    from moorage.engine.state.node import Node
    from moorage.engine.state.queues import Queue
    from moorage.engine.state.quota import Quota
    from moorage.engine.state.shapes import Shape

# Reading a member of an enum from its class is slow in Python 3.11, and every start does it.
GATED, WAITING, NOMINATED, PLACEHOLDER, RUNNING, TERMINATING, DONE = TaskState

TASK_TRANSITIONS: Final = {
    GATED: {WAITING},
    WAITING: {GATED, NOMINATED, PLACEHOLDER, RUNNING, DONE},
    NOMINATED: {WAITING, PLACEHOLDER, RUNNING},
    PLACEHOLDER: {WAITING, DONE},
    # A task that is on a node can be reported there again, or as running on another.
    RUNNING: {WAITING, RUNNING, TERMINATING, DONE},
    TERMINATING: {WAITING, RUNNING, TERMINATING, DONE},
    DONE: set(),
}


class Task(Struct, eq=False):
    job: Job
    name: str
    number: int
    spec: TaskGroup
    shape: Shape
    since: float
    """When its latest wait began."""
    state: TaskState = WAITING
    gang: Gang | None = None
    """The gang that it is a member of."""
    elastic_gang: Gang | None = None
    """The gang that it is an elastic task of."""

    job_entries: JobEntries | None = None

    node: Node | None = None
    grant: Grant | None = None
    started: float | None = None
    attempt: int = 1
    run: Run | None = None
    """Its run, once that holds more than these fields do: after an update or an eviction. See `current_run`."""
    deadline: float = inf
    """When its capacity will be free again, by its time limit."""

    def move_to(self, state: TaskState) -> None:
        assert state in TASK_TRANSITIONS[self.state], f"{self} cannot become {state}"
        self.state = state

    def __repr__(self) -> str:
        return f"<task {self.name} {self.state}>"


class Gang(Struct, eq=False):
    """Tasks that start together. While it is pending, `spec`, `shape` and `number` describe its waiting members."""

    job: Job
    rules: GangSpec
    number: int
    spec: TaskGroup
    shape: Shape
    since: float
    state: GangState = GangState.PENDING
    members: dict[Task, None] = {}
    elastic_tasks: dict[Task, None] = {}

    job_entries: JobEntries | None = None

    broken_since: float | None = None
    """Set while some members are placed and others wait."""
    lost_member: bool = False
    placeholders_since: float | None = None

    def waiting(self) -> list[Task]:
        return [member for member in self.members if member.state is WAITING]

    def __repr__(self) -> str:
        return f"<gang of {self.job.id}>"


Unit = Task | Gang
"""What starts, reserves or preempts as one."""
by_number = attrgetter("number")
by_deadline = attrgetter("deadline")


class Job:
    __slots__ = (
        "counts_as_running",
        "entries_by_class",
        "evictions",
        "failed",
        "gangs",
        "gate",
        "groups",
        "id",
        "is_capped",
        "limiting_quotas",
        "log",
        "message",
        "next_number",
        "placeholders",
        "priority",
        "queue",
        "quotas",
        "search_text",
        "serial",
        "state",
        "submitted",
        "succeeded",
        "tags",
        "tasks",
        "used",
        "used_by_services",
        "user",
    )

    def __init__(self, event: Submit, serial: int, queue: Queue, now: float) -> None:
        self.id = event.id
        self.serial = serial
        """Its place in the order of submission."""
        self.queue = queue
        self.user = event.user
        self.groups = event.groups or (event.user,)
        self.tags = event.tags
        self.search_text: str | None = None
        """Kept from the first search on, since a page repeats its search. Cleared when the queue or the tags change."""
        self.submitted = now if event.submitted is None else min(event.submitted, now)
        self.state: JobState = "new"
        self.log: list[tuple[float, JobState]] = [(now, "new")]
        """Its latest changes of state."""
        self.next_number = 0
        self.tasks: dict[str, Task] = {}
        """The tasks that are not done, in the order of their numbers."""
        self.placeholders: dict[str | None, dict[Task, None]] = {}
        """Its declared members that do not exist yet, by role."""
        self.gangs: dict[Gang, None] = {}
        self.gate: Gate[Task] | None = None

        self.quotas: tuple[Quota, ...] = ()
        """Everything that it is charged to: the queues from its leaf up, then its user's and group's limits."""
        self.limiting_quotas: tuple[Quota, ...] = ()
        """The quotas that have a limit, and so can refuse the job."""
        self.is_capped = False
        """Whether any of its quotas has `maxapplications`."""
        self.used: Vector = 0
        self.used_by_services: Vector = 0
        self.counts_as_running = False
        """It counts against `maxapplications`: from its first allocation until it has no task left."""

        self.entries_by_class: dict[PendingClass, JobEntries] = {}
        self.priority: int | None = None
        """The highest priority among its tasks in the pending queue."""

        self.evictions: tuple[Preempt, ...] = ()
        self.message: str | None = None
        self.failed = False
        self.succeeded = True
        """Whether the job has succeeded so far, as a `Dependency` counts it."""

    def __repr__(self) -> str:
        return f"<job {self.id} {self.state}>"


class PastJob(Struct, frozen=True):
    """What is kept of a completed, failed or rejected job."""

    id: str
    queue: str | None
    user: str
    groups: tuple[str, ...]
    submitted: float
    log: list[tuple[float, JobState]]
    next_number: int = 0
    evictions: tuple[Preempt, ...] = ()
    message: str | None = None
    succeeded: bool = False

    @property
    def state(self) -> JobState:
        return self.log[-1][1]


def tasks_of(unit: Unit) -> list[Task]:
    """The tasks that starting this unit would place."""
    if isinstance(unit, Gang):
        return [member for member in unit.members if member.state is WAITING or member.state is NOMINATED]
    return [unit]

"""What the driver has told the engine about each pod and job, and what it owes the cluster in return."""

from __future__ import annotations

import asyncio

from msgspec import Struct

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.sync.task_groups import Role
from moorage.model.decisions import Place
from moorage.model.events import SetForeign, Submit, TaskGroup

UNSCHEDULABLE = "Unschedulable"
"""The one reason that makes autoscalers add nodes."""
OVER_QUOTA = "OverQuota"
SKIPPED = "SchedulingSkipped"
REJECTED = "ApplicationRejected"
MALFORMED = "InvalidAnnotation"
TIMED_OUT = "ResourceReservationTimeout"


class Explanation(Struct, frozen=True, gc=False):
    """Why a pod is not bound. `kind` changes only with the cause, while `message` also has its latest numbers."""

    reason: str
    kind: str
    message: str


class JobRecord(Struct, eq=False):
    header: Submit
    """The job without tasks. Its queue, user and tags are those of its first pod."""
    originator: str
    """The task of the pod that made the job, which may be gone."""
    first_pod: Pod
    roles: dict[str, Role]
    gang_is_submitted: bool = False
    pods: dict[str, PodRecord] = {}
    """By task name."""

    @property
    def declared(self) -> int:
        return sum(role.min_member for role in self.roles.values())

    @property
    def lead_pod(self) -> Pod:
        """The pod that hears about the job as a whole."""
        return (self.pods.get(self.originator) or next(iter(self.pods.values()))).pod


class PodRecord(Struct, eq=False):
    """A pod that is ours to schedule, or that takes room on a node."""

    pod: Pod
    job: JobRecord | None = None
    task: TaskGroup | None = None
    """As the engine has it, but without `node`. None while the engine does not have it."""
    node: str | None = None
    """Where the engine has it."""
    foreign: SetForeign | None = None
    unbookable: bool = False
    """It runs, yet the engine has no queue for it. It takes room all the same, as a foreign pod."""

    bind: Bind | None = None
    """From its placement until the watch shows it bound."""
    failed_binds: int = 0
    rest: str | None = None
    """Why it stays out of line for a while, after failed binds."""
    evicted: bool = False
    nominated: str = ""

    obstacle: Explanation | None = None
    """Why the engine has not been given it."""
    verdict: Explanation | None = None
    """Why it will never run."""
    shown: Explanation | None = None
    shown_at: float = 0


class Bind(Struct, eq=False):
    record: PodRecord
    place: Place
    sent: bool = False
    unsure_until: float = 0
    void: bool = False
    """Nothing more may be sent for it."""
    work: asyncio.Task[None] | None = None

"""What the driver has told the engine about each pod and job, and the writes that are still due."""

from __future__ import annotations

import asyncio

from msgspec import Struct

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.gangs.workload import Role, Workload
from moorage.model.decisions import Place
from moorage.model.events import GangSpec, SetForeign, Submit, TaskGroup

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


class Declaration(Struct, frozen=True):
    """A gang as it is submitted to the engine."""

    rules: GangSpec
    members: list[PodRecord]
    holds: list[Role]
    queue: str | None
    priority: int | None


class JobRecord(Struct, eq=False):
    header: Submit
    """The job without tasks. Its queue, user and tags are those of its first pod."""
    originator: str
    """The task of the pod that made the job, which may be gone."""
    first_pod: Pod
    workload: Workload | None
    declaration: Declaration | None = None
    placeholders: list[TaskGroup] = []
    """As submitted for the declaration."""
    pods: dict[str, PodRecord] = {}
    """By task name."""
    parked: dict[PodRecord, TaskGroup] = {}
    """The tasks that are kept from the engine until the gang is complete."""
    last_arrival: float = 0
    retry: asyncio.TimerHandle | None = None

    @property
    def roles(self) -> dict[str, Role]:
        """What the engine's placeholders stand for."""
        holds = {role.name: role for role in reversed(self.declaration.holds)} if self.declaration else {}
        return holds | (self.workload.roles if self.workload else {})

    @property
    def main_pod(self) -> Pod:
        """The pod that receives the Events about the job as a whole."""
        return (self.pods.get(self.originator) or next(iter(self.pods.values()))).pod


class PodRecord(Struct, eq=False):
    """A pod that is ours to schedule, or that uses capacity on a node."""

    pod: Pod
    job: JobRecord | None = None
    workload: Workload | None = None
    """Its gang, unless that is one of task groups, which only the job's first pod declares."""
    task: TaskGroup | None = None
    """The task as submitted, but without `node`. None while the engine does not have the task."""
    node: str | None = None
    """The node on which the engine has allocated the task."""
    foreign: SetForeign | None = None
    has_no_queue: bool = False
    """The pod runs, but no queue accepts it, so it is counted as a foreign pod."""

    bind: Bind | None = None
    """Set from the pod's placement until the watch shows it bound."""
    failed_binds: int = 0
    backoff: str | None = None
    """Why the pod is backing off after failed binds."""
    evicted: bool = False
    nominated: str = ""

    wait_reason: Explanation | None = None
    """Why the pod has not been submitted to the engine."""
    fatal_reason: Explanation | None = None
    """Why the pod will never run."""
    shown: Explanation | None = None
    shown_at: float = 0

    @property
    def role(self) -> str | None:
        return self.task.role if self.task else None

    @property
    def awaits_submission(self) -> bool:
        return self.task is not None and self.job is None

    def reject(self, reason: str, message: str) -> None:
        """Fail the pod, unless its controller would replace it at once and without end. Such a pod waits instead."""
        explanation = Explanation(reason, reason, message)
        if self.pod.spec.restart_policy == "Always" and self.pod.controller:
            self.wait_reason = explanation
        else:
            self.fatal_reason = explanation


class Bind(Struct, eq=False):
    record: PodRecord
    place: Place
    sent: bool = False
    unsure_until: float = 0
    cancelled: bool = False
    """Nothing more may be sent for this bind."""
    work: asyncio.Task[None] | None = None

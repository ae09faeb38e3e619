"""The engine's output. A decision log is a file of these, one JSON object a line."""

from typing import Literal

from msgspec import Struct

from moorage.model.topology import Claim

EvictionCause = Literal["guarantee", "priority", "required-node", "quota", "broken-gang"]


class BaseDecision(Struct, frozen=True, omit_defaults=True, tag_field="type", gc=False):
    at: float


class Accept(BaseDecision, frozen=True, tag="accept"):
    job: str
    queue: str


class Reject(BaseDecision, frozen=True, tag="reject"):
    """The job, or the tasks that an event would add to it, will never run."""

    job: str
    reason: str


class RejectConfig(BaseDecision, frozen=True, tag="reject-config"):
    reason: str


class RejectNode(BaseDecision, frozen=True, tag="reject-node"):
    node: str
    reason: str


class Place(BaseDecision, frozen=True, tag="place"):
    """Start the task. This is also emitted for a task that arrives already running."""

    job: str
    task: str
    node: str
    devices: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()
    numa: tuple[int, ...] = ()
    claim: Claim | None = None
    """The alternative that the task got. Its devices come last in `devices`, in the order of its requests."""


class Finished(BaseDecision, frozen=True, tag="finish"):
    """A placed task has ended, and its resources are free."""

    job: str
    task: str
    node: str


class Preempt(BaseDecision, frozen=True, tag="preempt"):
    """Stop the task. It keeps its resources until the driver answers with `Requeue` or `End`."""

    job: str
    task: str
    node: str
    cause: EvictionCause
    for_job: str | None = None
    queue: str | None = None
    """The queue whose guarantee is restored, or whose maximum is exceeded."""
    short: tuple[str, ...] = ()
    """The resource types that the eviction frees."""


class Lost(BaseDecision, frozen=True, tag="lost"):
    """The task's node is gone or its start failed, and it waits again."""

    job: str
    task: str
    node: str


class Nominate(BaseDecision, frozen=True, tag="nominate"):
    """The task will start on `node` once its victims have stopped. Without `node`, the nomination is withdrawn."""

    job: str
    task: str
    node: str | None


class Hold(BaseDecision, frozen=True, tag="hold"):
    """A placeholder reserves capacity for a declared gang member. Without `node`, the placeholder is released."""

    job: str
    task: str
    node: str | None


class Drop(BaseDecision, frozen=True, tag="drop"):
    """A waiting task will never run."""

    job: str
    task: str
    cause: Literal["patience", "gang-timeout", "dependency"]


class Notice(BaseDecision, frozen=True, tag="notice"):
    """A message for the job's owner. The driver need not act on it."""

    job: str
    message: str


Decision = (
    Accept | Reject | RejectConfig | RejectNode | Place | Finished | Preempt | Lost | Nominate | Hold | Drop | Notice
)

"""What clients and the server say to each other over the Unix socket.

A connection carries one call. Each message is a line of JSON; open files travel beside its first byte. The answer
is one `Reply`, except that an attached `Enqueue` is answered again whenever the job's state changes.
"""

import socket
import struct
from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

from moorage.host.api.jobs import (
    MAX_TASKS,
    Command,
    Job,
    JobId,
    JobIds,
    Request,
    SignalNumber,
    SignalTarget,
    State,
    TaskCount,
    TaskIndex,
    Text,
    TimeLimit,
)
from moorage.model.events import Name, Priority, Seconds
from moorage.model.history import TraceQuery, UsageQuery
from moorage.model.reasons import Explanation

T = TypeVar("T")

MAX_CALL_BYTES = 16 * 2**20
Count = Annotated[int, Meta(ge=0, le=2**62)]
TaskIndices = Annotated[tuple[TaskIndex, ...], Meta(max_length=MAX_TASKS)]
GpuNumbers = Annotated[tuple[Count, ...], Meta(max_length=1024)]


class BaseCall(Struct, frozen=True, tag=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class GetServerInfo(BaseCall, frozen=True, tag="Hello"):
    pass


class Shutdown(BaseCall, frozen=True, tag="StepDown"):
    """Ask a private server to exit in favour of `moorage serve`."""


class Enqueue(BaseCall, frozen=True):
    """Submit a job. With three open files it is attached to them, and is cancelled if the connection ends."""

    token: Annotated[str, Meta(max_length=64)]
    """Chosen by the client, so that a call repeated after a crash finds the first one's job."""
    request: Request
    command: Command
    terminal: bool = False
    accepted: bool = False
    """A server has accepted it before, so one that does not know the token must not run it a second time."""
    items: list[bytes] = []
    """The lines of `--each`, one for each task."""

    def __post_init__(self) -> None:
        if self.items and (len(self.items) != self.request.count or self.request.index_ranges):
            raise ValueError("a job needs one item for each of its tasks, which count from 0")


class DryRunJob(BaseCall, frozen=True, tag="Rehearse"):
    request: Request


class ListJobs(BaseCall, frozen=True):
    limit: Count | None = None
    user: str | None = None
    queue: str | None = None
    state: State | None = None
    ids: JobIds | None = None
    name: str | None = None
    unfinished: bool = False
    since: Seconds | None = None
    """Leave out the jobs that ended before this time."""
    tasks: bool = False


class Show(BaseCall, frozen=True):
    job: JobId


class Why(BaseCall, frozen=True):
    job: JobId


class AwaitEnd(BaseCall, frozen=True):
    job: JobId
    task: Count | None = None


class OpenLog(BaseCall, frozen=True):
    """The reply is the job, and beside it the task's log if it has one yet."""

    job: JobId
    task: Count


class JobCall(BaseCall, frozen=True):
    """Acts on some tasks of a job, or without `tasks` on the job. The reply is the job, once the change is stored."""

    job: JobId
    tasks: TaskIndices = ()


class CancelJob(JobCall, frozen=True):
    pass


class HoldJob(JobCall, frozen=True):
    pass


class ReleaseJob(JobCall, frozen=True):
    pass


class RequeueJob(JobCall, frozen=True):
    failed: bool = False
    """Only the tasks that have ended without completing."""


class SignalJob(JobCall, frozen=True):
    signal: SignalNumber = 15
    target: SignalTarget | None = None
    """None is `handlers` if any process has one, and otherwise `all`."""


class UpdateJob(BaseCall, frozen=True):
    """Only the fields that are given change."""

    job: JobId
    time: TimeLimit | None = None
    priority: Priority | None = None
    queue: Name | None = None
    max_running: TaskCount | None = None


class CancelAll(BaseCall, frozen=True):
    """Cancel the caller's unfinished jobs. The reply is their ids."""


class ListMine(BaseCall, frozen=True):
    """The reply is the ids of the caller's unfinished jobs."""


class DrainMachine(BaseCall, frozen=True):
    """Start no task on these GPUs, or without any on the machine. The reply is the `ServerInfo`."""

    gpus: GpuNumbers = ()
    start: Seconds | None = None
    reason: Text = ""


class ResumeMachine(BaseCall, frozen=True):
    """End the drains of these GPUs, or without any all drains. The reply is the `ServerInfo`."""

    gpus: GpuNumbers = ()


class ListQueues(BaseCall, frozen=True):
    pass


class GetUsage(BaseCall, frozen=True):
    query: UsageQuery


class GetTrace(BaseCall, frozen=True):
    query: TraceQuery


class PreviewConfig(BaseCall, frozen=True):
    yaml: str
    horizon: Seconds


Call = (
    GetServerInfo
    | Shutdown
    | Enqueue
    | DryRunJob
    | ListJobs
    | Show
    | Why
    | AwaitEnd
    | OpenLog
    | CancelJob
    | HoldJob
    | ReleaseJob
    | RequeueJob
    | SignalJob
    | UpdateJob
    | CancelAll
    | ListMine
    | DrainMachine
    | ResumeMachine
    | ListQueues
    | GetUsage
    | GetTrace
    | PreviewConfig
)


class Reply(Struct, Generic[T], frozen=True, omit_defaults=True):
    value: T | None = None
    error: str | None = None


class ServerInfo(Struct, frozen=True):
    pid: int
    url: str | None
    """Of the pages and the API. A private server has none."""
    confinement: str
    remarks: list[str]
    """Current problems, such as a refused edit of the configuration or a GPU that is used outside the queue."""
    node: str = ""
    """The machine's name."""
    max_grace: float = 0
    drained: bool = False
    """The whole machine is drained now."""
    caller: str = ""
    """Only on a cluster: the name under which it knows the caller."""


class JobStatus(Struct, frozen=True):
    """A job's status. The engine has no explanation of one that has ended."""

    job: Job
    explanation: Explanation | None = None
    awaits: list[int] = []
    """The unfinished jobs that it follows."""


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The user and group id of the other end, as the kernel knows them."""
    layout = struct.Struct("iII")
    _, uid, gid = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return uid, gid

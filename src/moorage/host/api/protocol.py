"""What clients and the server say to each other over the Unix socket.

A connection carries one call. Each message is a line of JSON; open files travel beside its first byte. The answer
is one `Reply`, except that an attached `Enqueue` is answered again whenever the job's state changes.
"""

import socket
import struct
from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

from moorage.host.api.jobs import Command, Job, JobId, Request, State
from moorage.model.events import Seconds
from moorage.model.reasons import Explanation

T = TypeVar("T")

MAX_CALL_BYTES = 16 * 2**20
Count = Annotated[int, Meta(ge=0, le=2**62)]


class BaseCall(Struct, frozen=True, tag=True, forbid_unknown_fields=True):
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


class DryRunJob(BaseCall, frozen=True, tag="Rehearse"):
    request: Request


class ListJobs(BaseCall, frozen=True):
    limit: Count | None = None
    user: str | None = None
    queue: str | None = None
    state: State | None = None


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


class CancelJob(BaseCall, frozen=True):
    job: JobId


class ListQueues(BaseCall, frozen=True):
    pass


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
    | ListQueues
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


class JobStatus(Struct, frozen=True):
    """A job's status. The engine has no explanation of one that has ended, or that `awaits` other jobs."""

    job: Job
    explanation: Explanation | None = None
    awaits: list[int] = []


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The user and group id of the other end, as the kernel knows them."""
    layout = struct.Struct("iII")
    _, uid, gid = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return uid, gid

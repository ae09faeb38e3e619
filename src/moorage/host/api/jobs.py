"""Jobs as their owners describe and see them. The same values are stored, and sent over the socket."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from moorage.model.events import Name, Priority

MAX_TASKS = 100_000
MAX_DEPENDENCIES = 10_000

# Exit statuses for the ends that a program did not choose. They follow the shell and timeout(1).
TIMED_OUT = 124
LOST = 125
CANCELLED = 143

LOG_LOSS = "bytes of output are missing from its log"
"""These words are in the reason of a task whose log is not whole."""

State = Literal["waiting", "running", "completed", "failed", "timed-out", "cancelled", "lost", "preempted"]
JobId = Annotated[int, Meta(ge=0, le=2**62)]
Bytes = Annotated[int, Meta(ge=0, le=2**62)]


class Request(Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    """What a job asks for. Amounts are for each of its tasks."""

    cpus: Annotated[float, Meta(ge=0.01, le=1e9)] = 1
    memory: Bytes = 0
    """0 sets no limit, and sets none aside."""
    gpus: Annotated[float, Meta(ge=0, le=1e9)] = 0
    gpu_memory: Bytes = 0
    time: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    queue: Name | None = None
    priority: Priority = 0
    name: Name | None = None
    count: Annotated[int, Meta(ge=1, le=MAX_TASKS)] = 1
    gang: bool = False
    aligned: bool = False
    after: Annotated[tuple[JobId, ...], Meta(max_length=MAX_DEPENDENCIES)] = ()


class Command(Struct, frozen=True, gc=False):
    """What to run. It is held as bytes, because file names and environments need not be text."""

    words: Annotated[list[bytes], Meta(min_length=1)]
    folder: bytes
    environment: dict[bytes, bytes]
    umask: Annotated[int, Meta(ge=0, le=0o777)]


class Owner(Struct, frozen=True, gc=False):
    name: str
    uid: int
    gid: int
    gids: tuple[int, ...]
    groups: tuple[str, ...]
    """The names that the configuration's ACLs and limits are matched against."""


class Job(Struct, gc=False):
    id: int
    name: str
    user: str
    queue: str
    request: Request
    submitted: float
    attached: bool = False
    """Its input and output are those of a `moorage run`, so it has no log."""
    state: State = "waiting"
    started: float | None = None
    ended: float | None = None
    running: int = 0
    completed: int = 0
    failed: int = 0
    """These three count tasks."""
    exit_status: int | None = None
    """Once the job has ended: 0, or that of the first task to fail."""
    reason: str | None = None
    """Why it did not complete or lacks some output, or else what last happened to it."""


class Task(Struct, gc=False):
    """A task that has been placed at least once."""

    index: int
    state: State
    since: float
    """When it entered its state."""
    starts: int = 0
    cpus: tuple[int, ...] = ()
    numa: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()
    exit_status: int | None = None
    reason: str | None = None


class Details(Struct, frozen=True):
    job: Job
    tasks: list[Task]
    command: Command | None
    """Only for the job's owner and administrators."""


class Listing(Struct, frozen=True):
    jobs: list[Job]
    left_out: int


def task_name(job: int, index: int) -> str:
    return f"{job}-{index}"

"""Jobs as their owners describe and see them. The same values are stored, and sent over the socket."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Annotated, Literal

from msgspec import Meta, Struct

from moorage.model.events import Condition, Name, Priority

MAX_TASKS = 100_000
MAX_TASK_INDEX = 10**9
MAX_INDEX_RANGES = 1000
MAX_DEPENDENCIES = 10_000
MAX_RETRIES = 1000
MAX_TAGS = 64

# Exit statuses for the ends that a program did not choose. They follow the shell and timeout(1).
TIMED_OUT = 124
LOST = 125
CANCELLED = 143

LOG_LOSS = "bytes of output are missing from its log"
"""These words are in the reason of a task whose log is not complete."""

ITEM_MARK = "{}"
"""Stands for a task's line of `--each` in its arguments."""

State = Literal["waiting", "running", "completed", "failed", "timed-out", "cancelled", "preempted", "lost"]
SignalTarget = Literal["handlers", "main", "child-handlers", "all"]
"""Which of a task's processes get a signal: those that have a handler for it, the one that the command started,
those with a handler apart from that one, or all."""

JobId = Annotated[int, Meta(ge=0, le=2**62)]
TaskIndex = Annotated[int, Meta(ge=0, le=MAX_TASK_INDEX)]
TaskCount = Annotated[int, Meta(ge=1, le=MAX_TASKS)]
Bytes = Annotated[int, Meta(ge=0, le=2**62)]
TimeLimit = Annotated[float, Meta(gt=0, le=1e9)]
Delay = Annotated[float, Meta(ge=0, le=1e9)]
SignalNumber = Annotated[int, Meta(ge=1, le=64)]
Text = Annotated[str, Meta(max_length=4096)]
JobIds = Annotated[tuple[JobId, ...], Meta(max_length=MAX_DEPENDENCIES)]
IndexRange = tuple[TaskIndex, TaskIndex, Annotated[int, Meta(ge=1, le=MAX_TASK_INDEX)]]
"""The first index, the last, and the step."""


class EarlySignal(Struct, frozen=True, gc=False):
    """A signal that comes some seconds before the SIGTERM of a time limit or a preemption."""

    number: SignalNumber
    seconds: Delay = 60
    target: SignalTarget = "handlers"


class Request(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """What a job asks for. Amounts are for each of its tasks. A stored job has its queue's defaults filled in."""

    cpus: Annotated[float, Meta(ge=0, le=1e9)] = 0
    """0 asks for the default."""
    memory: Bytes = 0
    """0 sets no limit, and reserves none."""
    gpus: Annotated[float, Meta(ge=0, le=1e9)] = 0
    gpu_memory: Bytes = 0
    time: TimeLimit | None = None
    queue: Name | None = None
    priority: Priority = 0
    name: Name | None = None
    count: TaskCount = 1
    gang: bool = False
    aligned: bool = False
    after: JobIds = ()
    after_any: JobIds = ()
    after_failure: JobIds = ()
    index_ranges: Annotated[tuple[IndexRange, ...], Meta(max_length=MAX_INDEX_RANGES)] = ()
    """The indices of its tasks, in ascending order, if they are not 0 to `count` - 1."""
    max_running: TaskCount | None = None
    retries: Annotated[int, Meta(ge=0, le=MAX_RETRIES)] = 0
    hold: bool = False
    """It was submitted on hold. `Job.held_by` says whether it is held now."""
    requeue: bool = True
    """Whether a preempted task starts again."""
    signal: EarlySignal | None = None
    grace: Delay | None = None
    output: Text | None = None
    error: Text | None = None
    """These two are patterns for `output_paths.expand`."""
    append: bool = False
    comment: Text | None = None
    tags: Annotated[dict[Name, Text], Meta(max_length=MAX_TAGS)] = {}
    """For programs that submit jobs. The server only stores them."""

    def __post_init__(self) -> None:
        if self.index_ranges and (
            self.gang
            or any(before[1] >= after[0] for before, after in pairwise(self.index_ranges))
            or sum(map(len, self._ranges())) != self.count
        ):
            raise ValueError("task indices must ascend and be as many as the tasks, and a gang cannot choose them")
        if self.gang and self.max_running:
            raise ValueError("a gang's tasks all run at once, so --gang cannot go with --max-running")

    def indices(self) -> Iterator[int]:
        return chain.from_iterable(self._ranges())

    def has_task(self, index: int) -> bool:
        return any(index in each for each in self._ranges())

    def dependencies(self) -> list[tuple[int, Condition]]:
        lists: dict[Condition, JobIds] = {"success": self.after, "any": self.after_any, "failure": self.after_failure}
        return [(job, condition) for condition, jobs in lists.items() for job in jobs]

    def _ranges(self) -> list[range]:
        return [range(first, last + 1, step) for first, last, step in self.index_ranges] or [range(self.count)]


class Script(Struct, frozen=True, gc=False):
    """A copy of a script. Each task gets it as a file, whose path is inserted into the command's words."""

    name: bytes
    text: bytes
    position: Annotated[int, Meta(ge=0, le=2**31)]


class Command(Struct, frozen=True, gc=False):
    """What to run. It is held as bytes, because file names and environments need not be text."""

    words: Annotated[list[bytes], Meta(min_length=1)]
    folder: bytes
    environment: dict[bytes, bytes]
    umask: Annotated[int, Meta(ge=0, le=0o777)]
    script: Script | None = None
    on_end: bytes | None = None
    """A line of shell to run once the job has ended."""
    limits: dict[str, tuple[int, int]] = {}
    """The submitter's soft and hard resource limits, by names such as `RLIMIT_NOFILE`. -1 is unlimited."""
    image: str | None = None
    """Only on a cluster. There `folder` may be empty, which leaves the directory to the back end."""


class Owner(Struct, frozen=True, gc=False):
    name: str
    uid: int
    gid: int
    gids: tuple[int, ...]
    groups: tuple[str, ...]
    """The names that the configuration's ACLs and limits are matched against."""


class Job(Struct, omit_defaults=True, gc=False):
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
    cancelled: int = 0
    """These four count tasks. `cancelled` has only those that were cancelled on their own."""
    exit_status: int | None = None
    """Once the job has ended: 0, or that of the first task to fail."""
    reason: str | None = None
    """Why it did not complete or lacks some output, or else what last happened to it."""
    held_by: str | None = None
    last_started: float | None = None
    """When one of its tasks last started, which is when that task's time limit began."""
    gpus: tuple[int, ...] = ()
    """The numbers of the GPUs that it has, or last had."""
    peak_memory: int = 0
    """The most bytes that any one task has used."""
    cpu_seconds: float = 0
    """Of all starts of all tasks."""
    out_of_memory: bool = False

    def time_left(self, now: float) -> float | None:
        if self.running and self.request.time and self.last_started:
            return max(0, self.last_started + self.request.time - now)
        return None


class Task(Struct, gc=False):
    """A task that has been placed, held or cancelled. The others wait, and have no record."""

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
    gpus: tuple[int, ...] = ()
    """The numbers of its `devices`."""
    started: float | None = None
    """Its latest start."""
    retries: int = 0
    held_by: str | None = None
    stopping: Literal["preempt", "requeue", "cancel"] | None = None
    """Why it is being stopped, while it still runs."""
    peak_memory: int = 0
    cpu_seconds: float = 0
    out_of_memory: bool = False


class Details(Struct, frozen=True):
    job: Job
    tasks: list[Task]
    command: Command | None
    """Only for the job's owner and administrators. Of these, only the owner and root get its environment and script."""


class Listing(Struct, frozen=True):
    jobs: list[Job]
    left_out: int
    tasks: dict[int, list[Task]] = {}
    """If they were asked for: the task records of the jobs that have several tasks or chose their indices."""


def task_name(job: int, index: int) -> str:
    return f"{job}-{index}"

"""Read-only views of the engine, and the replies of `/api/v1`. They import no engine, so clients start quickly."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

from moorage.model.decisions import Preempt
from moorage.model.events import Outcome
from moorage.model.reasons import Explanation, JobState, TaskState
from moorage.model.resources import Limit, Resources
from moorage.model.runs import EndCause
from moorage.model.topology import TopologyPolicy

MAX_PAGE = 1000

T = TypeVar("T")


class View(Struct, frozen=True, gc=False):
    pass


class Page(Struct, Generic[T], frozen=True):
    """Part of a list. `total` counts all that match."""

    items: list[T]
    total: int
    offset: int
    exact: bool = True
    """False if counting stopped early, so that `total` is a lower bound. It grows with `offset`."""


class PartitionView(View, frozen=True):
    name: str
    capacity: Resources
    used: Resources
    pending: Resources
    nodes: int
    running_jobs: int
    running_tasks: int
    waiting_tasks: int


class ParentLimit(View, frozen=True):
    queue: str
    left: int
    """In thousandths."""


class QueueView(View, frozen=True):
    path: str
    partition: str
    leaf: bool
    dynamic: bool
    draining: bool
    guaranteed: Limit
    max: Limit
    """The queue's own maximum; for the root, the capacity of the partition."""
    used: Resources
    pending: Resources
    max_jobs: int
    running_jobs: int
    waiting_tasks: int
    admitted_jobs: int = 0
    """Those that count against `max_jobs`: the running ones, and those that have run and now wait again."""
    limited_by: dict[str, ParentLimit] = {}
    """By resource type, where a maximum above the queue leaves it less than its own does."""


class JobView(View, frozen=True):
    id: str
    partition: str
    queue: str | None
    user: str
    state: JobState
    submitted: float
    started: float | None
    ended: float | None
    running: int
    waiting: int
    used: Resources
    pending: Resources
    groups: tuple[str, ...]
    gang: bool
    name: str | None
    """The name that the user gave the job, if it differs from the id."""
    message: str | None


class JobReport(JobView, frozen=True):
    """A job with what its driver and the history know of its end."""

    outcome: Outcome | None = None
    exit_status: int | None = None
    """Only a host gives one for the whole job."""
    completed: int = 0
    failed: int = 0
    """These two count tasks. In a list they are 0 until the job has ended."""
    peak_memory: int = 0
    cpu_seconds: float = 0
    """A host measures these two for attempts that have ended, and keeps them as long as the logs. Not in lists."""

    def plain_state(self) -> str:
        """What people call it: a job whose tasks all wait is waiting, even if it has run before."""
        if self.outcome:
            return self.outcome
        if self.waiting and not self.running:
            return "waiting"
        return "finished" if self.state in ("completing", "completed") else self.state


class JobPage(Page[JobReport], frozen=True):
    searched_since: float | None = None
    """Jobs that ended before this time were not searched. Give it as `ended_before` to search on."""


class TaskView(View, frozen=True):
    name: str
    job: str
    state: TaskState
    resources: Resources
    priority: int
    asked: float
    started: float | None
    node: str | None
    devices: tuple[str, ...]
    cpus: tuple[int, ...]
    numa: tuple[int, ...]
    time_limit: float | None


class Attempt(View, frozen=True):
    """A run as the history has it. After a resize, several have one `attempt`."""

    task: str
    attempt: int
    node: str
    resources: Resources
    devices: tuple[str, ...]
    wait: float
    start: float
    end: float | None
    cause: EndCause | Literal["unknown"] | None
    """`unknown` if it ended in a gap. Its `end` is then the last time that it was known to run."""
    exit_status: int | None


class Holder(View, frozen=True):
    """Who has a device or CPUs. Without `job`, it is something that another scheduler placed."""

    name: str
    job: str | None
    user: str | None
    queue: str | None
    amount: float
    """A share of the device, or a number of CPUs."""
    cpus: tuple[int, ...] = ()


class NumaView(View, frozen=True):
    id: int
    socket: int
    cpus: int
    memory: int
    holders: tuple[Holder, ...]


class DeviceView(View, frozen=True):
    id: str
    resource: str
    numa: tuple[int, ...]
    healthy: bool
    memory: int
    model: str
    holders: tuple[Holder, ...]
    number: int = 0
    """Among the node's devices of its resource type, in PCI order and from 0."""


class GpuCount(View, frozen=True):
    model: str
    total: int
    free: int
    """Whole GPUs that a new task could get."""
    failed: int


class GpuModelView(GpuCount, frozen=True):
    nodes: int
    nodes_by_free: dict[int, int]
    """How many nodes have each number of whole GPUs free."""


class NodeView(View, frozen=True):
    id: str
    partition: str
    schedulable: bool
    capacity: Resources
    used: Resources
    foreign: Resources
    """Taken by what other schedulers placed; not part of `used`."""
    tasks: int
    labels: dict[str, str]
    topology_policy: TopologyPolicy
    numa: tuple[NumaView, ...]
    devices: tuple[DeviceView, ...]
    reserved_for: str | None
    gpus: tuple[GpuCount, ...] = ()


class Sample(View, frozen=True):
    """How a partition was used from `at` until the next sample."""

    at: float
    capacity: Resources
    used: dict[str, Resources]
    """By queue. Idle queues are left out, and so are the deepest of very many."""


class Start(View, frozen=True):
    """Tasks of one job that would start together."""

    at: float
    job: str
    queue: str
    tasks: int
    nodes: tuple[str, ...]
    devices: tuple[str, ...]


class ConfigPreview(View, frozen=True):
    """How the future under a new configuration differs from the future under the present one."""

    at: float
    until: float
    starts: list[Start]
    """Starts that come sooner, or only, under the new configuration."""
    delays: list[Start]
    """Starts under the present configuration that come later, or never, under the new one."""
    evictions: list[Preempt]
    """Evictions that happen only under the new configuration."""
    added_queues: list[str]
    removed_queues: list[str]
    """These queues accept no new jobs, and are removed when their jobs have ended."""
    omitted: int
    """How many entries were left out to keep the reply small."""


class DryRun(View, frozen=True):
    """What would become of a job that was submitted at `at`."""

    at: float
    until: float
    start: Start | None
    """None if the job is rejected, or if no known time limit frees enough capacity by `until`."""
    explanation: Explanation | None
    """Why the job would be rejected, or would not start at once."""
    evictions: list[Preempt] = []

"""The engine's input. A workload, or a recording, is a file of these, one JSON object a line."""

from operator import attrgetter
from typing import Annotated, Literal

from msgspec import Meta, Struct

from moorage.model.constraints import Constraints, Taint
from moorage.model.resources import NOTHING, Resources
from moorage.model.topology import Claim, Container, Device, NumaNode, TopologyPolicy, TopologyScope

MAX_TASKS_PER_EVENT = 2_000_000
MAX_ALTERNATIVES = 256
MAX_LEVELS = 16
ANY_ROLE = "*"
"""In an open gang, the role of holds that any task may draw its size from."""

Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Name = Annotated[str, Meta(min_length=1, max_length=1024)]
Priority = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
Outcome = Literal["completed", "failed", "timed-out", "cancelled", "lost", "preempted"]

Condition = Literal["success", "failure", "any"]

_count_of = attrgetter("count")


class Value(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    pass


class TaskGroup(Value, frozen=True):
    """Equal tasks of one job."""

    resources: Resources
    count: Annotated[int, Meta(ge=0, le=MAX_TASKS_PER_EVENT)] = 1
    priority: Priority = 0
    duration: Seconds | None = None
    """Read by the simulator alone: the engine never looks at it."""
    time_limit: Seconds | None = None
    name: Name | None = None
    """The name of the group's only task, in place of `<job>-<n>`. A name that the job already has is ignored."""
    since: Seconds | None = None
    """When the wait began, or with `node` the run, if that was before this event."""

    required_node: Name | None = None
    selector: dict[str, list[str]] | None = None
    constraints: Constraints | None = None

    originator: bool = False
    preemptible: bool = True
    grace_period: Seconds = 30
    """How long a task may take to stop. Ten minutes after that, preemptors no longer wait for it."""
    may_preempt: bool = True
    critical: bool = False
    """The cluster needs the tasks, so they may evict lower priorities in any queue, without a delay."""
    service: bool = False
    """The tasks are not expected to end, as a Deployment's pods are not, so no reservation waits for them."""

    numa: tuple[int, ...] | None = None
    aligned: bool = False
    """Wait for devices and CPUs on as few NUMA nodes as the machine allows, instead of just preferring that."""
    gpu_memory: Annotated[int, Meta(ge=0, le=2**62)] = 0
    """Bytes on one GPU, charged as a share of the smallest GPU that has that much."""
    containers: tuple[Container, ...] = ()
    claims: Annotated[tuple[Claim, ...], Meta(max_length=MAX_ALTERNATIVES)] = ()
    """Alternatives: besides `resources`, the task gets the devices of the first one that fits a node and its quotas."""

    role: Name | None = None
    """The part of the job's gang that these tasks belong to. A task replaces a placeholder with the same role."""
    hold: bool = False
    """Declared members that do not exist yet: the gang starts only with capacity and quota reserved for them."""

    node: Name | None = None
    """The tasks already run there, on `devices` and `cpus` if those are known."""
    devices: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()
    leaving: bool = False
    """With `node`: the tasks are terminating, so they are not victims and their resources count as being freed."""


class GangSpec(Value, frozen=True):
    same: Name | None = None
    """A node label of which all members share one value."""
    prefer_same: Name | Annotated[tuple[Name, ...], Meta(max_length=MAX_LEVELS)] | None = None
    """Node labels, narrowest first. The gang takes one domain of the first level that has one with the capacity."""
    min: Annotated[int, Meta(ge=1)] | None = None
    """The first so many tasks start together; the others follow one by one as capacity allows."""
    timeout: Seconds = 900
    """How long unused placeholders last, a gang may lack a member, and, with `style`, a gang may wait to start."""
    style: Literal["hard", "soft"] | None = None
    """When the gang times out before it starts, `hard` fails the job and `soft` lets its tasks start singly."""
    evict_if_broken: bool = True
    """A gang that lacks a member for `timeout` is evicted. Otherwise it runs on, and missing members start singly."""
    open: bool = False
    """A later task that has a role and finds no placeholder joins the gang, like a task beyond `min`."""

    @property
    def levels(self) -> tuple[str, ...]:
        """`prefer_same` as a tuple."""
        return (self.prefer_same,) if isinstance(self.prefer_same, str) else self.prefer_same or ()


class Dependency(Value, frozen=True):
    """A job succeeds if each of its tasks runs, and none ends with an outcome other than `completed`."""

    job: Name
    on: Condition = "success"

    def is_met(self, succeeded: bool) -> bool:
        return self.on == "any" or succeeded == (self.on == "success")


class BaseEvent(Value, frozen=True, tag_field="type", kw_only=True):
    at: Seconds


class Configure(BaseEvent, frozen=True, tag="config"):
    """Load a `queues.yaml`, wholly or not at all."""

    yaml: str


class SetNode(BaseEvent, frozen=True, tag="node"):
    """A node, new or known. For a known one, only the fields that are given change."""

    id: Name
    capacity: Resources | None = None
    schedulable: bool | None = None
    labels: dict[str, str] | None = None
    taints: tuple[Taint, ...] | None = None
    numa: tuple[NumaNode, ...] | None = None
    devices: tuple[Device, ...] | None = None
    topology_policy: TopologyPolicy | None = None
    topology_scope: TopologyScope | None = None
    partition: Name | None = None


class RemoveNode(BaseEvent, frozen=True, tag="remove-node"):
    id: Name


class SetForeign(BaseEvent, frozen=True, tag="foreign"):
    """Resources that others use on a node, such as another scheduler's pod. A known id replaces its earlier report."""

    id: Name
    node: Name
    resources: Resources = NOTHING
    devices: tuple[str, ...] = ()
    constraints: Constraints | None = None
    tags: dict[str, str] = {}
    cpus: tuple[int, ...] = ()
    containers: tuple[Container, ...] = ()
    claim: Claim | None = None
    """What is taken of each of `devices`, in their order, if that is not all of it. `resources` includes its charge."""


class RemoveForeign(BaseEvent, frozen=True, tag="remove-foreign"):
    id: Name


class Observe(BaseEvent, frozen=True, tag="observe"):
    """The devices and exclusive CPUs that a kubelet has given out, by NUMA node. It corrects what was predicted."""

    node: Name
    used: dict[int, Resources] = {}
    started: tuple[str, ...] = ()
    """The tasks and foreign users that the kubelet had admitted by then."""


class TaskGrant(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    job: Name
    task: Name
    devices: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()


class Regrant(BaseEvent, frozen=True, tag="regrant"):
    """A kubelet will admit tasks in another order than was predicted, and so give them these devices and CPUs."""

    node: Name
    grants: tuple[TaskGrant, ...] = ()


class Submit(BaseEvent, frozen=True, tag="job"):
    """Submit a job, or add tasks to a known one."""

    id: Name
    tasks: list[TaskGroup] = []
    queue: str | None = None
    user: str = "nobody"
    groups: tuple[str, ...] = ()
    tags: dict[str, str] = {}
    gang: bool | GangSpec = False
    patience: Seconds | None = None
    partition: Name | None = None
    submitted: Seconds | None = None
    """When the job really arrived, if that was before this event. Jobs rank in the order of their events."""
    held: bool = False
    after: tuple[Dependency, ...] = ()
    """Its tasks are eligible once all these are met, and are dropped once one never can be."""
    max_running: Annotated[int, Meta(ge=1)] | None = None
    as_requested: bool = False
    """The queue's default and maximum time limit, and its defaults for each GPU, do not apply."""

    def __post_init__(self) -> None:
        if len(self.tasks) > 1 and sum(map(_count_of, self.tasks)) > MAX_TASKS_PER_EVENT:
            raise ValueError(f"one event may hold at most {MAX_TASKS_PER_EVENT:,} tasks")


class Finish(BaseEvent, frozen=True, tag="finish"):
    """End `count` of a job's running tasks, lowest number first, or all of them."""

    job: Name
    count: Annotated[int, Meta(ge=0)] | None = None


class End(BaseEvent, frozen=True, tag="end"):
    """One task has ended permanently, whether it was waiting, running or being evicted."""

    job: Name
    task: Name
    vacate: bool = False
    """A replacement is expected, so a gang member leaves a placeholder behind and its gang counts as broken."""
    outcome: Outcome | None = None
    exit_status: int | None = None
    stopped_at: Seconds | None = None
    """When it really stopped, if that was before this event. These three go into its run record."""


class Requeue(BaseEvent, frozen=True, tag="requeue"):
    """A placed task is off its node and waits again: an evicted one has stopped, or a start has failed."""

    job: Name
    task: Name
    avoid_node: bool = False
    """The node rejected the task, so tasks of its shape stay off that node until something there ends or changes."""
    outcome: Outcome | None = None
    exit_status: int | None = None
    stopped_at: Seconds | None = None
    """As in `End`."""


class Update(BaseEvent, frozen=True, tag="update"):
    """A known task has changed. `task` has its `name` and describes all of it anew.

    With `node`, it runs there at that size, whatever the engine believed: a resize, or a bind by somebody else.
    Without, it waits with the new request and keeps its position in the queue.
    """

    job: Name
    task: TaskGroup


class UpdateJob(BaseEvent, frozen=True, tag="update-job"):
    """Change what is given, for all of a job's tasks. Only a job with no running task can change its queue."""

    job: Name
    held: bool | None = None
    tasks: tuple[Name, ...] = ()
    """If any are named, `held` is for these alone."""
    max_running: Annotated[int, Meta(ge=1)] | None = None
    time_limit: Seconds | None = None
    priority: Priority | None = None
    queue: Name | None = None
    as_requested: bool = False


class Drain(BaseEvent, frozen=True, tag="drain"):
    """From `start`, or from now, no task starts on these devices of a known node, or without any on the node."""

    node: Name
    devices: tuple[Name, ...] = ()
    start: Seconds | None = None
    reason: str = ""


class Resume(BaseEvent, frozen=True, tag="resume"):
    """End the drains of these devices, or without any all drains of the node."""

    node: Name
    devices: tuple[Name, ...] = ()


class Cancel(BaseEvent, frozen=True, tag="cancel"):
    """End a job's running tasks at once and drop the waiting ones."""

    job: Name


class Restore(BaseEvent, frozen=True, tag="restore"):
    """State of an earlier engine at `at` that the driver cannot rebuild from the cluster. See `Engine.memory`."""

    usage: dict[str, dict[str, float]] = {}
    """Decayed usage by queue and user, in seconds of the whole share. Outside the main partition, a queue is
    written `[partition]path`."""
    over_quota_since: dict[str, Seconds] = {}


class Slice(BaseEvent, frozen=True, tag="slice"):
    """A live server's call to `Engine.schedule`. A file that has these is replayed slice for slice."""

    budget: Annotated[int, Meta(ge=1)] | None = None


Event = (
    Configure
    | SetNode
    | RemoveNode
    | SetForeign
    | RemoveForeign
    | Observe
    | Regrant
    | Submit
    | Finish
    | End
    | Requeue
    | Update
    | UpdateJob
    | Drain
    | Resume
    | Cancel
    | Restore
    | Slice
)

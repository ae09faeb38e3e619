"""A validated configuration. Names are normalised and inheritance is resolved, so readers need do neither."""

from typing import Literal

from msgspec import Struct

from moorage.config.acl import NOBODY, Acl
from moorage.config.filters import Filter
from moorage.config.names import DEFAULT_PARTITION
from moorage.model.quantity import MEMORY, VCORE
from moorage.model.resources import UNLIMITED, Limit

JobOrder = Literal["fifo", "fair", "user-fair", "responsive"]
NodeOrder = Literal["fair", "binpacking", "least-fragmentation"]
RuleName = Literal["provided", "user", "tag", "fixed"]


class Properties(Struct, frozen=True):
    """A queue's `properties`, with those that it inherits."""

    written: dict[str, str] = {}
    job_order: JobOrder = "fifo"
    by_priority: bool = True
    priority_fence: bool = False
    priority_offset: int = 0
    preemption_fence: bool = False
    preemption_disabled: bool = False
    preemption_delay: float = 30
    priority_preemption: bool = False
    quota_preemption_delay: float | None = None
    limits_tasks: bool = False
    """Whether any of the four below is set."""
    default_time_limit: float | None = None
    max_time_limit: float | None = None
    cpus_per_gpu: int = 0
    memory_per_gpu: int = 0
    """These two are defaults, in thousandths."""

    @property
    def adjusts_priorities(self) -> bool:
        return self.priority_fence or self.priority_offset != 0


class Allowance(Struct, frozen=True):
    """What one user or group may have in a queue. A `max_jobs` of 0 is no cap."""

    max: Limit = UNLIMITED
    max_jobs: int = 0


class Template(Struct, frozen=True):
    max: Limit = UNLIMITED
    guaranteed: Limit = UNLIMITED
    max_jobs: int = 0
    properties: dict[str, str] = {}


class QueuePolicy(Struct, frozen=True):
    path: str
    is_leaf: bool = True
    children: tuple["QueuePolicy", ...] = ()
    max: Limit = UNLIMITED
    """The queue's own maximum, without those of its ancestors."""
    guaranteed: Limit = UNLIMITED
    max_jobs: int = 0
    submit_acl: Acl = NOBODY
    admin_acl: Acl = NOBODY
    properties: Properties = Properties()
    template: Template | None = None
    """A parent's own, or else its nearest ancestor's. A dynamic leaf keeps the one that it was made from."""
    user_limits: dict[str, Allowance] = {}
    group_limits: dict[str, Allowance] = {}
    """In file order, with `*` last."""


class Rule(Struct, frozen=True):
    """A placement rule."""

    name: RuleName
    value: str = ""
    """In lower case: the queue of a `fixed` rule, or the tag that a `tag` rule reads."""
    create: bool = False
    parent: "Rule | None" = None
    filter: Filter | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.value}".rstrip()


class PartitionPolicy(Struct, frozen=True):
    name: str
    root: QueuePolicy
    rules: tuple[Rule, ...]
    node_order: NodeOrder = "fair"
    node_weights: dict[str, float] = {}
    """Empty means `DEFAULT_NODE_WEIGHTS`."""
    preemption: bool = True
    quota_preemption: bool = False
    resolver: str = ""


class Policy(Struct, frozen=True):
    partitions: tuple[PartitionPolicy, ...]
    text: str

    @property
    def main_partition(self) -> PartitionPolicy:
        """The partition that takes the jobs and nodes that name none."""
        return next((each for each in self.partitions if each.name == DEFAULT_PARTITION), self.partitions[0])


DEFAULT_NODE_WEIGHTS = {VCORE: 1.0, MEMORY: 1.0}


def effective_guarantee(guaranteed: Limit) -> Limit:
    """A guarantee of only zeros counts as no guarantee."""
    return guaranteed if any(guaranteed.values()) else UNLIMITED

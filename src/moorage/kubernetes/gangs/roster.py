"""Which pods of a workload start together, and which members must have capacity held for them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Generic, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.pod_requests import pod_request
from moorage.kubernetes.gangs.workload import Role, Workload, as_min_resource, volcano_task_of
from moorage.model.events import ANY_ROLE
from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.model.resources import NOTHING, Resources

MAX_POOLED_HOLDS = 5000
# Controllers create pods one by one. Missing members count as late once no pod has come for this long.
SETTLE_SECONDS = 2
# If they are of the same size as the pods that exist, a slow controller is the more likely cause.
SETTLE_SECONDS_IF_ALIKE = 30
_GIB = 2**30 * UNIT
_BYTES = MEMORY, "ephemeral-storage", "hugepages-"


class Candidate(Protocol):
    """A pod that is bound or can start."""

    pod: Pod

    @property
    def role(self) -> str | None: ...


C = TypeVar("C", bound=Candidate)


class Roster(Struct, Generic[C], frozen=True):
    members: list[C]
    """The other pods of the workload replace a hold, or join the gang as elastic members."""
    holds: list[Role]
    size: int
    """How many pods start together."""
    missing: int
    """How many of them do not exist, or cannot start."""
    hold_after: float
    """Seconds after the last pod's arrival from which `holds` stand in for missing members. Until then it waits."""
    lacking: str = ""
    """The role or task that lacks a pod, if only some do."""


def draw_up(workload: Workload, candidates: Sequence[C], succeeded: Sequence[Pod]) -> Roster[C]:
    """The candidates come in the order of their arrival, the bound ones first."""
    by_role: dict[str | None, list[C]] = defaultdict(list)
    for candidate in candidates:
        by_role[candidate.role].append(candidate)
    return (_from_roles if workload.roles else _from_counts)(workload, by_role, succeeded)


def _from_roles(workload: Workload, by_role: dict[str | None, list[C]], succeeded: Sequence[Pod]) -> Roster[C]:
    done = Counter(map(workload.role_of, succeeded))
    members: list[C] = []
    holds, size, missing = [], 0, 0
    for name, role in workload.roles.items():
        wanted = max(role.min_member - done[name], 0)
        present = by_role[name][:wanted]
        size, missing = size + wanted, missing + wanted - len(present)
        if len(present) < wanted:
            # The waiting pods replace holds, which teaches the other holds what the template does not say.
            present = [each for each in present if each.pod.spec.node_name]
            holds.append(replace(role, min_member=wanted - len(present)))
        members += present
    lacking = holds[0].name if 0 < len(holds) < len(workload.roles) else ""
    return Roster(members, holds, size, missing, 0 if workload.has_late_members else math.inf, lacking)


def _from_counts(workload: Workload, by_role: dict[str | None, list[C]], succeeded: Sequence[Pod]) -> Roster[C]:
    """All pods of a role have one size and one Volcano task, so its first pod stands for it."""
    if succeeded:
        # A succeeded pod of another controller is left from an earlier run under the same PodGroup.
        controllers = {_controller_of(each.pod) for role in by_role.values() for each in role}
        succeeded = [pod for pod in succeeded if workload.counts_succeeded and _controller_of(pod) in controllers]
    owed = Counter(workload.task_minimums) - Counter(map(volcano_task_of, succeeded))
    size = max(workload.minimum - len(succeeded), owed.total())
    unassigned = size - owed.total()
    members: list[C] = []
    taken = sum(map(pod_request, succeeded), NOTHING)
    # A master, head or driver is rarer than its workers, and is of no use as an elastic member.
    roles = sorted(by_role.values(), key=lambda role: (not role[0].pod.spec.node_name, len(role)))
    for role in roles:
        task = volcano_task_of(role[0].pod)
        for_task = min(owed[task], len(role))
        others = min(unassigned, len(role) - for_task)
        owed[task], unassigned = owed[task] - for_task, unassigned - others
        members += role[: for_task + others]
        taken += pod_request(role[0].pod) * (for_task + others)
    missing, models = size - len(members), [role[0].pod for role in roles]
    rest = Resources({name: max(total - taken.get(name, 0), 0) for name, total in workload.min_resources.items()})
    holds = _pooled_holds(rest, missing, pod_request(models[0])) if rest and models else []
    return Roster(members, holds, size, missing, _hold_after(holds, missing, models), next(iter(+owed), ""))


def _controller_of(pod: Pod) -> str | None:
    return pod.controller.uid if pod.controller else None


def _hold_after(holds: list[Role], missing: int, models: Sequence[Pod]) -> float:
    if not (holds and missing):
        return math.inf if missing else 0
    share = holds[0].min_resource.items()
    if not any(share <= as_min_resource(pod_request(pod)).items() for pod in models):
        return SETTLE_SECONDS
    # Kubernetes' own controllers do not wait for a pod to be bound before they create its like.
    is_built_in = all(pod.controller and pod.controller.api_version in ("batch/v1", "apps/v1") for pod in models)
    return math.inf if is_built_in else SETTLE_SECONDS_IF_ALIKE


def _pooled_holds(total: Resources, missing: int, model: Mapping[str, int]) -> list[Role]:
    """The total in equal parts: one for each missing member, or if their number is unknown, parts like `model`."""
    parts = (-(-amount // max(model.get(name, 0), _smallest_part(name))) for name, amount in total.items())
    count = missing or min(max(parts), MAX_POOLED_HOLDS)
    # Only CPU comes in fractions, so the first parts get the devices and bytes that are left over.
    steps = {name: 1 if name == VCORE else UNIT for name in total}
    shares = {name: divmod(amount // steps[name], count) for name, amount in total.items()}
    holds = []
    for first, end in pairwise(sorted({0, count, *(left_over for _, left_over in shares.values())})):
        if size := Resources({name: (each + (first < over)) * steps[name] for name, (each, over) in shares.items()}):
            holds.append(Role(ANY_ROLE, end - first, as_min_resource(size)))
    return holds


def _smallest_part(resource: str) -> int:
    return _GIB if resource.startswith(_BYTES) else UNIT

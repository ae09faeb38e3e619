"""Which pods of a workload start together, and which members must have capacity held for them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.pod_requests import pod_request
from moorage.kubernetes.gangs.workload import Role, Workload, as_min_resource, volcano_task_of
from moorage.model.events import ANY_ROLE
from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.model.resources import Resources

MAX_POOLED_HOLDS = 5000
# Controllers create pods one by one. Missing members count as late once no pod has come for this long.
SETTLE_SECONDS = 2
# If they are of the same size as the pods that exist, a slow controller is the more likely cause.
SETTLE_SECONDS_IF_ALIKE = 30
_GIB = 2**30 * UNIT
_BYTES = MEMORY, "ephemeral-storage", "hugepages-"


class Roster(Struct, frozen=True):
    members: list[Pod]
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


def draw_up(workload: Workload, pods: Sequence[Pod], succeeded: Sequence[Pod]) -> Roster:
    """`pods` are those that can start or are bound, the bound ones first."""
    return _from_roles(workload, pods, succeeded) if workload.roles else _from_counts(workload, pods, succeeded)


def _from_roles(workload: Workload, pods: Sequence[Pod], succeeded: Sequence[Pod]) -> Roster:
    done = Counter(map(workload.role_of, succeeded))
    by_role: dict[str | None, list[Pod]] = {}
    for pod in pods:
        by_role.setdefault(workload.role_of(pod), []).append(pod)
    members, holds, size, missing = [], [], 0, 0
    for name, role in workload.roles.items():
        wanted = max(role.min_member - done[name], 0)
        present = by_role.get(name, [])[:wanted]
        size, missing = size + wanted, missing + wanted - len(present)
        if len(present) < wanted:
            # The waiting pods replace holds, which teaches the other holds what the template does not say.
            present = [pod for pod in present if pod.spec.node_name]
            holds.append(replace(role, min_member=wanted - len(present)))
        members += present
    hold_after = 0 if workload.has_late_members else math.inf
    return Roster(
        members, holds, size, missing, hold_after, holds[0].name if 0 < len(holds) < len(workload.roles) else ""
    )


def _from_counts(workload: Workload, pods: Sequence[Pod], succeeded: Sequence[Pod]) -> Roster:
    # A succeeded pod of another controller is left from an earlier run under the same PodGroup.
    controllers = {pod.controller and pod.controller.uid for pod in pods} if workload.counts_succeeded else set()
    succeeded = [pod for pod in succeeded if (pod.controller and pod.controller.uid) in controllers]
    size = max(workload.minimum - len(succeeded), 0)
    owed = Counter(workload.task_minimums) - Counter(map(volcano_task_of, succeeded))
    required, others = [], []
    for pod in _heads_first(workload, pods):
        task = volcano_task_of(pod)
        if owed[task] > 0:
            owed[task] -= 1
            required.append(pod)
        else:
            others.append(pod)
    members = required + others[: max(size - len(required) - owed.total(), 0)]
    size = max(size, len(required) + owed.total())
    missing = size - len(members)
    rest = dict(workload.min_resources)
    for pod in (*members, *succeeded) if rest else ():
        request = pod_request(pod)
        rest = {name: max(amount - request.get(name, 0), 0) for name, amount in rest.items()}
    holds = _pooled_holds(Resources(rest), missing, pod_request(pods[0])) if pods else []
    return Roster(members, holds, size, missing, _hold_after(holds, missing, pods), next(iter(+owed), ""))


def _hold_after(holds: list[Role], missing: int, pods: Sequence[Pod]) -> float:
    if not (holds and missing):
        return math.inf if missing else 0
    share = holds[0].min_resource.items()
    if not any(share <= as_min_resource(request).items() for request in set(map(pod_request, pods))):
        return SETTLE_SECONDS
    # Kubernetes' own controllers do not wait for a pod to be bound before they create its like.
    is_built_in = all(pod.controller and pod.controller.api_version in ("batch/v1", "apps/v1") for pod in pods)
    return math.inf if is_built_in else SETTLE_SECONDS_IF_ALIKE


def _heads_first(workload: Workload, pods: Sequence[Pod]) -> list[Pod]:
    """A master, head or driver is rarer than its workers, and is of no use as an elastic member."""
    if len(pods) <= workload.minimum:
        return list(pods)
    roles = [workload.role_of(pod) for pod in pods]
    counts = Counter(roles)
    ranked = sorted(zip(pods, roles, strict=True), key=lambda pair: (not pair[0].spec.node_name, counts[pair[1]]))
    return [pod for pod, _ in ranked]


def _pooled_holds(total: Resources, missing: int, model: Mapping[str, int]) -> list[Role]:
    """The total in equal parts: one for each missing member, or if their number is unknown, parts like `model`."""
    if not total:
        return []
    parts = (-(-amount // max(model.get(name, 0), _smallest_part(name))) for name, amount in total.items())
    count = missing or min(max(parts), MAX_POOLED_HOLDS)
    sizes = Counter(
        Resources({name: _part(amount, name, n, count) for name, amount in total.items()}) for n in range(count)
    )
    return [Role(ANY_ROLE, number, as_min_resource(size)) for size, number in sizes.items() if size]


def _smallest_part(resource: str) -> int:
    return _GIB if resource.startswith(_BYTES) else UNIT


def _part(amount: int, resource: str, number: int, count: int) -> int:
    """Only CPU comes in fractions, so the first parts get the devices and bytes that are left over."""
    step = 1 if resource == VCORE else UNIT
    each, left_over = divmod(amount // step, count)
    return (each + (number < left_over)) * step

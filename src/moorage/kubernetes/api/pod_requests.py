"""What a pod asks of its node, by the arithmetic of the kubelet."""

from collections.abc import Mapping
from functools import lru_cache

from moorage.kubernetes.api.objects import Container, ContainerStatus, Pod
from moorage.kubernetes.api.quantity import amounts_of, capped
from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.model.resources import Resources

PODS = "pods"

Amounts = dict[str, int]


def pod_request(pod: Pod) -> Resources:
    spec, status = pod.spec, pod.status
    statuses = {each.name: each for each in status.init_container_statuses + status.container_statuses}
    refused = bool(statuses) and _resize_is_infeasible(pod)

    steady: Amounts = {}
    peak: Amounts = {}
    for container in spec.init_containers:
        with_sidecars = _sum(steady, _container_request(container, statuses.get(container.name), refused))
        peak = _largest(peak, with_sidecars)
        if container.restart_policy == "Always":
            steady = with_sidecars
    for container in spec.containers:
        steady = _sum(steady, _container_request(container, statuses.get(container.name), refused))

    total = _largest(steady, peak)
    if spec.resources:
        total |= {name: size for name, size in amounts_of(spec.resources.requests).items() if _is_pod_level(name)}
    if spec.overhead:
        total = _sum(total, amounts_of(spec.overhead))
    total[PODS] = UNIT
    return _shared(*total.items())


def _container_request(container: Container, status: ContainerStatus | None, resize_refused: bool) -> Amounts:
    """While a resize is under way, the container may be at its old size or its new one."""
    asked = amounts_of(container.resources.requests)
    if status is None:
        return asked
    try:
        actual = amounts_of(status.resources.requests) if status.resources else {}
        granted = _largest(actual, amounts_of(status.allocated_resources or {}))
    except ValueError:
        return asked  # The API server checks the sizes in a spec, but not those in a status.
    return granted if resize_refused and status.resources else _largest(asked, granted)


def _resize_is_infeasible(pod: Pod) -> bool:
    pending = pod.condition("PodResizePending")
    return "Infeasible" in (pod.status.resize, pending and pending.reason)


def _is_pod_level(resource: str) -> bool:
    return resource in (VCORE, MEMORY) or resource.startswith("hugepages-")


def _sum(first: Amounts, second: Amounts) -> Amounts:
    return first | {name: first.get(name, 0) + size for name, size in second.items()} if first else second


def _largest(first: Amounts, second: Mapping[str, int]) -> Amounts:
    return first | {name: max(first.get(name, 0), size) for name, size in second.items()} if second else first


@lru_cache(maxsize=4096)
def _shared(*amounts: tuple[str, int]) -> Resources:
    return capped(dict(amounts))

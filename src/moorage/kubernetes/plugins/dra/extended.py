"""Extended resources, such as `nvidia.com/gpu`, that a DeviceClass serves where no device plugin offers them.

The scheduler makes a claim for such a pod, with a request for each container and resource.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from moorage.kubernetes.api.informer import Informer
from moorage.kubernetes.api.objects import ExtendedClaimStatus, Metadata, Owner, Pod, RequestMapping
from moorage.kubernetes.api.pod_requests import pod_request
from moorage.kubernetes.api.quantity import amounts_of
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.plugins.dra.objects import (
    FINALIZER,
    IMPLICIT_PREFIX,
    MAX_DEVICES_PER_CLAIM,
    ClaimSpec,
    DeviceClaim,
    DeviceClass,
    DeviceRequest,
    ExactRequest,
    ResourceClaim,
)
from moorage.model.events import SetForeign, TaskGroup
from moorage.model.quantity import UNIT
from moorage.model.resources import Resources
from moorage.model.topology import Claim

ANNOTATION = "resource.kubernetes.io/extended-resource-claim"

Use = TypeVar("Use", TaskGroup, SetForeign)


class ExtendedClaim(Struct):
    """The claim that one pod's extended resources amount to. It is created only once the pod has a node."""

    pod: Pod
    requests: list[DeviceRequest]
    mappings: list[RequestMapping]

    @property
    def resources(self) -> dict[str, str]:
        """By request name."""
        return {mapping.request_name: mapping.resource_name for mapping in self.mappings}

    @property
    def status(self) -> ExtendedClaimStatus:
        return ExtendedClaimStatus(claim_name(self.pod), tuple(self.mappings))

    def claim(self) -> ResourceClaim:
        pod = self.pod.metadata
        metadata = Metadata(
            name=claim_name(self.pod),
            namespace=pod.namespace,
            annotations={ANNOTATION: "true"},
            owner_references=(Owner(api_version="v1", kind="Pod", name=pod.name, uid=pod.uid, controller=True),),
            finalizers=(FINALIZER,),
        )
        return ResourceClaim(metadata, Raw(msgspec.json.encode(ClaimSpec(DeviceClaim(tuple(self.requests))))))

    def only(self, names: Collection[str]) -> "ExtendedClaim":
        """With just the requests of these names."""
        requests = [request for request in self.requests if request.name in names]
        return ExtendedClaim(self.pod, requests, [each for each in self.mappings if each.request_name in names])


class ExtendedResources:
    def __init__(self, cluster: Cluster, classes: Informer[DeviceClass]) -> None:
        self._cluster = cluster
        self._classes = classes.items
        self._class_names: dict[str, str] = {}
        """By the name of each resource that a class serves."""
        self._borrows_from_several = True
        classes.handlers.append(lambda old, new: self._read_classes())

    def claim_for(self, pod: Pod) -> ExtendedClaim | None:
        """None unless a class serves one of the pod's resources. More than a claim holds is left to device plugins."""
        containers = pod.spec.init_containers + pod.spec.containers
        if all(self._class_names.keys().isdisjoint(each.resources.requests) for each in containers):
            return None
        served = {
            name: self._class_names[name]
            for name, amount in pod_request(pod).items()
            if name in self._class_names and amount <= MAX_DEVICES_PER_CLAIM * UNIT
        }
        extended = _claim_for(pod, served, self._borrows_from_several) if served else None
        return extended if extended and extended.requests else None

    def note_refusal(self, error: ApiError) -> None:
        """Kubernetes 1.34 refuses a status that maps one container's resource to several requests."""
        if "requestMappings" in error.message and "Duplicate value" in error.message:
            self._borrows_from_several = False

    def _read_classes(self) -> None:
        """Of two classes that name one resource, the newer wins, and then the first by name."""
        by_name = sorted(self._classes.values(), key=lambda each: each.key, reverse=True)
        by_age = sorted(by_name, key=lambda each: each.metadata.creation_timestamp)
        names = {IMPLICIT_PREFIX + each.key: each.key for each in by_age}
        names |= {name: each.key for each in by_age if (name := each.spec.extended_resource_name)}
        if names != self._class_names:
            self._class_names = names
            for key, pod in self._cluster.pods.items.items():
                if not pod.spec.node_name:
                    self._cluster.retranslate_pod(key)


def claim_name(pod: Pod) -> str:
    """The same on each attempt, so that a create whose answer was lost can never leave two claims."""
    return f"{pod.metadata.name[:200].rstrip('.-')}-extended-resources-{pod.metadata.uid[:8]}"


def owner_of(claim: ResourceClaim) -> Owner | None:
    """The pod for whose extended resources a scheduler has made the claim."""
    if claim.metadata.annotations.get(ANNOTATION) != "true":
        return None
    return next((owner for owner in claim.metadata.owner_references if owner.controller), None)


def without_claimed(pod: Pod, use: Use, charged_as: Collection[str] | None = None) -> Use:
    """A bound pod's use without the resources that its claim serves, since that claim's devices are counted.

    `charged_as` has the types of those devices. A resource of another name then stays, for the quotas that name it.
    """
    status = pod.status.extended_resource_claim_status
    if status is None:
        return use
    names = {mapping.resource_name for mapping in status.request_mappings}
    containers = tuple(replace(each, resources=_without(each.resources, names)) for each in use.containers)
    if charged_as is not None:
        names = {name for name in names if name in charged_as or name.startswith(IMPLICIT_PREFIX)}
    return replace(use, resources=_without(use.resources, names), containers=containers)


def with_claims(task: TaskGroup, claims: Iterable[Claim], extended: ExtendedClaim | None) -> TaskGroup:
    """The claims include the extended resources, which are therefore taken out of the task's own."""
    resources = _without(task.resources, extended.resources.values()) if extended else task.resources
    return replace(task, resources=resources, claims=tuple(claims))


def _without(resources: Resources, names: Collection[str]) -> Resources:
    return Resources({name: amount for name, amount in resources.items() if name not in names})


def _claim_for(pod: Pod, class_names: Mapping[str, str], from_several: bool) -> ExtendedClaim:
    """An init container borrows the devices of containers that start after it, so the claim is only the pod's peak."""
    extended = ExtendedClaim(pod, [], [])
    containers = [*pod.spec.init_containers, *pod.spec.containers]
    later: dict[str, list[tuple[int, str]]] = {name: [] for name in class_names}
    """By resource, the count and name of each request that an earlier init container may borrow."""
    for index, container in reversed(list(enumerate(containers))):
        ends_early = index < len(pod.spec.init_containers) and container.restart_policy != "Always"
        amounts = amounts_of(container.resources.requests)
        for place, resource in enumerate(sorted(container.resources.requests)):
            if resource not in class_names or not (missing := amounts[resource] // UNIT):
                continue
            used = _borrow(later[resource], missing, from_several) if ends_early else []
            if (missing := missing - sum(count for count, _ in used)) > 0:
                name = f"container-{index}-request-{place}"
                extended.requests.insert(0, DeviceRequest(name, ExactRequest(class_names[resource], count=missing)))
                later[resource].append((missing, name))
                used.append((missing, name))
            extended.mappings[:0] = [RequestMapping(container.name, resource, name) for _, name in used]
    return extended


def _borrow(requests: list[tuple[int, str]], count: int, from_several: bool) -> list[tuple[int, str]]:
    """The smallest request that has `count` devices, or else, if that is allowed, the largest ones until they have."""
    if enough := [request for request in requests if request[0] >= count]:
        return [min(enough)]
    borrowed = []
    for request in sorted(requests, reverse=True) if from_several else ():
        if count > 0:
            borrowed.append(request)
            count -= request[0]
    return borrowed

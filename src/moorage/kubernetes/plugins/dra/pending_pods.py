"""The pods with claims that wait for a node, and whether their claims are in a state to be used."""

import asyncio
from collections.abc import Callable, Sequence

from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.objects import Owner, Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.plugins.dra.extended import claim_name, owner_of
from moorage.kubernetes.plugins.dra.objects import FINALIZER, MAX_CONSUMERS, ResourceClaim, listed_claim_keys
from moorage.kubernetes.plugins.dra.tracker import AllocationTracker

HEAD_START_SECONDS = 10
"""How long only the first pod of a shared claim may allocate it, before the others may try too."""


class PendingPods:
    def __init__(
        self,
        cluster: Cluster,
        tracker: AllocationTracker,
        release: Callable[[str], None],
        on_turn_over: Callable[[str], None],
    ) -> None:
        """`release` gets the key of each left-over claim, and `on_turn_over` that of one whose head start has ended."""
        self._cluster = cluster
        self._tracker = tracker
        self._release = release
        self._on_turn_over = on_turn_over
        self._keys: dict[str, str] = {}
        """By the pod's uid."""
        self._first_pods: dict[str, tuple[str, float]] = {}
        """By shared claim, the uid of the pod that is to allocate it, and when its head start ends."""
        self._extended_claims = Index(tracker.claims, lambda each: [owner.uid] if (owner := owner_of(each)) else ())
        tracker.claims.handlers.append(self._on_extended_claim)
        cluster.pods.handlers.append(self._on_pod)

    def add(self, pod: Pod) -> None:
        self._keys[pod.metadata.uid] = pod.key

    def remove(self, pod: Pod) -> None:
        self._keys.pop(pod.metadata.uid, None)

    def forget(self, pod: Pod) -> None:
        self.remove(pod)
        for key in listed_claim_keys(pod):
            if key in self._first_pods and self._first_pods[key][0] == pod.metadata.uid:
                del self._first_pods[key]

    def retranslate(self) -> None:
        for key in self._keys.values():
            self._cluster.retranslate_pod(key)

    def has_claims(self, pod: Pod) -> bool:
        """Whether the pod has any, or had any while it waited."""
        listed = pod.spec.resource_claims or pod.status.extended_resource_claim_status
        return bool(listed or pod.metadata.uid in self._keys or self._extended_claims[pod.metadata.uid])

    def usable_claims(self, pod: Pod) -> list[ResourceClaim]:
        """The claims in the pod's spec. Raises PodMustWait."""
        if not self._tracker.claims.is_served:
            raise PodMustWait("it has resource claims, but the API server does not offer us resource.k8s.io/v1")
        if f"{pod.metadata.namespace}/{claim_name(pod)}" in self._tracker.in_flight:
            raise PodMustWait("the claim for its extended resources is being allocated")
        for claim in self._extended_claims[pod.metadata.uid]:
            self._release(claim.key)
            raise PodMustWait(f"resource claim {claim.key} is being deleted, after a bind that did not happen")
        generated = {entry.name: entry.resource_claim_name for entry in pod.status.resource_claim_statuses}
        for entry in pod.spec.resource_claims:
            if not entry.resource_claim_name and entry.name not in generated:
                raise PodMustWait(f"no claim has been made from the template {entry.resource_claim_template_name} yet")
        return [self._usable(key, pod, key.partition("/")[2] in generated.values()) for key in listed_claim_keys(pod)]

    def take_turn(self, pod: Pod, claims: Sequence[ResourceClaim]) -> None:
        """Only one of the pods that share a claim asks for its devices, and the others follow. Raises PodMustWait."""
        loop, uid = asyncio.get_running_loop(), pod.metadata.uid
        for claim in claims:
            first, until = self._first_pods.get(claim.key, (uid, 0))
            if first != uid and first in self._keys and loop.time() < until:
                raise PodMustWait(f"it shares resource claim {claim.key} with {self._keys[first]}, which goes first")
        for claim in claims:
            if claim.key not in self._first_pods:
                self._first_pods[claim.key] = uid, loop.time() + HEAD_START_SECONDS
                loop.call_later(HEAD_START_SECONDS + 1, self._on_turn_over, claim.key)

    def on_claim(self, key: str) -> None:
        claim = self._tracker.claims.items.get(key)
        if claim is None or claim.status.allocation:
            self._first_pods.pop(key, None)

    def is_left_over(self, claim: ResourceClaim) -> bool:
        """Whether it was allocated, or made, for pods that were then not bound, or for a pod that has finished."""
        if owner := owner_of(claim):
            return owner.uid in self._keys or self._has_outlived_its_pod(claim, owner)
        consumers = claim.status.reserved_for
        all_wait = bool(consumers) and all(consumer.uid in self._keys for consumer in consumers)
        return all_wait and FINALIZER in claim.metadata.finalizers

    def _usable(self, key: str, pod: Pod, is_generated: bool) -> ResourceClaim:
        claim = self._tracker.claims.items.get(key)
        if claim is None or claim.metadata.deletion_timestamp:
            raise PodMustWait(f"resource claim {key} {'is being deleted' if claim else 'does not exist'}")
        owners = (owner.uid for owner in claim.metadata.owner_references if owner.controller)
        if is_generated and pod.metadata.uid not in owners:
            raise PodMustWait(f"resource claim {key} was not made for this pod")
        if key in self._tracker.in_flight:
            raise PodMustWait(f"resource claim {key} is being allocated")
        if self.is_left_over(claim):
            self._release(key)
            raise PodMustWait(f"resource claim {key} is being released, after a bind that did not happen")
        if len(claim.status.reserved_for) >= MAX_CONSUMERS and not claim.is_reserved_for(pod):
            raise PodMustWait(f"resource claim {key} is used by {MAX_CONSUMERS} pods, which is the most allowed")
        return claim

    def _has_outlived_its_pod(self, claim: ResourceClaim, owner: Owner) -> bool:
        """The controller of Kubernetes 1.34 does not free a claim for extended resources when its pod finishes."""
        pod = self._cluster.pods.items.get(f"{claim.metadata.namespace}/{owner.name}")
        return pod is not None and pod.is_finished and claim.metadata.name == claim_name(pod)

    def _on_extended_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        if (claim := new or old) and (owner := owner_of(claim)):
            if owner.uid in self._keys:
                self._cluster.retranslate_pod(self._keys[owner.uid])
            elif new and self._has_outlived_its_pod(new, owner):
                self._release(new.key)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new and new.is_finished:
            for claim in self._extended_claims[new.metadata.uid]:
                self._on_extended_claim(None, claim)

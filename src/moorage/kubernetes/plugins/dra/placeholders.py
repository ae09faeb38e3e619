"""The devices that a gang's placeholders claim, before any pod of their role exists."""

from contextlib import suppress

from msgspec.structs import replace

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.plugins.dra.alternatives import MAX_DEVICES_PER_POD, Alternatives
from moorage.kubernetes.plugins.dra.extended import ExtendedClaim, with_claims
from moorage.kubernetes.plugins.dra.inventory import Inventory
from moorage.kubernetes.plugins.dra.objects import API, ResourceClaim, ResourceClaimTemplate
from moorage.model.events import TaskGroup
from moorage.model.quantity import UNIT
from moorage.model.topology import Claim, ClaimRequest


class Placeholders:
    def __init__(self, cluster: Cluster, inventory: Inventory, alternatives: Alternatives) -> None:
        self._cluster = cluster
        self._inventory = inventory
        self._alternatives = alternatives
        self._templates = cluster.watch(f"{API}/resourceclaimtemplates", ResourceClaimTemplate, optional=True)
        self._templates.handlers.append(self._on_template)

    def amend(self, member: Pod, task: TaskGroup, extended: ExtendedClaim | None) -> TaskGroup:
        """A claim that members name, and so share, is not held. Raises PodMustWait only for claim templates."""
        names = filter(None, (entry.resource_claim_template_name for entry in member.spec.resource_claims))
        if claims := [self._claim_from(f"{member.metadata.namespace}/{name}") for name in names]:
            return with_claims(task, self._alternatives.of(claims, extended), extended)
        if extended:
            with suppress(PodMustWait):
                return with_claims(task, self._alternatives.of([], extended), extended)
        return self._with_whole_devices(task)

    def _claim_from(self, key: str) -> ResourceClaim:
        template = self._templates.items.get(key)
        if template is None:
            raise PodMustWait(f"the resource claim template {key} does not exist")
        return ResourceClaim(template.metadata, template.spec.spec)

    def _with_whole_devices(self, task: TaskGroup) -> TaskGroup:
        """A task group declares only counts. A type that no device plugin offers stands for any claimable devices."""
        types = [name for name in task.resources if "/" in name and self._inventory.has(name)]
        needs = [ClaimRequest(name, task.resources[name] // UNIT) for name in types if not self._is_counted(name)]
        claim = Claim(tuple(need for need in needs if need.count <= MAX_DEVICES_PER_POD))
        return replace(task, resources=task.resources - claim.resources, claims=(claim,)) if claim.needs else task

    def _is_counted(self, resource: str) -> bool:
        return any(self._inventory.has_device_plugin(node, resource) for node in self._cluster.nodes.items)

    def _on_template(self, old: ResourceClaimTemplate | None, new: ResourceClaimTemplate | None) -> None:
        if new and not old:
            self._cluster.has_dirty_placeholders = True
            self._cluster.changed.set()

"""From the devices that the engine has chosen to the allocations that are written into claims."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

from moorage.kubernetes.api.selectors import FieldExpression, NodeSelector, NodeSelectorTerm
from moorage.kubernetes.plugins.dra.alternatives import Option, Selection, options_by_need
from moorage.kubernetes.plugins.dra.devices import PoolDevice
from moorage.kubernetes.plugins.dra.inventory import UNIT_TRAIT, Inventory
from moorage.kubernetes.plugins.dra.objects import AllocatedDevices, Allocation, DeviceClaim, Result, device_id
from moorage.model.errors import MoorageError
from moorage.model.quantity import format_quantity
from moorage.model.topology import Claim, ClaimRequest

CHANGED = "its claims or the node's devices have changed since it was placed"

Assignment = list[tuple[Option, ClaimRequest, PoolDevice]]
"""Each chosen device, with the request that it serves."""


def assign(inventory: Inventory, node: str, claim: Claim, selection: Selection, granted: Sequence[str]) -> Assignment:
    """Pair the claim's requests with the granted devices, which are in their order. Raises MoorageError."""
    usable = {device_id(address, node): device for address, device in inventory.usable(node).items()}
    traits = {device.id: device.traits for device in inventory.devices(node)}
    remaining = [id for id in granted if id in usable]
    assignment: Assignment = []
    for option, need in zip(options_by_need(selection), claim.needs, strict=True):
        if need.trait == UNIT_TRAIT:
            continue
        ids = remaining[: need.count]
        if sum(need.trait in traits[id] for id in ids) == need.count:
            assignment += [(option, need, usable[id]) for id in ids]
            del remaining[: need.count]
        elif not (need.or_unclaimed and inventory.has_device_plugin(node, need.resource)):
            raise MoorageError(CHANGED)
    return assignment


def allocation_of(spec: DeviceClaim, assignment: Assignment, node: str) -> Allocation:
    """For the part of an assignment that belongs to one claim."""
    results = tuple(_result(option, need, device) for option, need, device in assignment)
    options = list({option.name: option for option, _, _ in assignment}.values())
    has_conditions = any(result.binding_conditions for result in results)
    return Allocation(
        AllocatedDevices(results, _config(spec, options)),
        _node_selector([device for _, _, device in assignment], node),
        datetime.now(UTC).replace(microsecond=0) if has_conditions else None,
    )


def _result(option: Option, need: ClaimRequest, device: PoolDevice) -> Result:
    return Result(
        option.name,
        *device.address,
        admin_access=need.admin,
        tolerations=option.request.tolerations,
        share_id="" if need.capacity is None else str(uuid4()),
        consumed_capacity={name: format_quantity(amount, name) for name, amount in need.capacity or ()},
        binding_conditions=device.listed.binding_conditions,
        binding_failure_conditions=device.listed.binding_failure_conditions,
    )


def _config(spec: DeviceClaim, options: Sequence[Option]) -> tuple[dict[str, Any], ...]:
    """A class's configuration goes first, so that the claim's own overrides it."""
    config: list[dict[str, Any]] = []
    for name, device_class in {option.device_class.key: option.device_class for option in options}.items():
        requests = [option.name for option in options if option.device_class.key == name]
        config += [entry | {"source": "FromClass", "requests": requests} for entry in device_class.spec.config]
    for entry in spec.config:
        if not entry.get("requests") or any(option.is_among(entry["requests"]) for option in options):
            config.append(entry | {"source": "FromClaim"})
    return tuple(config)


def _node_selector(devices: Sequence[PoolDevice], node: str) -> NodeSelector | None:
    """The nodes from which all the devices can be used. None means any."""
    if any(device.nodes.node_name or device.listed.binds_to_node for device in devices):
        here = FieldExpression("metadata.name", "In", frozenset([node]))
        return NodeSelector((NodeSelectorTerm(match_fields=(here,)),))
    selectors = filter(None, (device.nodes.node_selector for device in devices))
    terms = [term for selector in selectors for term in selector.node_selector_terms]
    expressions = {each.requirement(): each for term in terms for each in term.match_expressions}
    fields = {(each.operator, each.values): each for term in terms for each in term.match_fields}
    return NodeSelector((NodeSelectorTerm(tuple(expressions.values()), tuple(fields.values())),)) if terms else None

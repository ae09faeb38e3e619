"""Whether one device satisfies one request, and on what terms."""

from collections.abc import Callable, Iterable
from functools import lru_cache

from msgspec import Struct

from moorage.kubernetes.plugins.dra.capacity import Consumption, clamped_amount, part_consumed
from moorage.kubernetes.plugins.dra.devices import PoolDevice
from moorage.kubernetes.plugins.dra.objects import (
    IMPLICIT_PREFIX,
    DeviceClass,
    DeviceSelector,
    DeviceToleration,
    ExactRequest,
    qualified,
)


class Terms(Struct, frozen=True, order=True, gc=False):
    """What it takes to allocate a device for a request. Terms sort in order of preference."""

    has_binding_conditions: bool
    part: int
    """The thousandths of `resource` that are charged."""
    resource: str
    is_share: bool = False
    consumed: Consumption = ()


class DeviceFilter(Struct, frozen=True):
    """All that a request and its class ask of each single device."""

    selectors: tuple[DeviceSelector, ...]
    tolerations: tuple[DeviceToleration, ...]
    capacity: tuple[tuple[str, int], ...]
    """The thousandths that are requested of each."""
    every: bool
    """The request is for all devices that the selectors match."""
    extended_resource: str
    """The request stands for this resource, so it matches nothing on a node where a device plugin offers that."""

    @classmethod
    def of(cls, device_class: DeviceClass, request: ExactRequest, extended_resource: str = "") -> "DeviceFilter":
        selectors = device_class.spec.selectors + request.selectors
        capacity = tuple(
            (name, clamped_amount(text)) for name, text in sorted((request.capacity.requests or {}).items())
        )
        return cls(selectors, request.tolerations, capacity, request.allocation_mode == "All", extended_resource)

    def is_also_counted(self, terms: Terms) -> bool:
        """Whether a device also counts as one unit of the extended resource, because its own type is another."""
        return self.extended_resource not in ("", terms.resource) and not self.extended_resource.startswith(
            IMPLICIT_PREFIX
        )

    def untolerated_taint(self, device: PoolDevice) -> str | None:
        for taint in device.taints:
            if not any(toleration.tolerates(taint) for toleration in self.tolerations):
                return f"{taint.key}{'=' * bool(taint.value)}{taint.value}:{taint.effect}"
        return None

    def terms(self, device: PoolDevice) -> Terms | None:
        """None if the device lacks a capacity that is requested, or never has that much of it."""
        requested = {qualified(name, device.driver): amount for name, amount in self.capacity}
        if any(
            name not in device.capacity or clamped_amount(device.capacity[name]) < requested[name] for name in requested
        ):
            return None
        waits = bool(device.listed.binding_conditions)
        if device.shared is None:
            return Terms(waits, device.part, device.resource)
        consumed = {}
        for name, capacity in device.shared.items():
            amount = capacity.charge(requested.get(qualified(name, device.driver)))
            if amount is None:
                return None
            consumed[name] = amount
        part = part_consumed(device.shared, consumed, device.part)
        return Terms(waits, part, device.resource, True, tuple(consumed.items()))


def selects(selectors: Iterable[DeviceSelector], device: PoolDevice) -> bool:
    """Raises SelectorError."""
    return all(_compiled(selector.cel.expression)(device) for selector in selectors)


@lru_cache(maxsize=1024)
def _compiled(expression: str) -> Callable[[PoolDevice], bool]:
    from moorage.kubernetes.plugins.dra.cel import Selector  # The library is large, and most clusters never need it.

    return Selector(expression).selects

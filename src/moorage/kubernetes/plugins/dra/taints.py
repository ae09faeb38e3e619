"""The taints that keep a device from being allocated: those in its slice, and those that DeviceTaintRules add."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.plugins.dra.devices import PoolDevice
from moorage.kubernetes.plugins.dra.matching import selects
from moorage.kubernetes.plugins.dra.objects import (
    GROUP,
    DeviceClass,
    DeviceTaintRule,
    PoolKey,
    SelectorError,
    TaintSelector,
)

_VERSIONS = ("v1", "v1beta2", "v1alpha3")
_BLOCKING = ("NoSchedule", "NoExecute")


class TaintRules:
    def __init__(
        self, cluster: Cluster, classes: Mapping[str, DeviceClass], on_change: Callable[[TaintSelector], None]
    ) -> None:
        """`on_change` gets the selector of each rule that comes, goes or changes."""
        paths = (f"/apis/{GROUP}/{version}/devicetaintrules" for version in _VERSIONS)
        self._informers = [cluster.watch(path, DeviceTaintRule, optional=True) for path in paths]
        self._classes = classes
        self._on_change = on_change
        for informer in self._informers:
            informer.handlers.append(self._on_rule)

    def set_taints(self, pool: PoolKey, devices: Iterable[PoolDevice]) -> None:
        specs = (rule.spec for informer in self._informers for rule in informer.items.values())
        rules = [spec for spec in specs if covers_pool(spec.device_selector, pool)]
        for device in devices:
            added = [rule.taint for rule in rules if self._selects(rule.device_selector, device)]
            device.taints = tuple([taint for taint in (*device.listed.taints, *added) if taint.effect in _BLOCKING])

    def _selects(self, selector: TaintSelector, device: PoolDevice) -> bool:
        if selector.device not in (None, device.listed.name):
            return False
        selectors = selector.selectors
        if selector.device_class_name is not None:
            if selector.device_class_name not in self._classes:
                return False
            selectors = self._classes[selector.device_class_name].spec.selectors + selectors
        with suppress(SelectorError):
            return selects(selectors, device)
        return False

    def _on_rule(self, old: DeviceTaintRule | None, new: DeviceTaintRule | None) -> None:
        if not (old and new and old.spec == new.spec):
            for rule in filter(None, (old, new)):
                self._on_change(rule.spec.device_selector)


def covers_pool(selector: TaintSelector, pool: PoolKey) -> bool:
    return selector.driver in (None, pool[0]) and selector.pool in (None, pool[1])

"""Guarantees that follow each queue's demand, written into a configuration."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import yaml

from moorage.config.names import DEFAULT_PARTITION, ROOT
from moorage.model.quantity import format_quantity, parse_quantity, resource_name
from moorage.simulator.input.demand import Demand

Queue = dict[str, Any]
_KEYS = (
    "checksum",
    "partitions",
    "name",
    "queues",
    "resources",
    "max",
    "guaranteed",
    "childtemplate",
    "preemption",
    "enabled",
)


def divide(capacity: int, step: int, demands: Mapping[str, Demand]) -> dict[str, int]:
    """Every queue's demand is covered for the same, largest possible, part of the time. Amounts are whole steps.

    What is left over goes to the queues by their mean demand, up to their peaks.
    """

    def covering(fraction: float) -> dict[str, int]:
        return {path: -(-int(demand.covering(fraction)) // step) * step for path, demand in demands.items()}

    fitting = (
        amounts for per_mille in range(1000, 0, -1) if sum((amounts := covering(per_mille / 1000)).values()) <= capacity
    )
    amounts, peaks = next(fitting, dict.fromkeys(demands, 0)), covering(1)
    spare, mean = capacity - sum(amounts.values()), sum(demand.mean for demand in demands.values())
    return {
        path: min(peaks[path], amount + int(spare * demands[path].mean / (mean or 1) / step + 1e-9) * step)
        for path, amount in amounts.items()
    }


def with_guarantees(text: str, resource: str, step: int, amounts: Mapping[str, int]) -> tuple[str, dict[str, int]]:
    """The configuration with these as its only guarantees of `resource`, and the amounts as its maximums allow them."""
    document, partition = _parse(text)
    queues = partition.setdefault("queues", [])
    if len(queues) != 1 or queues[0]["name"].lower() != ROOT:
        queues[:] = [{"name": ROOT, "queues": list(queues)}]
    for path in amounts:
        _declare(queues[0], path.split(".")[1:])
    allowed, declared = dict(amounts), list(_walk(queues[0], ROOT))[:-1]
    for path, queue in declared:
        below = _below(path, allowed)
        with suppress(KeyError):
            limit, total = parse_quantity(queue["resources"]["max"][resource], resource), sum(below.values())
            if total > limit:
                allowed |= {leaf: amount * limit // total // step * step for leaf, amount in below.items()}
    for path, queue in declared:
        if total := sum(_below(path, allowed).values()):
            queue.setdefault("resources", {}).setdefault("guaranteed", {})[resource] = format_quantity(total, resource)
        else:
            queue.get("resources", {}).get("guaranteed", {}).pop(resource, None)
    return _dump(document), allowed


def without_preemption(text: str) -> str:
    document, partition = _parse(text)
    partition["preemption"] = partition.get("preemption", {}) | {"enabled": "false"}
    return _dump(document)


def _parse(text: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The document, and its main partition."""
    document = _normalised(yaml.load(text, yaml.CBaseLoader))
    document.pop("checksum", None)
    partitions = document["partitions"]
    defaults = (each for each in partitions if each.get("name", DEFAULT_PARTITION).lower() == DEFAULT_PARTITION)
    return document, next(defaults, partitions[0])


def _dump(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """A configuration's scalars are all text, so `8` and `true` need no quotes."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and (value.isdigit() or value in ("true", "false")):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)


def _normalised(value: Any) -> Any:
    """A copy without nulls, with keys in lower case, and with aliases spelled out so that a queue can change alone."""
    if isinstance(value, list):
        return list(map(_normalised, value))
    if not isinstance(value, dict):
        return value
    merged = value.get("<<", [])
    copy = {
        key.lower() if key.lower() in _KEYS else resource_name(key): _normalised(item)
        for key, item in value.items()
        if key != "<<" and item not in ("", "~", "null", "Null", "NULL")
    }
    for source in merged if isinstance(merged, list) else [merged]:
        copy = copy | {key: item for key, item in _normalised(source).items() if key not in copy}
    return copy


def _declare(parent: Queue, names: list[str]) -> None:
    """A queue that a placement rule created keeps what it had from its parent's template."""
    template: Queue = {}
    for depth, name in enumerate(names, 1):
        template = parent.get("childtemplate", template)
        children = parent.setdefault("queues", [])
        child = next((child for child in children if child["name"].lower() == name), None)
        if child is None:
            children.append(child := {"name": name, **(deepcopy(template) if depth == len(names) else {})})
        parent = child


def _walk(queue: Queue, path: str) -> Iterator[tuple[str, Queue]]:
    """Children come before their parent."""
    for child in queue.get("queues", ()):
        yield from _walk(child, f"{path}.{child['name'].lower()}")
    yield path, queue


def _below(path: str, amounts: Mapping[str, int]) -> dict[str, int]:
    if path in amounts:
        return {path: amounts[path]}
    return {leaf: amount for leaf, amount in amounts.items() if leaf.startswith(f"{path}.")}

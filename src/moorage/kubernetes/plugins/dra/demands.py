"""From what claims ask for to the engine's alternatives, and from the engine's choice to allocations."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

import msgspec
from msgspec import Struct

from moorage.devices.claims import shares_of
from moorage.kubernetes.api.selectors import FieldExpression, NodeSelector, NodeSelectorTerm
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.plugins.dra.inventory import NO_NODE, Inventory, Test
from moorage.kubernetes.plugins.dra.objects import (
    API,
    MAX_DEVICES_PER_CLAIM,
    AllocatedDevices,
    Allocation,
    ClaimSpec,
    DeviceClaim,
    DeviceClass,
    DeviceRequest,
    ExactRequest,
    ResourceClaim,
    Result,
    device_id,
    resource_of,
)
from moorage.model.errors import MoorageError
from moorage.model.events import MAX_ALTERNATIVES
from moorage.model.topology import Claim, ClaimRequest, MatchAttribute

MAX_DEVICES_PER_POD = 256
MAX_REMEMBERED = 4096
SPARE_TESTS = 256
"""How many tests that no claim uses any more are kept, as their like tends to come again."""


class Option(Struct, frozen=True):
    """One way to meet one request of a pod's claim at this position."""

    claim: int
    request: str
    device_class: DeviceClass
    picks: tuple[ClaimRequest, ...]

    def is_among(self, requests: Sequence[str]) -> bool:
        return not requests or self.request in requests or self.request.partition("/")[0] in requests


Way = tuple[Option, ...]
"""An option for each request of a pod."""


class Demands:
    def __init__(self, cluster: Cluster, on_change: Callable[[], None]) -> None:
        """`on_change` hears when claims may have other alternatives than before."""
        self.inventory = Inventory(cluster, self._forget)
        self._classes = cluster.watch(f"{API}/deviceclasses", DeviceClass, optional=True)
        self._classes.handlers.append(lambda old, new: self._forget())
        self._on_change = on_change
        self._ways: dict[tuple[object, ...], dict[Claim, Way]] = {}
        self._tidy_at = SPARE_TESTS

    def ways(self, claims: Sequence[ResourceClaim], shared: bool) -> dict[Claim, Way]:
        """The alternatives for all of a pod's open claims together, best first. Raises PodMustWait."""
        key = shared, *(bytes(claim.spec) for claim in claims)
        if key not in self._ways:
            if len(self._ways) >= MAX_REMEMBERED:
                self._ways.clear()
            self._ways[key] = self._find_ways(claims, shared)
        return self._ways[key]

    def allocations(
        self, claims: Sequence[ResourceClaim], shared: bool, node: str, granted: Sequence[str]
    ) -> tuple[Claim, list[Allocation]]:
        """The alternative that the granted devices meet, and each claim's part of them. Raises MoorageError."""
        ways = self.ways(claims, shared)
        addresses = {device_id(offer.address, node): offer.address for offer in self.inventory.offers(node)}
        for alternative, way in ways.items():
            shares = shares_of(self.inventory.devices(node), alternative, granted) if alternative.needs else []
            if shares is None:
                continue
            results: list[list[Result]] = [[] for _ in claims]
            for option, share in zip(_owners(way), shares, strict=True):
                results[option.claim] += [Result(option.request, *addresses[device.id]) for device in share]
            return alternative, [
                _allocation(_read(claim), [each for each in way if each.claim == position], results[position], node)
                for position, claim in enumerate(claims)
            ]
        raise MoorageError("its claims or the node's devices have changed since it was placed")

    def tidy(self, claims: Iterable[ResourceClaim]) -> None:
        """Now and then, stop describing devices by selectors that no claim has."""
        if len(self.inventory) < self._tidy_at:
            return
        specs = [spec for claim in claims if isinstance(spec := _decode(bytes(claim.spec)), DeviceClaim)]
        choices = (choice for spec in specs for request in spec.requests for choice in request.choices().values())
        known = self._classes.items
        self.inventory.keep_only(
            {_test(known[each.device_class_name], each) for each in choices if each.device_class_name in known},
            {constraint.match_attribute for spec in specs for constraint in spec.constraints},
        )
        self._ways.clear()
        self._tidy_at = 2 * len(self.inventory) + SPARE_TESTS

    def _forget(self) -> None:
        self._ways.clear()
        self._on_change()

    def _find_ways(self, claims: Sequence[ResourceClaim], shared: bool) -> dict[Claim, Way]:
        specs = [_read(claim) for claim in claims]
        options = [
            self._options(position, claim, request)
            for position, claim in enumerate(claims)
            for request in specs[position].requests
        ]
        if prod(map(len, options)) > MAX_ALTERNATIVES:
            raise PodMustWait(f"its claims can be met in more than {MAX_ALTERNATIVES} ways, which is Moorage's limit")
        for constraint in (constraint for spec in specs for constraint in spec.constraints):
            self.inventory.compare(constraint.match_attribute)
        ways: dict[Claim, Way] = {}
        for way in filter(_is_within_limits, product(*options)):
            picks = tuple(pick for option in way for pick in option.picks)
            ways.setdefault(Claim(picks, tuple(_matches(specs, way)), shared), way)
        if not ways:
            limits = f"{MAX_DEVICES_PER_CLAIM} devices for a claim, and {MAX_DEVICES_PER_POD} for a pod"
            raise PodMustWait(f"its claims ask for more than the limits of {limits}")
        if max(len(alternative.matches) for alternative in ways) > MAX_DEVICES_PER_POD:
            raise PodMustWait(f"its claims have more than {MAX_DEVICES_PER_POD} constraints, which is Moorage's limit")
        return ways

    def _options(self, position: int, claim: ResourceClaim, request: DeviceRequest) -> list[Option]:
        options, unmatched, hindrances = [], [], []
        for name, choice in request.choices().items():
            where = f"request `{name}` of resource claim {claim.key}"
            if choice.admin_access:
                raise PodMustWait(f"{where} uses a feature that Moorage lacks: adminAccess")
            device_class = self._classes.items.get(choice.device_class_name)
            if device_class is None:
                raise PodMustWait(f"{where} names the device class {choice.device_class_name}, which does not exist")
            test = _test(device_class, choice)
            outcome = self.inventory.outcome(test)
            if test.every:
                # All devices would include those that any node can reach.
                profiles = () if NO_NODE in outcome.hindrances else outcome.profiles
                ordered = sorted(profiles, key=lambda profile: (sum(count for _, count in profile), profile))
            else:
                types = {resource for profile in outcome.profiles for resource, _ in profile}
                ordered = [((resource, choice.count),) for resource in sorted(types)]
            for profile in ordered:
                picks = tuple(ClaimRequest(resource, count, outcome.trait, test.every) for resource, count in profile)
                options.append(Option(position, name, device_class, picks))
            if outcome.hindrances:
                hindrances.append(f"{where} cannot be met: {outcome.hindrances[min(outcome.hindrances)]}")
            # The engine then finds no node for it, and the pod says so in the way that autoscalers understand.
            nowhere = ClaimRequest(resource_of(device_class.key), choice.count, outcome.trait, test.every)
            unmatched.append(Option(position, name, device_class, (nowhere,)))
        if hindrances and not options:
            raise PodMustWait(hindrances[0])
        return options or unmatched[:1]


def _test(device_class: DeviceClass, request: ExactRequest) -> Test:
    selectors = device_class.spec.selectors + request.selectors
    return Test(tuple(selector.cel.expression for selector in selectors), request.allocation_mode == "All")


def _read(claim: ResourceClaim) -> DeviceClaim:
    spec = _decode(bytes(claim.spec))
    if isinstance(spec, str):
        raise PodMustWait(f"resource claim {claim.key} uses a feature that Moorage lacks: {spec}")
    return spec


@lru_cache(maxsize=MAX_REMEMBERED)
def _decode(spec: bytes) -> DeviceClaim | str:
    try:
        return msgspec.json.decode(spec or b"{}", type=ClaimSpec).devices
    except msgspec.ValidationError as error:
        unknown = re.search(r"unknown field `(\w+)`", str(error))
        return unknown[1] if unknown else str(error)


def _is_within_limits(way: Way) -> bool:
    sizes: dict[int, int] = {}
    for option in way:
        sizes[option.claim] = sizes.get(option.claim, 0) + sum(pick.count for pick in option.picks)
    return max(sizes.values(), default=0) <= MAX_DEVICES_PER_CLAIM and sum(sizes.values()) <= MAX_DEVICES_PER_POD


def _owners(way: Way) -> list[Option]:
    """The option behind each need of the engine's claim."""
    return [option for option in way for _ in option.picks]


def _matches(specs: Sequence[DeviceClaim], way: Way) -> Iterator[MatchAttribute]:
    for position, spec in enumerate(specs):
        own = {at: option for at, option in enumerate(_owners(way)) if option.claim == position}
        for constraint in spec.constraints:
            if tied := [at for at, option in own.items() if option.is_among(constraint.requests)]:
                yield MatchAttribute(constraint.match_attribute, tuple(tied))


def _allocation(spec: DeviceClaim, options: Sequence[Option], results: Sequence[Result], node: str) -> Allocation:
    """A class's configuration goes first, so that the claim's own overrides it."""
    config: list[dict[str, Any]] = []
    for name, device_class in {option.device_class.key: option.device_class for option in options}.items():
        requests = [option.request for option in options if option.device_class.key == name]
        config += [entry | {"source": "FromClass", "requests": requests} for entry in device_class.spec.config]
    for entry in spec.config:
        if not entry.get("requests") or any(option.is_among(entry["requests"]) for option in options):
            config.append(entry | {"source": "FromClaim"})
    here = NodeSelector((NodeSelectorTerm(match_fields=(FieldExpression("metadata.name", "In", frozenset([node])),)),))
    return Allocation(AllocatedDevices(tuple(results), tuple(config)), here if results else None)

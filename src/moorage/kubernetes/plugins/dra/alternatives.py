"""From what a pod's claims ask for to the alternatives that the engine chooses among.

Each alternative has a fixed charge. So besides `firstAvailable`, a request has one for each way of drawing its count
from devices that are charged differently, such as the sizes of MIG instance that it accepts.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import lru_cache
from itertools import islice, product
from math import prod

import msgspec
from msgspec import Struct

from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.plugins.dra.extended import ExtendedClaim
from moorage.kubernetes.plugins.dra.inventory import UNIT_TRAIT, Inventory, Profile, trait_of
from moorage.kubernetes.plugins.dra.matching import DeviceFilter, Terms
from moorage.kubernetes.plugins.dra.objects import (
    IMPLICIT_PREFIX,
    MAX_DEVICES_PER_CLAIM,
    ClaimSpec,
    DeviceClaim,
    DeviceClass,
    DeviceRequest,
    ExactRequest,
    ResourceClaim,
)
from moorage.model.events import MAX_ALTERNATIVES
from moorage.model.quantity import UNIT
from moorage.model.topology import Claim, ClaimRequest, DistinctAttribute, MatchAttribute

MAX_DEVICES_PER_POD = 256
MAX_CACHED = 4096
MAX_MIXES = 64
"""How many ways of mixing unequal devices are offered for one request."""
SPARE_FILTERS = 256
"""How many filters that no claim uses any more are kept, as the same ones tend to come again."""


class Option(Struct, frozen=True):
    """One way to meet one request of the pod's claim at the position `claim`."""

    claim: int
    name: str
    """As in the allocation: the request's, or `request/subrequest`."""
    request: ExactRequest
    device_class: DeviceClass
    needs: tuple[ClaimRequest, ...]

    @property
    def is_mix(self) -> bool:
        return sum(need.trait != UNIT_TRAIT for need in self.needs) > 1 and self.request.allocation_mode != "All"

    def is_among(self, requests: Sequence[str]) -> bool:
        return not requests or self.name in requests or self.name.partition("/")[0] in requests


Selection = tuple[Option, ...]
"""An option for each request of a pod."""


class Alternatives:
    def __init__(self, inventory: Inventory, on_change: Callable[[], None]) -> None:
        """`on_change` is called when claims may have other alternatives than before."""
        self._inventory = inventory
        self._cache: dict[tuple[object, ...], dict[Claim, Selection]] = {}
        self._prune_at = SPARE_FILTERS
        self._on_change = on_change
        self._depends_on_nodes = False
        """Some cached alternatives depend on which devices are on the same node."""
        inventory.match_handlers.append(self._invalidate)
        inventory.pool_handlers.append(lambda pool: self._invalidate() if self._depends_on_nodes else None)

    def of(
        self, claims: Sequence[ResourceClaim], extended: ExtendedClaim | None = None, shared: bool = False
    ) -> dict[Claim, Selection]:
        """The alternatives for all of a pod's unallocated claims together, best first. Raises PodMustWait."""
        claims, resources = ([*claims, extended.claim()], extended.resources) if extended else (claims, {})
        key = shared, *resources.items(), *(bytes(claim.spec) for claim in claims)
        if key not in self._cache:
            if len(self._cache) >= MAX_CACHED:
                self._cache.clear()
            self._cache[key] = self._find(claims, shared, resources)
        return self._cache[key]

    def prune(self, claims: Iterable[ResourceClaim]) -> None:
        """From time to time, drop the filters and attributes that no claim uses."""
        if len(self._inventory) < self._prune_at:
            return
        specs = [spec for claim in claims if isinstance(spec := _decode(bytes(claim.spec)), DeviceClaim)]
        choices = (choice for spec in specs for request in spec.requests for choice in request.choices().values())
        classes = self._inventory.classes.items
        used = {DeviceFilter.of(classes[c.device_class_name], c) for c in choices if c.device_class_name in classes}
        self._inventory.keep_only(
            used,
            {constraint.attribute for spec in specs for constraint in spec.constraints},
        )
        self._invalidate()
        self._prune_at = 2 * len(self._inventory) + SPARE_FILTERS

    def _invalidate(self) -> None:
        self._cache.clear()
        self._depends_on_nodes = False
        self._on_change()

    def _find(
        self, claims: Sequence[ResourceClaim], shared: bool, extended: Mapping[str, str]
    ) -> dict[Claim, Selection]:
        """`extended` has, by name, the extended resource that each request of the last claim stands for."""
        specs = [spec_of(claim) for claim in claims]
        options = [
            self._options(position, claim, request, extended.get(request.name, "") if claim is claims[-1] else "")
            for position, claim in enumerate(claims)
            for request in specs[position].requests
        ]
        selections: Iterable[Selection] = product(*options)
        if prod(map(len, options)) > MAX_ALTERNATIVES:
            self._depends_on_nodes = True
            selections = _possible_on_one_node(options, self._inventory.trait_sets())
        for constraint in (constraint for spec in specs for constraint in spec.constraints):
            self._inventory.compare(constraint.attribute)
        found: dict[Claim, Selection] = {}
        for selection in filter(_is_within_limits, selections):
            found.setdefault(_engine_claim(specs, selection, shared), selection)
        if not found:
            limits = f"{MAX_DEVICES_PER_CLAIM} devices for a claim, and {MAX_DEVICES_PER_POD} for a pod"
            raise PodMustWait(f"its claims ask for more than the limits of {limits}")
        if max(len(claim.matches) + len(claim.distinct) for claim in found) > MAX_DEVICES_PER_POD:
            raise PodMustWait(f"its claims have more than {MAX_DEVICES_PER_POD} constraints, which is Moorage's limit")
        return found

    def _options(self, position: int, claim: ResourceClaim, request: DeviceRequest, extended: str) -> list[Option]:
        options, unmatched, obstacles = [], [], []
        for name, choice in request.choices().items():
            where = f"its request for {extended}" if extended else f"request `{name}` of resource claim {claim.key}"
            device_class = self._inventory.classes.items.get(choice.device_class_name)
            if device_class is None:
                raise PodMustWait(f"{where} names the device class {choice.device_class_name}, which does not exist")
            device_filter = DeviceFilter.of(device_class, choice, extended)
            matches = self._inventory.matches(device_filter)
            profiles = matches.profiles if device_filter.every else _draws(matches.profiles, choice.count)
            ways = [_needs(device_filter, profile, choice) for profile in sorted(profiles, key=_preference)]
            # No device has this trait. The engine then finds no node, and says so in the way that autoscalers read.
            resource = self._inventory.resource_of(device_class.key)
            no_device = ClaimRequest(resource, choice.count, trait_of(device_filter, None), admin=choice.admin_access)
            if extended and not extended.startswith(IMPLICIT_PREFIX) and not any(map(_is_optional, ways)):
                ways.insert(0, (ClaimRequest(extended, choice.count, no_device.trait, or_unclaimed=True),))
            options += [Option(position, name, choice, device_class, needs) for needs in ways]
            unmatched.append(Option(position, name, choice, device_class, (no_device,)))
            if matches.obstacles:
                obstacles.append(f"{where} cannot be met: {matches.obstacles[min(matches.obstacles)]}")
        if obstacles and not options:
            raise PodMustWait(obstacles[0])
        return options or unmatched[:1]


def spec_of(claim: ResourceClaim) -> DeviceClaim:
    """Raises PodMustWait."""
    spec = _decode(bytes(claim.spec))
    if isinstance(spec, str):
        raise PodMustWait(f"resource claim {claim.key} uses a feature that Moorage lacks: {spec}")
    return spec


def options_by_need(selection: Selection) -> list[Option]:
    """The option behind each request of the engine's claim."""
    return [option for option in selection for _ in option.needs]


@lru_cache(maxsize=MAX_CACHED)
def _decode(spec: bytes) -> DeviceClaim | str:
    try:
        return msgspec.json.decode(spec or b"{}", type=ClaimSpec).devices
    except msgspec.ValidationError as error:
        unknown = re.search(r"unknown field `(\w+)`", str(error))
        return unknown[1] if unknown else str(error)


def _draws(profiles: Iterable[Profile], count: int) -> set[Profile]:
    """The ways to take `count` devices: all on the same terms, or a mix that some node has."""
    uniform: set[Profile] = {((terms, count),) for profile in profiles for terms, _ in profile}
    mixes = {mix for profile in profiles for mix in islice(_mixes(profile, count), MAX_MIXES)} - uniform
    return uniform | set(sorted(mixes, key=_preference)[:MAX_MIXES])


def _mixes(profile: Profile, count: int) -> Iterator[Profile]:
    if not count:
        yield ()
    elif 0 < count <= min(sum(available for _, available in profile), MAX_DEVICES_PER_CLAIM):
        for position, (terms, available) in enumerate(profile):
            for taken in range(min(count, available), 0, -1):
                yield from (((terms, taken), *rest) for rest in _mixes(profile[position + 1 :], count - taken))


def _preference(profile: Profile) -> tuple[bool, int, int, Profile]:
    """Devices with binding conditions last, as they delay the start; otherwise the smallest charge first."""
    waits = any(terms.has_binding_conditions for terms, _ in profile)
    return waits, sum(terms.part * count for terms, count in profile), len(profile), profile


def _needs(device_filter: DeviceFilter, profile: Profile, request: ExactRequest) -> tuple[ClaimRequest, ...]:
    def need(terms: Terms, count: int) -> ClaimRequest:
        return ClaimRequest(
            terms.resource,
            count,
            trait_of(device_filter, terms, profile if device_filter.every else ()),
            part=terms.part,
            capacity=terms.consumed if terms.is_share else None,
            admin=request.admin_access,
            # The charge is then the same with a device plugin, so one alternative serves both kinds of node.
            or_unclaimed=terms.resource == device_filter.extended_resource and terms.part == UNIT,
        )

    needs = tuple(need(terms, count) for terms, count in profile)
    units = sum(count for terms, count in profile if device_filter.is_also_counted(terms))
    return (*needs, ClaimRequest(device_filter.extended_resource, units, UNIT_TRAIT)) if units else needs


def _is_optional(needs: tuple[ClaimRequest, ...]) -> bool:
    return Claim(needs).is_optional


def _possible_on_one_node(options: Sequence[Sequence[Option]], nodes: Iterable[Set[str]]) -> list[Selection]:
    """The selections for which some node has all the traits, cut to the limit by dropping mixes. Raises PodMustWait."""

    def has_mix(positions: Sequence[int]) -> bool:
        return any(each[at].is_mix for each, at in zip(options, positions, strict=True))

    def offered(each: Sequence[Option], traits: Set[str]) -> list[int]:
        return [at for at, one in enumerate(each) if all(n.or_unclaimed or n.trait in traits for n in one.needs)]

    too_many = PodMustWait(f"its claims can be met in more than {MAX_ALTERNATIVES} ways, which is Moorage's limit")
    found: set[tuple[int, ...]] = set()
    for traits in nodes:
        choices = [offered(each, traits) for each in options]
        while prod(map(len, choices)) > MAX_ALTERNATIVES:
            mixes = [
                (len(own), at, own) for each, own in zip(options, choices, strict=True) for at in own if each[at].is_mix
            ]
            if not mixes:
                raise too_many
            _, least_preferred, longest = max(mixes)
            longest.remove(least_preferred)
        found.update(product(*choices))
    ranked = sorted(found, key=lambda positions: (has_mix(positions), positions))
    if len(ranked) > MAX_ALTERNATIVES and not has_mix(ranked[MAX_ALTERNATIVES]):
        raise too_many
    kept = sorted(ranked[:MAX_ALTERNATIVES]) or [(0,) * len(options)]
    return [tuple(each[at] for each, at in zip(options, positions, strict=True)) for positions in kept]


def _is_within_limits(selection: Selection) -> bool:
    sizes: dict[int, int] = {}
    for option in selection:
        sizes[option.claim] = sizes.get(option.claim, 0) + sum(
            need.count for need in option.needs if need.trait != UNIT_TRAIT
        )
    return max(sizes.values(), default=0) <= MAX_DEVICES_PER_CLAIM and sum(sizes.values()) <= MAX_DEVICES_PER_POD


def _engine_claim(specs: Sequence[DeviceClaim], selection: Selection, shared: bool) -> Claim:
    needs = tuple(need for option in selection for need in option.needs)
    matches, distinct = [], []
    for position, spec in enumerate(specs):
        own = {at: option for at, option in enumerate(options_by_need(selection)) if option.claim == position}
        for constraint in spec.constraints:
            bound = tuple(at for at, option in own.items() if option.is_among(constraint.requests))
            if bound and constraint.match_attribute:
                matches.append(MatchAttribute(constraint.match_attribute, bound))
            elif bound:
                distinct.append(DistinctAttribute(bound, constraint.distinct_attribute))
        if any(needs[at].admin for at in own):
            # Admin access may take a device that is in use, but not one that the same claim already has.
            distinct.append(DistinctAttribute(tuple(at for at in own if needs[at].capacity is None)))
    return Claim(needs, tuple(matches), shared, tuple(distinct))

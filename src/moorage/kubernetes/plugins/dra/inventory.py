"""The cluster's claimable devices, and which of them each selector in use matches.

A selector is evaluated here, once for each device. The engine only learns the outcome, as a trait of the device.
"""

from collections import Counter
from collections.abc import Callable, Collection
from hashlib import blake2b

from msgspec import Struct, field

from moorage.kubernetes.api.index import Index
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.plugins.dra.objects import API, Address, ResourceSlice, resource_of
from moorage.kubernetes.plugins.dra.offers import Offer, Stock, devices_of, stock_of
from moorage.model.topology import Device

NO_NODE = ""

Profile = tuple[tuple[str, int], ...]
"""How many devices of each resource type match on one node."""


class Test(Struct, frozen=True):
    """The selectors of a class and of a request."""

    expressions: tuple[str, ...]
    every: bool
    """The request is for all that match, so a node where that is in doubt has none."""


class Outcome(Struct):
    trait: str
    matches: dict[str, list[Address]] = {}
    hindrances: dict[str, str] = {}
    """Why devices of a node that may match cannot be given. Both are by node."""
    profiles: Counter[Profile] = field(default_factory=Counter)
    """How many nodes have each."""


class Inventory:
    def __init__(self, cluster: Cluster, on_change: Callable[[], None]) -> None:
        """`on_change` hears when the profiles or hindrances of any test are others than before."""
        self._cluster = cluster
        self._on_change = on_change
        slices = cluster.watch(f"{API}/resourceslices", ResourceSlice, optional=True)
        self._by_pool = Index(slices, lambda each: [each.pool])
        self._by_node = Index(slices, lambda each: [each.spec.node_name])
        self._stocks: dict[str, Stock] = {}
        self._devices: dict[str, tuple[Device, ...]] = {}
        self._outcomes: dict[Test, Outcome] = {}
        self._compared: set[str] = set()
        slices.handlers.append(self._on_slice)
        self.slice_handlers = slices.handlers

    def __len__(self) -> int:
        """How many tests and attributes it keeps track of."""
        return len(self._outcomes) + len(self._compared)

    def offers(self, node: str) -> list[Offer]:
        return self._stocks[node].offers if node in self._stocks else []

    def devices(self, node: str) -> tuple[Device, ...]:
        if node not in self._stocks:
            return ()
        if node not in self._devices:
            traits: dict[Address, list[str]] = {}
            for outcome in self._outcomes.values():
                for address in outcome.matches.get(node, ()):
                    traits.setdefault(address, []).append(outcome.trait)
            self._devices[node] = devices_of(node, self.offers(node), traits, self._compared)
        return self._devices[node]

    def has(self, resource: str) -> bool:
        return any(resource_of(offer.driver) == resource for stock in self._stocks.values() for offer in stock.offers)

    def node_of(self, address: Address) -> str | None:
        return next((each.spec.node_name for each in self._by_pool[address[:2]]), None) or None

    def outcome(self, test: Test) -> Outcome:
        if test not in self._outcomes:
            outcome = Outcome(blake2b(repr(test).encode(), digest_size=8).hexdigest())
            for node in self._stocks:
                self._judge(test, outcome, node)
            self._outcomes[test] = outcome
        return self._outcomes[test]

    def compare(self, attribute: str) -> None:
        """Have the engine told of this attribute's values."""
        if attribute not in self._compared:
            self._compared.add(attribute)
            for node, stock in self._stocks.items():
                if any(attribute in offer.attributes for offer in stock.offers):
                    self._describe_again(node)

    def keep_only(self, tests: Collection[Test], attributes: set[str]) -> None:
        self._outcomes = {test: outcome for test, outcome in self._outcomes.items() if test in tests}
        self._compared &= attributes
        for node in self._stocks:
            self._describe_again(node)

    def _describe_again(self, node: str) -> None:
        self._devices.pop(node, None)
        self._cluster.retranslate_node(node)

    def _on_slice(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        changed = [each for each in (old, new) if each]
        before = self._summary()
        for node in sorted({each.spec.node_name for each in (*changed, *self._by_pool[changed[0].pool])}):
            if pools := sorted({each.pool for each in self._by_node[node]}):
                self._stocks[node] = stock_of(node, (self._by_pool[pool] for pool in pools))
            else:
                self._stocks.pop(node, None)
            self._describe_again(node)
            for test, outcome in self._outcomes.items():
                self._judge(test, outcome, node)
        if self._summary() != before:
            self._on_change()

    def _summary(self) -> list[object]:
        outcomes = self._outcomes.values()
        return [(set(each.profiles), bool(each.hindrances), NO_NODE in each.hindrances) for each in outcomes]

    def _judge(self, test: Test, outcome: Outcome, node: str) -> None:
        outcome.hindrances.pop(node, None)
        if known := outcome.matches.pop(node, None):
            outcome.profiles -= Counter([_profile(known)])
        found, hindrance = _matches(test, self._stocks.get(node) or Stock())
        if hindrance:
            outcome.hindrances[node] = hindrance
        if found and not (test.every and hindrance):
            outcome.matches[node] = found
            outcome.profiles[_profile(found)] += 1
            self._describe_again(node)


def _profile(addresses: list[Address]) -> Profile:
    return tuple(sorted(Counter(resource_of(driver) for driver, _, _ in addresses).items()))


def _matches(test: Test, stock: Stock) -> tuple[list[Address], str | None]:
    if not stock.offers:
        return [], None
    from moorage.kubernetes.plugins.dra.cel import SelectorError, selector_for

    found, hindrance = [], None
    for offer in stock.offers:
        try:
            if not all(selector_for(expression).selects(offer) for expression in test.expressions):
                continue
        except SelectorError as error:
            hindrance = f"a selector cannot be evaluated for device {'/'.join(offer.address)}: {error}"
            continue
        if offer.lacking:
            hindrance = f"it needs a feature that Moorage lacks: {offer.lacking}"
        else:
            found.append(offer.address)
    if test.every and stock.unsettled:
        hindrance = f"it asks for all devices, and pool {stock.unsettled} is incomplete or names a device twice"
    return found, hindrance

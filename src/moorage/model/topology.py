"""A node's NUMA nodes and devices, and a task's device claims and containers."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from moorage.model.quantity import UNIT
from moorage.model.resources import NOTHING, Resources

TopologyPolicy = Literal["none", "best-effort", "restricted", "single-numa-node"]
TopologyScope = Literal["container", "pod"]

Count = Annotated[int, Meta(ge=0, le=2**20)]
Bytes = Annotated[int, Meta(ge=0, le=2**62)]
Amount = Annotated[int, Meta(ge=0, le=2**62)]
Part = Annotated[int, Meta(ge=0, le=2**20)]
Text = Annotated[str, Meta(min_length=1, max_length=1024)]


class NumaNode(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    id: Count
    cpus: Count = 0
    cores: tuple[tuple[Count, ...], ...] = ()
    """The CPU ids of each core's threads. Without them, CPUs are numbered in node order, one to a core."""
    reserved: Count = 0
    """How many of the CPUs a kubelet keeps for the system. They count towards its widths but are never given out."""
    socket: Count | None = None
    """Unknown means a socket of its own."""
    memory: Bytes = 0
    distances: tuple[Count, ...] = ()
    """To each NUMA node of the machine, in the order of their ids."""


class CounterUse(Struct, frozen=True, forbid_unknown_fields=True, array_like=True):
    """What a partition consumes of one counter. A counter set stands for one physical device."""

    counter_set: Text
    name: Text
    amount: Amount
    total: Amount


class Device(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    id: Text
    resource: Text
    numa: tuple[Count, ...] = ()
    healthy: bool = True
    memory: Bytes = 0
    """0 if unknown."""
    model: str = ""
    address: str = ""
    """On the PCI bus, such as `0000:3b:00.0`."""
    pcie: tuple[str, ...] = ()
    """The bridges above it, from the root down."""
    links: tuple[tuple[str, Count], ...] = ()
    """Direct NVLinks, as pairs of the other device's id and a count. Naming them at one end is enough."""
    switch_links: Count = 0
    """NVLinks into the machine's NVSwitch fabric."""
    claimable: bool = False
    """The device is allocated only for a `Claim`, and a claim takes no other device."""
    traits: tuple[str, ...] = ()
    """The names of the selectors that the device matches, as evaluated by the driver."""
    attributes: tuple[tuple[str, str], ...] = ()
    """Names and values for a `MatchAttribute` to compare. A name may have several values."""
    part: Part = UNIT
    """The thousandths of a physical device that a claimable device is."""
    counters: tuple[CounterUse, ...] = ()
    """The device can be allocated only while enough is left of each of these."""
    capacity: tuple[tuple[Text, Amount], ...] | None = None
    """With this, the device serves many requests at once, as long as they consume no more than these totals."""


class ClaimRequest(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A request for `count` claimable devices of one resource type."""

    resource: Text
    count: Annotated[int, Meta(ge=1, le=4096)] = 1
    trait: str | None = None
    every: bool = False
    """The machine must have no more devices with the trait than such requests ask for."""
    part: Part = UNIT
    """The thousandths that each device is charged. Without `capacity`, only a device of this `part` qualifies."""
    capacity: tuple[tuple[Text, Amount], ...] | None = None
    """With this, the request is for a share of each device that consumes these amounts."""
    admin: bool = False
    """The request may take devices that are in use. It occupies nothing, and is charged nothing."""
    or_unclaimed: bool = False
    """A node that offers the resource without claims serves the request from that, as part of `resources`."""


class MatchAttribute(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The devices for the needs at these positions have one value of the attribute in common."""

    attribute: Text
    needs: tuple[Count, ...]


class DistinctAttribute(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """No two devices for the needs at these positions share a value of the attribute, or, without one, are the same."""

    needs: tuple[Count, ...]
    attribute: Text | None = None


class Claim(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, cache_hash=True):
    """Devices that a task requests by trait and attribute. They are charged to the task like `resources`."""

    needs: Annotated[tuple[ClaimRequest, ...], Meta(max_length=256)] = ()
    matches: Annotated[tuple[MatchAttribute, ...], Meta(max_length=256)] = ()
    shared: bool = False
    """Other tasks may come to use these devices, so the gang's placeholders do not copy the claim."""
    distinct: Annotated[tuple[DistinctAttribute, ...], Meta(max_length=256)] = ()

    @property
    def resources(self) -> Resources:
        charged = (need for need in self.needs if not need.admin)
        return sum((Resources({need.resource: need.count * need.part}) for need in charged), NOTHING)

    @property
    def is_optional(self) -> bool:
        """Whether a node without claimable devices may serve it."""
        return all(need.or_unclaimed for need in self.needs)


class Container(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One container of a pod. List them as the kubelet starts them: init containers and sidecars first."""

    resources: Resources
    """Its devices, and `vcore` only if it gets exclusive CPUs: a whole number in a Guaranteed pod."""
    init: bool = False
    """The container ends before the next one starts, which reuses its devices and CPUs. False for a sidecar."""


def is_gpu(resource: str) -> bool:
    return resource.rpartition("/")[2] == "gpu"

"""What a task asks of a machine's devices and CPUs, and what it is given."""

from msgspec import Struct

from moorage.model.events import TaskGroup
from moorage.model.resources import Resources
from moorage.model.topology import Claim, Container

Usage = int
"""What is in use on one machine, with a field for each device and CPU."""


class Request(Struct, frozen=True, cache_hash=True):
    resources: Resources
    numa: tuple[int, ...] | None = None
    aligned: bool = False
    gpu_memory: int = 0
    """Bytes that the share, or each whole GPU, must amount to."""
    containers: tuple[Container, ...] = ()
    """A pod's containers, which only a kubelet's policy looks at. Empty means one that asks for `resources`."""
    claim: Claim | None = None
    """`resources` includes its devices."""


class Grant(Struct, frozen=True):
    load: int = 0
    devices: tuple[str, ...] = ()
    """Those of a claim come last, in the order of its requests. A shared device is listed once for each share."""
    cpus: tuple[int, ...] = ()
    numa: tuple[int, ...] = ()
    aligned: bool = True
    """The grant spans no more NUMA nodes than it would on an idle machine."""


EMPTY_GRANT = Grant()


def request_of(spec: TaskGroup, resources: Resources, claim: Claim | None = None) -> Request:
    return Request(resources, spec.numa, spec.aligned, spec.gpu_memory, spec.containers, claim)

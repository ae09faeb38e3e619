"""Small machines and requests, written briefly."""

from hypothesis import strategies as st

from moorage.devices.machine import machine_for
from moorage.devices.usage import Request
from moorage.model.quantity import GPU
from moorage.model.resources import Resources
from moorage.model.topology import ClaimRequest, CounterUse, Device, NumaNode

NIC = "example.com/nic"
GIB = 1 << 30
# The memory slices at which each size of MIG instance may start on an A100.
PLACEMENTS = {1: range(7), 2: (0, 2, 4), 4: (0, 4), 8: (0,)}


def resources(gpu=0, nic=0, cpu=0):
    return Resources.parse({GPU: gpu, NIC: nic, "vcore": cpu})


def request(gpu=0, nic=0, cpu=0, **options):
    return Request(resources(gpu, nic, cpu), **options)


def devices(stem, places, **fields):
    """A place is a NUMA node or a tuple of them."""
    resource = GPU if stem == "gpu" else NIC
    return [
        Device(f"{stem}{number}", resource, place if isinstance(place, tuple) else (place,), **fields)
        for number, place in enumerate(places)
    ]


def machine(cpus=(8, 8), gpus=(), nics=(), policy="none", scope="container"):
    numa = [NumaNode(id, count) for id, count in enumerate(cpus)]
    return machine_for(numa, devices("gpu", gpus) + devices("nic", nics), policy, scope)


def mig_gpu(number, numa=()):
    def partition(size, start):
        counters = tuple(CounterUse(f"gpu{number}", f"slice{n}", 1, 1) for n in range(start, start + size))
        fields = {"claimable": True, "attributes": (("parent", str(number)),), "part": 125 * size, "counters": counters}
        return Device(f"gpu{number}-{size}-{start}", GPU, numa, **fields)

    return [partition(size, start) for size, starts in PLACEMENTS.items() for start in starts]


def slices(size, count=1):
    return ClaimRequest(GPU, count, part=125 * size)


def using(host, *ids, cpus=()):
    return host.force(0, request(), ids, cpus).load


@st.composite
def hardware(draw, most_nodes=4):
    """Sparse ids, nodes without CPUs, and devices that have failed or are on several nodes or none."""
    ids = sorted(draw(st.sets(st.integers(0, 40), min_size=1, max_size=most_nodes)))
    numa = [NumaNode(id, draw(st.sampled_from([0, 2, 4, 4]))) for id in ids]
    home = st.sampled_from(ids)
    place = st.one_of(st.tuples(home), st.tuples(home), st.lists(home, max_size=3, unique=True).map(tuple))
    parts = [
        Device(f"{stem}{number}", resource, draw(place), healthy=draw(st.integers(0, 9)) < 9)
        for stem, resource, most in (("gpu", GPU, 8), ("nic", NIC, 3))
        for number in range(draw(st.integers(1, most)))
    ]
    return numa, parts


@st.composite
def in_use(draw, numa, parts):
    """Some device ids and some CPU ids."""
    busy = st.integers(0, 3).map(lambda roll: roll == 3)
    cpus = range(sum(node.cpus for node in numa))
    return [part.id for part in parts if draw(busy)], [cpu for cpu in cpus if draw(busy)]


COUNTS = st.fixed_dictionaries({"gpu": st.integers(0, 4), "nic": st.integers(0, 2), "cpu": st.integers(0, 6)})

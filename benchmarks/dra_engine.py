"""The CPU time that the driver and the engine take for each kind of DRA request, with no API server.

    python -m benchmarks.dra_engine [--nodes 200]

Each node has 8 GPUs. Pods that ask for all of them are created, largest first, and then placed. The times cover reading
the slices, translating the pods and placing them, but no writes.
"""

import argparse
import time
from itertools import pairwise

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.claims import MIG, exact, gpu, mig_slices, profile, resource_slice, shared_device, wants
from tests.kubernetes.support.helpers import GPU
from tests.kubernetes.support.offline_devices import Devices


def whole(place):
    return [resource_slice(place, [gpu(number, number) for number in range(8)])]


def shared(place):
    return [resource_slice(place, [shared_device(gpu(number, number), memory="80Gi") for number in range(8)])]


def partitioned(place):
    return mig_slices(place, 8, split=True)


def mig(*names):
    return [wants(gpu=exact(1, profile(name), device_class=MIG)) for name in names]


# A node's slices, and the claims of the pods that fill one of its GPUs. None stands for `nvidia.com/gpu: 1`.
SCENES = {
    "whole GPUs": (whole, [wants(gpu=exact())]),
    "extended resources": (whole, [None]),
    "shares": (
        shared,
        [wants(gpu=exact(capacity={"requests": {"memory": size}})) for size in ("40Gi", "30Gi", "10Gi")],
    ),
    "dynamic MIG": (partitioned, mig("3g.20gb", "2g.10gb", "1g.5gb", "1g.5gb")),
}


def measure(nodes, slices_of, specs):
    """The number of pods and of those placed, and the CPU seconds for the slices, the pods and their placement."""
    names = [f"n{number}" for number in range(1, nodes + 1)]
    slices, pods = [each for name in names for each in slices_of(name)], sorted(specs * 8 * nodes, key=specs.index)
    marks = [time.process_time()]
    driver = Devices().put("nodes", *(node(name, 64) for name in names)).put("resourceslices", *slices)
    marks.append(time.process_time())
    for number, spec in enumerate(pods):
        if spec:
            driver.claimant(f"p{number}", spec)
        else:
            driver.put("pods", pod(f"p{number}", "1m", resources={GPU: "1"}))
    marks.append(time.process_time())
    placed = len(driver.schedule())
    marks.append(time.process_time())
    return len(pods), placed, *(after - before for before, after in pairwise(marks))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=200)
    nodes = parser.parse_args().nodes
    print(f"{'':20}   pods placed  slices    pods placing (CPU s)")
    for name, scene in SCENES.items():
        print("{:20} {:6,} {:6,} {:7.2f} {:7.2f} {:7.2f}".format(name, *measure(nodes, *scene)), flush=True)


if __name__ == "__main__":
    main()

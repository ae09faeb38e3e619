"""Devices that are on several NUMA nodes, in reports that have only counts."""

import pytest

from moorage.devices.locations import locate_devices
from moorage.devices.machine import machine_for
from moorage.devices.usage import Request
from moorage.model.quantity import UNIT
from moorage.model.resources import Resources
from moorage.model.topology import Device, NumaNode

NIC = "example.com/nic"
LOCATIONS = {  # name: (count in each NUMA node, devices of the machine, NUMA nodes of each device)
    "none is shared": ([2, 1], 3, [(0,), (0,), (1,)]),
    "one of three is shared": ([2, 2], 3, [(0,), (0, 1), (1,)]),
    "one is everywhere": ([1, 1, 1, 1], 1, [(0, 1, 2, 3)]),
    "each socket has two": ([2, 2, 2, 2], 4, [(0, 2), (0, 2), (1, 3), (1, 3)]),
    "the machine has lost some": ([2, 0], 1, [(0,), (0,)]),
}
REPORTS = {  # name: (predicted devices, NICs in use by NUMA node, devices of the task, devices of others)
    "as predicted": (["both"], [1, 1], ("both",), ()),
    "it got the shared one": (["left"], [1, 1], ("both",), ()),
    "it got its own one": (["both"], [0, 1], ("right",), ()),
    "two tasks' devices are not one": (["left", "right"], [1, 1], ("left", "right"), ()),
    "another has the shared one": (["left"], [2, 1], ("left",), ("both",)),
}


@pytest.mark.parametrize(("counts", "total", "expected"), LOCATIONS.values(), ids=LOCATIONS)
def test_counts_beyond_the_total_join_the_closest_numa_nodes(counts, total, expected):
    def distance(one, other):
        return 12 if one % 2 == other % 2 else 32

    assert locate_devices(dict(enumerate(counts)), sum(counts) - total, distance) == expected


@pytest.mark.parametrize(("predicted", "used", "own", "others"), REPORTS.values(), ids=REPORTS)
def test_a_shared_device_that_is_in_use_counts_once(predicted, used, own, others):
    devices = [Device("left", NIC, (0,)), Device("both", NIC, (0, 1)), Device("right", NIC, (1,))]
    machine = machine_for([NumaNode(0), NumaNode(1)], devices, "single-numa-node")
    grant = machine.force(0, Request(Resources({NIC: len(predicted) * UNIT})), predicted)
    report = {numa: Resources({NIC: count * UNIT}) for numa, count in enumerate(used)}
    [moved], rest = machine.reconcile(report, [grant], [])
    assert (moved.devices, rest.devices) == (own, others)

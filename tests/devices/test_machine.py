import pytest

from moorage.devices.layout import MAX_CPUS, MAX_DEVICES, MAX_NUMA_NODES
from moorage.devices.machine import TopologyError, machine_for
from moorage.model.quantity import GPU
from moorage.model.reasons import Misalignment
from moorage.model.topology import Device, NumaNode
from tests.devices.support.machines import NIC, devices, machine, request, resources, using

ONE_NODE = [NumaNode(0, 4)]
CONTRADICTIONS = {  # message: (NUMA nodes, devices)
    "device gpu0 is on NUMA node 3": (ONE_NODE, devices("gpu", [3])),
    "device gpu0 is listed 2 times": (ONE_NODE, devices("gpu", [0]) * 2),
    "device a has a link to b": (ONE_NODE, [Device("a", GPU, links=(("b", 1),))]),
    "device b and a disagree": ([], [Device("a", GPU, links=(("b", 1),)), Device("b", GPU, links=(("a", 2),))]),
    "device a cannot be a unit of cpu": (ONE_NODE, [Device("a", "cpu")]),
    "NUMA node 0 is listed 2 times": (ONE_NODE * 2, []),
    "CPU 1 is listed 2 times": ([NumaNode(0, cores=((0, 1),)), NumaNode(1, cores=((1,),))], []),
    "has 4 CPUs, but its cores list 1": ([NumaNode(0, 4, ((0,),))], []),
    "reserves 5 of its 4": ([NumaNode(0, 4, reserved=5)], []),
    "2 distances for 1": ([NumaNode(0, distances=(10, 20))], []),
    "at most 16,384 CPUs": ([NumaNode(0, MAX_CPUS + 1)], []),
    "at most 1,024 NUMA nodes": ([NumaNode(id) for id in range(MAX_NUMA_NODES + 1)], []),
    "at most 4,096 devices": (ONE_NODE, devices("gpu", [0] * (MAX_DEVICES + 1))),
}


@pytest.mark.parametrize("message", CONTRADICTIONS)
def test_a_contradictory_description_is_refused(message):
    with pytest.raises(TopologyError, match=message):
        machine_for(*CONTRADICTIONS[message])


def test_equal_descriptions_share_one_machine():
    assert machine(gpus=[0, 1]) is machine(gpus=[0, 1])
    assert machine(gpus=[0, 1]) is not machine(gpus=[0, 1], policy="restricted")


def test_devices_alone_may_name_the_numa_nodes():
    assert machine_for(devices=devices("gpu", [0, 1, 1])).choose(0, request(gpu=2)).numa == (1,)


def test_a_failed_device_is_capacity_but_is_never_chosen():
    host = machine_for(devices=[Device("bad", GPU, healthy=False), Device("good", GPU)])
    assert host.capacity == resources(gpu=2)
    assert host.choose(using(host, "good"), request(gpu=0.1)) is None
    grant = host.force(0, request(gpu=1), ["bad"])
    assert host.overbooked(grant.load, grant)


REPORTS = {  # name: (request, devices named, thousandths charged)
    "named and asked count once": (request(gpu=1), ["gpu2"], {"gpu2": 1000}),
    "named but not asked is whole": (request(), ["gpu2"], {"gpu2": 1000}),
    "a named share": (request(gpu=0.25), ["gpu2"], {"gpu2": 250}),
    "the rest is guessed nearby": (request(gpu=2), ["gpu2"], {"gpu2": 1000, "gpu3": 1000}),
    "an unknown id is guessed": (request(gpu=1), ["gone"], {"gpu0": 1000}),
    "more than the machine has": (request(gpu=9), [], {f"gpu{number}": 1000 for number in range(4)}),
    "a report is not refused for locality": (request(gpu=3), [], {f"gpu{number}": 1000 for number in range(3)}),
}


@pytest.mark.parametrize(("asked", "named", "expected"), REPORTS.values(), ids=REPORTS)
def test_reported_use_is_always_granted(asked, named, expected):
    host = machine(gpus=[0, 0, 1, 1], policy="single-numa-node")
    assert host.used(host.force(0, asked, named).load) == expected


def test_a_grant_can_be_made_again_from_its_ids():
    host = machine(gpus=[0, 1], nics=[1])
    asked = request(gpu=0.5, nic=1, cpu=3)
    grant = host.choose(0, asked)
    assert host.force(0, asked, grant.devices, grant.cpus) == grant


def test_overbooking_never_spills_onto_a_neighbour():
    host = machine(gpus=[0, 0])
    grant = host.force(0, request(gpu=1), ["gpu0"])
    crowded = grant.load * 2_000_000
    assert host.used(crowded) == {"gpu0": 2_000_000_000}
    assert host.overbooked(crowded, grant)
    assert host.choose(crowded, request(gpu=1)).devices == ("gpu1",)


def test_split_gpus_are_explained_and_only_they_are_short():
    host = machine(gpus=[0] * 4 + [1] * 4)
    busy, asked = using(host, "gpu0", "gpu4"), request(gpu=4, cpu=2, aligned=True)
    assert host.misalignment(busy, asked) == Misalignment(GPU, 4000, 6000, 3000, "socket")
    assert host.short_types(busy, asked) == {GPU}


def test_cpus_are_short_where_they_keep_a_task_from_free_gpus():
    host = machine(gpus=[0], policy="single-numa-node")
    assert host.short_types(using(host, cpus=range(7)), request(gpu=1, cpu=2)) == {"vcore"}


def test_a_plain_shortage_is_no_misalignment():
    host = machine(gpus=[0], nics=[0])
    busy, asked = using(host, "nic0"), request(gpu=1, nic=1)
    assert (host.misalignment(busy, asked), host.short_types(busy, asked)) == (None, {NIC})


def test_remainders_on_several_devices_are_explained():
    host = machine(gpus=[0, 1])
    busy = host.force(0, request(gpu=0.6), ["gpu0"]).load + host.force(0, request(gpu=0.7), ["gpu1"]).load
    assert host.misalignment(busy, request(gpu=0.5)) == Misalignment(GPU, 500, 700, 400, "device")

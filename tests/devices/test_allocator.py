from itertools import combinations, permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from moorage.devices.machine import machine_for
from moorage.devices.usage import EMPTY_GRANT
from moorage.model.quantity import GPU
from moorage.model.topology import Device, NumaNode
from tests.devices.support.machines import COUNTS, GIB, NIC, devices, hardware, in_use, machine, request, using

CHOICES = {  # name: (machine, devices in use, request, devices given)
    "one socket, not two": (machine(gpus=[0, 0, 1, 1]), ["gpu0"], request(gpu=2), "gpu2 gpu3"),
    "the fuller socket": (machine(gpus=[0, 0, 1, 1]), ["gpu2"], request(gpu=1), "gpu3"),
    "spills when it must": (machine(gpus=[0, 0, 1, 1]), ["gpu0", "gpu3"], request(gpu=2), "gpu1 gpu2"),
    "GPU follows NIC": (machine(gpus=[0, 1], nics=[1]), [], request(gpu=1, nic=1), "nic0 gpu1"),
    "GPU follows CPUs": (machine((2, 8), gpus=[0, 1]), [], request(gpu=1, cpu=4), "gpu1"),
    "two-node device last": (machine(gpus=[(0, 1), 0, 1]), [], request(gpu=1), "gpu1"),
    "unplaced device last": (machine(gpus=[(), 1]), [], request(gpu=1), "gpu1"),
    "named node first": (machine(gpus=[0, 0, 1]), [], request(gpu=2, numa=(1,)), "gpu0 gpu2"),
    "remote before unplaced": (machine(gpus=[(), 1, 0]), [], request(gpu=2, numa=(0,)), "gpu1 gpu2"),
    "unknown node is ignored": (machine(gpus=[0]), [], request(gpu=1, numa=(9,)), "gpu0"),
    "more than one is whole": (machine(gpus=[0, 0]), [], request(gpu=1.5), "gpu0 gpu1"),
}


@pytest.mark.parametrize(("host", "busy", "asked", "expected"), CHOICES.values(), ids=CHOICES)
def test_choice(host, busy, asked, expected):
    assert host.choose(using(host, *busy), asked).devices == tuple(expected.split())


@pytest.mark.parametrize("policy", ["none", "best-effort", "restricted", "single-numa-node"])
def test_a_device_on_two_nodes_is_aligned_with_either_in_every_listing_order(policy):
    numa = [NumaNode(0, 8), NumaNode(1, 8), NumaNode(2, 8)]
    for nodes, homes, (near, far) in product(permutations(numa), permutations([1, 2]), permutations(["dev1", "dev2"])):
        for listed in permutations([Device(far, GPU, (1,)), Device(near, GPU, homes)]):
            host = machine_for(nodes, listed, policy)
            assert host.choose(0, request(gpu=1, numa=(2,))).devices == (near,)
            assert host.choose(0, request(gpu=3)) is None


def test_a_request_for_nothing_of_the_machine_gets_an_empty_grant():
    assert machine(gpus=[0]).choose(0, request(cpu=1.5, nic=1)) is EMPTY_GRANT


def test_required_alignment_waits_and_preferred_alignment_does_not():
    host = machine(gpus=[0, 0, 1, 1])
    split = using(host, "gpu0", "gpu3")
    assert not host.choose(split, request(gpu=2)).aligned
    assert host.choose(split, request(gpu=2, aligned=True)) is None
    assert host.choose(0, request(gpu=3, cpu=2, aligned=True)).numa == (0, 1)


def test_alignment_does_not_wait_for_a_failed_device():
    parts = devices("gpu", [0, 0, 1])
    host = machine_for([NumaNode(0), NumaNode(1)], [replace(parts[0], healthy=False), *parts[1:]])
    assert host.choose(0, request(gpu=2, aligned=True)).devices == ("gpu1", "gpu2")


def test_a_wide_task_stays_on_one_socket_and_a_narrow_one_spares_the_whole_socket():
    host = machine_for([NumaNode(id, 4, socket=id // 2) for id in range(4)], devices("gpu", range(4)))
    assert host.choose(using(host, "gpu0"), request(gpu=2)).devices == ("gpu2", "gpu3")
    assert host.choose(using(host, "gpu2"), request(gpu=1)).devices == ("gpu3",)


def test_the_nearest_nodes_are_taken():
    distances = [(10, 40, 16), (40, 10, 40), (16, 40, 10)]
    host = machine_for([NumaNode(id, 4, distances=row) for id, row in zip((0, 8, 250), distances, strict=True)])
    assert host.choose(0, request(cpu=6)).numa == (0, 250)


def test_cpu_work_spares_the_cpus_beside_free_gpus():
    assert machine(gpus=[0, 0]).choose(0, request(cpu=4)).numa == (1,)


def test_whole_cores_come_first_and_single_threads_fill_split_cores():
    host = machine_for([NumaNode(0, cores=((0, 4), (1, 5), (2, 6), (3, 7)))])
    busy = using(host, cpus=[1])
    assert host.choose(busy, request(cpu=4)).cpus == (0, 2, 4, 6)
    assert host.choose(busy, request(cpu=1)).cpus == (5,)
    assert host.choose(busy, request(cpu=3)).cpus == (0, 4, 5)


def test_a_task_runs_unpinned_only_on_a_node_with_more_cores_than_cpus():
    numa, gpus = [NumaNode(0, 16)], devices("gpu", [0])
    grant = machine_for(numa, gpus, cores=20_000).choose(0, request(gpu=1, cpu=20))
    assert (grant.devices, grant.cpus) == (("gpu0",), ())
    exact = machine_for(numa, gpus, cores=16_000)
    assert exact.choose(using(exact, cpus=range(16)), request(cpu=1)) is None


def linked(*pairs, count):
    links = {number: tuple((f"gpu{b}", 2) for a, b in pairs if a == number) for number in range(count)}
    return machine_for([NumaNode(0, 8)], [Device(f"gpu{n}", GPU, (0,), links=links[n]) for n in range(count)])


def test_linked_gpus_go_together_and_a_single_one_breaks_no_pair():
    host = linked((0, 2), (1, 3), count=4)
    assert host.choose(0, request(gpu=2)).devices == ("gpu0", "gpu2")
    assert host.choose(using(host, "gpu0"), request(gpu=2)).devices == ("gpu1", "gpu3")
    assert host.choose(using(host, "gpu1"), request(gpu=1)).devices == ("gpu3",)


def test_a_pair_is_taken_from_the_smaller_island():
    host = linked(*combinations(range(4), 2), (4, 5), count=6)
    assert host.choose(0, request(gpu=2)).devices == ("gpu4", "gpu5")


def test_links_decide_between_sockets():
    parts = devices("gpu", [0, 0, 1, 1])
    host = machine_for([NumaNode(0), NumaNode(1)], parts[:2] + [replace(gpu, switch_links=6) for gpu in parts[2:]])
    assert host.choose(0, request(gpu=2)).devices == ("gpu2", "gpu3")


def test_gpu_and_nic_share_a_pcie_switch():
    paths = {"gpu0": "a", "gpu1": "b", "nic0": "c", "nic1": "b"}
    parts = [Device(id, GPU if "gpu" in id else NIC, (0,), pcie=("root", switch)) for id, switch in paths.items()]
    assert machine_for([NumaNode(0)], parts).choose(0, request(gpu=1, nic=1)).devices == ("nic1", "gpu1")


def test_a_share_goes_to_the_fullest_device_that_holds_it():
    host = machine(gpus=[0, 0, 1])
    busy = host.force(0, request(gpu=0.3), ["gpu1"]).load + host.force(0, request(gpu=0.6), ["gpu2"]).load
    given_to = {share: host.choose(busy, request(gpu=share)).devices for share in (0.4, 0.5, 0.8)}
    assert given_to == {0.4: ("gpu2",), 0.5: ("gpu1",), 0.8: ("gpu0",)}
    assert host.choose(busy, request(gpu=0.1), beside=300).devices == ("gpu1",)
    assert host.choose(busy, request(gpu=2)) is None


def test_a_share_by_memory_needs_a_gpu_on_which_it_amounts_to_that_much():
    host = machine_for(devices=[Device("small", GPU, memory=16 * GIB), Device("large", GPU, memory=80 * GIB)])
    assert host.choose(0, request(gpu=0.25, gpu_memory=20 * GIB)).devices == ("large",)
    assert host.choose(using(host, "large"), request(gpu=0.25, gpu_memory=20 * GIB)) is None


def fewest_nodes(numa, parts, busy, busy_cpus, counts):
    """By trying every set. Devices without a place count only where there are too few others."""
    cpus = iter(range(1000))
    free_cpus = {node.id: sum(next(cpus) not in busy_cpus for _ in range(node.cpus)) for node in numa}
    free = [part for part in parts if part.healthy and part.id not in busy]

    def supply(nodes):
        reached = [part.resource for part in free if set(part.numa) & set(nodes)]
        return {"gpu": reached.count(GPU), "nic": reached.count(NIC), "cpu": sum(map(free_cpus.get, nodes))}

    most = supply(free_cpus)
    wanted = {name: min(counts[name], most[name]) for name in counts}
    if most["cpu"] < counts["cpu"]:
        wanted["cpu"] = 0
    sets = (nodes for size in range(len(numa) + 1) for nodes in combinations(free_cpus, size))
    return next(len(nodes) for nodes in sets if all(supply(nodes)[name] >= wanted[name] for name in wanted))


@settings(max_examples=300)
@given(hardware(most_nodes=6), COUNTS, st.data())
def test_grants_are_sound_and_as_narrow_as_can_be(described, counts, data):
    numa, parts = described
    busy, busy_cpus = data.draw(in_use(numa, parts))
    host = machine_for(numa, parts, cores=100_000)
    usage = using(host, *busy, cpus=busy_cpus)
    grant = host.choose(usage, request(**counts))

    free = [part.resource for part in parts if part.healthy and part.id not in busy]
    assert (grant is not None) == (free.count(GPU) >= counts["gpu"] and free.count(NIC) >= counts["nic"])
    if grant:
        assert sorted(id[:3] for id in grant.devices) == ["gpu"] * counts["gpu"] + ["nic"] * counts["nic"]
        assert len(grant.cpus) == (counts["cpu"] if host.cpus - len(busy_cpus) >= counts["cpu"] else 0)
        assert not host.overbooked(usage + grant.load, grant)
        assert len(grant.numa) == fewest_nodes(numa, parts, busy, busy_cpus, counts)
    assert machine_for(numa[::-1], parts[::-1], cores=100_000).choose(usage, request(**counts)) == grant


@settings(max_examples=300)
@given(hardware(), COUNTS, st.sampled_from(["none", "best-effort", "restricted", "single-numa-node"]), st.data())
def test_freeing_never_turns_a_grant_into_a_refusal(described, counts, policy, data):
    numa, parts = described
    busy, cpus = data.draw(in_use(numa, parts))
    host = machine_for(numa, parts, policy)
    if data.draw(st.booleans()):
        counts["gpu"] = 0.5
    named = data.draw(st.sampled_from([None, (numa[-1].id,)]))
    asked = request(**counts, aligned=data.draw(st.booleans()), numa=named)
    usages = [using(host, *busy[freed:], cpus=cpus[freed:]) for freed in range(len(busy) + len(cpus) + 1)]
    granted = [host.choose(usage, asked) is not None for usage in usages]
    assert granted == sorted(granted)
    for usage in usages[: granted.count(False)]:
        assert set() < host.short_types(usage, asked) <= set(asked.resources)
        if found := host.misalignment(usage, asked):
            assert found.most_together < found.asked <= found.free


def test_a_contrived_machine_is_answered_within_the_budget():
    places = [(number % 61, (number * 7 + 3) % 61, (number * number) % 61) for number in range(120)]
    host = machine(cpus=[1] * 61, gpus=places)
    assert len(host.choose(0, request(gpu=110, cpu=9)).devices) == 110

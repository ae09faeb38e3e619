"""The predictor against the kubelet's method, done the long way: list every hint, and merge every combination."""

from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.devices.machine import machine_for
from moorage.model.topology import Container, NumaNode
from tests.devices.support.machines import COUNTS, hardware, in_use, machine, request, resources, using

POLICIES = st.sampled_from(["best-effort", "restricted", "single-numa-node"])


def units_of(numa, parts):
    """The NUMA nodes of every unit, by resource."""
    homes = [{node.id} for node in numa for _ in range(node.cpus)]
    devices = {stem: {part.id: set(part.numa) for part in parts if stem in part.id} for stem in ("gpu", "nic")}
    return devices | {"cpu": dict(enumerate(homes))}


def hints(ids, units, free, inherited, count):
    sets = [frozenset(nodes) for size in range(1, len(ids) + 1) for nodes in combinations(ids, size)]
    width = min(
        (len(nodes) for nodes in sets if sum(bool(home & nodes) for home in units.values()) >= count), default=0
    )
    return [
        (nodes, len(nodes) == width)
        for nodes in sets
        if sum(bool(units[unit] & nodes) for unit in free & units.keys()) >= count
        and all(units[unit] & nodes for unit in inherited & units.keys() if units[unit])
    ]


def merge(ids, units, free, inherited, counts, policy):
    """Whether the container is admitted, and the preferred affinity if there is one."""
    asked = {name: count for name, count in counts.items() if count and units[name]}
    if any(len(free & units[name].keys()) < count for name, count in asked.items()):
        return False, None
    lists = [hints(ids, units[name], free, inherited, n) for name, n in asked.items() if any(units[name].values())]
    if not lists:
        return True, None
    if policy == "single-numa-node":
        lists = [[hint for hint in options if hint[1] and len(hint[0]) == 1] for options in lists]
    preferred = [
        picked[0][0]
        for picked in product(*lists)
        if all(is_preferred and nodes == picked[0][0] for nodes, is_preferred in picked)
    ]
    best = min(preferred, key=lambda nodes: (len(nodes), sum(1 << id for id in nodes)), default=None)
    return policy == "best-effort" or best is not None, best


def free_units(numa, parts, busy, busy_cpus):
    return {part.id for part in parts if part.healthy}.union(units_of(numa, parts)["cpu"]) - {*busy, *busy_cpus}


@settings(max_examples=600)
@given(hardware(), COUNTS, POLICIES, st.data())
def test_admission_and_affinity_match_the_full_merge(described, counts, policy, data):
    numa, parts = described
    busy, cpus = data.draw(in_use(numa, parts))
    units = units_of(numa, parts)
    free = free_units(numa, parts, busy, cpus)
    admitted, affinity = merge([node.id for node in numa], units, free, set(), counts, policy)

    host = machine_for(numa, parts, policy)
    grant = host.choose(using(host, *busy, cpus=cpus), request(**counts))
    assert (grant is not None) == admitted
    if grant:
        assert {*grant.devices, *grant.cpus} <= free
    if affinity:
        assert set(grant.numa) == affinity
        for homes in units.values():
            if any(homes.values()):
                assert all(homes[unit] & affinity for unit in {*grant.devices, *grant.cpus} & homes.keys())


SMALL_COUNTS = st.fixed_dictionaries({"gpu": st.integers(0, 2), "nic": st.integers(0, 1), "cpu": st.integers(0, 3)})


@settings(max_examples=400)
@given(hardware(), SMALL_COUNTS, SMALL_COUNTS, st.booleans(), POLICIES, st.data())
def test_a_second_container_meets_what_the_first_took_or_left(described, first, second, init, policy, data):
    numa, parts = described
    busy, cpus = data.draw(in_use(numa, parts))
    ids, units, free = [node.id for node in numa], units_of(numa, parts), free_units(numa, parts, busy, cpus)
    pod = request(containers=(Container(resources(**first), init), Container(resources(**second))))
    host = machine_for(numa, parts, policy)
    usage = using(host, *busy, cpus=cpus)

    admitted = False
    if grant := host.choose(usage, request(**first)):
        taken = {*grant.devices, *grant.cpus}
        admitted, _ = merge(ids, units, free if init else free - taken, taken if init else set(), second, policy)
    assert (host.choose(usage, pod) is not None) == admitted

    peak = {name: max(first[name], second[name]) if init else first[name] + second[name] for name in first}
    as_one = machine_for(numa, parts, policy, "pod").choose(usage, pod)
    assert (as_one is not None) == merge(ids, units, free, set(), peak, policy)[0]


def pod(*containers):
    return request(containers=tuple(Container(resources(**counts), init) for counts, init in containers))


@pytest.mark.parametrize(("scope", "admitted"), [("container", True), ("pod", False)])
def test_containers_may_lie_on_different_nodes_only_in_container_scope(scope, admitted):
    host = machine(gpus=[0, 0, 1, 1], policy="single-numa-node", scope=scope)
    assert (host.choose(0, pod(({"gpu": 2}, False), ({"gpu": 2}, False))) is not None) == admitted


@pytest.mark.parametrize(("scope", "admitted"), [("container", False), ("pod", True)])
def test_an_init_container_can_trap_its_pod_on_the_wrong_node(scope, admitted):
    host = machine(gpus=[0, 1, 1], policy="single-numa-node", scope=scope)
    assert (host.choose(0, pod(({"gpu": 1}, True), ({"gpu": 2}, False))) is not None) == admitted


def test_a_sidecar_adds_to_the_init_container_after_it():
    host = machine(policy="restricted", scope="pod")
    assert len(host.choose(0, pod(({"cpu": 2}, False), ({"cpu": 5}, True), ({"cpu": 1}, False))).cpus) == 7


def test_shared_cpus_have_no_opinion():
    host = machine(gpus=[0, 1], policy="restricted")
    assert host.choose(0, request(gpu=2, cpu=4)) is None
    assert host.choose(0, request(gpu=2, cpu=4, containers=(Container(resources(gpu=2)),))).cpus == ()


def test_reserved_cpus_count_towards_the_width_but_are_never_given():
    host = machine_for([NumaNode(0, 8, reserved=2), NumaNode(1, 8, reserved=1)], policy="restricted")
    assert host.cpus == 13
    assert host.choose(0, request(cpu=7)).numa == (1,)
    assert host.choose(0, request(cpu=8)) is None


def test_a_named_node_is_followed_only_where_it_is_admissible():
    host = machine(gpus=[0, 0, 1], policy="single-numa-node")
    assert host.choose(0, request(gpu=1, numa=(1,))).numa == (1,)
    assert host.choose(0, request(gpu=2, numa=(1,))).numa == (0,)


def test_required_alignment_outranks_a_named_node():
    host = machine(gpus=[0, 0, 1], policy="best-effort")
    assert host.choose(0, request(gpu=2, numa=(1,))).devices == ("gpu0", "gpu2")
    assert host.choose(0, request(gpu=2, numa=(1,), aligned=True)).devices == ("gpu0", "gpu1")


def test_far_more_nodes_than_the_kubelet_searches():
    host = machine(cpus=[4] * 34, gpus=range(1, 33, 2), policy="restricted")
    assert host.choose(using(host, "gpu1"), request(gpu=8, cpu=32)).numa == (1, *range(5, 19, 2))

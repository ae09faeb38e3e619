"""Partitions, shares, distinct attributes and admin access on one machine, against a search of everything."""

import random
from collections import Counter
from itertools import combinations, islice, product

import pytest
from msgspec.structs import replace

from moorage.devices.machine import TopologyError, machine_for
from moorage.devices.usage import Request
from moorage.model.quantity import GPU
from moorage.model.topology import Claim, ClaimRequest, CounterUse, Device, DistinctAttribute, MatchAttribute, NumaNode
from tests.devices.support.machines import mig_gpu, resources, slices


def request(*needs, aligned=False, **rules):
    claim = Claim(needs, **rules)
    return Request(claim.resources, aligned=aligned, claim=claim)


def fill(host, requests, usage=0):
    """Grant the requests one after the other. Returns the usage, and the devices of each, if any."""
    granted = []
    for each in requests:
        grant = host.choose(usage, each)
        usage += grant.load if grant else 0
        granted.append(grant and grant.devices)
    return usage, granted


def random_machine(rng):
    totals = {(group, name): rng.randint(1, 4) for group in "pq" for name in "mn"}

    def device(number):
        group = rng.choice("pq")
        names = rng.sample("mn", rng.choice([0, 1, 1, 2]))
        return Device(
            f"d{number}",
            GPU,
            rng.choice([(0,), (1,), (2,), ()]),
            claimable=True,
            traits=tuple(trait for trait in "ab" if rng.random() < 0.8),
            attributes=tuple(
                (name, value) for name in "xy" for value in rng.sample("123", rng.choice([0, 1, 1, 1, 1, 2]))
            ),
            counters=tuple(CounterUse(group, name, rng.randint(1, 2), totals[group, name]) for name in names),
            capacity=rng.choice([None, None, (("c", 4), ("d", 3))]),
        )

    return [device(number) for number in range(rng.randint(3, 7))]


def random_claim(rng):
    def need():
        share = (("c", rng.randint(0, 3)), ("d", rng.randint(0, 2))) if rng.random() < 0.35 else None
        trait, admin = rng.choice(["a", "b", None]), rng.random() < 0.15
        return ClaimRequest(GPU, rng.choice([1, 1, 2]), trait, capacity=share, admin=admin)

    def some():
        return tuple(rng.sample(range(len(needs)), rng.randint(1, len(needs))))

    needs = tuple(need() for _ in range(rng.choice([1, 1, 2, 2, 3])))
    matches = (MatchAttribute("x", some()),) * (rng.random() < 0.25)
    distinct = (DistinctAttribute(some(), rng.choice(["y", "y", None])),) * (rng.random() < 0.3)
    return Claim(needs, matches, distinct=distinct)


def is_valid(claim, choice, held):
    """`choice` has the devices of each request, and `held` the earlier pairs of a device and a request."""

    def values(device, attribute):
        return {value for name, value in device.attributes if name == attribute} if attribute else {device.id}

    for rule in claim.matches:
        if not set.intersection(*(values(device, rule.attribute) for at in rule.needs for device in choice[at])):
            return False
    for rule in claim.distinct:
        sets = [values(device, rule.attribute) for at in rule.needs for device in choice[at]]
        if not all(sets) or sum(map(len, sets)) != len(set.union(*sets)):
            return False
    new = [(device, need) for devices, need in zip(choice, claim.needs, strict=True) for device in devices]
    users = Counter(device for device, need in held + new if not need.admin)
    if any(users[device] > 1 for device, need in held + new if need.capacity is None and not need.admin):
        return False
    # Admin access must fit the counters and capacities while the claim is allocated, and then takes nothing.
    paying = [device for device, need in held + new if need.capacity is None]
    paying += {device for device, need in held + new if need.capacity is not None} - set(paying)
    consumed = Counter()
    for use in (use for device in paying for use in device.counters):
        consumed[use.counter_set, use.name, use.total] += use.amount
    for device, need in held + new:
        for name, amount in need.capacity or ():
            consumed[device.id, name, dict(device.capacity)[name]] += amount
    return all(amount <= total for (_, _, total), amount in consumed.items())


def solutions(devices, claim, held):
    def suits(need, device):
        return need.trait in (None, *device.traits) and (need.capacity is None or device.capacity)

    choices = [combinations([each for each in devices if suits(need, each)], need.count) for need in claim.needs]
    return [[set(each) for each in choice] for choice in product(*choices) if is_valid(claim, choice, held)]


def test_a_claim_is_met_exactly_when_it_can_be_and_nothing_is_overcommitted():
    outcomes = Counter()
    for seed in range(400):
        rng = random.Random(seed)
        devices, held, usage = random_machine(rng), [], 0
        host, by_id = machine_for((), devices), {device.id: device for device in devices}
        for _ in range(5):
            claim = random_claim(rng)
            # Whether admin access to a shared device pays for its counters again is not specified.
            if any(need.admin for need in claim.needs) and any(d.capacity and d.counters for d in devices):
                continue
            wanted = Request(claim.resources, claim=claim)
            grant, possible = host.choose(usage, wanted), solutions(devices, claim, held)
            assert bool(grant) == bool(possible), seed
            outcomes[bool(grant)] += 1
            if grant:
                granted = map(by_id.get, grant.devices)
                choice = [set(islice(granted, need.count)) for need in claim.needs]
                assert choice in possible, seed
                assert host.force(usage, wanted, grant.devices).load == grant.load, seed
                usage += grant.load
                assert not host.overbooked(usage, grant), seed
                held += [
                    (each, need)
                    for chosen, need in zip(choice, claim.needs, strict=True)
                    for each in chosen
                    if not need.admin
                ]
    assert min(outcomes.values()) > 400


def test_a_machine_has_as_many_gpus_as_counter_sets():
    assert machine_for((), mig_gpu(0) + mig_gpu(1)).capacity[GPU] == 2000


def test_small_partitions_are_packed_so_that_large_ones_still_fit():
    host = machine_for((), mig_gpu(0) + mig_gpu(1))
    _, granted = fill(host, [request(slices(size)) for size in (1, 1, 1, 8, 4, 1)])
    assert all(granted[:5])
    assert granted[5] is None


def test_partitions_come_from_one_numa_node_although_its_free_ones_overlap():
    host = machine_for((), [*mig_gpu(0, (0,)), *mig_gpu(1, (1,))])
    usage = host.force(0, request(slices(4)), ["gpu0-4-0"]).load
    assert host.choose(usage, request(slices(4), slices(2))).numa == (1,)
    usage += host.force(0, request(slices(4)), ["gpu1-4-0"]).load
    assert host.choose(usage, request(slices(4), slices(2))).numa == (0, 1)
    assert host.choose(usage, request(slices(4), slices(2), aligned=True)) is None


def test_hard_claims_on_a_full_size_server_are_decided():
    host = machine_for((), [device for number in range(8) for device in mig_gpu(number, (number // 4,))])
    apart = (DistinctAttribute((0,), "parent"),)
    assert len({id[:4] for id in host.choose(0, request(slices(1, 8), distinct=apart)).devices}) == 8
    assert host.choose(0, request(slices(1, 9), distinct=apart)) is None
    assert len(host.choose(0, request(slices(1, 8), slices(2, 8), slices(4, 8))).devices) == 24
    together = (MatchAttribute("parent", (0, 1, 2)),)
    assert host.choose(0, request(slices(1), slices(2), slices(4), matches=together))
    assert host.choose(0, request(slices(1, 3), slices(2), slices(4), matches=together)) is None


def test_a_report_that_moves_a_tasks_cpus_leaves_it_its_share():
    gpu = Device("gpu", GPU, (0,), claimable=True, capacity=(("memory", 4),))
    host = machine_for([NumaNode(0, 2), NumaNode(1, 2)], [gpu], "best-effort")
    quarter = request(ClaimRequest(GPU, part=250, capacity=(("memory", 1),)))
    grant = host.choose(0, replace(quarter, resources=quarter.resources + resources(cpu=2)))
    (moved,), _ = host.reconcile({1: resources(cpu=2)}, [grant], [])
    assert (grant.cpus, moved.cpus, moved.devices) == ((0, 1), (2, 3), ("gpu",))
    assert fill(host, [quarter] * 4, moved.load)[1] == [("gpu",)] * 3 + [None]


def test_fragmentation_is_explained():
    host = machine_for((), mig_gpu(0))
    usage = host.force(0, request(slices(1, 2)), ["gpu0-1-0", "gpu0-1-4"]).load
    found = host.misalignment(usage, request(slices(4)))
    assert (found.asked, found.free, found.most_together, found.within) == (500, 750, 250, "device")


@pytest.mark.parametrize(
    ("devices", "words"),
    [
        ([replace(mig_gpu(0)[0], claimable=False)], "must be claimable"),
        ([mig_gpu(0)[-1], replace(mig_gpu(0)[0], counters=(CounterUse("gpu0", "slice0", 1, 2),))], "another total"),
        ([Device("nic", GPU, claimable=True, capacity=(("rate", 1), ("rate", 2)))], "capacity rate is listed 2"),
    ],
)
def test_a_contradictory_description_is_refused(devices, words):
    with pytest.raises(TopologyError, match=words):
        machine_for((), devices)

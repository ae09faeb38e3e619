"""Claims and kubelets' reports, on one machine and in the engine."""

import random
from itertools import combinations, islice, product

from msgspec.structs import replace

from moorage.devices.machine import machine_for
from moorage.devices.usage import Request
from moorage.model.decisions import Preempt, Reject
from moorage.model.events import Observe, SetForeign
from moorage.model.quantity import GPU
from moorage.model.text.sentences import describe_wait
from moorage.model.topology import Claim, ClaimRequest, Container, Device, MatchAttribute
from tests.devices.support.machines import mig_gpu, slices
from tests.engine.support import audit
from tests.engine.support.builders import config, finish, gang, job, machine, node, queue, resources, tasks, update
from tests.engine.support.harness import World as PlainWorld

NIC = "dra.net/device"


class World(PlainWorld):
    """Its audit also knows what a task has claimed."""

    def start(self, place):
        run = super().start(place)
        if place.claim:
            run.spec = replace(run.spec, resources=run.spec.resources + place.claim.resources, claims=(place.claim,))
        return run


def random_case(rng):
    devices = [
        Device(
            f"d{number}",
            rng.choice([GPU, GPU, NIC]),
            rng.choice([(0,), (1,), (2,), ()]),
            healthy=rng.random() < 0.95,
            pcie=(f"root{rng.randrange(3)}",),
            claimable=rng.random() < 0.9,
            traits=tuple(trait for trait in "ab" if rng.random() < 0.7),
            attributes=tuple((name, value) for name in "xy" for value in rng.sample("12", rng.randrange(3))),
        )
        for number in range(rng.randint(3, 8))
    ]
    needs = [
        ClaimRequest(rng.choice([GPU, GPU, NIC]), rng.randint(1, 2), rng.choice(["a", "b", None]))
        for _ in range(rng.randint(1, 3))
    ]
    matches = [
        MatchAttribute(name, tuple(rng.sample(range(len(needs)), rng.randint(1, len(needs)))))
        for name in rng.sample("xy", rng.choice([0, 0, 1, 2]))
    ]
    return devices, Claim(tuple(needs), tuple(matches)), [each.id for each in devices if rng.random() < 0.15]


def solutions(devices, claim):
    """By trying everything."""

    def suits(need, device):
        return device.claimable and device.healthy and device.resource == need.resource

    def agrees(match, shares):
        tied = [device for position in match.needs for device in shares[position]]
        return any(all((match.attribute, value) in device.attributes for device in tied) for value in "12")

    choices = [
        combinations([each for each in devices if suits(need, each) and need.trait in (None, *each.traits)], need.count)
        for need in claim.needs
    ]
    for shares in product(*choices):
        ids = [device.id for share in shares for device in share]
        if len(set(ids)) == len(ids) and all(agrees(match, shares) for match in claim.matches):
            yield [set(share) for share in shares]


def test_a_claim_is_met_exactly_when_it_can_be():
    met = 0
    for seed in range(1500):
        devices, claim, taken = random_case(random.Random(seed))
        host = machine_for((), devices)
        usage = host.force(0, Request(resources()), taken).load
        grant = host.choose(usage, Request(claim.resources, claim=claim))
        possible = list(solutions([device for device in devices if device.id not in taken], claim))
        assert bool(grant) == bool(possible), seed
        if grant:
            met += 1
            granted = iter(next(each for each in devices if each.id == id) for id in grant.devices)
            assert [set(islice(granted, need.count)) for need in claim.needs] in possible, seed
    assert met > 200


def gpu_node(id, *traits, zones=1):
    """A claimable GPU for each trait."""
    devices = [
        Device(f"gpu{n}", GPU, (n * zones // len(traits),), claimable=True, traits=(trait,))
        for n, trait in enumerate(traits)
    ]
    return node(id, cpu=64, devices=tuple(devices))


def one_of(*picks):
    return tuple(Claim((ClaimRequest(GPU, *pick),)) for pick in picks)


def test_separate_requests_for_the_same_devices_share_a_numa_node():
    world = World(config(), gpu_node("n1", *"aaaaaaaa", zones=2), job("one", claims=one_of((1, "a"))))
    world.apply(job("four", claims=(Claim((ClaimRequest(GPU, 2, "a"), ClaimRequest(GPU, 2, "a"))),)))
    assert world.runs["four-0"].devices == ("gpu4", "gpu5", "gpu6", "gpu7")


def test_an_aligned_claim_waits_where_another_would_be_split():
    world = World(config(), gpu_node("n1", *"aaaa", zones=2))
    world.apply(SetForeign("other", "n1", resources(gpu=2), ("gpu0", "gpu3"), at=0))
    world.apply(job("strict", claims=one_of((2, "a")), aligned=True))
    assert not world.running()
    assert "2 GPUs are free, but only 1 on one NUMA node" in describe_wait(world.engine.explain("strict").waits[0])
    assert world.apply(job("easy", claims=one_of((2, "a")))).running() == {"easy": 1}


def test_the_second_alternative_keeps_its_position():
    world = World(config(), gpu_node("n1", "big", "small", "small"))
    either = one_of((1, "big"), (2, "small"))
    world.apply(job("early", count=3, claims=either), job("late", claims=one_of((1, "small"))))
    assert [len(run.devices) for run in world.runs.values()] == [1, 2]
    assert world.used("root.a")[GPU] == 3000
    world.apply(finish("early", count=1))
    assert world.runs["early-2"].devices == ("gpu0",)
    assert world.running() == {"early": 2}


def test_a_gang_takes_the_alternative_of_which_there_is_enough_for_all():
    world = World(config(), gpu_node("n1", "big"), gpu_node("n2", "small", "small"))
    world.apply(gang("pair", tasks(2, claims=one_of((1, "big"), (1, "small")))))
    assert world.where("pair") == ["n2", "n2"]


def test_all_means_every_matching_device_of_a_node_and_is_charged_so():
    every = one_of((2, "a", True), (4, "a", True))
    world = World(config(a=queue(max={"gpu": 5})), gpu_node("n1", *"aab"), gpu_node("n2", *"aaaa"))
    world.apply(job("all", count=2, claims=every))
    assert world.where("all") == ["n1"]
    assert world.apply(config(a=queue(max={"gpu": 6}))).where("all") == ["n1", "n2"]


def test_a_gang_that_declares_more_claimed_devices_than_its_queue_allows_is_rejected():
    world = World(config(a=queue(max={"gpu": 3})), gpu_node("n1", *"aaaa"))
    world.apply(gang("g", tasks(2, role="worker", hold=True, claims=one_of((2, None)))))
    assert "allows at most 3 nvidia.com/gpu" in world.decided(Reject)[0].reason


def test_claimed_devices_follow_the_cpus_that_a_kubelet_will_pin():
    host = replace(
        machine("n1", 0, 16, topology_policy="single-numa-node"), devices=gpu_node("n1", *"aaaa", zones=2).devices
    )
    world = World(config(), host, job("first", cpu=6), job("both", cpu=4, claims=one_of((2, "a"))))
    assert world.runs["both-0"].devices == ("gpu2", "gpu3")
    assert min(world.runs["both-0"].cpus) >= 8


def test_holds_follow_what_a_waiting_member_claims():
    holds = tasks(2, role="worker", hold=True)
    world = World(config(), gpu_node("n1", "a", "a", "a"))
    world.apply(gang("g", holds, tasks(role="worker", name="g-first", claims=one_of((1, "unknown")))))
    world.apply(update("g-first", role="worker", claims=one_of((1, "a"))))
    assert world.running() == {"g": 1}
    assert world.used("root.a")[GPU] == 2000


def test_claims_of_every_kind_never_overbook_and_all_get_their_turn():
    for seed in range(20):
        rng = random.Random(seed)
        leaves = {name: queue(guaranteed={"gpu": 3}, max={"gpu": 7}, delay="2s") for name in "ab"}
        order = rng.choice(["fair", "binpacking", "least-fragmentation"])
        world = World(config(nodes=order, **leaves), shutdown=rng.choice([0, 3]), budget=rng.choice([None, 2]))
        world.apply(gpu_node("n1", *"xxyy", zones=2), gpu_node("n2", *"xxxx", zones=2), gpu_node("n3", *"yy"))
        kinds = [(1, "x"), (2, "x"), (1, "y"), (2, "y"), (2, "y", True), (1, "none"), (2, None)]
        for number in range(25):
            claims = one_of(*dict.fromkeys([*rng.sample(kinds, rng.randrange(3)), rng.choice(kinds[:5])]))
            asked = {"claims": claims, "duration": rng.randint(1, 20)}
            common = {"queue": rng.choice("ab"), "at": number * 2}
            world.apply(
                rng.choice(
                    [
                        job(f"j{number}", count=rng.randint(1, 3), **asked, **common),
                        gang(f"j{number}", tasks(2, **asked), **common),
                        gang(f"j{number}", tasks(2, role="r", hold=True), tasks(2, role="r", **asked), **common),
                    ]
                )
            )
        assert len(world.until().starts()) == 25, seed
        audit.emptiness(world)


def test_partitions_and_shares_in_gangs_and_under_preemption_never_overcommit_and_all_get_their_turn():
    def share(memory):
        return ClaimRequest(GPU, part=memory * 1000 // 80, capacity=(("memory", memory),))

    shared = tuple(Device(f"gpu{n}", GPU, (n,), claimable=True, capacity=(("memory", 80),)) for n in range(2))
    kinds = [slices(1), slices(1, 3), slices(2), slices(4), slices(4, 2), slices(8), share(20), share(50)]
    evictions = 0
    for seed in range(12):
        rng = random.Random(seed)
        leaves = {name: queue(guaranteed={"gpu": 2}, max={"gpu": 4}, delay="2s") for name in "ab"}
        order = ["fair", "binpacking", "least-fragmentation"][seed % 3]
        world = World(config(nodes=order, **leaves), shutdown=rng.choice([0, 3]))
        world.apply(
            node("mig", cpu=64, devices=(*mig_gpu(0, (0,)), *mig_gpu(1, (1,)))), node("shared", cpu=64, devices=shared)
        )
        for number in range(25):
            claims = tuple(Claim((need,)) for need in rng.sample(kinds, rng.choice([1, 1, 2])))
            asked = {"claims": claims, "duration": rng.randint(1, 30), "aligned": rng.random() < 0.3}
            common = {"queue": rng.choice("ab"), "at": number * 2}
            single, pair = (
                job(f"j{number}", count=3, **asked, **common),
                gang(f"j{number}", tasks(2, **asked), **common),
            )
            world.apply(rng.choice([single, pair]))
        assert len(world.until().starts()) == 25, seed
        audit.emptiness(world)
        evictions += len(world.decided(Preempt))
    assert evictions > 10


def test_preemption_for_a_partition_evicts_only_what_overlaps_it():
    world = World(
        config(a=queue(), b=queue(guaranteed={"gpu": 1}, delay="1s")), node("n1", cpu=64, devices=tuple(mig_gpu(0)))
    )
    world.apply(
        job("small", count=7, claims=(Claim((slices(1),)),)), job("half", queue="b", claims=(Claim((slices(4),)),))
    )
    assert world.until(10).runs["half-0"].devices in (("gpu0-4-4",), ("gpu0-4-0",))
    start = int(world.runs["half-0"].devices[0][-1])
    kept = {run.devices[0] for name, run in world.runs.items() if name != "half-0"}
    assert kept == {f"gpu0-1-{n}" for n in range(7) if not start <= n < start + 4}


def test_a_report_moves_the_tasks_that_it_has_seen_and_leaves_the_others_their_prediction():
    def pinned(id, cpu):
        return job(id, cpu=cpu, containers=(Container(resources(cpu=cpu)),))

    def zones():
        (host,) = world.engine.partitions["default"].node_set.nodes.values()
        return {task.job.id: task.grant.numa for task in host.tasks}

    world = World(config(), machine("n1", 0, 24, zones=3, topology_policy="single-numa-node"))
    world.apply(pinned("small", 3), pinned("large", 6), pinned("new", 4))
    assert zones() == {"small": (0,), "large": (1,), "new": (0,)}
    used = {0: resources(), 1: resources(cpu=3), 2: resources(cpu=8)}
    report = Observe("n1", used, ("small-0", "large-0"), at=0)
    world.checked = False
    world.apply(report, pinned("six", 6))
    assert zones() == {"small": (1,), "large": (2,), "new": (0,)}
    assert world.engine.check() == []
    world.apply(finish("large"))
    assert zones()["six"] == (2,)
    world.apply(pinned("two", 2), pinned("five", 5), pinned("last", 2), pinned("none", 2))
    assert "none" not in zones()
    world.apply(replace(report, used={1: resources(cpu=3)}))
    assert zones()["none"] == (2,)
    assert world.engine.check() == []

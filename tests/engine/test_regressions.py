"""Failures that the fault simulator has found, each cut down to a few events."""

import msgspec
import pytest

from moorage.model.constraints import Constraints
from moorage.model.decisions import Nominate
from tests.engine.support import builders
from tests.engine.support.harness import World


def test_a_reload_forgets_the_classes_blocked_on_the_limit_of_a_job_that_has_just_retired():
    def config(cores, at=0):
        return builders.config(at=at, a=builders.queue(limits=[builders.limit(user="*", max=cores)]))

    world = World(config(1), *builders.nodes(4), builders.job("first"), builders.job("second", count=2))
    world.deliver(builders.end("first-0", at=1))
    world.deliver(config(2, at=100))
    world.now = 100
    assert world.apply().running() == {"second": 2}


def test_a_task_does_not_start_in_a_hold_whose_room_a_victim_has_yet_to_leave():
    driver, worker = builders.tasks(), builders.tasks(role="worker")
    gang = builders.gang("g", driver, builders.tasks(role="worker", hold=True))
    world = World(builders.config(), *builders.nodes(3), gang, builders.job("victim", node="n1", leaving=True))
    world.apply(builders.foreign("outside", "n1", cpu=1), builders.job("g", worker))
    assert world.running() == {"g": 1, "victim": 1}
    assert world.apply(builders.end("victim-0")).running() == {"g": 2}


def test_a_gang_starts_that_fits_on_a_machine_only_if_its_largest_member_is_not_the_first():
    machine = builders.machine("n1", gpus=2, cpu=8, topology_policy="single-numa-node")
    gang = builders.gang("g", builders.tasks(2, cpu=3), builders.tasks(cpu=1, gpu=1))
    assert World(builders.config(), machine, builders.foreign("outside", "n1", cpu=1), gang).running() == {"g": 3}


@pytest.mark.parametrize(("cores", "small", "large"), [((2, 2), 2, 1), ((2, 3), 1, 2), ((4, 4), 2, 3), ((5, 5), 1, 3)])
def test_a_nomination_is_kept_for_a_gang_whose_spread_admits_its_members_only_in_some_orders(cores, small, large):
    peers = {"selector": [{"key": "app", "values": ["web"]}], "topology_key": "rack"}
    spread = msgspec.convert({"identity": {"labels": {"app": "web"}}, "spread": [{"peers": peers}]}, Constraints)
    racks = [builders.node(rack, cpu=cpu, labels={"rack": rack}) for rack, cpu in zip("rs", cores, strict=True)]
    members = builders.tasks(small, constraints=spread), builders.tasks(large, cpu=2, constraints=spread)
    world = World(
        builders.config(a=builders.queue(), b=builders.queue(guaranteed=10)),
        racks,
        builders.job("old", count=sum(cores)),
    )
    assert world.apply(builders.gang("g", *members, queue="b")).until(100).running()["g"] == small + large
    assert all(nomination.node for nomination in world.decided(Nominate))

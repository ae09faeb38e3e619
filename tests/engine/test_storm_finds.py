"""Failures that the fault simulator has found, each cut down to a few events."""

from tests.engine import build
from tests.engine.world import World


def test_a_reload_forgets_the_lines_parked_on_the_limit_of_a_job_that_has_just_retired():
    def config(cores, at=0):
        return build.config(at=at, a=build.queue(limits=[build.limit(user="*", max=cores)]))

    world = World(config(1), *build.nodes(4), build.job("first"), build.job("second", count=2))
    world.apply(build.end("first-0", at=1))
    world.apply(config(2, at=100))
    world.now = 100
    assert world.tell().running() == {"second": 2}


def test_a_task_does_not_start_in_a_hold_whose_room_a_victim_has_yet_to_leave():
    driver, worker = build.tasks(), build.tasks(role="worker")
    gang = build.gang("g", driver, build.tasks(role="worker", hold=True))
    world = World(build.config(), *build.nodes(3), gang, build.job("victim", node="n1", leaving=True))
    world.tell(build.foreign("rival", "n1", cpu=1), build.job("g", worker))
    assert world.running() == {"g": 1, "victim": 1}
    assert world.tell(build.end("victim-0")).running() == {"g": 2}


def test_a_gang_starts_that_fits_on_a_machine_only_if_its_largest_member_is_not_the_first():
    machine = build.machine("n1", gpus=2, cpu=8, topology_policy="single-numa-node")
    gang = build.gang("g", build.tasks(2, cpu=3), build.tasks(cpu=1, gpu=1))
    assert World(build.config(), machine, build.foreign("rival", "n1", cpu=1), gang).running() == {"g": 3}

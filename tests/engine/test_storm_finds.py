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

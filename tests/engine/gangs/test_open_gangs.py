"""Late tasks join an open gang, and draw their size from its pooled holds."""

import pytest

from tests.engine.support.builders import config, end, gang, job, nodes, queue, resources, tasks
from tests.engine.support.harness import World


def driver_with_pool(cores):
    return gang("g", tasks(role="driver"), tasks(cores, role="*", hold=True), open=True)


@pytest.mark.parametrize(("size", "count"), [(1, 6), (2, 3), (3, 2), (0.5, 12), (1.5, 4)])
@pytest.mark.parametrize("together", [False, True])
def test_the_pool_keeps_its_total_whatever_the_size_of_the_late_tasks(size, count, together):
    world = World(config(), nodes(7), driver_with_pool(6), job("other", count=7, cpu=0.5, at=1))
    for batch in [count] if together else [1] * count:
        world.apply(job("g", at=2, count=batch, cpu=size, role="executor"))
        assert world.used("root") == resources(cpu=7)
    assert world.running() == {"g": 1 + count}


def test_a_late_task_gets_capacity_in_one_piece():
    world = World(config(), nodes(4, 4, 4), driver_with_pool(11), job("other", at=1))
    assert world.apply(job("g", at=2, count=2, cpu=4, role="executor")).running() == {"g": 3}


def test_a_pool_that_is_too_small_still_starts_the_tasks_that_it_covers():
    world = World(config(), nodes(6), driver_with_pool(5))
    assert world.apply(job("g", at=1, count=3, cpu=2, role="executor")).running() == {"g": 3}


def test_a_late_task_does_not_start_before_its_gang():
    world = World(config(), nodes(2), gang("g", count=3, role="worker", open=True), job("g", at=1, role="worker"))
    assert world.running() == {}


def test_a_late_task_is_evicted_with_its_gang():
    queues = config(a=queue(), b=queue(guaranteed=3))
    world = World(queues, nodes(4), gang("g", count=2, role="worker", open=True), job("g", at=1, role="worker"))
    assert world.running() == {"g": 3}
    assert world.apply(job("owner", at=2, queue="b", cpu=3)).until(100).running() == {"owner": 1}


def test_a_late_task_that_waits_takes_a_vacated_place():
    world = World(config(), nodes(2), gang("g", count=2, role="worker", open=True), job("g", at=1, role="worker"))
    assert world.apply(end("g-1", at=2, vacate=True)).running() == {"g": 2}

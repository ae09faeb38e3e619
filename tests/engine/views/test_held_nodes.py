"""The nodes that a driver must keep from being removed as empty."""

from moorage.engine.views.held_nodes import nodes_held_for_gangs
from tests.engine.support.builders import config, finish, gang, job, nodes, tasks
from tests.engine.support.harness import World


def test_placeholders_hold_their_nodes_until_they_are_replaced():
    world = World(config(), nodes(1, 1), gang("g", tasks(), tasks(role="worker", hold=True)))
    assert nodes_held_for_gangs(world.engine) == {"n2"}
    assert nodes_held_for_gangs(world.apply(job("g", at=1, role="worker")).engine) == set()


def test_a_reservation_holds_idle_nodes_until_the_gang_starts():
    world = World(config(), nodes(1, 1), job("first"), gang("g", count=2), job("small", at=100))
    assert nodes_held_for_gangs(world.engine) == {"n1", "n2"}
    assert nodes_held_for_gangs(world.apply(finish("first", at=101)).engine) == set()

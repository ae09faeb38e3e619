"""A node, and whatever runs on it, is in the accounting of one partition only."""

from moorage.engine.engine import Engine
from moorage.model.decisions import Notice, Reject, RejectConfig, RejectNode
from tests.engine.support.builders import cancel, config, foreign, job, node, partition, queue, remove, update
from tests.engine.support.harness import World

TWO = config(partition(), partition("gpu"))


def test_partitions_share_nothing():
    world = World(config(partition(), partition("gpu")), node("n1", cpu=1), node("g1", cpu=2, partition="GPU"))
    world.apply(job("plain", count=3), job("special", count=3, partition="gpu"))
    assert (world.where("plain"), world.where("special")) == (["n1"], ["g1", "g1"])

    world.apply(job("lost", partition="none"), node("x1", cpu=1, partition="none"), config())
    assert [type(decision) for decision in world.log[-3:]] == [Reject, RejectNode, RejectConfig]
    assert list(world.apply(cancel("special"), remove("g1"), config()).engine.partitions) == ["default"]


def test_a_task_cannot_be_reported_on_the_node_of_another_partition():
    world = World(TWO, node("g1", cpu=2, partition="gpu"), job("stray", node="g1"), job("j"))
    world.apply(update("j-0", node="g1"), job("own", count=2, partition="gpu"))
    error = "node g1 belongs to partition gpu, not to default"
    assert [reject.reason for reject in world.decided(Reject)] == [error]
    assert [notice.message for notice in world.decided(Notice)] == [error]
    assert world.running() == {"own": 2}


def test_foreign_use_follows_a_node_that_names_its_partition_later():
    world = World(TWO, foreign("outside", "g1", cpu=1), node("g1", cpu=2, partition="gpu"))
    assert world.apply(job("j", count=2, partition="gpu")).running() == {"j": 1}
    assert not world.engine.partitions["default"].node_set.nodes


def test_foreign_use_that_moves_to_another_partition_frees_its_old_room():
    world = World(TWO, node("n1", cpu=1), node("g1", cpu=1, partition="gpu"), foreign("outside", "n1", cpu=1), job("j"))
    assert not world.running()
    assert world.apply(foreign("outside", "g1", cpu=1), job("k", partition="gpu")).running() == {"j": 1}


def test_a_node_with_tasks_cannot_join_another_partition():
    world = World(TWO, job("j", node="n1"), node("n1", cpu=1, partition="gpu"))
    assert [refusal.reason for refusal in world.decided(RejectNode)] == ["tasks of partition default run on node n1"]


def test_a_successor_learns_the_usage_of_every_partition():
    fair = config(*(partition(name, a=queue(order="user-fair")) for name in ("default", "gpu")))
    machines = node("n1", cpu=1), node("g1", cpu=1, partition="gpu")
    world = World(
        fair, *machines, job("j", user="ann", duration=100), job("k", user="bo", duration=50, partition="gpu")
    )
    memory = world.until().engine.memory()
    assert {name: list(users) for name, users in memory.usage.items()} == {"root.a": ["ann"], "[gpu]root.a": ["bo"]}
    successor = Engine()
    for event in fair, *machines, memory:
        successor.apply(event)
    assert successor.memory() == memory

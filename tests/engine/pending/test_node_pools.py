"""The index of selectors gives the answers that testing each node would."""

from random import Random

import pytest

from moorage.engine.pending import node_pools
from moorage.engine.pending.node_pools import NodePools
from moorage.model.constraints import NODE_NAME, AllowedNodes, Constraints, NodeRules, Requirement, Taint, Toleration
from tests.engine.support.builders import config, job, node
from tests.engine.support.harness import World

NODES = [f"n{number}" for number in range(12)]
VALUES = {"zone": ["a", "b", "c"], "size": ["1", "2", "3", "4"], NODE_NAME: NODES}


def any_node(generator, name):
    labels = {key: generator.choice(VALUES[key]) for key in ("zone", "size") if generator.random() < 0.8}
    taints = (Taint("spot"),) if generator.random() < 0.2 else ()
    return node(name, cpu=1, labels=labels, taints=taints, schedulable=generator.random() < 0.9)


def some_values(generator, key):
    return frozenset(generator.sample(VALUES[key], generator.randint(1, len(VALUES[key]))))


def any_terms(generator):
    def requirement():
        key = generator.choice(list(VALUES))
        operator = generator.choice(["In", "In", "NotIn", "NotIn", "Exists", "DoesNotExist", "Gt"])
        return Requirement(key, operator, frozenset("2") if operator == "Gt" else some_values(generator, key))

    terms = generator.choice([0, 1, 1, 1, 1, 2])
    return tuple(tuple(requirement() for _ in range(generator.randint(0, 2))) for _ in range(terms))


def any_job(generator, name):
    rules = NodeRules(
        affinity=any_terms(generator) if generator.random() < 0.6 else None,
        tolerations=(Toleration("spot"),) if generator.random() < 0.3 else (),
        storage=tuple(AllowedNodes(any_terms(generator)) for _ in range(generator.choice([0, 0, 0, 1, 2]))),
    )
    selector = {"zone": sorted(some_values(generator, "zone"))} if generator.random() < 0.3 else {}
    required = generator.choice(NODES) if generator.random() < 0.1 else None
    return job(name, cpu=2, selector=selector, required_node=required, constraints=Constraints(nodes=rules))


@pytest.mark.parametrize(("seed", "indexed_values"), [(1, 32), (2, 32), (3, 2)])
def test_pools_and_their_index_agree_with_each_node(seed, indexed_values, monkeypatch):
    monkeypatch.setattr(node_pools, "MAX_INDEXED_VALUES", indexed_values)
    node_pools._split.cache_clear()
    generator, pools, allowed = Random(seed), NodePools(), 0
    world = World(config(), [any_job(generator, f"j{number}") for number in range(200)], checked=False)
    partition = world.engine.partitions["default"]
    shapes = {slot: each.tasks[f"{each.id}-0"].shape for slot, each in enumerate(partition.jobs.values())}
    for slot, shape in shapes.items():
        pools.add(slot, shape)
    for turn in range(4):
        world.apply([any_node(generator, name) for name in NODES if turn % 2 == 0])
        node_set, classes = partition.node_set, sum(1 << slot for slot in shapes)
        for each in node_set.by_name():
            expected = [slot for slot, shape in shapes.items() if not each.exclusion(shape)]
            assert pools.allowed_on(each, classes, node_set.spec_version) == sum(1 << slot for slot in expected)
            allowed += len(expected)
        for shape in shapes.values():
            assert list(node_set.pool_of(shape)) == [each for each in node_set.by_name() if not each.exclusion(shape)]
        for slot in generator.sample(sorted(shapes), 40):
            pools.remove(slot, shapes.pop(slot))
            if slot % 2:
                pools.add(slot, shapes.setdefault(slot, generator.choice(list(shapes.values()))))
    node_pools._split.cache_clear()
    assert 1000 < allowed < 5000

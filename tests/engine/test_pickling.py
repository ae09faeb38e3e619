"""A copy of an engine decides as the original does, and leaves it alone."""

import copy
import pickle

import pytest

from moorage import Engine, load_policy
from tests.engine.support.builders import config, job, nodes
from tests.engine.support.generators import EVERYTHING, EventGenerator, over_seeds
from tests.engine.support.harness import World

COPIERS = copy.deepcopy, lambda engine: pickle.loads(pickle.dumps(engine))


def decides_as_the_original(seed):
    events = EventGenerator(seed, EVERYTHING).script(40)
    head, tail = events[: 10 + seed % 30], events[10 + seed % 30 :]
    untouched = World(*head, shutdown=5, checked=False).apply(*tail).until(10**7).log

    original, duplicate = (World(*head, shutdown=5, checked=False) for _ in range(2))
    duplicate.engine = COPIERS[seed % 2](original.engine)
    assert duplicate.engine.check() == []
    assert duplicate.apply(*tail).until(10**7).log == untouched
    assert original.apply(*tail).until(10**7).log == untouched
    return {"decisions": len(untouched)}


def test_a_copy_decides_as_the_original_without_touching_it():
    assert over_seeds(decides_as_the_original, 30)["decisions"] > 1000


@pytest.mark.parametrize("duplicate", COPIERS, ids=["deepcopy", "pickle"])
def test_a_large_engine_is_copied_without_deep_recursion(duplicate):
    jobs = [job(f"j{n}", count=2, cpu=f"{1000 + n}m") for n in range(3000)]
    engine = World(config(), nodes(*[8] * 1000), jobs, checked=False).engine
    assert duplicate(engine).check() == []


def test_placement_rules_with_patterns_are_copied():
    rule = "{name: fixed, value: root.a, filter: {type: allow, users: ['dev.*']}}"
    root = "{name: root, submitacl: '*', queues: [{name: a}]}"
    policy = load_policy(f"partitions: [{{name: default, placementrules: [{rule}], queues: [{root}]}}]")
    world = World(job("j", user="dev1"), engine=copy.deepcopy(Engine(policy)))
    assert world.engine.job("j").queue.path == "root.a"

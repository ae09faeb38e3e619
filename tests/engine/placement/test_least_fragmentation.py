"""The `least-fragmentation` order."""

import random
import subprocess
import sys

import pytest

from moorage.engine.placement.fragmentation.demand_forecast import HALF_LIFE_TASKS, MAX_SHAPES, DemandForecast
from moorage.engine.state.shapes import Shapes
from moorage.engine.vectors import Lanes
from moorage.model.events import TaskGroup
from moorage.model.quantity import GPU
from tests.devices.support.harness import Scene, gpus
from tests.devices.support.machines import resources
from tests.support import PROJECT


@pytest.fixture
def scene():
    return Scene("least-fragmentation")


def test_shares_fill_one_gpu_before_they_open_another(scene):
    scene.node("a", 2)
    scene.node("b", 2)
    places = [scene.submit(f"j{number}", gpu=share) for number, share in enumerate([0.5, 0.25, 0.25])]
    assert len({(place.node, place.devices) for place in places}) == 1


def test_a_small_share_leaves_the_remainder_that_the_common_share_needs(scene):
    scene.node("n", 2)
    scene.submit("common", gpu=0.4, count=4)
    scene.apply("finish", job="common")
    scene.submit("six", gpu=0.6, node="n", devices=["gpu0"])
    scene.submit("five", gpu=0.5, node="n", devices=["gpu1"])
    assert scene.submit("small", gpu=0.1).devices == ("gpu1",)


def test_cpu_work_does_not_strand_gpus_even_before_any_is_asked_for(scene):
    scene.node("a-gpus", 4, cores=16)
    scene.node("b-plain", 0, cores=64)
    assert scene.submit("cpu", cores=16).node == "b-plain"


def test_a_scarce_model_is_kept_for_those_who_need_it(scene):
    for id, model in ("a", "rare"), ("b", "common"), ("c", "common"):
        scene.node(id, 4, labels={"model": model})
    scene.submit("choosy", gpu=1, selector={"model": ["rare"]})
    assert scene.submit("easy", gpu=1).node != "a"


def test_empty_nodes_are_kept_for_large_tasks(scene):
    for id in "abc":
        scene.node(id, 8)
    scene.submit("large", gpu=8)
    scene.submit("small", gpu=1, count=8)
    assert scene.submit("another", gpu=8)


def test_gpus_that_a_node_only_counts_are_packed_too(scene):
    for id in "ab":
        scene.apply("node", id=id, capacity={"vcore": 64, GPU: 4})
    scene.submit("small", gpu=1, count=4, gang=True)
    assert scene.submit("large", gpu=4)


@pytest.mark.parametrize("gang", [False, True])
def test_tasks_that_shun_each_other_find_every_node(scene, gang):
    for number in range(100):
        scene.node(f"n{number}", 2, labels={"host": str(number)})
    apart = {"topology_key": "host", "selector": [{"key": "app", "values": ["x"]}]}
    rules = {"identity": {"labels": {"app": "x"}}, "anti_affinity": [apart]}
    scene.submit("apart", gpu=0.5, count=100, gang=gang, constraints=rules)
    assert len({place.node for place in scene.places.values()}) == 100


def test_without_gpus_it_is_best_fit(scene):
    scene.node("a", 0, cores=16)
    scene.node("b", 0, cores=16)
    scene.submit("first", cores=4, required_node="b")
    assert scene.submit("second", cores=4).node == "b"


def test_one_machine_with_whole_gpus_never_loads_numpy():
    program = (
        "import sys; from tests.devices.support.harness import Scene\n"
        "scene = Scene('least-fragmentation'); scene.node('n', 4)\n"
        "assert scene.submit('job', gpu=1, cores=1) and 'numpy' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=PROJECT, check=False).returncode == 0


def test_the_mix_forgets_old_shapes_and_stays_small():
    mix, shapes = DemandForecast(), Shapes(Lanes())

    def arrive(count, **amounts):
        asked = resources(**amounts)
        mix.observe(shapes.of_task(TaskGroup(asked), asked), count)

    arrive(1_000_000, gpu=0.5)
    for _ in range(4):
        arrive(HALF_LIFE_TASKS // 2, gpu=0.25)
    assert mix.shares()[250] > 2 * mix.shares()[500]
    for cores in range(2 * MAX_SHAPES):
        arrive(1, gpu=1, cpu=cores)
    assert len(mix.counts) <= MAX_SHAPES


def churn(scene, seed):
    """Yield after each of many random events."""
    rng = random.Random(seed)
    for step in range(250):
        node, job, roll = f"n{rng.randrange(12)}", f"j{rng.randrange(step + 1)}", rng.random()
        if roll < 0.15:
            devices = gpus(rng.choice([0, 1, 2, 4]), healthy=rng.random() < 0.9)
            capacity = {"vcore": rng.choice([8, 32]), GPU: 0 if devices else rng.choice([0, 2])}
            details = {"labels": {"model": rng.choice("xy")}, "schedulable": rng.random() < 0.9}
            scene.apply("node", id=node, capacity=capacity, devices=devices, **details)
        elif roll < 0.18:
            scene.apply("remove-node", id=node)
        elif roll < 0.22:
            scene.apply("foreign", id=f"f{step % 3}", node=node, resources={GPU: 1, "vcore": 2})
        elif roll < 0.55:
            scene.apply("cancel", job=job)
        else:
            selector = rng.choice([None, None, {"model": ["x"]}])
            gpu = rng.choice([0, 0.2, 0.35, 0.5, 0.7, 1, 1, 1.5, 2])
            count = rng.choice([1, 1, 3])
            scene.submit(f"j{step}", gpu, rng.choice([1, 4]), count=count, gang=roll > 0.9, selector=selector)
        yield


@pytest.mark.parametrize("seed", range(6))
def test_under_churn_no_single_task_waits_while_a_node_fits_it(scene, seed):
    partition = scene.engine.partitions["default"]
    for _ in churn(scene, seed):
        for task in (task for job in partition.jobs.values() for task in job.tasks.values()):
            if task.node is None and task.gang is None:
                allowed = (node for node in partition.node_set.by_name() if node.penalty(task.shape) is not None)
                assert not any(node.fit(task.shape, node.free, node.device_usage) for node in allowed)
    assert len(scene.places) > 50


@pytest.mark.parametrize("seed", range(3))
def test_asking_why_changes_no_decision(seed):
    quiet, watched = Scene("least-fragmentation"), Scene("least-fragmentation")
    apply = watched.engine.apply

    def apply_and_ask(event):
        decisions = apply(event)
        list(watched.engine.survey())
        return decisions

    watched.engine.apply = apply_and_ask
    for _ in zip(churn(quiet, seed), churn(watched, seed), strict=True):
        assert quiet.places == watched.places

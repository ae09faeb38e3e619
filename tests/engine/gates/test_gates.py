"""Holds, dependencies, throttles, drains, job updates and a queue's defaults."""

import pickle
import random

import pytest

from moorage.engine.preview import try_job
from moorage.model import reasons
from moorage.model.decisions import Accept, Drop, Nominate, Notice, Place, Reject
from moorage.model.events import Dependency, Drain, Resume, UpdateJob
from tests.engine.support.builders import (
    cancel,
    config,
    end,
    gang,
    job,
    limit,
    machine,
    nodes,
    queue,
    remove,
    resources,
    tasks,
)
from tests.engine.support.harness import World

TWO_QUEUES = config(a=queue(), b=queue(guaranteed=2, delay="10s"))
NO_GUARANTEE = "its queue has no guarantee of what it asks for."


def after(*names, on="success"):
    return tuple(Dependency(name, on) for name in names)


def change(name, at=0, **fields):
    return UpdateJob(name, at=at, **fields)


def test_a_held_job_takes_no_room_and_keeps_its_place():
    world = World(config(), nodes(1), job("held", held=True, duration=1), job("first", duration=10), job("later"))
    assert world.why("held") == "It is on hold until it is released."
    assert world.apply(change("held", held=False, at=5)).until().starts() == {"first": 0, "held": 10, "later": 11}


def test_a_hold_stops_no_running_task_and_can_name_single_tasks():
    world = World(config(), nodes(1), job("j", count=4, duration=1), change("j", held=True, tasks=("j-0", "j-2")))
    assert [place.task for place in world.until().decided(Place)] == ["j-1", "j-3"]
    assert (world.wait("j").tasks, world.wait("j").cause) == (("j-0", "j-2"), reasons.Held())
    world.apply(change("j", held=False, tasks=("j-0", "j-2"))).apply(change("j", held=True)).until()
    assert [place.task for place in world.decided(Place)] == ["j-1", "j-3", "j-0"]


def test_holding_a_preemptor_withdraws_its_nomination():
    world = World(TWO_QUEUES, nodes(2), job("victim", cpu=2), job("claims", queue="b", cpu=2, at=1), shutdown=30)
    world.apply(change("claims", held=True, at=20)).until(100)
    assert [each.node for each in world.decided(Nominate)] == ["n1", None]
    assert world.running() == {"victim": 1}


def test_the_preemption_delay_counts_from_the_release():
    world = World(TWO_QUEUES, nodes(2), job("victim", cpu=2), job("claims", queue="b", cpu=2, held=True))
    assert world.apply(change("claims", held=False, at=100)).until(200).starts()["claims"] == 110


@pytest.mark.parametrize(
    ("ending", "started"),
    [
        (end("first-0", outcome="completed", at=5), {"success", "any"}),
        (end("first-0", outcome="timed-out", at=5), {"failure", "any"}),
        (cancel("first", at=5), {"failure", "any"}),
    ],
)
@pytest.mark.parametrize("submitted", [0, 6, 100], ids=["before", "just-after", "long-after"])
def test_dependencies(ending, started, submitted):
    followers = [job(on, after=after("first", on=on), at=submitted) for on in ("success", "failure", "any")]
    world = World(config(), nodes(8), job("first"), sorted([ending, *followers], key=lambda event: event.at))
    assert world.starts() == {"first": 0} | dict.fromkeys(started, max(5, submitted))
    assert {drop.job for drop in world.decided(Drop)} == {"success", "failure"} - started


def test_a_long_chain_fails_at_once_and_so_does_a_dependency_on_nothing():
    chain = [job(f"j{n}", after=after(f"j{n - 1}")) for n in range(1, 2000)]
    world = World(config(), nodes(1), job("j0"), chain, job("stray", after=after("unknown")), checked=False)
    assert world.why("j7") == "It follows job j6, which must complete first."
    assert len(world.apply(cancel("j0", at=1)).decided(Drop)) == 2000
    assert world.engine.check() == []


def test_a_gang_passes_its_gate_whole_and_a_preview_sees_through_dependencies():
    world = World(config(), nodes(4), job("first", time_limit=60), gang("g", count=3, after=after("first")))
    dry_run = try_job(pickle.loads(pickle.dumps(world.engine)), job("next", after=after("first")), 0, 1000)
    assert dry_run.start.at == 60
    assert [place.at for place in world.until(100).decided(Place)] == [0, 60, 60, 60]


def test_a_throttle_holds_through_preemption_and_changes():
    world = World(TWO_QUEUES, nodes(4), job("sweep", count=10, max_running=3, duration=100))
    assert (world.running(), world.why("sweep")) == ({"sweep": 3}, "Its job may run at most 3 tasks at once.")
    world.apply(job("claims", queue="b", cpu=2, duration=5, at=1)).until(20)
    assert (world.victims(), world.running()) == (["sweep-2"], {"sweep": 3})
    assert world.apply(change("sweep", max_running=1, at=30)).until(150).running() == {"sweep": 1}
    assert world.apply(change("sweep", max_running=4, at=160)).running() == {"sweep": 4}


def test_a_drained_node_or_device_takes_no_new_task():
    world = World(
        config(), machine("m", gpus=2, cpu=4), Drain("m", ("gpu0",), reason="fan", at=0), job("j", gpu=1, count=2)
    )
    assert [place.devices for place in world.decided(Place)] == [("gpu1",)]
    assert (
        world.why("j")
        == "No task starts on gpu0 of m (fan), which is drained. Too few of the other devices are free. "
        + f"Preemption does not help: {NO_GUARANTEE}"
    )
    assert world.apply(job("both", gpu=2)).wait("both").cause.parts == (reasons.DrainedPart("m", "gpu0", "fan"),)
    world.apply(Drain("m", at=1), Resume("m", ("gpu0",), at=1), job("cpu", at=1))
    assert (world.running(), world.why("cpu")) == ({"j": 1}, "No task starts on m, which is drained.")
    assert world.apply(Resume("m", at=2)).running() == {"j": 2, "cpu": 1}


def test_before_a_drain_only_what_would_outlast_it_waits():
    world = World(config(), nodes(2), Drain("n1", start=100, at=0), job("long", time_limit=200))
    assert world.why("long") == "By its time limit it would still be running when the drain of n1 begins at 100 s."
    world.apply(job("short", time_limit=60, count=3), job("late", at=100))
    assert [(place.task, place.at) for place in world.until(500).decided(Place)] == [("short-0", 0), ("short-1", 0)]
    assert world.apply(Resume("n1", at=500)).running() == {"long": 1, "short": 1}


def test_a_drain_of_one_node_leaves_the_others_and_ends_with_its_node():
    world = World(config(), nodes(1, 1), Drain("n1", start=10, at=0), job("j", count=2, time_limit=99, at=10))
    assert world.where("j") == ["n2"]
    assert world.apply(remove("n1", at=11), nodes(1)).where("j") == ["n2", "n1"]


def test_an_update_changes_priority_time_limit_and_queue():
    limits = config(a=queue(limits=[limit(user="*", max=1)]), b=queue(max_time="1m"))
    world = World(limits, nodes(2), job("runs", time_limit=50), job("x"), job("y"), job("z", time_limit=90))
    world.apply(change("z", queue="root.b"), change("runs", queue="root.b"), change("y", priority=1))
    assert [notice.message for notice in world.decided(Notice)] == [
        "It was not changed: it asks for a time limit of 1 min 30 s, but queue root.b allows at most 1 min.",
        "It was not changed: it has running tasks, so it cannot change its queue.",
    ]
    world.apply(change("x", queue="root.b", at=1))
    assert (world.decided(Accept)[-1].queue, world.runs["x-0"].spec.time_limit) == ("root.b", 60)
    assert world.until(55).starts() == {"runs": 0, "x": 1, "y": 50}
    world.apply(change("y", time_limit=1000, at=56))
    assert world.engine.job("y").tasks["y-0"].deadline == 1050


def test_a_queue_fills_in_what_a_task_leaves_open_and_caps_its_time():
    lab = config(
        create=True,
        template={"properties": {"timelimit.max": "2d"}},
        a=queue(default_time="1h", max_time="2h", gpu_cpus=3, gpu_memory="1Gi"),
    )
    world = World(lab, nodes(64, gpu=8, mem="64Gi"), job("too-long", time_limit=7201), job("dynamic", queue="new"))
    world.apply(
        job("j", tasks(gpu=2), tasks(gpu=1, cpu=1, time_limit=5), tasks()), job("pod", gpu=1, as_requested=True)
    )
    assert [each.job for each in world.decided(Reject)] == ["too-long"]
    assert [(run.spec.resources, run.spec.time_limit) for _, run in sorted(world.runs.items())] == [
        (resources(cpu=1), 172_800),
        (resources(gpu=2, cpu=6, mem="2Gi"), 3600),
        (resources(gpu=1, cpu=1, mem="1Gi"), 5),
        (resources(cpu=1), 3600),
        (resources(gpu=1), None),
    ]


@pytest.mark.parametrize("seed", range(25))
def test_no_mix_of_gates_breaks_a_rule_or_strands_a_task(seed):
    generator = random.Random(seed)
    world = World(TWO_QUEUES, nodes(3, 2), shutdown=generator.choice([0, 7]), budget=generator.choice([None, 2]))
    names, held, throttles, follows = [], set(), {}, {}
    for step in range(60):
        now, seen, name = step * 3, len(world.log), generator.choice(names or ["none"])
        match generator.randrange(7):
            case 0 | 1 | 2:
                new, fields = f"j{step}", {"count": generator.randint(1, 3), "duration": generator.randint(1, 40)}
                follows[new] = generator.sample(names, min(len(names), generator.choice([0, 0, 2])))
                fields |= {"after": after(*follows[new], on="any"), "queue": generator.choice("ab"), "time_limit": 40}
                is_gang = generator.random() < 0.3
                throttles[new] = None if is_gang else generator.choice([None, 1, 2])
                event = (gang if is_gang else job)(new, max_running=throttles[new], at=now, **fields)
                names.append(new)
            case 3:
                event = change(name, held=name not in held, at=now)
            case 4:
                event = change(
                    name, priority=generator.randrange(3), queue=generator.choice([None, "root.a", "root.b"]), at=now
                )
            case 5:
                event = generator.choice(
                    [Drain(f"n{generator.randint(1, 2)}", start=now + 50 * (step % 2), at=now), Resume("n1", at=now)]
                )
            case _:
                event = cancel(name, at=now)
        world.apply(event)
        placed = [each for each in world.log[seen:] if isinstance(each, Place)]
        assert not [each for each in placed if each.job in held and each.at < now]
        if isinstance(event, UpdateJob) and event.held is not None:
            held ^= {name}
        for each, running in world.running().items():
            assert running <= (throttles[each] or 3)
            assert not any(earlier.tasks for earlier in filter(None, map(world.engine.job, follows[each])))
    world.apply(Resume("n1", at=200), Resume("n2", at=200), [change(name, held=False) for name in held]).until()
    assert not [each for each in filter(None, map(world.engine.job, names)) if each.tasks or each.gate]

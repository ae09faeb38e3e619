"""Reports, quotas, job states, partitions and reloads."""

import json

import pytest

from moorage.config.dynamic import QUOTA_TAG, amounts_tag
from moorage.engine.engine import Engine
from moorage.engine.vectors import MAX_TYPES
from moorage.model import events
from moorage.model.codec import event_from
from moorage.model.decisions import Accept, Lost, Place, Reject, RejectNode
from moorage.model.reasons import TaskState
from moorage.model.resources import Limit, Resources
from moorage.model.topology import Device
from tests.engine.support import audit
from tests.engine.support.builders import (
    cancel,
    config,
    end,
    finish,
    foreign,
    job,
    limit,
    node,
    nodes,
    partition,
    queue,
    remove,
    requeue,
    resources,
    tasks,
    update,
)
from tests.engine.support.harness import World


def queues_of(world):
    return world.engine.partitions["default"].tree.by_path


def test_a_running_task_is_always_allocated_and_a_chosen_one_is_checked():
    """YUNIKORN-2788."""
    limited = queue(max=2, jobs=1, limits=[limit(user="*", max=1)])
    world = World(config(a=limited), nodes(4), job("found", cpu=6, node="n1"), job("also", cpu=1, node="n1"))
    assert world.running() == {"found": 1, "also": 1}
    assert world.used("root.a") == resources(cpu=7)

    world.apply(job("chosen"))
    assert world.running()["chosen"] == 0
    assert world.used("root.a") == world.used("root") == resources(cpu=7)
    assert world.apply(finish("found"), finish("also")).running() == {"chosen": 1}


@pytest.mark.parametrize("before", [[], [node("n1", cpu=4, mem=8, gpu=2)]], ids=["registration", "update"])
def test_a_zero_in_a_capacity_is_dropped(before):
    """YUNIKORN-2826."""
    world = World(config(), before, node("n1", cpu=4, mem=0, gpu=0), node("n2", cpu=4), job("j", count=4))
    default = world.engine.partitions["default"]
    assert dict(default.node_set.nodes["n1"].capacity) == {"vcore": 4000}
    assert dict(default.capacity) == {"vcore": 8000}
    assert world.where("j") == ["n1", "n2", "n1", "n2"]


def test_the_effective_maximum_is_the_least_of_each_type_along_the_path():
    """YUNIKORN-2789."""
    world = World(config(p=queue(max={"first": 10, "second": 5}, a=queue(max={"third": 2}))))
    assert queues_of(world)["root.p.a"].effective_max() == Limit.parse({"first": 10, "second": 5, "third": 2})

    types = "first", "second", "third", "fourth"
    world.apply(events.SetNode(at=0, id="n1", capacity=Resources.parse(dict.fromkeys(types, 20))))
    world.apply([job(name, events.TaskGroup(Resources.parse({name: 1}), 30), queue="p.a") for name in types])
    assert world.running() == {"first": 10, "second": 5, "third": 2, "fourth": 20}


def test_a_running_job_that_no_rule_takes_goes_to_the_recovery_queue():
    world = World(config(), nodes(4), job("found", queue="gone", node="n1"), job("new", queue="gone"))
    assert world.decided(Accept) == [Accept(0, "found", "root.@recovery@")]
    assert [reject.job for reject in world.decided(Reject)] == ["new"]


def test_use_of_a_node_is_counted_before_the_node_is_known():
    world = World(config(), job("found", cpu=2, node="n1"), foreign("f", "n1", cpu=1), nodes(4), job("j", count=4))
    assert world.running() == {"found": 1, "j": 1}


def test_a_task_reported_by_its_name_does_not_swallow_a_later_one():
    world = World(config(), nodes(4), job("j", name="j-1", node="n1"), job("j", count=2))
    assert sorted(world.runs) == ["j-1", "j-2", "j-3"]


# name: (what happens to a running task j-0 of 2 cores on n1, where it then is, what the queue then uses)
REPORTS = {
    "it grows past its node": ([update("j-0", cpu=6, node="n1")], ["n1"], 6),
    "it is found on another node": ([update("j-0", cpu=2, node="n2")], ["n2"], 2),
    "its node shrinks": ([node("n1", cpu=1)], ["n1"], 2),
    "its node is cordoned": ([node("n1", schedulable=False)], ["n1"], 2),
    "its node is lost": ([remove("n1")], ["n2"], 2),
    "its start fails": ([requeue("j-0")], ["n1"], 2),
    "its node refuses it": ([requeue("j-0", avoid_node=True)], ["n2"], 2),
    "it ends twice": ([end("j-0"), end("j-0"), requeue("j-0")], [], 0),
    "others that never were end": ([end("j-7"), end("x-0"), cancel("x"), remove("n9")], ["n1"], 2),
}


@pytest.mark.parametrize(("reports", "where", "used"), REPORTS.values(), ids=REPORTS)
def test_reports(reports, where, used):
    world = World(config(), nodes(4, 4), job("j", cpu=2)).apply(reports)
    assert (world.where("j"), world.used("root.a")) == (where, resources(cpu=used))


def test_a_job_goes_through_its_states():
    world = World(config(), events.Submit(at=0, id="j", queue="root.a"), job("j", at=1, duration=10), nodes(1, at=2))
    world.apply(job("j", at=20, duration=10)).until(100)
    past = world.engine.partitions["default"].past["j"]
    assert past.log == [
        *[(0, "new"), (1, "accepted"), (2, "running"), (12, "completing")],
        *[(20, "accepted"), (20, "running"), (30, "completing"), (60, "completed")],
    ]
    assert len(world.decided(Accept)) == 1
    assert len(world.apply(job("j")).decided(Accept)) == 2
    assert list(world.runs) == ["j-2"]


def test_a_rejected_job_keeps_its_reason():
    explanation = World(config(), job("j", queue="missing")).engine.explain("j")
    assert explanation.state == "rejected" and "root.missing does not exist" in explanation.message


def test_a_draining_queue_finishes_its_jobs_takes_no_more_and_then_goes():
    world = World(config(a=queue(), b=queue()), nodes(1), job("old", queue="b", count=2, duration=10), config())
    world.apply(job("old", duration=10), job("new", queue="b"))
    assert queues_of(world)["root.b"].draining
    assert "root.b is draining" in world.decided(Reject)[0].reason
    assert len(world.until(100).decided(Place)) == 3
    assert "root.b" not in queues_of(world)


def test_a_draining_queue_that_is_declared_again_takes_jobs_again():
    both = config(a=queue(), b=queue())
    world = World(both, nodes(2), job("old", queue="b"), config(), both, job("new", queue="b"))
    assert world.running() == {"old": 1, "new": 1}


def test_a_dynamic_queue_keeps_its_template_and_goes_when_empty():
    def with_template(cores):
        return config(create=True, made=queue(parent=True, template=queue(max=cores)))

    world = World(with_template(2), nodes(16), job("first", queue="made.x.y", count=9), with_template(3))
    assert world.apply(job("second", queue="made.z", count=9)).running() == {"first": 2, "second": 3}
    audit.emptiness(world.apply(cancel("first"), cancel("second")))
    assert list(queues_of(world)) == ["root", "root.made"]


def many_types(count, family=0):
    return {f"type{family}-{number}": 1 for number in range(count)}


# name: (the new configuration, what the refusal says)
REFUSED_RELOADS = {
    "not YAML": (events.Configure(at=0, yaml="partitions: ["), "line 1"),
    "a guarantee above the maximum": (config(a=queue(guaranteed=4, max=3), b=queue()), "root.a"),
    "a busy leaf becomes a parent": (config(a=queue(x=queue(max=8)), b=queue()), "root.a still has tasks"),
    "a busy partition goes": (config(partition("other")), "cannot be removed"),
    "too many types": (config(**{f"q{n}": queue(max=many_types(200, n)) for n in range(6)}), "1024 resource types"),
}


@pytest.mark.parametrize(("reload", "said"), REFUSED_RELOADS.values(), ids=REFUSED_RELOADS)
def test_a_refused_reload_changes_nothing(reload, said):
    world = World(config(a=queue(max=2)), nodes(8), job("j", count=8))
    policy = world.engine.policy
    assert said in world.apply(reload).log[-1].reason
    assert (world.engine.policy, world.running(), list(queues_of(world))) == (policy, {"j": 2}, ["root", "root.a"])


# name: (the queue before, and after, how many tasks of two users' jobs run in the end)
RELOADS = {
    "a raised maximum lets more start": (queue(max=2), queue(max=5), 5),
    "a lowered one evicts nothing": (queue(max=5), queue(max=2), 5),
    "a removed user limit does not linger": (queue(limits=[limit(user="*", max=1)]), queue(), 8),
    "a new user limit counts what runs": (queue(max=2), queue(limits=[limit(user="*", max=3)]), 6),
    "a raised cap admits another job": (queue(jobs=1), queue(jobs=2), 8),
}


@pytest.mark.parametrize(("before", "after", "running"), RELOADS.values(), ids=RELOADS)
def test_reloads(before, after, running):
    world = World(config(a=before), nodes(8), [job(user, user=user, count=4) for user in ("user1", "user2")])
    assert world.apply(config(a=after)).running().total() == running


def test_too_many_resource_types_harm_nobody_else():
    hoard = Resources.parse(many_types(MAX_TYPES + 1))
    world = World(config(), nodes(1), job("greedy", events.TaskGroup(hoard)), job("modest"))
    assert [reject.job for reject in world.decided(Reject)] == ["greedy"]
    world.apply(
        events.SetNode(at=0, id="n2", capacity=hoard), events.SetForeign(at=0, id="f", node="n1", resources=hoard)
    )
    assert len(world.decided(RejectNode)) == 2
    assert world.running() == {"modest": 1}


@pytest.mark.parametrize("counts", [[events.MAX_TASKS_PER_EVENT + 1], [events.MAX_TASKS_PER_EVENT, 1]], ids=json.dumps)
def test_one_event_holds_a_limited_number_of_tasks(counts):
    groups = [{"resources": {"vcore": 1}, "count": count} for count in counts]
    with pytest.raises(ValueError, match=r"2,?000,?000"):
        event_from({"at": 0, "type": "job", "id": "j", "tasks": groups})


def test_only_so_many_past_jobs_are_remembered(monkeypatch):
    monkeypatch.setattr("moorage.engine.partition.transitions.PAST_JOBS_KEPT", 2)
    world = World(config(), nodes(4), [job(name, duration=1) for name in "xyz"]).until(100)
    assert [bool(world.engine.explain(name)) for name in "xyz"] == [False, True, True]


def test_time_never_runs_backwards():
    engine = Engine()
    engine.apply(job("j", at=50, tags={"namespace": "a"}, node="n1"))
    assert engine.apply(remove("n1", at=10)) == [Lost(50, "j", "j-0", "n1")]


# name: how to spoil the accounting of a partition in which j-0 runs and j-1 waits
CORRUPTIONS = {
    "a node's room": lambda p: setattr(p.node_set.nodes["n1"], "free", 7),
    "a queue's use": lambda p: setattr(p.tree.root, "used", 7),
    "a count of jobs": lambda p: p.tree.root.running_job_ids.setdefault("ghost"),
    "a forgotten task": lambda p: p.pending.withdraw(p.jobs["j"].tasks["j-1"]),
    "a task's state": lambda p: setattr(p.jobs["j"].tasks["j-0"], "state", TaskState.TERMINATING),
}


@pytest.mark.parametrize("spoil", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_the_checker_notices(spoil):
    engine = World(config(), nodes(1), job("j", tasks(2))).engine
    spoil(engine.partitions["default"])
    assert engine.check()


def test_a_later_event_of_a_job_brings_its_namespace_a_new_quota():
    def tags(cores):
        return {"namespace": "team", QUOTA_TAG: amounts_tag(resources(cpu=cores))}

    world = World(config(create=True), nodes(8), job("j", queue="team", count=4, tags=tags(1)))
    assert world.running() == {"j": 1}
    assert world.apply(job("j", queue="team", count=0, tags=tags(3))).running() == {"j": 3}


def test_gpu_memory_is_a_share_of_whatever_make_of_gpu_there_is():
    card = Device("card0", "amd.com/gpu", memory=64 << 30)
    world = World(config(), node("n1", cpu=8, devices=(card,)), job("j", count=5, gpu_memory=16 << 30), checked=False)
    assert world.running() == {"j": 4}

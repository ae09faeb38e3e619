"""Restarts, failovers and faults: no limit is exceeded by our choice, and no usage leaks."""

import asyncio
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from moorage.kubernetes.ha import checkpoint
from tests.kubernetes.support.builders import node, pod, user_info
from tests.kubernetes.support.faults import refusal
from tests.kubernetes.support.helpers import (
    GPU,
    Y,
    bound,
    create_all,
    event,
    job_pod,
    jobs,
    node_use,
    queue,
    queues,
    ready,
    used,
    waits,
)
from tests.kubernetes.support.lab import NAMESPACE, eventually
from tests.support import moorage


def remembered(api):
    lease = api.get("leases", checkpoint.NAME, NAMESPACE)
    assert lease
    return checkpoint.decode(lease["metadata"]["annotations"][checkpoint.KEY])


def test_job_order_users_and_drivers_survive_a_restart(lab, api, kubelet):
    api.create("nodes", node("n1", cpu=4))
    scheduler = ready(lab.start_scheduler("--no-leader-elect"))
    api.create("pods", job_pod("z-driver", "running", cpu=3))
    api.create("pods", job_pod("a-executor", "running"))
    bound(api, "z-driver", "a-executor")
    # All within a second or so, against the order of their names. The first job's first pod then goes.
    api.create("pods", job_pod("gone", "z", cpu=4, annotations=user_info("user1")))
    for name in "y", "x", "z":
        api.create("pods", job_pod(name, name, cpu=4))
    waits(api, "z")
    api.delete("pods", "gone")
    for name in "x", "y", "z-driver":
        api.patch("pods", name, {"metadata": {"labels": {"touched": "yes"}}})
    eventually(lambda: len(remembered(api).jobs) == 4)
    scheduler.kill()

    scheduler = ready(lab.start_scheduler("--no-leader-elect"))
    tasks = jobs(scheduler)["default/running"]["allocations"]
    drivers = [task["allocationTags"]["kubernetes.io/meta/podName"] for task in tasks if task.get("originator")]
    assert drivers == ["z-driver"]
    assert jobs(scheduler)["default/z"]["user"] == "user1"
    for name in "z-driver", "a-executor":
        kubelet.finish(name)
    for name in "z", "y", "x":
        bound(api, name)
        kubelet.finish(name)


def test_a_quota_preemption_keeps_its_deadline_and_a_deleted_queue_its_pods(lab, api):
    def configuration(*leaves):
        return queues(*leaves, preemption={"quotapreemptionenabled": True})

    lab.configure(configuration(queue("a", max={GPU: 8}), queue("b")))
    api.create("nodes", node("n1", cpu=16, resources={GPU: "10"}))
    create_all(api, "pods", [job_pod(f"a{n}", "a", "a", resources={GPU: "2"}) for n in range(4)])
    api.create("pods", job_pod("b", "b", "b", resources={GPU: "2"}))
    scheduler = lab.start_scheduler()
    eventually(lambda: len(api.placements()) == 5)
    lab.configure(configuration(queue("a", max={GPU: 4}, quota_preemption_delay="1h")))
    since = eventually(lambda: remembered(api).engine.over_quota_since)
    scheduler.stop()

    scheduler = ready(lab.start_scheduler())
    assert used(scheduler)[GPU] == 10
    scheduler.stop()
    kept = remembered(api)
    assert kept.engine.over_quota_since == since
    assert not any("deletionTimestamp" in each["metadata"] for each in api.list("pods"))

    # The hour passes while no scheduler runs.
    aged = replace(kept, engine=replace(kept.engine, over_quota_since={key: at - 3600 for key, at in since.items()}))
    api.patch(
        "leases", checkpoint.NAME, {"metadata": {"annotations": {checkpoint.KEY: checkpoint.encode(aged)}}}, NAMESPACE
    )
    lab.start_scheduler()
    eventually(lambda: sum("deletionTimestamp" in each["metadata"] for each in api.list("pods")) == 2)


def test_a_malformed_namespace_quota_keeps_its_last_value_even_after_a_restart(lab, api):
    api.create("nodes", node("n1"))
    api.add_namespace("team-a", annotations={Y + "namespace.quota": '{"cpu": "1"}'})
    scheduler = ready(lab.start_scheduler("--no-leader-elect"))
    api.patch("namespaces", "team-a", {"metadata": {"annotations": {Y + "namespace.quota": '{"cpu": "2 cores"}'}}})
    eventually(lambda: remembered(api).namespaces)
    scheduler.kill()
    api.create("pods", job_pod("large", "large", cpu=2, namespace="team-a"))
    lab.start_scheduler("--no-leader-elect")
    waits(api, "large", "OverQuota", namespace="team-a")


def test_a_restarted_job_is_charged_in_full(lab, api, kubelet):
    lab.configure(queues(queue("a", max={"vcore": 48})))
    api.create("nodes", node("n1", cpu=128))
    scheduler = lab.start_scheduler()
    create_all(api, "pods", [job_pod(f"p{n}", "job", "a", cpu=16) for n in range(3)])
    bound(api, "p0", "p1", "p2")
    for name in "p0", "p1":
        kubelet.finish(name)
    eventually(lambda: used(scheduler)["vcore"] == 16_000)
    for n in range(3):
        api.delete("pods", f"p{n}", gracePeriodSeconds=0)
        api.create("pods", job_pod(f"p{n}", "job", "a", cpu=16))
    bound(api, "p0", "p1", "p2")
    api.create("pods", job_pod("new", "new", "a", cpu=32))
    waits(api, "new", "OverQuota")
    assert used(scheduler)["vcore"] == 48_000


def test_pods_that_go_as_they_are_bound_leave_nothing_behind_and_the_recording_replays(lab, api, tmp_path):
    lab.configure(queues(queue("a", max={"vcore": 4})))
    api.create("nodes", node("n1", cpu=8))
    recording = tmp_path / "recording.jsonl"
    scheduler = ready(lab.start_scheduler("--record", recording))

    def come_and_go(number):
        api.create("pods", job_pod(f"p{number}", f"job{number % 7}", "a", cpu=4, annotations=user_info("user1")))
        time.sleep(random.Random(number).random() * 0.004)
        api.delete("pods", f"p{number}", gracePeriodSeconds=0)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(come_and_go, range(1000)))
    eventually(lambda: not used(scheduler) and node_use(scheduler) == {"n1": 0})
    assert not any(
        user["queues"].get("resourceUsage") for user in scheduler.get("/ws/v1/partition/default/usage/users")
    )
    api.create("pods", job_pod("next", "next", "a", cpu=4))
    bound(api, "next")

    assert scheduler.stop() == 0
    live = (tmp_path / "recording.jsonl.decisions").read_text()
    assert live.count('"place"') > 100
    assert moorage("simulate", recording, "--decisions", tmp_path / "replayed").returncode == 0
    assert (tmp_path / "replayed").read_text() == live


def test_an_unanswered_bind_is_resolved_by_looking(api, relay):
    """One bind succeeds but its answer is lost; another is lost on the way. Neither frees its capacity."""
    attempts = Counter()

    async def fault(request, forward):
        if request.path.endswith("/binding"):
            name = request.path.split("/")[-2]
            attempts[name] += 1
            if attempts[name] == 1:
                if name == "landed":
                    await forward()
                return refusal(504)
        return await forward()

    relay.fault = fault
    api.create("nodes", node("n1", cpu=2))
    for name in "landed", "lost", "behind":
        api.create("pods", pod(name))
    scheduler = relay.start_scheduler()
    bound(api, "landed", "lost")
    waits(api, "behind", "Unschedulable")
    assert attempts == {"landed": 1, "lost": 2}
    assert node_use(scheduler) == {"n1": 2000}


def test_a_pod_whose_bind_is_refused_does_not_starve_the_others(api, relay):
    refusing = True

    async def fault(request, forward):
        if refusing and request.path.endswith("/refused/binding"):
            return refusal(403, "denied by a policy")
        return await forward()

    relay.fault = fault
    api.create("nodes", node("n1", cpu=1))
    for name in "refused", "behind":
        api.create("pods", pod(name))
    relay.start_scheduler()
    bound(api, "behind")
    event(api, "refused", "PodBindFailure", "denied by a policy")
    refusing = False
    api.delete("pods", "behind", gracePeriodSeconds=0)
    bound(api, "refused")


def test_a_leader_that_cannot_renew_stops_before_the_standby_starts(lab, api, relay):
    """The leader can still bind, but no longer reaches its Lease."""
    cut_off, last_bind = False, 0.0

    async def fault(request, forward):
        nonlocal last_bind
        if cut_off and "/leases" in request.path:
            return refusal(503)
        if request.path.endswith("/binding"):
            last_bind = time.time()
        return await forward()

    relay.fault = fault
    api.create("nodes", node("n1", cpu=100))
    leader = ready(relay.start_scheduler())
    standby = ready(lab.start_scheduler())
    assert "standing by" in standby.log()
    cut_off, made, last_standing_by = True, 0, 0.0
    for _ in range(300):
        now = time.time()
        if api.get("leases", "moorage", NAMESPACE)["spec"]["leaseTransitions"]:
            break
        api.create("pods", pod(f"p{made}", cpu="10m"))
        made, last_standing_by = made + 1, now
        time.sleep(0.2)
    else:
        raise AssertionError("the standby did not take over")
    eventually(lambda: len(api.placements()) == made)
    assert 0 < last_bind < last_standing_by
    eventually(lambda: node_use(standby) == {"n1": made * 10})

    cut_off = False
    assert leader.popen.wait(60) == 1
    assert "lost the leader election" in leader.log()


def test_a_standby_whose_watches_lag_does_not_allocate_capacity_twice(lab, api, relay):
    api.create("nodes", node("n1", cpu=2))
    leader = ready(lab.start_scheduler())
    api.create("pods", job_pod("large", "large", cpu=3))
    waits(api, "large")
    standby = ready(relay.start_scheduler())
    relay.frozen_path = "/api/v1/pods"
    api.create("pods", job_pod("unseen", "unseen", cpu=2))
    bound(api, "unseen")
    leader.stop()
    # To a standby that missed the last pod, this node would have capacity for the large one.
    api.patch("nodes", "n1/status", {"status": {"allocatable": {"cpu": "4"}}})
    standby.wait_for(lambda: "leading" in standby.log())
    assert node_use(standby) == {"n1": 2000}
    assert api.node_of("large") is None


def test_limits_hold_across_a_killed_leader_dropped_watches_and_a_restarted_api_server(lab, api, relay):
    async def slow_binds(request, forward):
        if request.path.endswith("/binding"):
            await asyncio.sleep(0.2)
        return await forward()

    def check(expected):
        """Pods only leave between checks, so any excess would still be there to see."""
        eventually(lambda: len(api.placements()) >= expected)
        placed = api.placements()
        assert len(placed) == expected
        assert max(Counter(placed.values()).values()) <= 10
        assert sum(name.startswith("a") for name in placed) <= 40
        return sorted(placed)

    relay.fault = slow_binds
    lab.configure(queues(queue("a", max={"vcore": 40}), queue("b")))
    create_all(api, "nodes", [node(f"n{n}", cpu=10) for n in range(12)])
    leader = ready(relay.start_scheduler())
    standby = ready(relay.start_scheduler())
    with ThreadPoolExecutor(1) as pool:
        pods = [job_pod(f"{leaf}{n}", f"{leaf}{n % 9}", leaf) for n in range(150) for leaf in "ab"]
        making = pool.submit(create_all, api, "pods", pods)
        eventually(lambda: len(api.placements()) > 10)
        relay.drop_watches()
        leader.kill()
        making.result()
    placed = check(120)

    for name in placed[::3]:
        api.delete("pods", name, gracePeriodSeconds=0)
    lab.restart_apiserver()
    check(120)
    eventually(lambda: set(node_use(standby).values()) == {10_000})
    api.delete("pods", "", gracePeriodSeconds=0)
    eventually(lambda: not used(standby) and set(node_use(standby).values()) == {0})
    assert "Traceback" not in standby.log()

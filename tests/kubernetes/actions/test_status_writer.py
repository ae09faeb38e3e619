"""What a waiting pod tells people and autoscalers."""

import asyncio
import math
from collections import Counter

from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.credentials import CredentialSource
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context import event_recorder
from moorage.kubernetes.context.background import BackgroundTasks
from moorage.kubernetes.context.leadership import Leadership
from moorage.kubernetes.context.writer import Writer
from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.helpers import bound, create_all, event, job_pod, queue, queues, waits
from tests.kubernetes.support.lab import eventually


def conditions(api):
    return [condition for each in api.list("pods") for condition in each["status"].get("conditions", ())]


def test_only_pods_that_quota_admits_ask_for_nodes(lab, api):
    lab.configure(queues(queue("parent", queue("a"), queue("b"), queue("c"), max={"vcore": 8})))
    create_all(api, "pods", [job_pod(f"{leaf}{n}", leaf, f"parent.{leaf}") for leaf in "abc" for n in range(8)])
    lab.start_scheduler()
    eventually(lambda: Counter(each["reason"] for each in conditions(api)) == {"Unschedulable": 8, "OverQuota": 16})
    assert all("root.parent" in each["message"] for each in conditions(api) if each["reason"] == "OverQuota")

    api.create("nodes", node("n1", cpu=32))
    eventually(lambda: Counter(each.get("reason") for each in conditions(api)) == {None: 8, "OverQuota": 16})


def test_describe_shows_the_explanation_and_follows_its_cause(lab, api, scheduler):
    lab.configure(queues(queue("a", max={"vcore": 1})))
    api.create("nodes", node("n1", cpu=2))
    scheduler.wait_for(lambda: scheduler.get("/ws/v1/partition/default/queue/root.a"))
    api.create("pods", job_pod("p", "job", "a", cpu=3))
    message = waits(api, "p", "OverQuota", "root.a")["message"]
    assert message in lab.run("kubectl", "describe", "pod", "p").stdout

    lab.configure(queues(queue("a")))
    message = waits(api, "p", "Unschedulable", "3 CPUs")["message"]
    event(api, "p", "FailedScheduling", message)
    api.create("nodes", node("n2", cpu=4))
    bound(api, "p")
    assert api.condition("p")["status"] == "True"


def test_routine_events_wait_behind_binds_and_are_bounded(lab, api, monkeypatch):
    monkeypatch.setattr(event_recorder, "MAX_WAITING", 5)
    api.create("pods", pod("p"))

    async def record():
        async with Client(CredentialSource(str(lab.kubeconfig))) as client:
            writer = Writer(client, Leadership())
            writer.leadership.extend(math.inf)
            events, about = event_recorder.EventRecorder(writer), await client.get(api.path("pods", "p"), Pod)
            events.binder_is_idle.clear()
            for number in range(50):
                events.note(about, "Routine", str(number))
            events.warn(about, "Urgent", "é" * 5000)
            BackgroundTasks().spawn(events.run())
            await asyncio.to_thread(event, api, "p", "Urgent")
            assert len(api.events("p")) == 1
            events.binder_is_idle.set()
            await asyncio.to_thread(eventually, lambda: len(api.events("p")) == 6)

    asyncio.run(record())
    assert {each["message"] for each in api.events("p")} == {"é" * 512, "45", "46", "47", "48", "49"}

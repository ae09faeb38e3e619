"""Victims get their grace period, and nothing is bound until their capacity is really free."""

from tests.kubernetes.support.builders import node
from tests.kubernetes.support.helpers import Y, bound, event, group, job_pod, member, queue, queues, ready, waits
from tests.kubernetes.support.lab import eventually

QUEUES = queues(queue("spot"), queue("owner", guaranteed={"vcore": 4}, preemption_delay="1s"))


def leaving(api):
    return {pod["metadata"]["name"] for pod in api.list("pods") if "deletionTimestamp" in pod["metadata"]}


def nominated(api, name):
    return eventually(lambda: api.get("pods", name)["status"].get("nominatedNodeName"))


def test_each_victim_is_marked_and_evicted_once_even_across_a_restart(lab, api):
    lab.configure(QUEUES)
    api.create("nodes", node("n1", cpu=4))
    for name in "v1", "v2":
        api.create("pods", job_pod(name, name, "spot", cpu=2, nodeName="n1", terminationGracePeriodSeconds=77))
    api.create("pods", job_pod("first", "first", "owner", cpu=2))
    scheduler = lab.start_scheduler()
    assert nominated(api, "first") == "n1"
    [victim] = eventually(lambda: leaving(api))
    assert api.get("pods", victim)["metadata"]["deletionGracePeriodSeconds"] == 77
    assert api.condition(victim, "DisruptionTarget")["reason"] == "PreemptionByScheduler"
    event(api, victim, "Preempted", "root.owner")
    assert waits(api, "first")["reason"] != "Unschedulable"

    scheduler.stop()
    ready(lab.start_scheduler())
    api.create("pods", job_pod("probe", "probe", "spot"))
    waits(api, "probe")
    assert leaving(api) == {victim}

    api.create("pods", job_pod("second", "second", "owner", cpu=2))
    eventually(lambda: leaving(api) == {"v1", "v2"})
    assert set(api.placements()) == {"v1", "v2"}
    for name in "v1", "v2":
        api.delete("pods", name, gracePeriodSeconds=0)
    eventually(lambda: set(api.placements()) == {"first", "second"})


def test_a_spent_disruption_budget_and_opting_out_make_a_pod_the_last_choice(lab, api, kubelet):
    lab.configure(QUEUES)
    opted_out = {Y + "allow-preemption": "false"}
    api.add_priority_class({"metadata": {"name": "calm", "annotations": opted_out}, "value": 0})
    budget = {"maxUnavailable": 0, "selector": {"matchLabels": {"budget": "spent"}}}
    api.create("poddisruptionbudgets", {"metadata": {"name": "spent"}, "spec": budget})
    api.create("nodes", node("n1", cpu=5))
    # Other things being equal the newest pod goes first, and the originator last.
    victims = {
        "originator": {},
        "ordinary": {},
        "by-budget": {"labels": {"budget": "spent"}},
        "by-class": {"priorityClassName": "calm"},
        "by-annotation": {"annotations": opted_out},
    }
    for name, options in victims.items():
        api.create("pods", job_pod(name, "victims", "spot", nodeName="n1", **options))
    api.add_priority_class({"metadata": {"name": "polite"}, "value": 0, "preemptionPolicy": "Never"})
    api.create("pods", job_pod("polite", "polite", "owner", cpu=2, priorityClassName="polite"))
    api.create("pods", job_pod("preemptor", "preemptor", "owner", cpu=2))
    lab.start_scheduler()
    bound(api, "preemptor")
    waits(api, "polite", "Unschedulable")
    assert set(api.placements()) == {"preemptor", "by-budget", "by-class", "by-annotation"}


def test_an_evicted_gang_restarts_whole(lab, api, kubelet):
    def worker(name):
        return job_pod(name, "gang", "spot", cpu=2, annotations=member("worker", group("worker", 2, cpu=2)))

    lab.configure(QUEUES)
    api.create("nodes", node("n1", cpu=4))
    kubelet.lingering.add("w2")
    lab.start_scheduler()
    for name in "w1", "w2":
        api.create("pods", worker(name))
    bound(api, "w1", "w2")
    api.create("pods", job_pod("owner", "owner", "owner", cpu=2))
    eventually(lambda: leaving(api) == {"w2"} and not api.get("pods", "w1"))
    for name in "w3", "w4":
        api.create("pods", worker(name))
    waits(api, "w4")
    kubelet.release("w2")
    bound(api, "owner")
    waits(api, "w3", "Unschedulable")
    waits(api, "w4", "Unschedulable")
    kubelet.finish("owner")
    bound(api, "w3", "w4")

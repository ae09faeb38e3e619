"""Containers really run, stop and are replaced."""

from tests.kubernetes.support.helpers import bound, group, member, queue, queues, ready, used, waits
from tests.real_node.node import GPU, NODE
from tests.real_node.pods import (
    UNTIL_TERMINATED,
    admission_pod,
    eventually,
    job_of,
    pod_names,
    script_pod,
    verdict,
    wait_for_phase,
)


def test_a_job_runs_on_an_exclusive_cpu_and_gives_it_back(lab, api, scheduler):
    script = "grep Cpus_allowed_list /proc/self/status"
    api.create("jobs", job_of(script_pod("job", script, 1, {GPU: 1}, schedulerName="default-scheduler")))
    eventually(lambda: api.get("jobs", "job")["status"].get("succeeded"))
    [name] = pod_names(api)
    assert api.get("pods", name)["spec"]["schedulerName"] == "yunikorn"
    assert lab.logs(name).split() == ["Cpus_allowed_list:", "1"]
    eventually(lambda: not used(scheduler))


def test_a_gang_waits_as_a_whole_and_then_runs_as_a_whole(api, scheduler):
    api.create("pods", admission_pod("obstacle", resources={GPU: 1}))
    assert verdict(api, "obstacle") == "admitted"
    annotations = member("worker", group("worker", 2, "100m", memory="64Mi", **{GPU: "2"}))
    worker = script_pod("gang", "true", resources={GPU: 2}, labels={"applicationId": "gang"}, annotations=annotations)
    api.create("jobs", job_of(worker, parallelism=2, completions=2, backoffLimit=0))
    eventually(lambda: len(pod_names(api, labelSelector="job-name=gang")) == 2)
    for name in pod_names(api, labelSelector="job-name=gang"):
        waits(api, name)
    assert set(api.placements()) == {"obstacle"}

    api.delete("pods", "obstacle", gracePeriodSeconds=0)
    eventually(lambda: api.get("jobs", "gang")["status"].get("succeeded") == 2)


def test_a_preemptor_is_bound_only_when_its_victim_has_used_its_grace_period(lab, api):
    lab.configure(queues(queue("spot"), queue("owner", guaranteed={GPU: 4}, preemption_delay="1s")))
    ready(lab.start_scheduler())
    script = "trap 'echo saving; until [ -e /tmp/saved ]; do sleep 1; done; exit' TERM; echo working; sleep 9999 & wait"
    options = {"labels": {"applicationId": "victim", "queue": "root.spot"}, "terminationGracePeriodSeconds": 600}
    victim = script_pod(
        "victim", script, 2, {GPU: 2}, volumes=[{"name": "tmp", "hostPath": {"path": "/tmp"}}], **options
    )
    victim["spec"]["containers"][0]["volumeMounts"] = [{"name": "tmp", "mountPath": "/tmp"}]
    api.create("pods", victim)
    eventually(lambda: lab.logs("victim") == "working\n")

    api.create("pods", admission_pod("owner", 2, {GPU: 2}, labels={"applicationId": "owner", "queue": "root.owner"}))
    eventually(lambda: lab.logs("victim") == "working\nsaving\n")
    assert eventually(lambda: api.get("pods", "owner")["status"].get("nominatedNodeName")) == NODE
    assert not api.node_of("owner")

    lab.guest.run("touch /tmp/saved")
    assert verdict(api, "owner") == "admitted"


def test_a_drained_pod_is_replaced_once_the_node_is_back(lab, api, scheduler):
    api.create("jobs", job_of(script_pod("service", UNTIL_TERMINATED, 2, {GPU: 2}), podReplacementPolicy="Failed"))
    [first] = eventually(lambda: pod_names(api))
    wait_for_phase(api, first, "Running")

    lab.run("kubectl", "drain", NODE, "--grace-period=5")
    [second] = eventually(lambda: pod_names(api))
    waits(api, second, saying="cordoned")
    assert not used(scheduler)

    lab.run("kubectl", "uncordon", NODE)
    assert bound(api, second) == [NODE]
    assert verdict(api, second) == "admitted"

"""The client's Kubernetes back end against the real API server and Job controller. tests/real_node runs its pods."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage import Client, MoorageError
from tests.kubernetes.support.builders import node
from tests.kubernetes.support.cluster_user import user_environment
from tests.kubernetes.support.helpers import GPU
from tests.kubernetes.support.lab import eventually
from tests.support import moorage

pytestmark = pytest.mark.without_webhook

REFUSED = {
    "a Job cannot wait for another": {"after": [1]},
    "a share of a GPU": {"gpus": 0.5},
    "--priority": {"priority": -1},
    "--signal": {"signal": "USR1@60", "time": 600},
    "--on-end": {"on_end": "true"},
    "--retries with --gang": {"gang": True, "count": 2, "retries": 1},
    "not UTF-8": {"env": {"A": "\udcff"}},
    "give an --image": {"image": None},
    "absolute": {"folder": "relative"},
}


@pytest.fixture
def environment(lab):
    return user_environment(lab)


@pytest.fixture
def client(environment, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", environment["KUBECONFIG"])
    return Client(context="lab")


def pods_of(api, job, count):
    def found():
        pods = api.list("pods", labelSelector=f"moorage.io/job-id={job.id}", fieldSelector="status.phase=Pending")
        return len(pods) == count and sorted(pods, key=lambda pod: pod["metadata"]["name"])

    return eventually(found)


def end(api, pod, status, reason="Error", **fields):
    state = {"terminated": {"exitCode": status, "reason": reason, "startedAt": pod["metadata"]["creationTimestamp"]}}
    container = {"name": "main", "state": state, "image": "image", "imageID": "", "ready": False, "restartCount": 0}
    changes = {"phase": "Failed" if status else "Succeeded", "containerStatuses": [container], **fields}
    api.patch("pods", f"{pod['metadata']['name']}/status", {"status": changes})


def test_a_job_starts_from_the_template_and_takes_nothing_from_the_callers_environment(
    api, client, monkeypatch, tmp_path
):
    container = {"name": "work", "image": "default", "volumeMounts": [{"name": "home", "mountPath": str(tmp_path)}]}
    spec = {"containers": [container], "volumes": [{"name": "home", "persistentVolumeClaim": {"claimName": "home"}}]}
    marks = {"annotations": {"moorage.io/gpu-resource": "amd.com/gpu"}}
    api.create("podtemplates", {"metadata": {"name": "moorage"}, "template": {"metadata": marks, "spec": spec}})
    monkeypatch.setenv("SECRET", "not for the cluster")
    monkeypatch.chdir(tmp_path)

    job = client.submit(["only-in-the-image"], gpus=2, memory="1Gi", time="1h", queue="Team", env={"A": "b"})
    [pod] = pods_of(api, job, 1)
    [main] = pod["spec"]["containers"]
    assert (job.name, job.user, job.queue, job.state) == ("only-in-the-image", "user1", "root.team", "waiting")
    assert (main["image"], main["resources"]["limits"]) == (
        "default",
        {"cpu": "1", "memory": str(2**30), "amd.com/gpu": "2"},
    )
    assert (pod["spec"]["activeDeadlineSeconds"], pod["spec"]["volumes"][0]["name"]) == (3600, "home")
    assert {"name": "A", "value": "b"} in main["env"]
    assert "SECRET" not in str(api.get("jobs", "moorage-1"))
    assert client.job(job.id).command.folder == bytes(tmp_path)

    monkeypatch.chdir("/")
    other = client.submit(["true"], image="other")
    assert pods_of(api, other, 1)[0]["spec"]["containers"][0]["image"] == "other"
    assert client.job(other.id).command.folder == b""


def test_an_array_goes_on_after_a_failure_and_ends_with_its_status(api, client):
    job = client.submit(["true"], image="image", indices=[10, 20, 30], max_running=2)
    end(api, pods_of(api, job, 2)[1], 137, "OOMKilled")
    assert client.wait(job.id, task=20).ended is None
    for pod in pods_of(api, job, 2):
        end(api, pod, 0, "Completed")
    ended = client.wait(job.id)
    assert (ended.state, ended.exit_status, ended.completed, ended.out_of_memory) == ("failed", 137, 2, True)
    assert ended.reason == "task 20: it used more than its memory"
    tasks = [(task.index, task.state) for task in client.job(job.id).tasks]
    assert tasks == [(10, "completed"), (20, "failed"), (30, "completed")]


def test_a_preempted_job_waits_again_unless_it_may_not(api, client):
    again, once = (client.submit(["true"], image="image", requeue=requeue) for requeue in (True, False))
    for job in again, once:
        disruption = {"type": "DisruptionTarget", "status": "True", "message": "for root.owner"}
        end(api, *pods_of(api, job, 1), 143, conditions=[disruption])
    assert client.wait(once.id).state == "preempted"
    assert (client.job(again.id).job.state, api.get("jobs", "moorage-1")["status"].get("failed")) == ("waiting", None)


def test_a_gang_waits_whole_and_says_why_and_its_cancellation_stays_on_record(lab, api, environment):
    def command(*words):
        finished = moorage(words[0], "--context=lab", *words[1:], env=environment)
        return finished.stdout + finished.stderr, finished.returncode

    api.create("nodes", node("n1", resources={GPU: "3"}))
    lab.start_scheduler()
    assert command("submit", "--image=image", "--gang", "--count=2", "--gpus=2", "--name=pair", "true") == ("1\n", 0)
    eventually(lambda: any(pod["status"].get("conditions") for pod in api.list("pods")))
    assert "GPU" in command("why", "1")[0]
    assert not api.placements()
    assert command("cancel", "1") == ("", 0)
    assert command("wait", "1") == ("moorage: job 1 cancelled: cancelled by user1\n", 143)
    assert command("jobs")[0].splitlines()[1].split()[:3] == ["1", "pair", "user1"]
    eventually(
        lambda: not any(api.list(kind, labelSelector="moorage.io/job-id") for kind in ("jobs", "pods", "services"))
    )


def test_ids_are_unique_among_many_submitters_and_after_the_ledger_is_lost(api, client):
    def submit(_):
        return client.submit(["true"], image="image", hold=True).id

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(submit, range(6))) == [1, 2, 3, 4, 5, 6]
    client.cancel(6)
    assert submit(None) == 7
    assert [job.id for job in client.jobs(unfinished=True, limit=2).jobs] == [1, 2]
    eventually(lambda: not api.get("jobs", "moorage-6"))
    api.delete("configmaps", "moorage-jobs")
    assert submit(None) == 6
    assert (client.job(1).job.held_by, client.release(1).held_by) == ("user1", None)
    assert client.cancel_all() == [1, 2, 3, 4, 5, 6, 7]


def test_what_a_job_cannot_express_is_refused_by_name_and_nothing_is_made(api, client):
    for saying, options in REFUSED.items():
        with pytest.raises(MoorageError, match=saying):
            client.submit(["true"], **{"image": "image"} | options)
    with pytest.raises(MoorageError, match="kubectl exec"):
        client.signal(1, "USR1")
    with pytest.raises(MoorageError, match="there is no job 1 in namespace default"):
        client.wait(1)
    assert not api.list("jobs")


def test_a_kubeconfig_alone_chooses_no_cluster(environment, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", environment["KUBECONFIG"])
    monkeypatch.setenv("MOORAGE_STATE_DIR", str(tmp_path))
    monkeypatch.delenv("MOORAGE_CONTEXT", raising=False)
    assert Client().is_local
    with pytest.raises(MoorageError, match="--image"):
        Client(start_server=False).submit(["true"], image="image")
    monkeypatch.setenv("MOORAGE_CONTEXT", "lab")
    assert (Client().is_local, Client(tmp_path).is_local) == (False, True)
    with pytest.raises(MoorageError, match="there is no context named other"):
        Client(context="other")

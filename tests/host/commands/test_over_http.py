import json
from urllib.request import urlopen

from tests.support import eventually

# The engine retires a job, and so counts it, only after it has been idle for a while.
SHORT_LINGER = "from moorage.engine.partition import transitions; transitions.COMPLETING_SECONDS = 0.1"


def get(server, path):
    with urlopen(server.url + path) as reply:
        return reply.read().decode()


def end_in_every_way(server):
    jobs = {
        "completed": server.submit("true"),
        "failed": server.submit("exit 3"),
        "timed-out": server.submit("sleep 600", time=0.1),
        "cancelled": server.submit("sleep 600"),
        "lost": server.submit("kill -KILL $PPID; sleep 600"),
    }
    server.client.cancel(jobs["cancelled"])
    assert [server.client.wait(job).state for job in jobs.values()] == list(jobs)
    return jobs


def test_every_interface_shows_how_a_job_ended(server):
    jobs = end_in_every_way(server.start(cpus=8))
    for outcome, job in jobs.items():
        shown = json.loads(get(server, f"/api/v1/jobs/{job}"))
        assert (shown["outcome"], shown["exit_status"]) == (outcome, server.job(job).exit_status)
        assert (shown["state"] == "failed") == (outcome != "completed")
        assert [each["id"] for each in json.loads(get(server, f"/api/v1/jobs?outcome={outcome}"))["items"]] == [
            str(job)
        ]
        for page in "/jobs", f"/jobs/{job}":
            assert f'<span class="pill {outcome}">' in get(server, page)
    assert json.loads(get(server, "/api/v1/jobs?state=failed"))["total"] == 4
    assert "It ended as failed with status 3." in get(server, f"/jobs/{jobs['failed']}")
    assert "timed-out with status 124" in server.cli("why", "--server", server.url, jobs["timed-out"]).stdout
    _, row = server.cli("jobs", "--server", server.url, "--state", "cancelled").stdout.splitlines()
    assert (row.split()[0], row.split()[3]) == (str(jobs["cancelled"]), "cancelled")


def test_the_pages_and_the_api_know_why_a_gated_job_waits(box):
    held = box.submit("true", hold=True)
    follower = box.submit("true", after=[held])
    assert "on hold" in get(box, f"/jobs/{held}")
    assert "time limits of what runs" not in get(box, f"/jobs/{held}")
    assert box.cli("jobs", "--server", box.url, "--limit", 1).stdout.splitlines()[1].split()[3] == "waiting"
    [wait] = json.loads(get(box, f"/api/v1/jobs/{follower}/explanation"))["waits"]
    assert wait["cause"] == {"type": "dependency", "dependencies": [{"job": str(held)}]}


def test_yunikorns_routes_and_the_metrics_count_failures(server):
    (server.folder / "sitecustomize.py").write_text(SHORT_LINGER)
    server.env["PYTHONPATH"] = str(server.folder)
    end_in_every_way(server.start(cpus=8))
    for count in 'total{state="failed"} 4', 'total{state="completed"} 1':
        eventually(lambda count=count: f"yunikorn_scheduler_application_{count}" in get(server, "/metrics"))
    past = json.loads(get(server, "/ws/v1/partition/default/applications/completed"))
    assert sorted(job["applicationState"] for job in past) == ["Completed", *["Failed"] * 4]
    assert all(job["stateLog"][-1]["applicationState"] == job["applicationState"] for job in past)

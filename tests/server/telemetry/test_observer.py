"""What the server remembers stays bounded, and agrees with the engine."""

import json
import random
import re
import subprocess
from collections import Counter

from moorage.engine.engine import Engine
from moorage.server.api.client import Remote
from tests.server.support.harness import GPU, TWO_TEAMS, config, gpu_node, job
from tests.support import MOORAGE


def test_under_random_events_every_route_answers_and_leaves_no_trace(empty):
    rng, applied = random.Random(8), []
    empty.runtime.listeners.append(lambda event, decisions: applied.append((event, decisions)))
    names = [f"job{n}" for n in range(6)]

    def submission():
        line = job(rng.choice(names), rng.choice(["team-a", "team-b", "none"]), rng.choice([0.5, 1, 2, 9]))
        line["tasks"][0] |= {"count": rng.randrange(4), "time_limit": rng.choice([None, 100])}
        line["tasks"][0] |= rng.choice([{}, {}, {"node": "node1"}, {"hold": True, "role": "a"}, {"role": "a"}])
        gang = rng.choice([False, True, {"timeout": 40, "style": "hard"}])
        return line | {"gang": gang, "patience": rng.choice([None, 0, 50]), "tags": {"namespace": line["id"]}}

    makers = [
        *[submission] * 4,
        lambda: gpu_node(f"node{rng.randrange(3)}"),
        lambda: {"type": "remove-node", "id": f"node{rng.randrange(6)}"},
        lambda: {"type": "finish", "job": rng.choice(names), "count": 1},
        lambda: {"type": "cancel", "job": rng.choice(names)},
        lambda: config(rng.choice([TWO_TEAMS, TWO_TEAMS, ""])),
    ]
    for step in range(300):
        empty.apply(rng.choice(makers)(), at=empty.now + rng.choice([0, 1, 20]))
        if step % 10 == 0:
            listed = [f"/jobs/{each['id']}" for each in empty.get("/api/v1/jobs")["items"]]
            for path in (
                "/",
                "/jobs",
                "/nodes",
                "/evictions",
                "/usage?by=job",
                "/metrics",
                "/debug/fullstatedump",
                *listed,
            ):
                assert empty.request(path).status == 200, (step, path)
    empty.apply(*({"type": "cancel", "job": name} for name in names))
    empty.apply(at=empty.now + 60)

    unwatched = Engine()
    assert [(event, unwatched.apply(event)) for event, _ in applied] == applied
    logged = Counter(entry.kind for entry in empty.observer.event_log.read(0, 10**6))
    assert logged["job-added"] == logged["job-removed"] > 10
    assert logged["task-started"] == logged["task-ended"] + logged["task-evicted"] + logged["task-lost"] > 10
    assert (
        logged["dynamic-queue-added"]
        + logged["queue-added"]
        - logged["dynamic-queue-removed"]
        - logged["queue-removed"]
        == (empty.get("/api/v1/queues")["total"])
    )


def test_idle_jobs_are_forgotten_with_their_partition(empty):
    empty.apply(config(TWO_TEAMS.replace("default", "other")), job("brief"), {"type": "cancel", "job": "brief"})
    empty.apply(config(TWO_TEAMS), job("next"), {"type": "cancel", "job": "next"})
    empty.apply(at=60)
    removed = [entry.subject for entry in empty.observer.event_log.read(0, 1000) if entry.kind == "job-removed"]
    assert removed == ["brief", "next"]


def test_a_simulation_is_served_as_it_stood(tmp_path):
    lines = [config(TWO_TEAMS), gpu_node("node1"), job("sweep", count=5, duration=100, time_limit=120)]
    (path := tmp_path / "workload.jsonl").write_text("\n".join(json.dumps(line | {"at": 0}) for line in lines))
    words = [*MOORAGE, "simulate", path, "--until", "66", "--serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            url = next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
            explanation = Remote(url).explanation("sweep")
            assert (explanation.at, explanation.running, explanation.waits[0].expected_start) == (66, 4, 120)
        finally:
            process.terminate()
    assert process.returncode == 0


def test_a_victim_holds_its_gpus_through_its_grace_period_and_no_more_than_all_are_in_use(empty):
    def released():
        return [(entry.at, entry.subject) for entry in empty.observer.event_log.read(0, 999) if "evicted" in entry.kind]

    empty.victims_leave = False
    empty.apply(config(TWO_TEAMS), gpu_node("node1"), *(job(f"job{n}") for n in range(4)))
    empty.apply(job("train", "root.team-b", gpus=2), at=10)
    empty.apply(at=100)
    assert released() == []
    assert empty.get("/api/v1/usage")[-1]["used"]["root"][GPU] == "4"
    assert empty.get("/api/v1/nodes/node1")["used"][GPU] == "4"
    assert [len(device["holders"]) for device in empty.get("/api/v1/nodes/node1")["devices"]] == [1] * 4
    queues = empty.get("/api/v1/queues")["items"]
    assert [(queue["used"].get(GPU), queue["running_jobs"], queue["waiting_tasks"]) for queue in queues] == [
        ("4", 4, 1),
        ("4", 4, 0),
        (None, 0, 1),
    ]

    empty.apply(*({"type": "requeue", "job": name, "task": f"{name}-0"} for name in ("job2", "job3")), at=130)
    assert released() == [(130, "job2"), (130, "job3")]
    assert [queue["running_jobs"] for queue in empty.get("/api/v1/queues")["items"]] == [3, 2, 1]

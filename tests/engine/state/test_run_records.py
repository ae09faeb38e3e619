"""The stream of run records, beside the decisions."""

from moorage.engine.engine import Engine
from moorage.engine.views.runs import counted_open_runs, open_runs
from moorage.model.codec import event_from

GPU = "nvidia.com/gpu"
TEAMS = """
partitions:
  - queues:
      - name: root
        submitacl: '*'
        queues:
          - name: spot
          - {name: owner, resources: {guaranteed: {nvidia.com/gpu: 2}}, properties: {preemption.delay: 1s}}
"""


class Cluster:
    def __init__(self):
        self.engine, self.runs = Engine(), []
        self.apply(0, type="config", yaml=TEAMS)
        self.apply(0, type="node", id="n", capacity={"vcore": 8}, devices=[{"id": g, "resource": GPU} for g in "ab"])

    def apply(self, at, **fields):
        for event in {"at": at, **fields}, {"at": at, "type": "slice"}:
            self.engine.apply(event_from(event))
            self.runs += self.engine.runs

    def submit(self, at, job, queue="spot", gpus=2, **group):
        self.apply(at, type="job", id=job, queue=queue, user="ann", tasks=[{"resources": {GPU: gpus}, **group}])

    def ended(self):
        return [(run.task, run.attempt, run.wait, run.start, run.end, run.cause) for run in self.runs if run.end]


def test_a_victims_run_lasts_until_it_is_gone_and_its_next_attempt_waits_from_then():
    cluster = Cluster()
    cluster.submit(1, "victim")
    cluster.submit(10, "owner", "owner")
    cluster.apply(20, type="slice")
    assert cluster.ended() == []
    assert [run.task for run in open_runs(cluster.engine)] == ["victim-0"]

    cluster.apply(50, type="requeue", job="victim", task="victim-0")
    cluster.apply(60, type="end", job="owner", task="owner-0", outcome="failed", exit_status=3)
    cluster.apply(70, type="cancel", job="victim")
    assert cluster.ended() == [
        ("victim-0", 1, 0, 1, 50, "preempted"),
        ("owner-0", 1, 40, 50, 60, "failed"),
        ("victim-0", 2, 10, 60, 70, "cancelled"),
    ]
    victim, owner, _ = (run for run in cluster.runs if run.end)
    assert (victim.queue, victim.user, victim.node, victim.devices) == ("root.spot", "ann", "n", ("a", "b"))
    assert (victim.eviction.for_job, victim.resources[GPU], owner.exit_status) == ("owner", 2000, 3)


def test_a_victim_that_completes_in_its_grace_period_has_lost_nothing():
    cluster = Cluster()
    cluster.submit(1, "victim")
    cluster.submit(10, "owner", "owner")
    cluster.apply(20, type="slice")
    cluster.apply(25, type="end", job="victim", task="victim-0", outcome="completed", exit_status=0)
    assert cluster.ended() == [("victim-0", 1, 0, 1, 25, "completed")]


def test_a_resize_splits_an_attempt_and_another_update_does_not():
    cluster = Cluster()
    cluster.submit(1, "job", gpus=1, count=2)
    for at, vcore in (5, 0), (10, 3):
        cluster.apply(at, type="update", job="job", task={"name": "job-0", "resources": {GPU: 1, "vcore": vcore}})
    assert [(run.start, count) for run, count in counted_open_runs(cluster.engine)] == [(10, 1), (1, 1)]
    cluster.apply(20, type="remove-node", id="n")
    assert sorted(cluster.ended()) == [
        ("job-0", 1, 0, 1, 10, "resized"),
        ("job-0", 1, 0, 10, 20, "lost"),
        ("job-1", 1, 0, 1, 20, "lost"),
    ]
    assert [run.resources.get("vcore") for run in cluster.runs if run.continued] == [3000, 3000]


def test_a_task_reported_after_a_restart_keeps_its_true_start_and_end():
    cluster = Cluster()
    cluster.submit(100, "job", node="n", since=40)
    cluster.apply(100, type="end", job="job", task="job-0", stopped_at=70)
    assert cluster.ended() == [("job-0", 1, 0, 40, 70, "ended")]

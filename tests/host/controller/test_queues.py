import json
import sys

import pytest

from moorage.model.errors import MoorageError
from tests.host.support.server import can_unshare, gpu_uuid
from tests.support import eventually, moorage, require

TEAMS = """
partitions:
  - name: default
    preemption: {{quotapreemptionenabled: true}}
    queues:
      - name: root
        submitacl: "*"
        queues:
          - name: a
            properties: {{quota.preemption.delay: {delay}}}
            resources: {{max: {{vcore: {most}}}}}
          - name: b
            properties: {{preemption.delay: 100ms}}
            resources: {{guaranteed: {{vcore: 2}}}}
"""


def maximum_of_a(server):
    return next(queue.max["vcore"] for queue in server.client.queues() if queue.path == "root.a")


def test_an_edit_is_loaded_and_a_bad_one_is_reported_and_ignored(server):
    server.start(cpus=4, config=TEAMS.format(most=1, delay="1h"))
    server.hold("gate", queue="a")
    waiting = server.submit("true", queue="a")
    assert "root.a" in server.cli("why", waiting).stdout
    with pytest.raises(MoorageError, match="can never start"):
        server.submit("true", queue="a", cpus=2)

    config = server.folder / "queues.yaml"
    for bad, error_text in ((TEAMS.format(most="lots", delay="1h"), "line 11"), ("", "has no `partitions`")):
        config.write_text(bad)
        eventually(lambda error_text=error_text: error_text in server.errors())
        assert error_text in server.cli("queues").stderr
        assert maximum_of_a(server) == 1000

    better = TEAMS.format(most=2, delay="1h")
    assert [start.job for start in server.client.preview(better, 60).starts] == [str(waiting)]
    config.write_text(better)
    assert server.client.wait(waiting).state == "completed"
    assert server.client.server_info().remarks == []


def test_a_setting_that_has_no_effect_is_logged(server):
    server.start(cpus=2, config=TEAMS.format(most=1, delay="soon"))
    assert "queues.yaml, line 10: queue root.a: " in server.errors()


def test_a_preempted_job_is_warned_waits_again_and_keeps_its_log_and_the_recording_replays(server):
    recording = server.folder / "recording.jsonl"
    server.start("--record", recording, cpus=2, config=TEAMS.format(most=2, delay="1h"))
    line = "trap 'echo saved; exit 0' TERM; echo start $MOORAGE_RESTARTS; [ $MOORAGE_RESTARTS = 1 ] || sleep 600 & wait"
    victim = server.submit(line, queue="a", cpus=2, env={"SECRET": "swordfish"})
    eventually(lambda: server.log(victim))
    claimant = server.hold("gate", queue="b")
    server.until(claimant, "running")
    assert (server.job(victim).state, str(claimant) in server.job(victim).reason) == ("waiting", True)
    server.open("gate")
    assert server.output(victim) == "start 0\nsaved\nstart 1\n"

    server.stop()
    assert not any(secret in recording.read_text() for secret in ("swordfish", "MOORAGE_RESTARTS"))
    assert moorage("simulate", recording, "--decisions", server.folder / "replayed").returncode == 0
    assert (server.folder / "replayed").read_text() == (server.folder / "recording.jsonl.decisions").read_text()


def test_the_deadline_after_a_quota_cut_survives_a_restart(server):
    server.start(cpus=2, config=TEAMS.format(most=2, delay="1h"))
    job = server.submit("sleep 600", queue="a", count=2)
    eventually(lambda: server.job(job).running == 2)
    (server.folder / "queues.yaml").write_text(TEAMS.format(most=1, delay="1h"))
    cut = eventually(lambda: stored_memory(server).get("over_quota_since"))
    server.restart()
    assert server.job(job).running == 2
    server.kill()

    assert stored_memory(server)["over_quota_since"] == cut
    an_hour_passes = stored_memory(server) | {"over_quota_since": {queue: at - 3600 for queue, at in cut.items()}}
    server.in_database("UPDATE facts SET value = ? WHERE name = 'memory'", json.dumps(an_hour_passes).encode())
    server.start()
    eventually(lambda: server.job(job).running == 1)


def stored_memory(server):
    return json.loads(server.in_database("SELECT value FROM facts WHERE name = 'memory'")[0][0])


def test_declared_gpu_memory_is_what_counts_and_a_foreign_process_keeps_its_gpu(server):
    """Eight 80 GB GPUs, an outside process on one, and forty jobs that declare 20 GB and have allocated nothing yet."""
    server.report_gpus(users=[(1, 4)])
    server.start(cpus=48, gpus=8)
    jobs = [server.submit("echo $$; exec sleep 600", gpu_memory="20G") for _ in range(40)]

    def gpus_in_use():
        return sorted(gpu for job in jobs for task in server.client.job(job).tasks for gpu in task.devices)

    assert eventually(lambda: len(gpus_in_use()) >= 28)
    assert gpus_in_use() == sorted([gpu_uuid(gpu) for gpu in range(8) if gpu != 4] * 4)
    assert f"{gpu_uuid(4)} is used outside the queue, by process 1" in server.cli("queues").stderr

    ours = int(eventually(lambda: server.log(jobs[0])))
    server.report_gpus(users=[(ours, 0)], broken=[7])
    eventually(lambda: gpus_in_use().count(gpu_uuid(4)) == 4)
    assert server.client.server_info().remarks == [f"{gpu_uuid(7)} is unhealthy"]


def test_in_a_container_the_hosts_process_ids_of_our_jobs_are_not_taken_for_foreign(server):
    require(can_unshare("--pid", "--fork", "--mount-proc"), "root with PID namespaces")
    (server.folder / "libcuda.so.1").write_text("a fake")
    server.prefix = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    server.report_gpus()
    server.start(cpus=8, gpus=2)
    computes = (
        "import mmap, time; f = open('libcuda.so.1', 'r+'); m = mmap.mmap(f.fileno(), 0); print(); time.sleep(600)"
    )
    ours = server.submit(f'{sys.executable} -uc "{computes}"; true', gpus=0.5)
    eventually(lambda: server.log(ours))
    (gpu,) = server.client.job(ours).tasks[0].devices
    used, other = (0, 1) if gpu == gpu_uuid(0) else (1, 0)

    def until_foreign(**by_gpu):
        expected = [f"{name} is used outside the queue, by {who}" for name, who in by_gpu.items()]
        eventually(lambda: server.client.server_info().remarks == expected)

    server.report_gpus(users=[(90_001, used), (90_002, other)])
    until_foreign(**{gpu_uuid(other): "process 90002"})
    assert server.output(server.submit("echo $CUDA_VISIBLE_DEVICES", gpus=0.5)) == f"{used}\n"
    server.report_gpus(users=[(90_001, used), (90_003, used)])
    until_foreign(**{gpu: "processes 90001, 90003"})
    server.report_gpus(users=[(90_001, used)])
    until_foreign()
    server.hold("gate")  # An idle server looks only now and then.
    server.client.cancel(ours)
    until_foreign(**{gpu: "process 90001"})

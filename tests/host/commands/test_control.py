"""Dependencies, updates, signals, drains, and what a job got and used."""

import json
import sys
import time

import pytest

from moorage.model.errors import MoorageError
from tests.host.support.queues import LIMITED
from tests.support import eventually, moorage


def test_each_kind_of_dependency_knows_of_a_failure_from_before_a_crash_and_the_recording_replays(server):
    recording = server.folder / "recording.jsonl"
    server.start("--record", recording, cpus=4)
    first = server.submit("[ $MOORAGE_TASK_INDEX = 1 ] && until [ -e go ]; do sleep 0.02; done", count=2)
    followers = [server.submit("true", **{kind: [first]}) for kind in ("after", "after_any", "after_failure")]
    server.client.wait(first, 0)
    server.restart()
    assert f"It follows job {first}, which must fail first" in server.cli("why", followers[2]).stdout
    server.client.drain([], start=time.time() + 3600)
    server.client.update(followers[1], priority=1, time="1m")
    (server.folder / "go").touch()
    assert [server.client.wait(job).state for job in followers] == ["cancelled", "completed", "completed"]
    late = server.job(server.submit("true", after_failure=[followers[1]]))
    assert late.reason == f"it was to follow a failure of job {followers[1]}, which ended as completed"
    assert "would be cancelled at once" in server.cli("submit", "--dry-run", "--after", first, "true").stderr
    server.stop()
    assert moorage("simulate", recording, "--decisions", server.folder / "replayed").returncode == 0
    assert (server.folder / "replayed").read_text() == (server.folder / "recording.jsonl.decisions").read_text()


def test_cancel_and_wait_take_all_of_my_jobs(box):
    jobs = [box.submit("sleep 600", cpus=8) for _ in range(3)]
    assert box.cli("cancel", "--all").returncode == 0
    assert box.cli("wait", "--all").returncode in (0, 143)
    assert [(box.job(job).state, bool(box.job(job).started)) for job in jobs[1:]] == [("cancelled", False)] * 2
    failing = box.submit("sleep 0.2; exit 4")
    follower = box.submit("true", after_any=[failing])
    assert [(job.id, job.exit_status) for job in box.client.wait_all()] == [(failing, 4), (follower, 0)]


def test_a_time_limit_changes_while_the_job_runs_and_needs_no_server(server):
    server.start(cpus=2)
    longer, shorter = server.submit("sleep 600", time=3), server.submit("sleep 600")
    server.client.update(longer, time="1h")
    assert server.cli("update", shorter, "--time", 3.2).returncode == 0
    server.restart()
    assert server.client.wait(shorter).reason == "it reached its time limit of 3.2 s"
    assert server.job(longer).state == "running"
    assert "Time limit: 1 h, of which 59 min" in server.cli("why", longer).stdout


def test_a_queue_gives_defaults_and_a_waiting_job_can_move_to_another(server):
    client = server.start(cpus=8, gpus=2, config=LIMITED).client
    request = server.job(server.submit("sleep 600", gpus=2)).request
    assert (request.cpus, request.memory, request.time) == (6, 2**31, 3600)
    with pytest.raises(MoorageError, match=r"root\.default allows at most 2 h"):
        server.submit("true", time="3h")
    running, moved = server.submit("sleep 600", queue="short"), server.submit("echo $MOORAGE_QUEUE", queue="short")
    assert server.job(moved).request.time == 600
    for job, queue, refusal in (running, "default", "has running tasks"), (moved, "tpyo", "not in tpyo"):
        with pytest.raises(MoorageError, match=refusal):
            client.update(job, queue=queue)
    client.update(moved, queue="default")
    assert server.output(moved) == "root.default\n"


def test_a_signal_spares_the_shell_around_the_program_that_handles_it(box):
    handler = "import signal, sys, time; signal.signal(10, lambda *_: sys.exit('got it')); print('up'); time.sleep(600)"
    job, plain = (
        box.submit(f'{sys.executable} -Sc "{handler}"; echo shell lives'),
        box.submit("echo up; exec sleep 600"),
    )
    eventually(lambda: box.log(job) and box.log(plain))
    assert box.cli("signal", "usr1", job, plain).returncode == 0
    assert (box.output(job), box.client.wait(plain).exit_status) == ("up\ngot it\nshell lives\n", 128 + 10)
    assert "already ended" in box.cli("signal", "INT", job).stderr


def test_a_drained_machine_queues_jobs_and_says_why_even_after_a_crash(server):
    running = server.start(cpus=4, gpus=2).hold("gate")
    assert server.cli("drain", "--reason", "new driver").stdout == "the machine is drained: new driver\n"
    job = server.submit("true")
    server.restart()
    assert "(new driver), which is drained" in server.cli("why", job).stdout
    assert (server.job(running).state, server.job(job).state) == ("running", "waiting")
    assert (server.client.dry_run().start, server.client.queues()[0].waiting_tasks) == (None, 1)
    assert server.cli("resume").returncode == 0
    assert server.client.wait(job).state == "completed"


def test_a_drained_gpu_is_passed_over_and_a_coming_drain_holds_only_long_jobs(box):
    try:
        box.client.drain([0, 1, 3])
        assert set(box.output(box.submit("echo $CUDA_VISIBLE_DEVICES", gpus=1, count=3)).split()) == {"2"}
        assert "there is no GPU 4" in box.cli("drain", "--gpu", 4).stderr
        assert "drained from 2999-01-31 09:00:00" in box.cli("drain", "--at", "2999-01-31 09:00").stdout
        assert "the machine is drained from " in box.cli("drain", "--at", "+1h").stdout
        long, short = box.submit("true", time="2h"), box.submit("true", time="30m")
        assert box.client.wait(short).state == "completed"
        assert "would still be running when the drain" in box.cli("why", long).stdout
    finally:
        box.client.resume()
    assert box.client.wait(long).state == "completed"


def test_jobs_and_why_show_what_a_job_got_and_used(box):
    work = "import time; held = b'x' * (80 << 20)\nwhile time.process_time() < 0.3: pass\ntime.sleep(600)"
    job = box.client.submit([sys.executable, "-Sc", work], gpus=4, time="1h").id
    eventually(lambda: box.job(job).peak_memory > 80 << 20 and box.job(job).cpu_seconds >= 0.25)
    eventually(lambda: " 0:59:" in box.cli("jobs").stdout)  # In its first moment a job has its whole hour left.
    [row] = [line.split() for line in box.cli("jobs", "--state", "running").stdout.splitlines()[1:]]
    assert (row[6], row[7][:4], row[8], row[9][-2:], row[11]) == ("1:00:00", "0:59", "0,1,2,3", "Mi", "s")
    box.client.cancel(job)
    assert 80 << 20 < box.client.wait(job).peak_memory < 120 << 20
    assert all(words in box.cli("why", job).stdout for words in ("On GPUs: 0,1,2,3.", "Peak memory: ", "CPU time: 0."))
    shown = json.loads(box.cli("jobs", job, "--json").stdout)
    assert (shown["failed"], shown["request"]["gang"], shown["tasks"][0]["gpus"]) == (0, False, [0, 1, 2, 3])


@pytest.mark.parametrize("command", ["submit", "run"])
def test_no_job_runs_here_while_another_server_is_named(box, command):
    refused = box.cli(command, "true", env=box.env | {"MOORAGE_SERVER": box.url})
    assert (refused.returncode, "unset it" in refused.stderr) == (1, True)

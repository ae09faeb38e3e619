"""Early signals, graces, and what preemption does to jobs that must not start twice."""

import subprocess
import sys

import pytest

from moorage.model.errors import MoorageError
from tests.host.support.queues import PREEMPTING
from tests.host.support.server import shell
from tests.support import eventually

SAVES = "trap 'echo warned' USR1; trap 'echo term; exit' TERM; echo up; while :; do sleep 0.02; done 2> /dev/null"


def test_the_early_signal_comes_before_the_time_limit_with_no_server(server):
    job = server.start().submit(SAVES, time=2, signal="USR1@0.7")
    eventually(lambda: server.log(job))
    server.kill()
    eventually(lambda: "term" in (server.state / f"logs/{job}-0.log").read_text())
    assert (server.start().output(job), server.job(job).state) == ("up\nwarned\nterm\n", "timed-out")


def test_a_job_that_requeues_itself_when_warned_comes_back_whatever_its_status(box):
    requeue = f"{sys.executable} -m moorage requeue $MOORAGE_JOB_ID; exit 255"
    line = f"[ $MOORAGE_RESTARTS = 1 ] && exit; trap '' TERM; trap '{requeue}' USR2; while :; do sleep 0.02; done"
    job = box.submit(line, time=60, signal="B:USR2@59", grace=60, env=box.env)
    assert (box.client.wait(job).state, box.client.job(job).tasks[0].starts) == ("completed", 2)


def test_a_victim_is_warned_within_the_cap_and_without_requeue_it_ends(server):
    server.start("--max-grace", 2, cpus=2, config=PREEMPTING)
    with pytest.raises(MoorageError, match="--grace may be at most 2 s"):
        server.submit("true", grace="3s")
    victim = server.submit(SAVES, cpus=2, signal="USR1@1h", requeue=False)
    eventually(lambda: server.log(victim))
    claimant = server.submit("true", queue="b")
    eventually(lambda: "warned" in server.log(victim))
    server.restart()
    assert server.output(victim) == "up\nwarned\nterm\n"
    ended = server.job(victim)
    assert (ended.state, ended.exit_status, f"for job {claimant}" in ended.reason) == ("preempted", 143, True)
    assert server.client.wait(claimant).state == "completed"


def test_a_job_has_its_own_grace(host):
    job = host.submit("trap 'sleep 1.5; echo saved; exit' TERM; echo up; while :; do sleep 0.02; done 2>&-", grace=60)
    eventually(lambda: host.log(job))
    host.client.cancel(job)
    assert host.output(job) == "up\nsaved\n"


def test_an_attached_job_is_the_last_victim_and_does_not_start_again(server):
    batch = server.start(cpus=2, config=PREEMPTING).submit("sleep 600")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with server.spawn("run", *shell("echo up; exec cat"), **pipes) as run:
        assert run.stdout.readline() == "up\n"
        server.until(server.hold("first", queue="b"), "running")
        assert (server.job(batch).state, run.poll()) == ("waiting", None)
        server.hold("second", queue="b")
        assert (run.wait(), run.stdout.read(), "preempted" in run.stderr.read()) == (143, "", True)


def test_what_python_has_printed_survives_a_time_limit(host):
    program = "import time; print('epoch 1'); open('printed', 'w'); time.sleep(600)"
    job = host.client.submit([sys.executable, "-Sc", program], env={}, folder=host.folder).id
    eventually((host.folder / "printed").exists)
    host.client.update(job, time=0.1)
    assert (host.output(job), host.job(job).state) == ("epoch 1\n", "timed-out")

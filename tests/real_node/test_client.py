"""The commands with `--context`, as an ordinary user, on real containers."""

import signal
import subprocess

import pytest

from tests.kubernetes.support.cluster_user import user_environment
from tests.real_node.pods import eventually, pod_names
from tests.real_node.root import BUSYBOX_IMAGE
from tests.slurm.support import Commands
from tests.support import MOORAGE

MAIN = {"name": "main", "image": BUSYBOX_IMAGE, "volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}
TEMPLATE = {"spec": {"containers": [MAIN], "volumes": [{"name": "shared", "hostPath": {"path": "/srv/shared"}}]}}
SMALL = "--cpus=0.1"


@pytest.fixture(scope="module")
def environment(cluster):
    cluster.api.create("podtemplates", {"metadata": {"name": "moorage"}, "template": TEMPLATE})
    cluster.guest.run("mkdir -p /srv/shared")
    cluster.start_dns()
    yield user_environment(cluster) | {"MOORAGE_CONTEXT": "lab"}
    cluster.guest.stop("coredns")


@pytest.fixture
def start(environment, scheduler):
    started = []

    def start(*words):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([*MOORAGE, *map(str, words)], env=environment, text=True, **streams))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process, status=0):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == status, errors
    return output


def left_behind(api):
    kinds = "jobs", "pods", "services", "configmaps"
    return [each["metadata"]["name"] for kind in kinds for each in api.list(kind, labelSelector="moorage.io/job-id")]


def test_run_streams_the_output_and_returns_the_exit_status(lab, start):
    script = 'echo "$1" $MOORAGE_CPUS; until [ -e /shared/go ]; do sleep 1; done; printf last >&2; exit 3'
    process = start("run", "--gpus=1", "sh", "-c", script, "sh", "$(HOME) $$ 'it is' é")
    assert process.stdout.readline() == "$(HOME) $$ 'it is' é 1\n"
    lab.guest.run("touch /srv/shared/go")
    assert finish(process, 3) == "last"


def test_the_members_of_a_gang_find_each_other(start):
    first = """nc -l -p $MASTER_PORT -e sh -c 'read line; echo "$line meets rank $RANK of $WORLD_SIZE"'"""
    second = "until echo rank $RANK | nc $MASTER_ADDR $MASTER_PORT 2>/dev/null; do sleep 1; done"
    script = f"if [ $RANK = 0 ]; then {first}; else {second}; fi"
    output = finish(start("run", "--gang", "--count=2", "--gpus=2", SMALL, "sh", "-c", script))
    assert output == "rank 1 meets rank 0 of 2\n"


def test_an_array_is_throttled_and_retried_and_keeps_its_logs(start, tmp_path):
    (tmp_path / "items").write_text("steady one\nflaky\n")
    (tmp_path / "job.sh").write_text('#!/bin/sh\necho "$1" $MOORAGE_RESTARTS\n[ "$1$MOORAGE_RESTARTS" != flaky0 ]\n')
    files = f"--each={tmp_path / 'items'}", f"--script={tmp_path / 'job.sh'}"
    job = finish(start("submit", *files, "--max-running=1", "--retries=1", SMALL, "{}")).strip()
    assert finish(start("logs", "--follow", job)) == "steady one 0\nflaky 0\nflaky 1\n"
    finish(start("wait", job))
    assert finish(start("logs", "--task=1", job)) == "flaky 0\nflaky 1\n"


def test_a_time_limit_ends_a_job(start):
    finish(start("run", "--time=3s", SMALL, "sleep", "9999"), 124)


def test_slurms_commands_start_their_tasks_in_containers(lab, environment, scheduler, tmp_path):
    slurm = Commands(tmp_path / "bin", environment, tmp_path)
    line = "srun sh -c 'echo $SLURM_ARRAY_TASK_ID $SLURM_PROCID of $SLURM_NTASKS'"
    job = slurm("sbatch", "--wait", "--parsable", "--array=7", "-n2", "--chdir=/shared", "--wrap", line).strip()
    assert lab.guest.run(f"sort /srv/shared/slurm-{job}_7.out").splitlines() == ["7 0 of 2", "7 1 of 2"]
    assert slurm("sacct", "-nPo", "JobID,State", "-j", job) == f"{job}_7|COMPLETED\n"
    ranks = slurm("srun", "--nodes=2", "sh", "-c", "echo $SLURM_PROCID of $SLURM_NTASKS on $SLURM_NODEID")
    assert sorted(ranks.splitlines()) == ["0 of 2 on 0", "1 of 2 on 1"]


def test_cancel_leaves_nothing_behind(lab, api, start, tmp_path):
    eventually(lambda: not left_behind(api))
    (tmp_path / "job.sh").write_text("echo started; exec sleep 7777")
    script = f"--script={tmp_path / 'job.sh'}"
    job = finish(start("submit", "--gang", "--count=1", "--gpus=2", "--grace=1h", SMALL, script)).strip()
    following = start("logs", "--follow", job)
    assert following.stdout.readline() == "started\n"
    waiting = start("run", "--cpus=3", "true")
    assert "waits" in waiting.stderr.readline()
    waiting.send_signal(signal.SIGINT)
    finish(waiting, 130)

    finish(start("cancel", job))
    finish(start("wait", job), 143)
    finish(following)
    eventually(lambda: not left_behind(api))
    assert not pod_names(api)
    assert "7777" not in lab.guest.run("ps")

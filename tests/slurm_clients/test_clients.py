"""Slurm's real clients, unchanged, run work through Moorage. scripts/test_slurm_clients.py installs them."""

import json
import os
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.host.support.queues import PREEMPTING
from tests.host.support.server import Server
from tests.slurm.support import Commands
from tests.support import eventually

PROGRAMS = Path(__file__).with_name("programs")
PATIENCE = 500


@pytest.fixture
def box(tmp_path):
    with closing(Server(tmp_path)) as server:
        yield server.start("--grace", 5, "--max-grace", 120, cpus=8, gpus=4, config=PREEMPTING)


@pytest.fixture
def started(box):
    """Starts a program of the clients' environment, and at the end of the block waits for its success."""
    env = Commands(box.folder / "bin", box.env, box.folder).env
    env |= {"PATH": f"{os.environ['MOORAGE_TEST_SLURM_CLIENTS']}:{env['PATH']}", "HOME": str(box.folder)}

    @contextmanager
    def start(*words):
        with (box.folder / "output").open("w") as output:
            process = psutil.Popen(words, env=env, cwd=box.folder, stdin=subprocess.DEVNULL, stdout=output)
        try:
            yield
            assert process.wait(PATIENCE) == 0
        finally:
            for left in [*process.children(recursive=True), process] if process.poll() is None else ():
                left.kill()

    return start


def results(box):
    return json.loads((box.folder / "output").read_text().splitlines()[-1])


def ended_jobs(box):
    return [box.client.wait(job.id) for job in box.client.jobs().jobs]


def test_snakemake(box, started):
    options = "--executor=slurm", "--jobs=2", "--cores=2", "--default-resources", "--scheduler=greedy"
    polling = "--slurm-init-seconds-before-status-checks=2", "--seconds-between-status-checks=1"
    with started("snakemake", f"--snakefile={PROGRAMS / 'Snakefile'}", *options, *polling):
        pass
    assert (box.folder / "total.txt").read_text() == "gpus 1 in step 0\ncpus 2 in root.b\n"
    asked = sorted((job.request.time, job.request.memory, job.request.gpus, job.state) for job in ended_jobs(box))
    assert asked == [(600, 2000 * 2**20, 1, "completed"), (1200, 2000 * 2**20, 0, "completed")]


def test_submitit_runs_an_array_and_a_job_of_two_tasks(box, started):
    with started("python", PROGRAMS / "with_submitit.py", "array"):
        pass
    squares = [[1, "1_0", 2], [4, "1_1", 2], [9, "1_2", 2]]
    assert results(box) == {"cluster": "slurm", "squares": squares, "ranks": [[0, 2], [1, 2]]}
    assert [(job.state, job.request.max_running) for job in ended_jobs(box)] == [("completed", 2), ("completed", None)]


def test_submitit_cancels_one_task(box, started):
    with started("python", PROGRAMS / "with_submitit.py", "cancellation"):
        pass
    assert results(box) == {"cluster": "slurm", "other": "done", "failed": True, "state": "CANCELLED"}


@pytest.mark.parametrize("cause", ["time limit", "preemption"])
def test_submitit_checkpoints_and_is_requeued(box, started, cause):
    with started("python", PROGRAMS / "with_submitit.py", "checkpoint"):
        eventually((box.folder / "training").exists, PATIENCE)
        if cause == "preemption":
            box.submit("true", queue="b")
        else:
            # The signal comes 90 s before the limit. Until the hold ends, the next start cannot get the short one.
            box.client.hold(1)
            box.client.update(1, time=90.1)
            box.until(1, "waiting")
            box.client.update(1, time=3600)
            box.client.release(1)
    assert results(box) == {"cluster": "slurm", "result": [1, "1"], "epochs": ["epoch 0", "epoch 1"]}
    assert box.client.wait(1).state == "completed"


def test_dask_jobqueue(box, started):
    with started("python", PROGRAMS / "with_dask.py"):
        pass
    assert results(box) == {"total": 328_350, "jobs": ["1", "2"]}
    assert [job.name for job in ended_jobs(box)] == ["dask-worker"] * 2


def test_parsl(box, started):
    with started("python", PROGRAMS / "with_parsl.py"):
        pass
    assert results(box) == {"results": [[number**2, "1", "0"] for number in range(4)], "state": "RUNNING"}
    assert [(job.state, job.request.cpus) for job in ended_jobs(box)] == [("cancelled", 8)]

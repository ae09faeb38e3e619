"""Runs the case that its argument names, and prints the results as JSON."""

import json
import os
import sys
import time
from pathlib import Path

import submitit


def wait_for(name):
    deadline = time.monotonic() + 300
    while not Path(name).exists():
        assert time.monotonic() < deadline, name
        time.sleep(0.05)


def square(number):
    return number * number, submitit.JobEnvironment().job_id, os.environ["CUDA_VISIBLE_DEVICES"].count(",") + 1


def rank():
    distributed = submitit.helpers.TorchDistributedEnvironment()
    return distributed.rank, distributed.world_size


def sleep_if(sleeps):
    if sleeps:
        Path("sleeping").touch()
        wait_for("never")
    return "done"


class Training:
    def __call__(self, epoch):
        print("epoch", epoch, flush=True)
        if epoch == 0:
            Path("training").touch()
            wait_for("never")
        return epoch, submitit.JobEnvironment().job_id

    def checkpoint(self, epoch):
        return submitit.helpers.DelayedSubmission(self, epoch + 1)


def array(executor):
    executor.update_parameters(gpus_per_node=2, mem_gb=0.5, slurm_array_parallelism=2)
    jobs = executor.map_array(square, [1, 2, 3])
    executor.update_parameters(tasks_per_node=2)
    ranks = executor.submit(rank)
    return {"squares": [job.result() for job in jobs], "ranks": ranks.results()}


def cancellation(executor):
    cancelled, other = executor.map_array(sleep_if, [True, False])
    wait_for("sleeping")
    cancelled.cancel()
    return {"other": other.result(), "failed": cancelled.exception() is not None, "state": cancelled.state}


def checkpoint(executor):
    executor.update_parameters(cpus_per_task=8)
    job = executor.submit(Training(), 0)
    return {"result": job.result(), "epochs": [line for line in job.stdout().splitlines() if line.startswith("epoch")]}


if __name__ == "__main__":
    executor = submitit.AutoExecutor(folder="logs/%j")
    executor.update_parameters(timeout_min=60)
    print(json.dumps(globals()[sys.argv[1]](executor) | {"cluster": executor.cluster}))

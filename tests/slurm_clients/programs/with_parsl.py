"""Runs apps in one block, and prints their results as JSON."""

import json

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def square(number):
    import os

    return number * number, os.environ["MOORAGE_JOB_ID"], os.environ["SLURM_STEP_ID"]


if __name__ == "__main__":
    provider = SlurmProvider(launcher=SrunLauncher(), walltime="00:10:00", cmd_timeout=120)
    executor = HighThroughputExecutor(provider=provider, address="127.0.0.1", max_workers_per_node=2)
    with parsl.load(parsl.Config(executors=[executor])):
        results = [future.result() for future in [square(number) for number in range(4)]]
        [status] = provider.status([results[0][1]])
    print(json.dumps({"results": results, "state": status.state.name}))

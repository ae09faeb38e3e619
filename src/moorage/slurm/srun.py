"""Runs tasks in the current job, or else as a new job: srun [OPTION...] COMMAND [ARGUMENT...]"""

import os
import re
import sys
from pathlib import Path

from moorage.host.client.client import SubmitOptions, enqueue_call
from moorage.model.errors import MoorageError
from moorage.slurm import allocation, environment, file_names
from moorage.slurm.options import Given, Options, unsupported
from moorage.slurm.session import client

OPTIONS = Options(
    f"{allocation.SHARED_OPTIONS} --label,-l --unbuffered,-u --kill-on-bad-exit,-K=? --exact --overlap --pty"
    " --cpu-bind,--cpu_bind= --mpi= --jobid=",
    allocation.REFUSED_OPTIONS,
    has_command=True,
)
MAX_NODES = 10_000


def main(given: Given, command: list[str]) -> int:
    if not command:
        raise MoorageError("give a command to run")
    if given.get("mpi", "none") != "none":
        raise unsupported(f"--mpi={given['mpi']}", "start MPI programs with mpirun")
    if re.search("map|mask", given.get("cpu-bind", "")):
        raise unsupported(f"--cpu-bind={given['cpu-bind']}", "all tasks share the job's CPUs")
    if given.get("jobid") not in (None, os.environ.get("SLURM_JOB_ID")):
        raise unsupported("--jobid for another job", "a step starts only from within its job")
    if environment.JOB_VARIABLE in os.environ and "SLURM_JOB_ID" in os.environ:
        from moorage.slurm.step import Step

        return Step(given, command).run()
    return _run_as_job(given, command)


def _run_as_job(given: Given, command: list[str]) -> int:
    from moorage.cli.submit import Foreground

    is_local = client().is_local
    given.setdefault("job-name", Path(command[0]).name)
    shape = allocation.read_shape(given, most_nodes=1 if is_local else MAX_NODES)
    options = allocation.submit_options(given, shape)
    if is_local:
        # Within the job, this same command line starts the tasks.
        words = [str(Path(sys.argv[0]).absolute()), *sys.argv[1:]]
        options |= SubmitOptions(env=environment.job_environment(None, environment.prologue(given, shape)))
    else:
        words = ["--", *command]
        options |= _pod_options(given, shape)
    try:
        call = enqueue_call([*environment.launcher(), *words], options, is_local)
        Foreground(client(), call).run()
    except SystemExit as end:
        return int(end.code or 0)
    return 0


def _pod_options(given: Given, shape: allocation.Shape) -> SubmitOptions:
    """Each node is a pod of a gang."""
    several = ("gpus-per-task", "kill-on-bad-exit") if shape.tasks > 1 else ()
    for name in "label", "pty", *several:
        if name in given:
            raise unsupported(f"--{name} on Kubernetes")
    alone = None if shape.nodes > 1 else 0
    known = {"N": None, "n": alone, "s": 0, "t": None if shape.tasks > 1 else alone}

    def pattern(text: str) -> str:
        return file_names.translate(text, is_array=False, known=known)

    prologue = environment.prologue(given, shape, last=[environment.pod_srun()])
    return SubmitOptions(
        count=shape.nodes,
        gang=shape.nodes > 1,
        env=environment.job_environment(given.get("export"), prologue),
        folder=Path(given["chdir"]).absolute() if "chdir" in given else None,
        output=given.read("output", pattern),
        error=given.read("error", pattern),
        append=allocation.appends(given),
    )

"""The options that sbatch and srun share, turned into those of `Client.submit`."""

import os
import re
from typing import NamedTuple

from moorage.host.api.jobs import EarlySignal, SignalTarget
from moorage.host.client.client import SubmitOptions
from moorage.host.client.options import read_signal
from moorage.model.errors import MoorageError, quoted
from moorage.slurm import CLUSTER_NAME
from moorage.slurm.ids import read_target
from moorage.slurm.options import Given, unsupported
from moorage.slurm.session import caller, client, print_notice
from moorage.slurm.units import read_count, read_integer, read_memory, read_time_limit

SHARED_OPTIONS = """
    --job-name,-J= --partition,-p= --account,-A= --wckey= --comment= --time,-t= --signal= --dependency,-d=
    --kill-on-invalid-dep= --hold,-H --nice=? --priority= --nodes,-N= --ntasks,-n= --ntasks-per-node,--tasks-per-node=
    --ntasks-per-gpu= --cpus-per-task,-c= --cpus-per-gpu= --gpus,-G= --gpus-per-node= --gpus-per-task= --gres=
    --gpu-bind= --mem= --mem-per-cpu= --mem-per-gpu= --exclusive=? --oversubscribe,-s --chdir,-D= --export=
    --output,-o= --error,-e= --open-mode= --container-image= --clusters,-M= --mail-type= --mail-user= --quiet,-Q
    --verbose,-v
"""
REFUSED_OPTIONS = {
    "--qos,-q=": "limits and priorities belong to queues, which --partition chooses",
    "--constraint,-C= --nodelist,-w= --exclude,-x= --nodefile,-F= --prefer=": "a job cannot choose its nodes",
    "--begin,-b= --deadline=": "submit the job with --hold, and release it later",
    "--input,-i=": "redirect the input in the script",
    "--reservation= --licenses,-L= --distribution,-m= --overcommit,-O --time-min= --tmp= --hint=": "leave it out",
}
# A later source of options, such as the command line after a script's directives, replaces a whole group.
EXCLUSIVE_GROUPS = (("mem", "mem-per-cpu", "mem-per-gpu"), ("cpus-per-task", "cpus-per-gpu"))
TASKS_TAG, ACCOUNT_TAG, WCKEY_TAG = "slurm.tasks", "slurm.account", "slurm.wckey"

_CONDITIONS = ("afterok", "afterany", "afternotok")


class Shape(NamedTuple):
    """How a job or a step divides what it has. Amounts are for each node, and 0 is what was left open."""

    nodes: int
    tasks: int
    cpus_per_task: int
    gpus: int
    gpus_per_task: int

    @property
    def cpus(self) -> int:
        return (self.tasks or 1) * (self.cpus_per_task or 1)


def read_shape(given: Given, *, most_nodes: int) -> Shape:
    for group in EXCLUSIVE_GROUPS:
        if len(together := [f"--{name}" for name in group if name in given]) > 1:
            raise MoorageError(f"{' and '.join(together)} are mutually exclusive")
    nodes = given.read("nodes", lambda text: read_count(text.partition("-")[0])) or 1
    if nodes > most_nodes:
        advice = "on Kubernetes, `srun --nodes` from outside a job runs a command on several"
        raise unsupported(f"--nodes={nodes} here, where a job has one node", advice)

    def for_each_node(name: str, total: int | None) -> int:
        if (total or 0) % nodes:
            raise unsupported(f"--{name}={total} on {nodes} nodes", "each node must get the same number")
        return (total or 0) // nodes

    gpus = given.read("gpus-per-node", _read_gpus) or given.read("gres", _read_gres)
    gpus = for_each_node("gpus", given.read("gpus", _read_gpus)) or gpus or 0
    gpus_per_task = given.read("gpus-per-task", _read_gpus) or 0
    tasks = for_each_node("ntasks", given.read("ntasks", read_count))
    if (most := given.read("ntasks-per-node", read_count)) and tasks > most:
        raise unsupported(f"--ntasks={tasks * nodes} with --ntasks-per-node={most}", "that needs more nodes")
    if tasks_per_gpu := given.read("ntasks-per-gpu", read_count):
        gpus = gpus or -(-tasks // tasks_per_gpu)
        tasks = tasks or gpus * tasks_per_gpu
    tasks = tasks or most or (gpus // gpus_per_task if gpus_per_task else 0)
    gpus = max(gpus, (tasks or 1) * gpus_per_task)
    for name in "ntasks-per-gpu", "cpus-per-gpu", "mem-per-gpu":
        if name in given and not gpus:
            raise MoorageError(f"--{name} needs GPUs; add --gpus")
    cpus = given.read("cpus-per-task", read_count) or 0
    if cpus_per_gpu := given.read("cpus-per-gpu", read_count):
        cpus = -(-cpus_per_gpu * gpus // (tasks or 1))
    if given.get("gpu-bind", "none") != "none":
        raise unsupported(f"--gpu-bind={given['gpu-bind']}", "--gpus-per-task gives each task its own")
    return Shape(nodes, tasks, cpus, gpus, 0 if "gpu-bind" in given else gpus_per_task)


def submit_options(given: Given, shape: Shape) -> SubmitOptions:
    """All but the command, its environment and its files."""
    if set(given.list("clusters")) - {"all", CLUSTER_NAME}:
        raise unsupported(f"--clusters={given['clusters']}", "$MOORAGE_CONTEXT chooses a cluster")
    if given.get("kill-on-invalid-dep", "yes") != "yes":
        raise unsupported("--kill-on-invalid-dep=no", "a job whose dependency fails is always cancelled")
    if given.get("mail-type", "NONE").upper() != "NONE":
        print_notice("warning: --mail-type: Moorage sends no mail")
    tags = {TASKS_TAG: str(shape.tasks or ""), ACCOUNT_TAG: given.get("account"), WCKEY_TAG: given.get("wckey")}
    nice = given.read("nice", lambda text: read_integer(text or "100"))
    options = SubmitOptions(
        name=given["job-name"],
        queue=given.read("partition", _read_partition),
        comment=given.get("comment"),
        time=given.read("time", read_time_limit),
        signal=given.read("signal", _read_early_signal),
        hold="hold" in given,
        priority=(given.read("priority", read_integer) or 0) - (nice or 0),
        image=given.get("container-image"),
        tags={name: value for name, value in tags.items() if value},
    )
    return options | _resources(given, shape) | _dependencies(given)


def appends(given: Given) -> bool:
    if given.get("open-mode", "append") not in ("append", "truncate"):
        raise MoorageError("--open-mode is either append or truncate")
    return given.get("open-mode") == "append"


def _resources(given: Given, shape: Shape) -> SubmitOptions:
    cpus, gpus, memory = shape.cpus, shape.gpus, given.read("mem", read_memory)
    if "exclusive" in given or memory == 0:
        from moorage.slurm.machine import machine

        if given.get("exclusive") or not client().is_local:
            what = "--mem=0" if memory == 0 else f"--exclusive={given['exclusive']}".rstrip("=")
            raise unsupported(what if client().is_local else f"{what} on Kubernetes", "ask for amounts")
        whole = machine()
        if "exclusive" in given:
            cpus, gpus = max(cpus, whole.cpus), max(gpus, whole.gpus)
        memory = whole.memory if memory == 0 else memory
    elif gpus and not (shape.tasks > 1 or shape.cpus_per_task or "mem-per-cpu" in given):
        cpus = 0  # Like Slurm's DefCpuPerGPU, the queue's default then applies.
    memory = memory or (given.read("mem-per-cpu", read_memory) or 0) * cpus
    memory = memory or (given.read("mem-per-gpu", read_memory) or 0) * gpus
    return SubmitOptions(cpus=cpus or None, gpus=gpus or None, memory=memory or None)


def _dependencies(given: Given) -> SubmitOptions:
    jobs: dict[str, list[int]] = {condition: [] for condition in _CONDITIONS}
    for part in given.list("dependency"):
        condition, *ids = f"afterany:{part}".split(":") if part.isdecimal() else part.split(":")
        if not client().is_local:
            raise unsupported("--dependency on Kubernetes", "a Job cannot wait for another, so use sbatch --wait")
        if part == "singleton":
            same = client().jobs(user=caller(), name=given["job-name"], unfinished=True).jobs
            jobs["afterany"] += [job.id for job in same]
            continue
        targets = list(map(read_target, ids)) if condition in jobs and not re.search(r"[?+]", part) else []
        if not targets or any(target.tasks for target in targets):
            advice = f"it has singleton, and {', '.join(_CONDITIONS)} with the ids of whole jobs"
            raise unsupported(f"--dependency={quoted(part)}", advice)
        jobs[condition] += [target.job for target in targets]
    return SubmitOptions(after=jobs["afterok"], after_any=jobs["afterany"], after_failure=jobs["afternotok"])


def _read_partition(text: str) -> str:
    if "," in text:
        raise unsupported("several partitions for one job")
    return text


def _read_gpus(text: str) -> int:
    if ":" in text or (count := read_integer(text)) < 0:
        raise unsupported(f"choosing GPUs as {quoted(text)}", "give only their number")
    return count


def _read_gres(text: str) -> int:
    name, _, count = text.removeprefix("gres/").removeprefix("gres:").partition(":")
    if name.lower() == "none":
        return 0
    if name != "gpu" or "," in text or not (count or "1").isdecimal():
        raise unsupported(quoted(text), "write gpu:N, without a model")
    return _read_gpus(count or "1")


def _read_early_signal(text: str) -> EarlySignal:
    """Without `B:`, Slurm signals the steps and not the batch script."""
    flags, _, rest = text.rpartition(":")
    name, at, lead = rest.partition("@")
    if flags.upper() not in ("", "B", "R", "BR", "RB"):
        raise ValueError(f"{quoted(text)} is not of the form [B:]SIGNAL[@SECONDS]")
    target: SignalTarget = "main" if "B" in flags.upper() else "child-handlers"
    return EarlySignal(read_signal(name), read_integer(lead) if at else 60, target)


def host_name() -> str:
    return os.uname().nodename.partition(".")[0]

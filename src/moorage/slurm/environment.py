"""The variables of a job: those that it takes from the caller, and the lines of shell that set Slurm's at its start."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from moorage.host.client.command import existing_directory
from moorage.model.errors import MoorageError
from moorage.slurm import CLUSTER_NAME
from moorage.slurm.allocation import Shape, appends, host_name
from moorage.slurm.ids import TASK_ID_BASE, TASK_ID_STRIDE
from moorage.slurm.options import Given, unsupported
from moorage.slurm.session import client, login_name
from moorage.slurm.units import MIB, read_memory

# A step finds its job by these, since Snakemake removes most of the SLURM_ variables before it calls srun.
JOB_VARIABLE, STEPS_VARIABLE, SUPERVISOR_VARIABLE = (f"MOORAGE_SLURM_{name}" for name in ("JOB", "STEPS", "SUPERVISOR"))

# What is exported even with --export=NONE: Slurm's own variables, those of a login, and those that find the server.
_KEPT_PREFIXES = ("SLURM_", "MOORAGE_")
_KEPT_NAMES = ("HOME", "USER", "LOGNAME", "SHELL", "XDG_STATE_HOME")
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
_OPTION_VARIABLES = {
    "account": "JOB_ACCOUNT",
    "cpus-per-gpu": "CPUS_PER_GPU",
    "cpus-per-task": "CPUS_PER_TASK",
    "dependency": "JOB_DEPENDENCY",
    "gpus": "GPUS",
    "gpus-per-node": "GPUS_PER_NODE",
    "gpus-per-task": "GPUS_PER_TASK",
    "job-name": "JOB_NAME",
    "ntasks-per-gpu": "NTASKS_PER_GPU",
    "ntasks-per-node": "NTASKS_PER_NODE",
}
_MEMORY_VARIABLES = {"mem": "MEM_PER_NODE", "mem-per-cpu": "MEM_PER_CPU", "mem-per-gpu": "MEM_PER_GPU"}
_PROLOGUE_VARIABLE = "MOORAGE_PROLOGUE"
_STEPS_DESCRIPTOR = 197  # One that no script redirects.


class Allocation(msgspec.Struct):
    """What a step must know of its job."""

    name: str
    user: str
    is_array: bool
    appends: bool
    shape: Shape


def exported(choice: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """What `--export=CHOICE` takes from `inherited`, or sets."""
    items = [item for item in choice.split(",") if item]
    if any(item.upper() == "ALL" for item in items):
        found = dict(inherited)
    else:
        found = {n: value for n, value in inherited.items() if n.startswith(_KEPT_PREFIXES) or n in _KEPT_NAMES}
    return found | _named_variables(items, inherited)


def job_environment(choice: str | None, start: str) -> dict[str, str]:
    """`choice` is that of --export, and `start` is from `prologue`."""
    if not client().is_local:
        if "ALL" in (items := (choice or "").split(",")):
            raise unsupported("--export=ALL on Kubernetes", "all who can read the Job would see it, so name variables")
        return _named_variables(items, os.environ) | {_PROLOGUE_VARIABLE: start}
    # A job that is submitted from within another must not take that one's index or number of tasks for its own.
    stale = ("SLURM_", "MOORAGE_SLURM_") if "SLURM_JOB_ID" in os.environ else ()
    found = exported(choice or "ALL", {name: value for name, value in os.environ.items() if not name.startswith(stale)})
    path, commands = found.get("PATH", _SYSTEM_PATH), str(Path(sys.argv[0]).absolute().parent)
    return found | {"PATH": path if commands in path.split(":") else f"{commands}:{path}", _PROLOGUE_VARIABLE: start}


def launcher() -> list[str]:
    """The words before a job's command. The prologue is in a variable, so that `moorage jobs` shows a short command."""
    shell = [shutil.which("bash") or "/bin/bash", "--norc", "-p"] if client().is_local else ["/bin/sh"]
    return [*shell, "-c", f'eval "${_PROLOGUE_VARIABLE}"', "slurm"]


def prologue(given: Given, shape: Shape, indices: Sequence[int] = (), *, last: Sequence[str] = ()) -> str:
    """Lines of shell that set Slurm's variables, run the `last` lines, and become the command."""
    values = _fixed_variables(given, shape, indices)
    lines = [f"export SLURM_{name}={shlex.quote(str(value))}" for name, value in values.items()]
    lines += [f'export SLURM_{name}="{value}"' for name, value in _start_variables(shape, bool(indices)).items()]
    allocation = Allocation(given["job-name"], login_name(os.geteuid()), bool(indices), appends(given), shape)
    try:
        lines.append(f"export {JOB_VARIABLE}={shlex.quote(msgspec.json.encode(allocation).decode())}")
    except UnicodeEncodeError:
        raise MoorageError("the job's name is not valid text; give another with --job-name") from None
    lines.append('[ "$MOORAGE_RESTARTS" = 0 ] || export SLURM_RESTART_COUNT="$MOORAGE_RESTARTS"')
    if client().is_local:
        # The steps' file has no name, so it goes with the job however that ends.
        lines += [
            '[ -z "$MOORAGE_GPUS" ] || export SLURM_JOB_GPUS="$MOORAGE_GPUS"',
            f'steps_=$(command -p mktemp -p /tmp) && exec {_STEPS_DESCRIPTOR}<>"$steps_" && command -p rm "$steps_"',
            f"export {STEPS_VARIABLE}=/proc/$$/fd/{_STEPS_DESCRIPTOR} {SUPERVISOR_VARIABLE}=$PPID",
        ]
    else:
        lines.append(f"export {STEPS_VARIABLE}=/tmp/moorage-steps")
    return "\n".join([f"unset {_PROLOGUE_VARIABLE}", *lines, *last, 'exec "$@"'])


def pod_srun() -> str:
    """The srun of a container, which need have nothing but a shell."""
    return Path(__file__).with_name("pod_srun.sh").read_text()


def _named_variables(items: Sequence[str], inherited: Mapping[str, str]) -> dict[str, str]:
    pairs = [item.partition("=") for item in items if item and item.upper() not in ("ALL", "NONE", "NIL")]
    if not all(name for name, _, _ in pairs):
        raise MoorageError("--export: a variable needs a name before its `=`")
    return {name: value if equals else inherited[name] for name, equals, value in pairs if equals or name in inherited}


def _fixed_variables(given: Given, shape: Shape, indices: Sequence[int]) -> dict[str, object]:
    values: dict[str, object] = {variable: given[name] for name, variable in _OPTION_VARIABLES.items() if name in given}
    values |= {variable: read_memory(given[n]) // MIB for n, variable in _MEMORY_VARIABLES.items() if n in given}
    values |= {"CLUSTER_NAME": CLUSTER_NAME, "SUBMIT_DIR": existing_directory(None), "SUBMIT_HOST": host_name()}
    values |= {"JOB_NUM_NODES": shape.nodes, "NNODES": shape.nodes, "PROCID": 0, "LOCALID": 0, "GTIDS": 0}
    values["TASKS_PER_NODE"] = f"{shape.tasks or 1}(x{shape.nodes})" if shape.nodes > 1 else shape.tasks or 1
    if shape.tasks:  # Only if they were asked for: with SLURM_NTASKS set, Lightning starts no workers of its own.
        values |= dict.fromkeys(("NTASKS", "NPROCS"), shape.tasks * shape.nodes)
    if shape.gpus:
        values["GPUS_ON_NODE"] = shape.gpus
    if indices:
        values |= {"ARRAY_TASK_COUNT": len(indices), "ARRAY_TASK_MIN": indices[0], "ARRAY_TASK_MAX": indices[-1]}
        is_even = len(indices) > 1 and list(indices) == list(
            range(indices[0], indices[-1] + 1, indices[1] - indices[0])
        )
        values["ARRAY_TASK_STEP"] = indices[1] - indices[0] if is_even else 1
    if client().is_local:
        values |= dict.fromkeys(("JOB_NODELIST", "NODELIST"), host_name()) | {"JOB_USER": login_name(os.geteuid())}
    elif "partition" in given:
        values["JOB_PARTITION"] = given["partition"]
    return values


def _start_variables(shape: Shape, is_array: bool) -> dict[str, str]:
    """The shell expands these."""
    task_id = f"$(({TASK_ID_BASE} + MOORAGE_JOB_ID * {TASK_ID_STRIDE} + MOORAGE_TASK_INDEX))"
    values = dict.fromkeys(("JOB_ID", "JOBID"), task_id if is_array else "$MOORAGE_JOB_ID")
    values |= dict.fromkeys(("CPUS_ON_NODE", "JOB_CPUS_PER_NODE"), "$MOORAGE_CPUS")
    values |= {"TASK_PID": "$$", "NODEID": "$RANK" if shape.nodes > 1 else "0"}
    if is_array:
        values |= {"ARRAY_JOB_ID": "$MOORAGE_JOB_ID", "ARRAY_TASK_ID": "$MOORAGE_TASK_INDEX"}
    if client().is_local:
        return values | {"JOB_PARTITION": "${MOORAGE_QUEUE#root.}"}
    # The pods of a gang are NAME-RANK.NAME.
    gang = f"${{MASTER_ADDR#*.}}-[0-{shape.nodes - 1}].${{MASTER_ADDR#*.}}"
    return values | dict.fromkeys(("JOB_NODELIST", "NODELIST"), gang if shape.nodes > 1 else "$(uname -n)")

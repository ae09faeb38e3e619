"""Submits a script: sbatch [OPTION...] [SCRIPT [ARGUMENT...]]"""

import os
import re
import shlex
from pathlib import Path

from moorage.host.api.jobs import MAX_TASKS, Job
from moorage.host.client.client import SubmitOptions, enqueue_call
from moorage.host.client.command import STANDARD_INPUT, interpreter_of, read_script
from moorage.host.client.options import is_in_queue
from moorage.model.errors import MoorageError
from moorage.slurm import allocation, environment, file_names
from moorage.slurm.ids import MAX_ARRAY_INDEX
from moorage.slurm.options import Given, Options, refuse_arguments, unsupported
from moorage.slurm.session import client, node_name, print_lines, print_notice
from moorage.slurm.units import format_moment, read_count, read_indices

OPTIONS = Options(
    f"{allocation.SHARED_OPTIONS} --array,-a= --wrap= --parsable --wait,-W --requeue --no-requeue --test-only"
    " --ignore-pbs",
    allocation.REFUSED_OPTIONS,
    has_command=True,
)

# SBATCH_ variables go before a script's directives. Most are named after their options.
_VARIABLE_OPTIONS = {"ARRAY_INX": "array", "MEM_PER_NODE": "mem", "TIMELIMIT": "time"} | {
    name.upper().replace("-", "_"): name
    for name in """
        account clusters constraint cpus-per-gpu distribution error exclusive export gpu-bind gpus gpus-per-node
        gpus-per-task gres ignore-pbs input job-name mem-per-cpu mem-per-gpu no-requeue open-mode output overcommit
        partition qos requeue reservation signal wait wckey
    """.split()  # noqa: SIM905
}
_FLAGS = ("exclusive", "ignore-pbs", "no-requeue", "overcommit", "requeue", "wait")


def main(command_line: Given, arguments: list[str]) -> int:
    if "wrap" in command_line:
        refuse_arguments(arguments)
        name, script = "wrap", os.fsencode(f"#!/bin/sh\n{command_line['wrap']}\n")
    else:
        name, script = read_script(arguments[0] if arguments else STANDARD_INPUT)
        name = name if arguments else "sbatch"
    if not script.startswith(b"#!"):
        raise MoorageError("This does not look like a batch script. Its first line must start with #!, as #!/bin/sh")
    overrides = [_from_variables(), command_line]
    header = Given() if "wrap" in command_line else _directives(name, script, any("ignore-pbs" in o for o in overrides))
    given = _merged([Given({"job-name": name}), header, *overrides])
    call = enqueue_call(arguments[1:], _submit_options(given, script), client().is_local)
    if "test-only" in given:
        start = client().dry_run_request(call.request).start
        when = f"at {format_moment(start.at)} on nodes {node_name()}" if start else "at an unknown time"
        print_notice(f"Job to start {when}")
        return 0
    job = client().enqueue(call)
    _announce(job, given)
    return client().wait(job.id).exit_status or 0 if "wait" in given else 0


def _submit_options(given: Given, script: bytes) -> SubmitOptions:
    shape, is_local = allocation.read_shape(given, most_nodes=1), client().is_local
    indices, max_running = given.read("array", _read_array) or ([], None)
    known = {"N": allocation.host_name() if is_local else None, "n": 0, "s": "batch", "t": 0}

    def pattern(text: str) -> str:
        return file_names.translate(text, is_array=bool(indices), known=known)

    default = "slurm-%A_%a.out" if indices else "slurm-%j.out"
    folder = given.get("chdir")
    last = [] if is_local else _pod_lines(given, shape, script, bool(indices))
    return allocation.submit_options(given, shape) | SubmitOptions(
        script=script,
        interpreter=[*environment.launcher(), *interpreter_of(script)],
        ignore_sbatch=True,
        env=environment.job_environment(given.get("export"), environment.prologue(given, shape, indices, last=last)),
        folder=folder and Path(folder).absolute(),
        indices=indices or None,
        max_running=max_running,
        requeue="no-requeue" not in given,
        output=given.read("output", pattern) or (pattern(default) if is_local or folder else None),
        error=given.read("error", pattern),
        append=allocation.appends(given),
    )


def _pod_lines(given: Given, shape: allocation.Shape, script: bytes, is_array: bool) -> list[str]:
    """A container gets an srun if it has none. Its output stays in the pod's log unless a file would outlast it."""
    lines = []
    if b"srun" in script:
        if shape.gpus_per_task and shape.tasks > 1:
            raise unsupported("--gpus-per-task for several tasks on Kubernetes", "with --gpus they all see all")
        install = f'printf %s {shlex.quote(environment.pod_srun())} >"$bin_/srun" && chmod +x "$bin_/srun"'
        lines.append(f'bin_=$(mktemp -d) && {install} && export PATH="$PATH:$bin_"')
    if not given.keys() & {"output", "chdir"}:
        file = f"slurm-${{MOORAGE_JOB_ID}}{'_$MOORAGE_TASK_INDEX' * is_array}.out"
        lines.append(f'[ "$PWD" != "$SLURM_SUBMIT_DIR" ] || exec >>"{file}"{" 2>&1" * ("error" not in given)}')
    return lines


def _directives(name: str, script: bytes, ignores_pbs: bool) -> Given:
    """They end at the first line that is neither blank nor a comment."""
    found, foreign = Given(), ""
    for number, line in enumerate(os.fsdecode(script).split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        try:
            if line.startswith("#SBATCH"):
                given, arguments = OPTIONS.parse(shlex.split(line.removeprefix("#SBATCH"), comments=True))
                refuse_arguments(arguments)
                if "wrap" in given:
                    raise MoorageError("--wrap cannot go with a script")
                found |= given
            elif re.match(r"#(PBS|BSUB)\s", line):
                foreign = foreign or f"the {line.split()[0]} of {name}, line {number}"
        except (ValueError, MoorageError) as error:
            raise MoorageError(f"{name}, line {number}: {error}") from None
    if foreign and not (ignores_pbs or "ignore-pbs" in found):
        raise unsupported(foreign, "write it as #SBATCH, or add --ignore-pbs")
    return found


def _from_variables() -> Given:
    given = Given()
    for variable, name in _VARIABLE_OPTIONS.items():
        if value := os.environ.get(f"SBATCH_{variable}"):
            try:
                given |= OPTIONS.parse([f"--{name}" if name in _FLAGS else f"--{name}={value}"])[0]
            except MoorageError as error:
                raise MoorageError(f"$SBATCH_{variable}: {error}") from None
    return given


def _merged(sources: list[Given]) -> Given:
    """Later sources win."""
    merged = Given()
    for source in sources:
        for group in *allocation.EXCLUSIVE_GROUPS, ("requeue", "no-requeue"):
            if source.keys() & set(group):
                merged = Given({name: value for name, value in merged.items() if name not in group})
        merged |= source
    return merged


def _read_array(text: str) -> tuple[list[int], int | None]:
    """The indices, and how many may run at once."""
    indices, percent, limit = text.partition("%")
    spans = read_indices(indices.removeprefix("[").removesuffix("]"), MAX_ARRAY_INDEX)
    if sum(map(len, spans)) > MAX_TASKS:
        raise ValueError(f"an array may have at most {MAX_TASKS:,} tasks")
    most = min(read_count(limit), MAX_TASKS) if percent and limit != "0" else None
    return sorted({index for span in spans for index in span}), most


def _announce(job: Job, given: Given) -> None:
    if job.request.queue and not is_in_queue(job.queue, job.request.queue):
        print_notice(f"warning: the placement rules put the job in {job.queue}, not in {job.request.queue}; see sinfo")
    if "parsable" in given:
        print_lines([str(job.id)])
    elif "quiet" not in given:
        print_lines([f"Submitted batch job {job.id}"])

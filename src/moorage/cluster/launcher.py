"""The shell script that a task's container runs: it sets the task's variables and files, and becomes the command."""

import os
import re
import shlex

from moorage.host.api import output_paths
from moorage.host.api.jobs import ITEM_MARK, Job, Request
from moorage.host.api.protocol import Enqueue

FILES = "/moorage"
"""Where the job's ConfigMap is mounted."""
POSITION, RETRIES, DISRUPTIONS = "JOB_COMPLETION_INDEX", "MOORAGE_RETRIES", "MOORAGE_DISRUPTIONS"
"""The variables that the pod must have."""

_TASK_FIELD = re.compile(r"%%|%([0-9]{0,2})a")


def files_for(call: Enqueue) -> dict[str, bytes]:
    """The job's script, and its items or chosen indices, a line for each task."""
    files = {"script": call.command.script.text} if call.command.script else {}
    if call.items:
        files["items"] = b"".join(item + b"\n" for item in call.items)
    if call.request.index_ranges:
        files["indices"] = b"".join(b"%d\n" % index for index in call.request.indices())
    return files


def launcher_for(call: Enqueue, job: Job) -> str:
    request = call.request
    index = _own_line("indices") if request.index_ranges else f"${POSITION}"
    lines = [
        "set -e",
        f'export MOORAGE_TASK_INDEX="{index}"',
        f"export MOORAGE_RESTARTS=$((${{{RETRIES}:-0}} + ${{{DISRUPTIONS}:-0}}))",
        f"unset {RETRIES} {DISRUPTIONS}",
    ]
    words = [os.fsdecode(word) for word in call.command.words]
    if call.items:
        lines.append(f'export MOORAGE_TASK_ITEM="{_own_line("items")}"')
    if request.gang:
        lines.append('export RANK="$MOORAGE_TASK_INDEX"')
    # A container runtime would make a missing working directory, and the command would not find its files.
    if job_directory := os.fsdecode(call.command.folder):
        lines.append(f"cd -- {shlex.quote(job_directory)}")
    if request.output:
        lines += _redirection(request.output, job, "1")
    if request.error and request.error != request.output:
        lines += _redirection(request.error, job, "2")
    elif request.output:
        lines.append("exec 2>&1")
    quoted = [_with_item(word) if call.items else shlex.quote(word) for word in words]
    if script := call.command.script:
        quoted.insert(script.position, f"{FILES}/script")
    return "\n".join([*lines, f"exec {' '.join(quoted)}"])


def _own_line(file: str) -> str:
    return f"$(sed -n $(({POSITION} + 1))p {FILES}/{file})"


def _with_item(word: str) -> str:
    return '"$MOORAGE_TASK_ITEM"'.join(map(shlex.quote, word.split(ITEM_MARK)))


def _redirection(pattern: str, job: Job, descriptor: str) -> list[str]:
    """A task's first start empties a file that is its own."""
    parts, start = [], 0
    for field in _TASK_FIELD.finditer(pattern):
        if field[0] != "%%":
            parts.append(shlex.quote(output_paths.expand(pattern[start : field.start()], job, 0)))
            parts.append(f'"$(printf %0{int(field[1] or 1)}d "$MOORAGE_TASK_INDEX")"')
            start = field.end()
    parts.append(shlex.quote(output_paths.expand(pattern[start:], job, 0)))
    lines = [f"moorage_file={''.join(parts)}", 'mkdir -p -- "$(dirname -- "$moorage_file")"']
    if _is_emptied(pattern, job.request):
        lines.append('[ "$MOORAGE_RESTARTS" -gt 0 ] || : >"$moorage_file"')
    return [*lines, f'exec {descriptor}>>"$moorage_file"']


def _is_emptied(pattern: str, request: Request) -> bool:
    return not request.append and (request.count == 1 or output_paths.is_per_task(pattern))

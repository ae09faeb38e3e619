"""Slurm's names for jobs and for the tasks of arrays."""

import re
from typing import NamedTuple

from moorage.host.api.jobs import MAX_TASK_INDEX, MAX_TASKS, Request
from moorage.model.errors import MoorageError, quoted
from moorage.slurm.units import read_indices

MAX_ARRAY_INDEX = 4_000_000

# Each task of an array has a $SLURM_JOB_ID of its own, from which scripts name their scratch directories:
# TASK_ID_BASE + job * TASK_ID_STRIDE + index. Lightning takes a port from the last four digits, so the stride is not
# round, which keeps the first tasks of neighbouring arrays apart.
TASK_ID_BASE = 10**12
TASK_ID_STRIDE = MAX_ARRAY_INDEX + 1997


class Target(NamedTuple):
    job: int
    tasks: tuple[int, ...]
    """Empty for the whole job."""


def is_array(request: Request) -> bool:
    return bool(request.index_ranges) or (request.count > 1 and not request.gang)


def read_target(text: str) -> Target:
    """From `12`, `12_3`, `12_[3-5,9%2]` or a task's own $SLURM_JOB_ID."""
    match = re.fullmatch(r"([0-9]{1,18})(?:_(?:([0-9]+)|\[([^%]+)(?:%[0-9]+)?\]|\*))?", text)
    try:
        spans = read_indices(indices, MAX_TASK_INDEX) if match and (indices := match[2] or match[3]) else []
    except ValueError:
        match = None
    if not match or sum(map(len, spans)) > MAX_TASKS:
        raise MoorageError(f"Invalid job id {quoted(text)}")
    if (number := int(match[1])) >= TASK_ID_BASE:
        job, index = divmod(number - TASK_ID_BASE, TASK_ID_STRIDE)
        return Target(job, (index,))
    return Target(number, tuple(index for span in spans for index in span))


def split_list(text: str) -> list[str]:
    """At the commas and spaces that are not in brackets."""
    return re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text)


def read_targets(text: str) -> list[Target]:
    return list(map(read_target, split_list(text)))

"""Jobs as Slurm lists them: a record for each job, or for each task of an array, with its waiting tasks together."""

import math
import os
import time
from collections.abc import Callable, Iterator
from functools import cache

from msgspec import Struct

from moorage.host.api.jobs import Job, Listing, Task
from moorage.host.client.options import is_in_queue
from moorage.model.errors import MoorageError, quoted
from moorage.slurm.allocation import ACCOUNT_TAG, TASKS_TAG, WCKEY_TAG
from moorage.slurm.ids import Target, is_array
from moorage.slurm.options import Given
from moorage.slurm.session import caller, client, node_name, user_named
from moorage.slurm.units import format_indices

MIN_JOB_AGE = 300
"""For so many seconds after its end, squeue can still list a job."""

CODES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "CANCELLED": "CA",
    "PREEMPTED": "PR",
    "NODE_FAIL": "NF",
    "OUT_OF_MEMORY": "OOM",
}
# No job is ever in these, but a filter may name them.
_OTHER_CODES = {"SUSPENDED": "S", "STOPPED": "ST", "CONFIGURING": "CF", "BOOT_FAIL": "BF", "DEADLINE": "DL"} | {
    "REQUEUED": "RQ",
    "RESIZING": "RS",
    "REVOKED": "RV",
    "SPECIAL_EXIT": "SE",
}
_STATES = {"waiting": "PENDING", "timed-out": "TIMEOUT", "lost": "NODE_FAIL"}
_END_REASONS = {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit", "OUT_OF_MEMORY": "OutOfMemory"}


class Record(Struct, gc=False):
    job: Job
    source: Job | Task
    """What its exit status and usage are read from."""
    state: str
    start: float | None
    end: float | None
    indices: tuple[int, ...] = ()
    """Of an array's tasks."""
    is_group: bool = False

    def id(self) -> str:
        return (
            f"{self.job.id}_{f'[{self.index()}]' if self.is_group else self.index()}"
            if self.indices
            else str(self.job.id)
        )

    def index(self) -> str:
        limit = self.job.request.max_running
        return format_indices(self.indices) + (f"%{limit}" if limit and self.is_group else "")

    def partition(self) -> str:
        return partition_name(self.job.queue)

    def nodes(self) -> int:
        return self.job.request.count if self.job.request.gang and not client().is_local else 1

    def node_list(self) -> str:
        return node_name() if self.start else ""

    def tasks(self) -> str:
        return self.job.request.tags.get(TASKS_TAG, "1")

    def account(self) -> str:
        return self.job.request.tags.get(ACCOUNT_TAG, "")

    def wckey(self) -> str:
        return self.job.request.tags.get(WCKEY_TAG, "")

    def total(self, each: float) -> int:
        """A gang's requests are for each of its tasks."""
        return math.ceil(each * (self.job.request.count if self.job.request.gang else 1))

    def cpus(self) -> int:
        return self.total(self.job.request.cpus)

    def memory(self) -> int:
        return self.total(self.job.request.memory)

    def gpus(self) -> int:
        return self.total(self.job.request.gpus)

    def elapsed(self) -> float:
        return max(0, (self.end or time.time()) - self.start) if self.start else 0

    def time_left(self) -> float | None:
        return self.job.request.time and max(0, self.job.request.time - self.elapsed())

    def expected_end(self) -> float | None:
        return self.end or (self.start and self.job.request.time and self.start + self.job.request.time)

    def exit_code(self) -> str:
        """The status and the signal. Like a shell, Moorage reports signal N as 128 + N."""
        status = (self.source.exit_status or 0) if self.start else 0
        if self.state in ("TIMEOUT", "CANCELLED", "PREEMPTED"):
            return "0:15" if self.start else "0:0"
        return f"0:{status - 128}" if 128 < status <= 128 + 64 else f"{status}:0"

    def reason(self) -> str:
        job = self.job
        if self.state != "PENDING":
            return _END_REASONS.get(self.state, "None")
        if holder := self.source.held_by or job.held_by:
            return "JobHeldUser" if holder == job.user else "JobHeldAdmin"
        if self.dependencies():
            return "Dependency"
        return "JobArrayTaskLimit" if job.running >= (job.request.max_running or math.inf) else "Resources"

    def dependencies(self) -> str:
        """Those that it still waits for."""
        request = self.job.request
        if not (request.after or request.after_any or request.after_failure):
            return ""
        lists = {"afterok": request.after, "afterany": request.after_any, "afternotok": request.after_failure}
        return ",".join(
            f"{on}:{job}(unfulfilled)" for on, jobs in lists.items() for job in jobs if job in _unfinished()
        )

    def directory(self) -> str:
        """Only its owner and administrators may know it."""
        return _directory(self.job.id)


def partition_name(queue: str) -> str:
    return queue.removeprefix("root.") or "n/a"


def find(
    given: Given,
    targets: list[Target] | None,
    *,
    since: float | None = None,
    unfinished: bool = False,
    each_task: bool = False,
) -> list[Record]:
    """The records that pass the filters --user, --me, --name, --partition, --account and --states."""
    users = [caller()] if "me" in given else list(map(user_named, given.list("user")))
    names = [given["name"], *given.list("name")] if "name" in given else []
    listing = client().jobs(
        ids=None if targets is None else {target.job for target in targets},
        user=users[0] if len(users) == 1 else None,
        name=names[0] if len(set(names)) == 1 else None,
        since=since,
        unfinished=unfinished,
        tasks=True,
    )
    chosen: dict[int, set[int]] = {}
    for job, tasks in targets or ():
        chosen.setdefault(job, set()).update(tasks)
    chosen |= {target.job: set() for target in targets or () if not target.tasks}
    queues, accounts, states = given.list("partition"), given.list("account"), given.read("states", read_states)
    tests: list[tuple[object, Callable[[Record], bool]]] = [
        (users, lambda record: record.job.user in users),
        (names, lambda record: record.job.name in names),
        (queues, lambda record: any(is_in_queue(record.job.queue, queue) for queue in queues)),
        (accounts, lambda record: record.account() in accounts),
        (states, lambda record: record.state in (states or ())),
        (unfinished, lambda record: not record.end),
        (since, lambda record: (record.end or math.inf) >= (since or 0)),
    ]
    records = list(_records(listing, chosen, each_task))
    for is_given, test in tests:
        records = list(filter(test, records)) if is_given else records
    return records


def read_states(text: str) -> set[str]:
    names = {code: state for state, code in (CODES | _OTHER_CODES).items()}
    states = {names.get(word, word) for word in text.upper().split(",")}
    if unknown := states - {*names.values(), "ALL"}:
        raise MoorageError(f"Invalid job state specified: {quoted(unknown.pop())}")
    return set(CODES) if "ALL" in states else states


def _records(listing: Listing, chosen: dict[int, set[int]], each_task: bool) -> Iterator[Record]:
    for job in listing.jobs:
        if is_array(job.request):
            yield from _array_records(job, listing.tasks.get(job.id, []), chosen.get(job.id), each_task)
        elif not chosen.get(job.id):
            yield Record(
                job, job, _state(job), None if job.state == "waiting" else job.last_started or job.started, job.ended
            )


def _array_records(job: Job, tasks: list[Task], chosen: set[int] | None, each_task: bool) -> Iterator[Record]:
    """A task that has not ended when its job does was cancelled with it."""
    known, together = {task.index: task for task in tasks}, []
    open_state = "CANCELLED" if job.ended else "PENDING"
    for index in sorted(filter(job.request.has_task, chosen)) if chosen else job.request.indices():
        task = known.get(index)
        if task and task.state == "running":
            state = open_state if job.ended else "COMPLETING" if task.stopping else "RUNNING"
            yield Record(job, task, state, task.started or task.since, job.ended, (index,))
        elif task and task.state != "waiting":
            yield Record(job, task, _state(task), task.started, task.since, (index,))
        elif each_task or chosen or (task and (task.held_by or task.starts)):
            yield Record(job, task or Task(index, "waiting", 0), open_state, None, job.ended, (index,))
        else:
            together.append(index)
    if together:
        yield Record(job, Task(0, "waiting", 0), open_state, None, job.ended, tuple(together), is_group=True)


def _state(source: Job | Task) -> str:
    if source.state == "failed" and source.out_of_memory:
        return "OUT_OF_MEMORY"
    return _STATES.get(source.state) or source.state.upper()


@cache
def _unfinished() -> set[int]:
    return {job.id for job in client().jobs(unfinished=True).jobs}


@cache
def _directory(job: int) -> str:
    command = client().job(job).command
    return os.fsdecode(command.folder) if command else ""

"""Exports the history as a workload that `moorage simulate` replays."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

import msgspec

from moorage.accounting.database import Database
from moorage.accounting.lookup import decode_resources
from moorage.accounting.schema import JobRow, RunRow
from moorage.accounting.usage import owned
from moorage.engine.engine import Engine
from moorage.engine.views.partitions import read_partitions
from moorage.model.codec import encoder
from moorage.model.events import Configure, Event, SetNode, Submit, TaskGroup
from moorage.model.history import TraceCursor, TracePart, TraceQuery

_JOBS_PER_PART = 500


def cluster_lines(engine: Engine, nodes: bool) -> str:
    """The present configuration and nodes, with which a trace begins."""
    events: list[Event] = [Configure(at=0, yaml=engine.policy.text)]
    for partition in read_partitions(engine) if nodes else ():
        events += [SetNode(node.id, node.capacity, partition=partition.name, at=0) for node in partition.nodes()]
    return encoder.encode_lines(events).decode()


def job_lines(database: Database, query: TraceQuery, now: float) -> TracePart:
    """The next few of the jobs that were submitted in the period."""
    after = query.after or TraceCursor(query.since, "")
    jobs = database.select(
        JobRow,
        f"""SELECT * FROM jobs WHERE submitted >= :submitted AND (submitted > :submitted OR id > :after)
            AND submitted < :until AND {owned(query)} ORDER BY submitted, id LIMIT {_JOBS_PER_PART}""",
        submitted=after.submitted,
        after=after.job,
        until=query.until,
        user=query.user,
        queue=query.queue and query.queue.lower(),
    )
    runs: defaultdict[str, list[RunRow]] = defaultdict(list)
    for run in database.join(RunRow, [{"job": job.id} for job in jobs], ["job"]):
        runs[run.job].append(run)
    events = [event for job in jobs for event in _submissions(job, runs[job.id], now)]
    following = TraceCursor(jobs[-1].submitted, jobs[-1].id) if len(jobs) == _JOBS_PER_PART else None
    return TracePart(encoder.encode_lines(events).decode(), following)


def _submissions(job: JobRow, runs: list[RunRow], now: float) -> Iterator[Submit]:
    """A task arrives when its first wait began, and runs as long as its last attempt did, at its first size."""
    arrivals: defaultdict[tuple[float, bool], list[TaskGroup]] = defaultdict(list)
    runs.sort(key=lambda run: (len(run.task), run.task, run.attempt, run.part))
    for _, group in groupby((run for run in runs if (run.ended or now) >= job.submitted), attrgetter("task")):
        first, *_, last = 2 * (own := list(group))
        attempt = [run for run in own if run.attempt == last.attempt]
        duration = round(max(0, (now if last.ended is None else last.ended) - attempt[0].started), 3)
        # A start and a wait are each rounded, so arrivals that differ by that much are one.
        arrival = round(first.started - first.wait, 3)
        arrival = job.submitted if arrival < job.submitted + 0.002 else arrival
        resources = decode_resources(attempt[0].resources)
        limit = last.time_limit
        if limit is not None and last.cause != "timed-out":
            limit = max(limit, duration)  # A limit that is raised is stored only when the run ends.
        task = TaskGroup(resources, priority=last.priority, duration=duration, time_limit=limit, name=last.task)
        arrivals[job.submitted if first.gang else arrival, first.gang].append(task)
    groups = msgspec.json.decode(job.group_names, type=tuple[str, ...])
    tags = msgspec.json.decode(job.tags, type=dict[str, str]) | ({"name": job.name} if job.name else {})
    for (at, gang), tasks in sorted(arrivals.items()):
        submit = Submit(
            job.id, tasks, job.queue, job.user_name, groups, tags, gang, partition=job.partition_name, at=at
        )
        # The queue's defaults are in these figures already, and an administrator may have raised its time limit.
        yield msgspec.structs.replace(submit, as_requested=True)

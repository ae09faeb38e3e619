"""Choosing among very many jobs, in batches between which scheduling can go on."""

from collections.abc import Callable
from itertools import repeat
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Job, PastJob
from moorage.engine.views.jobs import ENDED, JobReader
from moorage.model.text.wording import search_text

BATCH_JOBS = 2000
Activity = Literal["waiting", "running", "active", "finished"]


class JobFilter(Struct, frozen=True):
    user: str | None = None
    queue: str | None = None
    """With the queues below it."""
    words: tuple[str, ...] = ()
    """Each must be in the job's `search_text`."""
    state: Activity | None = None


class JobBatch(Struct, frozen=True):
    """Most jobs are only counted, so none gets a reader until it is asked for."""

    partition: Partition
    records: list[Job | PastJob]

    def __len__(self) -> int:
        return len(self.records)

    def readers(self, start: int = 0, stop: int | None = None) -> list[JobReader]:
        return list(map(JobReader, repeat(self.partition), self.records[start:stop]))

    def where(self, matches: Callable[[JobReader], bool]) -> "JobBatch":
        return JobBatch(self.partition, [each.record for each in self.readers() if matches(each)])

    def matching(self, wanted: JobFilter) -> "JobBatch":
        jobs = self.records
        if wanted.user:
            jobs = [job for job in jobs if job.user == wanted.user]
        for word in wanted.words:
            jobs = [job for job in jobs if word in _search_text(job)]
        if wanted.state in ("active", "finished"):
            jobs = [job for job in jobs if (job.state in ENDED) is (wanted.state == "finished")]
        elif wanted.state == "waiting" and not self.partition.nominations:
            # A job that holds something for its only task runs, unless that task is nominated or a placeholder.
            jobs = [job for job in jobs if type(job) is Job and (not job.used or job.next_number > 1 or job.gangs)]
        batch = JobBatch(self.partition, jobs)
        if wanted.state in ("waiting", "running"):
            batch = batch.where(attrgetter(f"is_{wanted.state}"))
        if wanted.queue:
            prefix = f"{wanted.queue}."
            batch = batch.where(lambda job: f"{job.queue}.".startswith(prefix))
        return batch


def _search_text(job: Job | PastJob) -> str:
    if isinstance(job, PastJob):
        return search_text(job.id, job.user, job.queue, None)
    if job.search_text is None:
        job.search_text = search_text(job.id, job.user, job.queue.path, job.tags.get("name"))
    return job.search_text


def newest_first(partition: Partition, past: bool) -> list[JobBatch]:
    """The live jobs from the latest submission, or those that have ended from the latest end."""
    jobs = list[Job | PastJob](reversed(partition.past.values() if past else partition.jobs.values()))
    return [JobBatch(partition, jobs[start : start + BATCH_JOBS]) for start in range(0, len(jobs), BATCH_JOBS)]

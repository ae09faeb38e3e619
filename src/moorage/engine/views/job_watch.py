"""Following one live job from event to event, for the event log."""

from itertools import islice, takewhile

from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Job
from moorage.engine.vectors import Vector, larger_of
from moorage.engine.views.jobs import JobReader
from moorage.engine.views.queues import QueueReader
from moorage.model.reasons import JobState
from moorage.model.resources import Resources


class JobWatch:
    """`added_tasks` and `removed_tasks` tell what has changed since the last call of `catch_up`."""

    __slots__ = ("_job", "_last_change", "_next_number", "_partition", "_peak", "_size", "id", "queue")

    def __init__(self, reader: JobReader) -> None:
        assert isinstance(reader.record, Job)
        self._partition: Partition = reader.partition
        self._job = job = reader.record
        self._last_change = job.log[0]
        self._next_number = self._size = 0
        self._peak: Vector = 0
        self.id = job.id
        self.queue = QueueReader(reader.partition, job.queue)

    @property
    def is_gone(self) -> bool:
        return self._partition.jobs.get(self.id) is not self._job

    def reads(self, reader: JobReader | None) -> bool:
        return reader is not None and reader.record is self._job

    @property
    def failed(self) -> bool:
        return self._job.failed

    @property
    def peak(self) -> Resources:
        """The most of each type that the job has held."""
        return self._partition.lanes.unpack(self._peak)

    @property
    def removed_tasks(self) -> int:
        return self._size - len(self._job.tasks)

    def added_tasks(self, most: int) -> list[tuple[str, Resources]]:
        added = takewhile(lambda task: task.number >= self._next_number, reversed(self._job.tasks.values()))
        return [(task.name, task.shape.resources) for task in islice(added, most)][::-1]

    def is_aligned(self, task_name: str, at: float) -> bool | None:
        """Whether a task that started at `at` spans the fewest NUMA nodes. None if it was found running."""
        task = self._job.tasks[task_name]
        return task.grant.aligned if task.grant and task.started == at else None

    def catch_up(self) -> list[tuple[float, JobState]]:
        """Returns the job's new states, oldest first."""
        job, known = self._job, self._last_change
        self._size, self._next_number = len(job.tasks), job.next_number
        if job.used and job.used != self._peak:
            self._peak = larger_of(self._peak, job.used) if self._peak else job.used
        if job.log[-1] is known:
            return []
        self._last_change = job.log[-1]
        return list(takewhile(lambda change: change is not known, reversed(job.log)))[::-1]

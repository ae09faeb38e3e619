"""The SQLite record of jobs.

Changes are staged and written in one transaction, so a burst pays for one sync. If the disk refuses them they
stay staged, and reads still see them. A damaged row costs only its own job or task.
"""

import logging
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from moorage.host.api.jobs import LOST, Command, Job, Listing, Owner, Request, Task
from moorage.host.api.protocol import ListJobs
from moorage.host.controller.schema import open_database, store_error
from moorage.model.codec import decoder, encoder
from moorage.runtime.outcomes import JobResult

T = TypeVar("T")

DAMAGED = "its row in the database is damaged"
_JOB_COLUMNS = "id, entry, user, queue, ended"

log = logging.getLogger(__name__)


class StoredJob(Struct, omit_defaults=True, gc=False):
    """A job, with what only the server needs to know of it."""

    job: Job
    owner: Owner
    queued: float | None = None
    """When it was submitted, or requeued after its end."""
    result: JobResult | None = field(default=None, name="verdict")
    """How it will end, if it is `stopping`."""
    stopping: bool = False
    """None of its tasks will start again."""
    restarting: bool = False
    """It is a gang whose tasks will all start again, once the last has stopped."""
    port: int | None = None
    """On which the tasks of its gang meet."""
    has_items: bool = False
    has_on_end: bool = False


class _JobOnly(Struct, gc=False):
    """A listing skips the rest of a `StoredJob`."""

    job: Job


_stored_jobs, _jobs_only, _tasks, _commands = decoder(StoredJob), decoder(_JobOnly), decoder(Task), decoder(Command)


class Store:
    def __init__(self, state: Path) -> None:
        self._path = state / "jobs.sqlite"
        self._changed_jobs: dict[int, StoredJob] = {}
        self._changed_tasks: dict[tuple[int, int], Task] = {}
        self._changed_metadata: dict[str, object] = {}
        self._db = open_database(self._path, was_used=(state / "logs").exists())

    def last_id(self) -> int:
        """Of all jobs that were ever stored, so that an expired job's id is not given out again."""
        return int(self._value("SELECT coalesce(max(seq), 0) FROM sqlite_sequence"))

    def add(self, stored: StoredJob, token: str, command: Command, items: Sequence[bytes]) -> None:
        """Store a new job at once, or not at all."""
        job = stored.job
        with self._transaction():
            self._db.execute(
                "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, NULL, ?)",
                (job.id, token, job.user, job.queue, job.state, encoder.encode(stored)),
            )
            self._db.execute("INSERT INTO commands VALUES (?, ?)", (job.id, encoder.encode(command)))
            self._db.executemany("INSERT INTO items VALUES (?, ?, ?)", ((job.id, *each) for each in enumerate(items)))

    def stage(self, stored: StoredJob, *tasks: Task) -> None:
        self._changed_jobs[stored.job.id] = stored
        for task in tasks:
            self._changed_tasks[stored.job.id, task.index] = task

    def stage_metadata(self, name: str, value: object) -> None:
        """None removes it."""
        self._changed_metadata[name] = value

    def commit(self) -> None:
        if not (self._changed_jobs or self._changed_metadata):
            return
        with self._transaction():
            self._db.executemany(
                "UPDATE jobs SET queue = ?, state = ?, ended = ?, entry = ? WHERE id = ?",
                (
                    (stored.job.queue, stored.job.state, stored.job.ended, encoder.encode(stored), job)
                    for job, stored in self._changed_jobs.items()
                ),
            )
            self._db.executemany(
                "REPLACE INTO tasks VALUES (?, ?, ?)",
                ((*key, encoder.encode(task)) for key, task in self._changed_tasks.items()),
            )
            self._db.executemany(
                "REPLACE INTO facts VALUES (?, ?)",
                ((name, encoder.encode(value)) for name, value in self._changed_metadata.items()),
            )
            removed = ((name,) for name, value in self._changed_metadata.items() if value is None)
            self._db.executemany("DELETE FROM facts WHERE name = ?", removed)
        self._changed_jobs, self._changed_tasks, self._changed_metadata = {}, {}, {}

    def metadata(self, name: str, kind: type[T]) -> T | None:
        row = self._value("SELECT value FROM facts WHERE name = ?", name)
        value = None if row is None else _decode(decoder(kind), row)
        if row is not None and value is None:
            log.warning("%s: the stored `%s` is damaged, and is ignored", self._path, name)
        return value

    def metadata_under(self, prefix: str, kind: type[T]) -> dict[str, T]:
        """By the rest of their names."""
        names = (name for (name,) in self._rows("SELECT name FROM facts WHERE instr(name, ?) = 1", prefix))
        return {name.removeprefix(prefix): value for name in names if (value := self.metadata(name, kind))}

    def stored_job(self, job: int) -> StoredJob | None:
        return next(self._select("id = ?", job), None)

    def id_for(self, token: str) -> int | None:
        job: int | None = self._value("SELECT id FROM jobs WHERE token = ?", token)
        return job

    def unfinished(self) -> list[StoredJob]:
        """A damaged one is marked as lost, in its other columns, so that what is left of its row stays."""
        found = list(self._select("ended IS NULL ORDER BY id"))
        for job in (stored.job for stored in found if stored.job.reason is DAMAGED):
            log.error("%s: job %s is lost, because %s", self._path, job.id, DAMAGED)
            with self._transaction():
                self._db.execute("UPDATE jobs SET state = 'lost', ended = ? WHERE id = ?", (job.ended, job.id))
        return [stored for stored in found if not stored.job.ended]

    def not_ended_before(self, moment: float) -> list[StoredJob]:
        return list(self._select("ended IS NULL OR ended >= ? ORDER BY id", moment))

    def encoded_command(self, job: int) -> bytes:
        return self._value("SELECT CAST(command AS BLOB) FROM commands WHERE job = ?", job) or b""

    def command(self, job: int) -> Command | None:
        return _decode(_commands, self.encoded_command(job))

    def item(self, job: int, index: int) -> bytes | None:
        item: bytes | None = self._value(
            "SELECT CAST(item AS BLOB) FROM items WHERE job = ? AND number = ?", job, index
        )
        return item

    def tasks(self, job: int) -> dict[int, Task]:
        rows = self._rows("SELECT number, task FROM tasks WHERE job = ?", job)
        stored = {
            index: _decode(_tasks, task) or Task(index, "lost", 0, exit_status=LOST, reason=DAMAGED)
            for index, task in rows
        }
        return stored | {index: task for (of, index), task in self._changed_tasks.items() if of == job}

    def tasks_with_logs(self, job: int) -> set[int]:
        """The first task's log also takes the output of `--on-end`, even if that task never ran."""
        stored = self.stored_job(job)
        return {*self.tasks(job), next(stored.job.request.indices()) if stored else 0}

    def listing(self, wanted: ListJobs) -> Listing:
        filters = {
            "user = ?": wanted.user,
            "state = ?": wanted.state,
            "instr(queue || '.', ?) = 1": wanted.queue and f"{wanted.queue}.",
            "id IN (SELECT value FROM json_each(?))": None if wanted.ids is None else str(list(wanted.ids)),
            "ended IS NULL AND ?": wanted.unfinished or None,
            "(ended IS NULL OR ended >= ?)": wanted.since,
            "CASE WHEN json_valid(CAST(entry AS TEXT)) THEN json_extract(CAST(entry AS TEXT), '$.job.name') = ? END": (
                wanted.name
            ),
        }
        given = {condition: value for condition, value in filters.items() if value is not None}
        matching, values = " AND ".join(["TRUE", *given]), list(given.values())
        if wanted.limit is None:
            rows, left_out = self._rows(f"SELECT {_JOB_COLUMNS} FROM jobs WHERE {matching}", *values), 0
        else:
            rows = []
            for part in (
                "state = 'running' ORDER BY id",
                "state = 'waiting' ORDER BY id",
                "ended > 0 ORDER BY ended DESC",
            ):
                query = f"SELECT {_JOB_COLUMNS} FROM jobs WHERE {matching} AND {part} LIMIT ?"
                rows += self._rows(query, *values, wanted.limit - len(rows))
            left_out = self._value(f"SELECT count(*) FROM jobs WHERE {matching}", *values) - len(rows)
        rows.sort()
        jobs = [(self._changed_jobs.get(row[0]) or _decode(_jobs_only, row[1]) or _damaged(*row)).job for row in rows]
        several = [job.id for job in jobs if job.request.count > 1 or job.request.index_ranges] if wanted.tasks else ()
        return Listing(jobs, left_out, {job: list(self.tasks(job).values()) for job in several})

    def ended_before(self, moment: float, limit: int) -> list[int]:
        return [job for (job,) in self._rows("SELECT id FROM jobs WHERE ended < ? LIMIT ?", moment, limit)]

    def remove(self, jobs: list[int]) -> None:
        """A job that has been requeued since it was chosen stays."""
        with self._transaction():
            self._db.executemany("DELETE FROM jobs WHERE id = ? AND ended IS NOT NULL", ((job,) for job in jobs))

    def close(self) -> None:
        self._db.close()

    def _select(self, clause: str, *values: object) -> Iterator[StoredJob]:
        for row in self._rows(f"SELECT {_JOB_COLUMNS} FROM jobs WHERE {clause}", *values):
            yield self._changed_jobs.get(row[0]) or _decode(_stored_jobs, row[1]) or _damaged(*row)

    def _value(self, query: str, *values: object) -> Any:
        rows = self._rows(query, *values)
        return rows[0][0] if rows else None

    def _rows(self, query: str, *values: object) -> list[Any]:
        try:
            return self._db.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise store_error(self._path, error) from None

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._db:
                yield
        except sqlite3.Error as error:
            raise store_error(self._path, error) from None


def _decode(kind: "msgspec.json.Decoder[T]", row: bytes) -> T | None:
    try:
        return kind.decode(row)
    except (msgspec.DecodeError, UnicodeError, TypeError):
        return None


def _damaged(id: int, _: object, user: str, queue: str, ended: float | None) -> StoredJob:
    """What the other columns say of a job. It has no owner, so that nothing can be run in anybody's name."""
    ended = ended or time.time()
    job = Job(id, "?", user, queue, Request(), ended, state="lost", ended=ended, exit_status=LOST, reason=DAMAGED)
    return StoredJob(job, Owner(user, -1, -1, (), ()))

"""The SQLite record of jobs.

Changes are gathered and written in one transaction, so a burst pays for one sync. If the disk refuses them they
stay gathered, and reads still see them.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, field

from moorage.host.api.jobs import Command, Job, Listing, Owner, Task
from moorage.host.api.protocol import ListJobs
from moorage.model.codec import decoder, encoder
from moorage.model.errors import MoorageError
from moorage.runtime.outcomes import JobResult

T = TypeVar("T")

FORMAT_VERSION = 1
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, token TEXT NOT NULL UNIQUE, user TEXT NOT NULL,
        queue TEXT NOT NULL, state TEXT NOT NULL, ended REAL, entry BLOB NOT NULL
    );
    CREATE INDEX jobs_by_state ON jobs (state, id, user, queue);
    CREATE INDEX jobs_by_end ON jobs (ended, user, queue, state);
    CREATE TABLE commands (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, command BLOB NOT NULL);
    CREATE TABLE tasks (
        job INTEGER REFERENCES jobs ON DELETE CASCADE, number INTEGER, task BLOB NOT NULL, PRIMARY KEY (job, number)
    ) WITHOUT ROWID;
    CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""


class StoredJob(Struct, gc=False):
    """A job, with what only the server needs to know of it."""

    job: Job
    owner: Owner
    queued: float | None = None
    """When it joined its queue; None while it waits for other jobs."""
    result: JobResult | None = field(default=None, name="verdict")
    """How it will end, once a task has failed or lost output, or it has been cancelled."""
    stopping: bool = False
    """None of its tasks will start again."""


class StoreError(MoorageError):
    pass


_stored_jobs, _tasks, _commands = decoder(StoredJob), decoder(Task), decoder(Command)


class Store:
    def __init__(self, state: Path) -> None:
        self._path = state / "jobs.sqlite"
        self._changed_jobs: dict[int, StoredJob] = {}
        self._changed_tasks: dict[tuple[int, int], Task] = {}
        self._changed_metadata: dict[str, object] = {}
        # It holds environments. SQLite gives its side files the same mode.
        os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
        with self._as_store_error():
            self._db = sqlite3.connect(self._path)
            for setting in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
                self._db.execute(f"PRAGMA {setting}")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._db.executescript(_SCHEMA)
            elif version != FORMAT_VERSION:
                raise StoreError(f"{self._path} has format {version}, which needs a newer Moorage")

    def last_id(self) -> int:
        """Of all jobs that were ever stored, so that an expired job's id is not given out again."""
        last: int = self._db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence").fetchone()[0]
        return last

    def add(self, stored: StoredJob, token: str, command: Command) -> None:
        """Store a new job at once, or not at all."""
        job = stored.job
        with self._as_store_error(), self._db:
            self._db.execute(
                "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, NULL, ?)",
                (job.id, token, job.user, job.queue, job.state, encoder.encode(stored)),
            )
            self._db.execute("INSERT INTO commands VALUES (?, ?)", (job.id, encoder.encode(command)))

    def stage(self, stored: StoredJob, task: Task | None = None) -> None:
        self._changed_jobs[stored.job.id] = stored
        if task:
            self._changed_tasks[stored.job.id, task.index] = task

    def stage_metadata(self, name: str, value: object) -> None:
        self._changed_metadata[name] = value

    def commit(self) -> None:
        if not (self._changed_jobs or self._changed_metadata):
            return
        with self._as_store_error(), self._db:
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
        self._changed_jobs, self._changed_tasks, self._changed_metadata = {}, {}, {}

    def metadata(self, name: str, kind: type[T]) -> T | None:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return decoder(kind).decode(row[0]) if row else None

    def stored(self, job: int) -> StoredJob | None:
        return next(self._select("id = ?", job), None)

    def id_for(self, token: str) -> int | None:
        row = self._db.execute("SELECT id FROM jobs WHERE token = ?", (token,)).fetchone()
        return row[0] if row else None

    def unfinished(self) -> list[StoredJob]:
        return list(self._select("ended IS NULL ORDER BY id"))

    def command(self, job: int) -> Command:
        return _commands.decode(self._db.execute("SELECT command FROM commands WHERE job = ?", (job,)).fetchone()[0])

    def tasks(self, job: int) -> dict[int, Task]:
        rows = self._db.execute("SELECT number, task FROM tasks WHERE job = ?", (job,))
        stored = {index: _tasks.decode(task) for index, task in rows}
        return stored | {index: task for (of, index), task in self._changed_tasks.items() if of == job}

    def listing(self, wanted: ListJobs) -> Listing:
        conditions, values = ["TRUE"], []
        for column, value in (("user", wanted.user), ("state", wanted.state)):
            if value is not None:
                conditions.append(f"{column} = ?")
                values.append(value)
        if wanted.queue is not None:
            conditions.append("instr(queue || '.', ?) = 1")
            values.append(f"{wanted.queue}.")
        matching = " AND ".join(conditions)
        (total,) = self._db.execute(f"SELECT count(*) FROM jobs WHERE {matching}", values).fetchone()
        limit = total if wanted.limit is None else wanted.limit
        jobs: list[Job] = []
        for part in ("state = 'running' ORDER BY id", "state = 'waiting' ORDER BY id", "ended > 0 ORDER BY ended DESC"):
            jobs += [
                stored.job for stored in self._select(f"{matching} AND {part} LIMIT ?", *values, limit - len(jobs))
            ]
        return Listing(sorted(jobs, key=lambda job: job.id), total - len(jobs))

    def ended_before(self, moment: float, limit: int) -> list[int]:
        return [job for (job,) in self._db.execute("SELECT id FROM jobs WHERE ended < ? LIMIT ?", (moment, limit))]

    def remove(self, jobs: list[int]) -> None:
        with self._as_store_error(), self._db:
            self._db.executemany("DELETE FROM jobs WHERE id = ?", ((job,) for job in jobs))

    def close(self) -> None:
        self._db.close()

    def _select(self, clause: str, *values: object) -> Iterator[StoredJob]:
        for job, stored in self._db.execute(f"SELECT id, entry FROM jobs WHERE {clause}", values).fetchall():
            yield self._changed_jobs.get(job) or _stored_jobs.decode(stored)

    @contextmanager
    def _as_store_error(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreError(f"{self._path}: {error}") from None

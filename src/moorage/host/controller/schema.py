"""Opens the database of jobs: checks that it is whole, and brings it to the current format."""

import logging
import os
import sqlite3
from pathlib import Path

from moorage.model.errors import MoorageError

# Each script takes the database from the format of its position to the next.
_MIGRATIONS = (
    """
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
    """,
    # In format 1, a running task with a reason was being preempted.
    """
    CREATE TABLE items (
        job INTEGER REFERENCES jobs ON DELETE CASCADE, number INTEGER, item BLOB NOT NULL, PRIMARY KEY (job, number)
    ) WITHOUT ROWID;
    UPDATE tasks SET task = CAST(json_set(CAST(task AS TEXT), '$.stopping', 'preempt') AS BLOB)
    WHERE job IN (SELECT id FROM jobs WHERE state = 'running') AND CASE WHEN json_valid(CAST(task AS TEXT)) THEN
        json_extract(CAST(task AS TEXT), '$.state') = 'running' AND json_type(CAST(task AS TEXT), '$.reason') = 'text'
    END;
    """,
)
FORMAT_VERSION = len(_MIGRATIONS)

log = logging.getLogger(__name__)


class StoreError(MoorageError):
    pass


def store_error(path: Path, error: sqlite3.Error) -> StoreError:
    """SQLite raises the base class itself for a file that is corrupt, or no database."""
    return _damaged(path, str(error)) if type(error) is sqlite3.DatabaseError else StoreError(f"{path}: {error}")


def open_database(path: Path, *, was_used: bool) -> sqlite3.Connection:
    """`was_used` says that a server has run on this state, so that an empty file has lost its jobs."""
    if not path.exists():
        if was_used:
            log.warning("%s is missing, so the server starts without the jobs that it held", path)
        _create(path)
    elif was_used and not path.stat().st_size:
        raise _damaged(path, "it is empty")
    return _connect(path)


def _create(path: Path) -> None:
    """It appears whole or not at all. It holds environments, and SQLite gives its side files the same mode."""
    new = path.with_suffix(".new")
    for unfinished in path.parent.glob(f"{new.name}*"):
        unfinished.unlink()
    for side_file in path.parent.glob(f"{path.name}-*"):
        # The write-ahead log of a database that was moved away may hold its latest jobs.
        side_file.replace(side_file.with_name(f"old-{side_file.name}"))
    os.close(os.open(new, os.O_RDWR | os.O_CREAT, 0o600))
    _connect(new).close()
    new.rename(path)


def _connect(path: Path) -> sqlite3.Connection:
    try:
        database = sqlite3.connect(path)
        for setting in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
            database.execute(f"PRAGMA {setting}")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise StoreError(f"{path} has format {version}, which needs a newer Moorage")
        if steps := _MIGRATIONS[version:]:
            database.executescript(f"BEGIN; {''.join(steps)} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")
    except sqlite3.Error as error:
        raise store_error(path, error) from None
    return database


def _damaged(path: Path, cause: str) -> StoreError:
    return StoreError(
        f"{path} is damaged: {cause}. Restore it from a backup, or move it away to start without its jobs. Either way "
        "running tasks keep their CPUs and GPUs, logs stay, and no id that has a log is used again"
    )

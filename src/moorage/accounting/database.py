"""SQLite and PostgreSQL behind one small interface. Parameters are written `:name`.

Rows travel in both directions as one JSON text for each statement. A call for each row would take the GIL back from
the scheduler each time, and on PostgreSQL would cost a round trip.
"""

import os
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from moorage.accounting.schema import FORMAT_VERSION, TABLES, Row, State
from moorage.model.errors import MoorageError

R = TypeVar("R", bound=msgspec.Struct)
W = TypeVar("W", bound=Row)
Location = Path | str
"""An SQLite file, or a PostgreSQL connection string."""

_NUL = re.compile(r"\\\\|(\\u0000)")
# A container may have no writable directory for temporary files.
_PRAGMAS = f"""PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {64 << 20}; PRAGMA synchronous = NORMAL;
    PRAGMA temp_store = MEMORY"""
_WRITE_LOCK = 0x6D6F6F72


class HistoryError(MoorageError):
    def __init__(self, message: str, transient: bool = True) -> None:
        super().__init__(f"the history database is unavailable: {message}")
        self.transient = transient
        """The same statements may succeed later."""


class Database(ABC):
    """One connection, for one thread at a time."""

    _errors: type[Exception]
    _data_errors: tuple[type[Exception], ...]
    _connection: Any

    @abstractmethod
    def execute(self, sql: str, /, **parameters: object) -> Any:
        """Returns a cursor."""

    @abstractmethod
    def given(self, kind: type[Row], columns: Sequence[str] = ()) -> str:
        """SQL for a table named `given` that holds the parameter `rows`, which `encode_rows` makes."""

    @abstractmethod
    def _as_json(self, sql: str, columns: Sequence[str]) -> str: ...

    @abstractmethod
    def _begin(self, write: bool) -> None: ...

    @abstractmethod
    def _has_tables(self) -> bool: ...

    def select(self, kind: type[R], sql: str, /, **parameters: object) -> list[R]:
        (text,) = self.execute(self._as_json(sql, kind.__struct_fields__), **parameters).fetchone()
        return msgspec.json.decode(text or "[]", type=list[kind], strict=False)  # type: ignore[valid-type]

    def value(self, sql: str, /, **parameters: object) -> Any:
        return self.execute(sql, **parameters).fetchone()[0]

    def insert(self, rows: Sequence[Row], on_conflict: str = "") -> None:
        if rows:
            kind = type(rows[0])
            columns = ", ".join(kind.__struct_fields__)
            sql = f"INSERT INTO {kind.table} ({columns}) SELECT {columns} FROM {self.given(kind)} WHERE TRUE"
            self.execute(f"{sql} ON CONFLICT {on_conflict}" if on_conflict else sql, rows=encode_rows(rows))

    def join(self, kind: type[W], keys: Sequence[object], columns: Sequence[str], condition: str = "TRUE") -> list[W]:
        """The rows that equal one of `keys` in `columns`."""
        if not keys:
            return []
        table = kind.table
        equal = " AND ".join(f"{table}.{name} = given.{name}" for name in columns)
        sql = f"SELECT {table}.* FROM {self.given(kind, columns)} CROSS JOIN {table} WHERE {equal} AND {condition}"
        return self.select(kind, sql, rows=encode_rows(keys))

    def state(self) -> State:
        return self.select(State, "SELECT * FROM history")[0]

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[None]:
        """Reads see one moment, and writers take turns. After an error, close the database."""
        try:
            self._begin(write)
            yield
            self.execute("COMMIT")
        except (self._errors, msgspec.DecodeError) as error:
            raise HistoryError(_first_line(error), transient=not isinstance(error, self._data_errors)) from None

    def close(self) -> None:
        self._connection.close()

    def create_tables(self) -> None:
        with self.transaction():
            exists = self._has_tables()
        with self.transaction(write=not exists):
            for statement in () if self._has_tables() else TABLES:
                self.execute(statement)
            if (version := self.value("SELECT max(version) FROM history")) != FORMAT_VERSION:
                raise HistoryError(f"it has format {version}, and this Moorage reads format {FORMAT_VERSION}")


class _Sqlite(Database):
    _errors, _data_errors = sqlite3.Error, (sqlite3.IntegrityError, sqlite3.DataError)

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            path.chmod(0o600)  # SQLite gives its side files the same mode.
            self._connection.executescript(_PRAGMAS)
        except (OSError, sqlite3.Error) as error:
            raise HistoryError(f"{os.fspath(path)}: {getattr(error, 'strerror', error)}") from None

    def execute(self, sql: str, /, **parameters: object) -> Any:
        sql = sql.replace("least(", "min(").replace("greatest(", "max(").replace("strpos(", "instr(")
        return self._connection.execute(sql, _without_nul(parameters))

    def given(self, kind: type[Row], columns: Sequence[str] = ()) -> str:
        fields = ", ".join(f"json_extract(value, '$.{name}') AS {name}" for name in columns or kind.__struct_fields__)
        # Without the OFFSET, SQLite would merge the two queries and write out each row's text again for each column.
        return f"(SELECT {fields} FROM (SELECT value FROM json_each(:rows) LIMIT -1 OFFSET 0)) AS given"

    def _as_json(self, sql: str, columns: Sequence[str]) -> str:
        fields = ", ".join(f"'{name}', {name}" for name in columns)
        # With a LIMIT, SQLite keeps the order of a subquery.
        return f"SELECT json_group_array(json_object({fields})) FROM (SELECT * FROM ({sql}) LIMIT -1)"

    def _begin(self, write: bool) -> None:
        self.execute("BEGIN IMMEDIATE" if write else "BEGIN")

    def _has_tables(self) -> bool:
        return bool(self.value("SELECT count(*) FROM sqlite_master WHERE name = 'history'"))


class _Postgres(Database):
    def __init__(self, address: str) -> None:
        try:
            import psycopg
        except ImportError:
            raise HistoryError("PostgreSQL needs psycopg; install it with: pip install 'moorage[kubernetes]'") from None
        self._errors = psycopg.Error
        self._data_errors = psycopg.IntegrityError, psycopg.DataError, psycopg.errors.ProgramLimitExceeded
        try:
            # The timeouts notice a server that has vanished. Prepared statements would not pass a connection pooler.
            self._connection = psycopg.connect(
                address,
                autocommit=True,
                prepare_threshold=None,
                client_encoding="utf8",
                connect_timeout=10,
                keepalives_idle=20,
                tcp_user_timeout=60_000,
            )
        except psycopg.ProgrammingError:
            # Its message would quote the address, with the password.
            raise HistoryError("its address is not valid; write postgresql://USER:PASSWORD@HOST/DATABASE") from None
        except psycopg.Error as error:
            raise HistoryError(_first_line(error)) from None

    def execute(self, sql: str, /, **parameters: object) -> Any:
        sql = re.sub(r":(\w+)", r"%(\1)s", sql.replace(" WITHOUT ROWID", "").replace("CROSS JOIN", ","))
        return self._connection.execute(sql, _without_nul(parameters))

    def given(self, kind: type[Row], columns: Sequence[str] = ()) -> str:
        return f"json_populate_recordset(CAST(NULL AS {kind.table}), CAST(:rows AS json)) AS given"

    def _as_json(self, sql: str, columns: Sequence[str]) -> str:
        return f"SELECT CAST(json_agg(found) AS text) FROM ({sql}) AS found"

    def _begin(self, write: bool) -> None:
        if write:
            self.execute("BEGIN")
            # The timeout frees the lock if a leader freezes while it holds it.
            self.execute("SET LOCAL idle_in_transaction_session_timeout = '60s'")
            self.execute(f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})")
        else:
            self.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            self.execute("SET LOCAL statement_timeout = '60s'")
        # Every query is written for an index. Misled by estimates, the planner would read all runs for a few jobs'.
        for setting in "enable_seqscan", "enable_hashjoin", "enable_mergejoin", "jit":
            self.execute(f"SET LOCAL {setting} = off")

    def _has_tables(self) -> bool:
        return bool(self.value("SELECT to_regclass('history') IS NOT NULL"))


def open_database(location: Location) -> Database:
    """Makes the tables if there are none. Raises HistoryError."""
    database = _Sqlite(location) if isinstance(location, Path) else _Postgres(location)
    try:
        database.create_tables()
    except HistoryError:
        database.close()
        raise
    return database


def encode_rows(rows: Sequence[object]) -> str:
    """PostgreSQL's text cannot hold NUL, and SQLite's would end there, so it becomes the replacement character."""
    text = msgspec.json.encode(rows).decode()
    return _NUL.sub(lambda found: "\ufffd" if found[1] else found[0], text) if "\\u0000" in text else text


def _without_nul(parameters: Mapping[str, object]) -> dict[str, object]:
    return {name: v.replace("\0", "\ufffd") if isinstance(v, str) else v for name, v in parameters.items()}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]

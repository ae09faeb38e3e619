"""Stores runs so that no second is counted twice, whatever restarts and failovers make an engine report again."""

from collections.abc import Iterable, Sequence

from moorage.accounting.database import Database
from moorage.accounting.rollup import Rollup
from moorage.accounting.rows import resources_json, run_row, to_json
from moorage.accounting.schema import RunRow, span_of
from moorage.model.decisions import Preempt
from moorage.model.runs import Run

TaskKey = tuple[str, str]

# After a restart a driver reports a start as its world has it, which may be a little later than the engine chose it.
_START_SLACK = 5
_CHANGING = ("ended", "span", "devices", "priority", "time_limit", "cause", "exit_status", "evicted", "lost", "latest")


class RunWriter:
    """The changes of one transaction. Each task's latest row is read from the database, so nothing is cached."""

    def __init__(self, database: Database, records: Sequence[Run | Preempt]) -> None:
        self._database = database
        self._changed: dict[tuple[str, str, int, int], RunRow] = {}
        self._rollup = Rollup()
        self._lost_attempts: list[RunRow] = []
        self._latest = self._read_latest({(record.job, record.task) for record in records})
        self._unconfirmed: dict[TaskKey, RunRow] = {}
        self._last_known = 0.0

    @property
    def changed(self) -> Iterable[RunRow]:
        return self._changed.values()

    def take_over(self, last_known: float) -> None:
        """The runs that an earlier writer left open go on only if this batch reports them."""
        self._last_known = last_known
        for row in self._database.select(RunRow, "SELECT * FROM runs WHERE span = 0"):
            key = row.job, row.task
            self._unconfirmed[key] = self._latest.setdefault(key, row)

    def end_unconfirmed(self) -> bool:
        """Returns whether there were any."""
        for row in (rows := list(self._unconfirmed.values())):
            self._end(row, self._last_known, "unknown")
        return bool(rows)

    def add(self, run: Run, now: float) -> None:
        row = self._latest.get((run.job, run.task))
        if run.end is None:
            self._start(run, row, now)
            return
        if row is None or (row.ended is not None and row.ended < round(run.end, 3)):
            row = self._open(run, row)  # An imported run comes without a record of its start.
        if row.ended is None:
            row.devices, row.exit_status = to_json(run.devices), run.exit_status
            row.priority, row.time_limit = run.spec.priority, run.spec.time_limit
            self._end(row, run.end, run.cause or "ended")

    def evicted(self, eviction: Preempt) -> None:
        """Noted in the row, because an engine that restarts meanwhile no longer knows why the task is stopping."""
        row = self._latest.get((eviction.job, eviction.task))
        if row and row.ended is None:
            row.evicted = True
            self._change(row)

    def write(self) -> None:
        database = self._database
        changes = ", ".join(f"{name} = excluded.{name}" for name in _CHANGING)
        on_conflict = f"(job, task, attempt, part) DO UPDATE SET {changes}"
        database.insert(list(self.changed), on_conflict)
        if self._lost_attempts:
            earlier = database.join(RunRow, self._lost_attempts, ("job", "task", "attempt"), "NOT runs.lost")
            for row in earlier:
                row.lost = True
                self._rollup.add_as_lost(row)
            database.insert(earlier, on_conflict)
        self._rollup.write(database)

    def _start(self, run: Run, row: RunRow | None, now: float) -> None:
        if row and row.ended is None:
            if row.node != run.node or run.start > self._last_known + _START_SLACK:
                self._end(row, self._last_known, "unknown")
            elif row.resources != resources_json(run.resources):
                self._end(row, now, "resized")
            else:
                self._unconfirmed.pop((run.job, run.task), None)
                return
        self._open(run, row)

    def _open(self, run: Run, before: RunRow | None) -> RunRow:
        start = run.start
        if before is None:
            row = run_row(run, run.attempt, 0, start)
        else:
            assert before.ended is not None
            # A run that began before the previous one ended is that one again, resized or reported anew.
            if before.cause == "resized" or round(start, 3) < before.ended:
                row = run_row(run, before.attempt, before.part + 1, max(start, before.ended))
                row.evicted = before.evicted
            else:
                row = run_row(run, before.attempt + 1, 0, start)
            before.latest = False
            self._change(before)
        self._latest[run.job, run.task] = row
        self._change(row)
        return row

    def _end(self, row: RunRow, at: float, cause: str) -> None:
        if row.evicted and cause not in ("completed", "resized"):
            cause = "preempted"
        row.ended = max(row.started, round(at, 3))
        row.span, row.cause, row.lost = span_of(row.ended - row.started), cause, cause == "preempted"
        if row.lost and row.part:
            self._lost_attempts.append(row)
        self._unconfirmed.pop((row.job, row.task), None)
        self._rollup.add(row)
        self._change(row)

    def _change(self, row: RunRow) -> None:
        self._changed[row.job, row.task, row.attempt, row.part] = row

    def _read_latest(self, keys: set[TaskKey]) -> dict[TaskKey, RunRow]:
        wanted = [{"job": job, "task": task} for job, task in keys]
        rows = self._database.join(RunRow, wanted, ("job", "task"), "runs.latest")
        return {(row.job, row.task): row for row in rows}

"""The submit time, run time and real wait of the jobs of a table, from whichever time columns it has."""

from collections.abc import Collection
from math import inf
from typing import Any

from moorage.simulator.input.traces.trace import UNIX_TIME_FROM, BadRow, Trace, TraceJob


class JobTimes:
    """A job with an end and no start ran before the trace began. One with a start and no end ran after it ended."""

    def __init__(self, fields: Collection[str]) -> None:
        self._fields = set(fields)
        self.optional = {"wait"}
        """The fields without which a job can be replayed."""
        if "duration" in fields:
            self.optional.add("end")
        if "submit" in fields and ("duration" in fields or "end" not in fields):
            self.optional.add("start")
        self._jobs: list[TraceJob] = []
        self._at_edges: list[tuple[int, TraceJob, float, float]] = []
        """The line, job, start and end, of which one or both are infinite."""
        self._first, self._last = inf, -inf

    def add(self, line: int, job: TraceJob, values: dict[str, Any]) -> None:
        """Raises BadRow."""
        fields = self._fields
        submit, start, duration = values.get("submit"), values.get("start"), values.get("duration")
        job.wait = values.get("wait")
        if job.wait is None and submit is not None and start is not None and 0 <= start - submit < UNIX_TIME_FROM:
            job.wait = start - submit
        if "submit" not in fields:
            submit = start if "start" in fields else 0.0
        if duration is None and "end" in fields:
            self._add_by_end(line, job, submit, start if "start" in fields else submit, values.get("end"))
            return
        if submit is None:
            raise BadRow("there is no submit time")
        if duration is None and "duration" in fields:
            raise BadRow("there is no run time")
        job.submit, job.duration = submit, duration
        self._jobs.append(job)

    def _add_by_end(
        self, line: int, job: TraceJob, submit: float | None, start: float | None, end: float | None
    ) -> None:
        known = [time for time in (submit, start, end) if time is not None]
        self._first, self._last = min([self._first, *known]), max([self._last, *known])
        if "duration" in self._fields and (start is None or (end is None and "start" not in self._fields)):
            raise BadRow("there is no run time")
        if start is None and submit is not None:
            raise BadRow("the job never started")
        if start is None or end is None or submit is None:
            job.submit = -inf if submit is None else submit
            self._at_edges.append((line, job, -inf if start is None else start, inf if end is None else end))
        elif end < start:
            raise BadRow("the job ends before it starts")
        else:
            job.submit, job.duration = submit, end - start
        self._jobs.append(job)

    def finish(self, trace: Trace) -> None:
        """Give the trace its jobs, now that its first and last instants are known."""
        trace.jobs = self._jobs
        if self._at_edges:
            self._cut_at_edges(trace)

    def _cut_at_edges(self, trace: Trace) -> None:
        whole = [job for job in trace.jobs if job.duration is not None]
        first = min([self._first, *(job.submit for job in whole)])
        last = max([self._last, *(job.submit + (job.wait or 0) + (job.duration or 0) for job in whole)])
        first = first if first > UNIX_TIME_FROM else 0.0
        # A row with no time at all is a job that spans the trace only if other rows show that the trace is cut.
        is_cut = any((start == -inf) != (end == inf) for _, _, start, end in self._at_edges)
        before = after = 0
        for line, job, start, end in self._at_edges:
            if end < start or not (is_cut or start > -inf):
                trace.skip(line, "the job ends before it starts" if end < start else "there is no submit time")
                continue
            before += job.submit == -inf
            after += end == inf
            job.submit, job.duration = max(job.submit, first), min(end, last) - max(start, first)
        trace.jobs = [job for job in trace.jobs if job.duration is not None]
        if before:
            trace.notes.append(f"Jobs with no submit time are taken to be there when the trace begins: {before:,}.")
        if after:
            trace.notes.append(f"Jobs with no end time run until the last instant of the trace: {after:,}.")

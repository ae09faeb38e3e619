"""Jobs as HTTP shows them: the engine has those that are active, and the history those that have ended."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import cast, get_args

from msgspec.structs import asdict, replace

from moorage.accounting import lookup
from moorage.accounting.database import HistoryError
from moorage.accounting.history import History
from moorage.engine.views.job_batches import Activity, JobBatch, JobFilter
from moorage.engine.views.jobs import ENDED, JobReader, find_job
from moorage.engine.views.partitions import PartitionReader
from moorage.model.reasons import JobState
from moorage.model.views import JobPage, JobReport, Page
from moorage.runtime.loop import Runtime
from moorage.server.api.params import JobParams
from moorage.server.http.responses import Pacer

_MAX_SEARCH_WORDS = 10
_HISTORY_STATES = (None, "finished", "completed", "failed", "rejected")


class JobLists:
    def __init__(self, runtime: Runtime, history: History, pacer: Pacer) -> None:
        self._engine, self._outcomes, self._history, self._pacer = runtime.engine, runtime.outcomes, history, pacer

    def report(self, job: JobReader) -> JobReport:
        """From the engine and the driver alone."""
        report = JobReport(**asdict(job.view()))
        if (result := self._outcomes.of(job.id)) is None:
            return report
        state, message = self.state_of(job), result.message()
        return replace(report, state=state, message=message, outcome=result.outcome, exit_status=result.exit_status)

    def state_of(self, job: JobReader) -> JobState:
        return self._outcomes.true_state(job.id, job.state)

    async def find(self, job_id: str) -> JobReport | None:
        """Raises HistoryError only for a job that the engine does not know."""
        stored = None
        try:
            if not (self._history.warning and find_job(self._engine, job_id)):
                stored = await self._history.read(partial(lookup.job, job_id=job_id))
        except HistoryError:
            if not find_job(self._engine, job_id):
                raise
        job = find_job(self._engine, job_id)
        if job is None:
            return stored
        live = self.report(job)
        if stored is None or (stored.ended is None) != (live.ended is None):
            return live
        if live.ended is not None:
            return self._with_engine_state(stored)
        # After a restart the engine knows nothing of the job's tasks that had ended.
        started = min((at for at in (live.started, stored.started) if at is not None), default=None)
        return replace(live, started=started, completed=stored.completed, failed=stored.failed)

    async def page(self, query: JobParams, partitions: list[PartitionReader]) -> JobPage:
        """While the history is unavailable, the ended jobs are the few that the engine remembers."""
        jobs = [batch for each in partitions for batch in each.job_batches()]
        if query.state in _HISTORY_STATES and not self._history.warning:
            with suppress(HistoryError):
                active = await self._matching(query, jobs, JobFilter(state="active"))
                return await self._with_ended(query, active, partitions[0].name if query.partition else None)
        if query.state in _HISTORY_STATES:
            jobs += [batch for each in partitions for batch in each.job_batches(past=True)]
        page = await self._matching(query, jobs)
        return JobPage(page.items, page.total, page.offset)

    async def _with_ended(self, query: JobParams, first: Page[JobReport], partition: str | None) -> JobPage:
        wanted = lookup.JobFilter(
            partition=partition,
            queue=query.queue and query.queue.lower(),
            user=query.user,
            state=None if query.state == "finished" else query.state,
            outcome=query.outcome,
            words=_words(query),
            ended_before=query.ended_before,
        )
        offset, limit = max(0, query.offset - first.total), query.limit - len(first.items)
        ended = await self._history.read(partial(lookup.ended_jobs, wanted=wanted, offset=offset, limit=limit))
        shown = {job.id for job in first.items}  # One of them may have ended meanwhile.
        rest = [job if query.state else self._with_engine_state(job) for job in ended.items if job.id not in shown]
        return replace(ended, items=first.items + rest, total=first.total + ended.total, offset=query.offset)

    def _with_engine_state(self, stored: JobReport) -> JobReport:
        """A job is `completing` for as long as tasks may still be added to it."""
        job = find_job(self._engine, stored.id)
        is_completing = job and job.state == "completing" and stored.state == "completed"
        return replace(stored, state="completing") if is_completing else stored

    async def _matching(self, query: JobParams, batches: list[JobBatch], *more: JobFilter) -> Page[JobReport]:
        state = query.state if query.state in get_args(Activity) else None
        wanted = JobFilter(query.user, query.queue and query.queue.lower(), _words(query), cast(Activity, state))
        tests, shown, total = list(self._outcome_tests(query, state is None)), list[JobReader](), 0
        async for batch in self._pacer.over(batches):
            found = reduce(JobBatch.where, tests, reduce(JobBatch.matching, (wanted, *more), batch))
            shown += found.readers(max(0, query.offset - total), max(0, query.offset + query.limit - total))
            total += len(found)
        return Page([self.report(job) async for job in self._pacer.over(shown)], total, query.offset)

    def _outcome_tests(self, query: JobParams, by_state: bool) -> Iterator[Callable[[JobReader], bool]]:
        if (before := query.ended_before) is not None:
            yield lambda job: job.state in ENDED and (job.view(count_tasks=False).ended or before) < before
        if by_state and query.state:
            yield lambda job: self.state_of(job) == query.state
        if query.outcome:
            yield lambda job: (result := self._outcomes.of(job.id)) is not None and result.outcome == query.outcome


def _words(query: JobParams) -> tuple[str, ...]:
    return tuple(query.search.casefold().split()[:_MAX_SEARCH_WORDS])

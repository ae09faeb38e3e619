"""Jobs as HTTP shows them: the engine has those that are active, and the history those that have ended."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from msgspec.structs import asdict, replace

from moorage.accounting import lookup
from moorage.accounting.database import HistoryError
from moorage.accounting.history import History
from moorage.accounting.rows import search_text
from moorage.engine.views.jobs import ENDED, JobReader, find_job
from moorage.engine.views.partitions import PartitionReader
from moorage.model.reasons import JobState
from moorage.model.views import JobPage, JobReport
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
        jobs = [job for each in partitions for job in reversed(each.live_jobs())]
        if query.state in _HISTORY_STATES and not self._history.warning:
            with suppress(HistoryError):
                active = await self._matching(query, jobs, lambda job: job.state not in ENDED)
                return await self._with_ended(query, active, partitions[0].name if query.partition else None)
        if query.state in _HISTORY_STATES:
            jobs += [job for each in partitions for job in reversed(each.past_jobs())]
        page = await self._pacer.page(await self._matching(query, jobs), query.offset, query.limit, self.report)
        return JobPage(page.items, page.total, page.offset)

    async def _with_ended(self, query: JobParams, active: list[JobReader], partition: str | None) -> JobPage:
        first = await self._pacer.page(active, query.offset, query.limit, self.report)
        wanted = lookup.JobFilter(
            partition=partition,
            queue=query.queue and query.queue.lower(),
            user=query.user,
            state=None if query.state == "finished" else query.state,
            outcome=query.outcome,
            words=_words(query),
            ended_before=query.ended_before,
        )
        offset, limit = max(0, query.offset - len(active)), query.limit - len(first.items)
        ended = await self._history.read(partial(lookup.ended_jobs, wanted=wanted, offset=offset, limit=limit))
        shown = {job.id for job in first.items}  # One of them may have ended meanwhile.
        rest = [job if query.state else self._with_engine_state(job) for job in ended.items if job.id not in shown]
        return replace(ended, items=first.items + rest, total=first.total + ended.total, offset=query.offset)

    def _with_engine_state(self, stored: JobReport) -> JobReport:
        """A job is `completing` for as long as tasks may still be added to it."""
        job = find_job(self._engine, stored.id)
        is_completing = job and job.state == "completing" and stored.state == "completed"
        return replace(stored, state="completing") if is_completing else stored

    async def _matching(
        self, query: JobParams, jobs: list[JobReader], *more: Callable[[JobReader], bool]
    ) -> list[JobReader]:
        for matches in (*self._filters(query), *more):
            jobs = await self._pacer.filter(jobs, matches)
        return jobs

    def _filters(self, query: JobParams) -> Iterator[Callable[[JobReader], bool]]:
        if (before := query.ended_before) is not None:
            yield lambda job: job.state in ENDED and (job.view(count_tasks=False).ended or before) < before
        if query.user:
            yield lambda job: job.user == query.user
        if query.state == "waiting":
            yield lambda job: job.is_waiting
        elif query.state == "running":
            yield lambda job: job.is_running
        elif query.state in ("active", "finished"):
            yield lambda job: (job.state in ENDED) == (query.state == "finished")
        elif query.state:
            yield lambda job: self.state_of(job) == query.state
        if query.outcome:
            yield lambda job: (result := self._outcomes.of(job.id)) is not None and result.outcome == query.outcome
        if query.queue:
            prefix = f"{query.queue.lower()}."
            yield lambda job: f"{job.queue}.".startswith(prefix)
        for word in _words(query):
            yield partial(_mentions, word)


def _words(query: JobParams) -> tuple[str, ...]:
    return tuple(query.search.casefold().split()[:_MAX_SEARCH_WORDS])


def _mentions(word: str, job: JobReader) -> bool:
    return word in search_text(job.id, job.user, job.queue, job.tags.get("name"))

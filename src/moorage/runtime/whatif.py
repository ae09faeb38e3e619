"""Asks a forked copy of a live engine what would happen."""

import asyncio
import time
from math import inf

from msgspec import Struct

from moorage.engine import preview
from moorage.engine.views.jobs import cost_of_explaining
from moorage.model.events import Submit
from moorage.model.reasons import Cause, Explanation
from moorage.model.views import ConfigPreview, DryRun
from moorage.runtime.forked import Busy, ForkedCall, run_forked
from moorage.runtime.loop import Runtime

CONFIG_HORIZON = 86_400.0
JOB_HORIZON = 30 * 86_400.0
_MAX_RECORDS_WITHOUT_FORK = 5000
"""Reading more records than this would hold up scheduling for longer than making a copy does."""
_SECONDS_FOR_CAUSES = 0.08
_FORECAST_SECONDS = 30.0
"""For how long a page shows one expected start before another is worked out."""
_MAX_FORECASTS = 100


class _Forecast(Struct):
    """A job's expected starts, by the first task of each of its waits."""

    asked: float
    task: asyncio.Task[None] | None = None
    starts: dict[str, float] | None = None


class Explainer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._one_at_a_time = asyncio.Lock()
        self._one_playback_at_a_time = asyncio.Lock()
        self._forecasts: dict[str, _Forecast] = {}

    async def explain(self, job: str) -> Explanation | None:
        """As of now, which on an idle engine is later than its last event."""
        engine, now = self._runtime.engine, self._runtime.now()
        if self._is_quick([job]):
            explanation = preview.explain_at(engine, job, now, look_ahead=False)
            if not (explanation and preview.may_have_expected_start(engine, explanation)):
                return explanation
        async with self._one_playback_at_a_time:
            return await run_forked(lambda: preview.explain_at(engine, job, self._runtime.now(), look_ahead=True))

    async def explain_at_once(self, job: str) -> tuple[Explanation | None, bool]:
        """For a page that asks again and again. Also says whether the expected start is still being worked out.

        Playing the future of a large cluster takes seconds, so that goes on in the background.
        """
        if self._is_quick([job]):
            return await self.explain(job), False
        engine = self._runtime.engine
        async with self._one_at_a_time:
            explanation = await run_forked(lambda: preview.explain_at(engine, job, self._runtime.now(), False))
        if not (explanation and preview.may_have_expected_start(engine, explanation)):
            return explanation, False
        starts = self._forecast(job).starts
        return (explanation, True) if starts is None else (explanation.with_starts(starts), False)

    async def causes(self, jobs: list[str]) -> dict[str, Cause]:
        """The binding cause of each job that waits. Jobs that there is no time for are left out."""

        def find() -> dict[str, Cause]:
            deadline, found = time.thread_time() + _SECONDS_FOR_CAUSES, {}
            for job, cause in self._runtime.engine.causes(jobs):
                found[job] = cause
                if time.thread_time() > deadline:
                    break
            return found

        if self._is_quick(jobs):
            return find()
        async with self._one_at_a_time:
            return await run_forked(find)

    def _is_quick(self, jobs: list[str]) -> bool:
        return sum(cost_of_explaining(self._runtime.engine, job) for job in jobs) <= _MAX_RECORDS_WITHOUT_FORK

    def _forecast(self, job: str) -> _Forecast:
        now, forecasts = self._runtime.now(), self._forecasts
        forecast = forecasts.setdefault(job, _Forecast(-inf))
        if len(forecasts) > _MAX_FORECASTS:
            del forecasts[next(iter(forecasts))]
        # None waits for its turn, so that pages which have been closed leave no work behind.
        if now - forecast.asked > _FORECAST_SECONDS and not self._one_playback_at_a_time.locked():
            forecast.asked, forecast.task = now, asyncio.create_task(self._play(job, forecast))
        return forecast

    async def _play(self, job: str, forecast: _Forecast) -> None:
        try:
            explanation = await self.explain(job)
        except Busy:
            return
        waits = explanation.waits if explanation else ()
        forecast.starts = {wait.tasks[0]: wait.expected_start for wait in waits if wait.expected_start is not None}


async def preview_config(runtime: Runtime, yaml: str, horizon: float = CONFIG_HORIZON) -> ConfigPreview:
    """What loading `yaml` now would change. Raises MoorageError if it would be refused."""
    engine, now = runtime.engine, runtime.now()

    def compare_futures() -> ConfigPreview:
        unchanged = ForkedCall(lambda: preview.future_of(engine, now, now + horizon))
        try:
            changed = preview.future_of(engine, now, now + horizon, yaml)
        except BaseException:
            unchanged.abandon()
            raise
        return preview.difference(now, unchanged.result(), changed)

    return await run_forked(compare_futures)


async def dry_run(runtime: Runtime, job: Submit, horizon: float = JOB_HORIZON) -> DryRun:
    """Where and when `job` would start if it were submitted now."""
    now = runtime.now()
    return await run_forked(lambda: preview.try_job(runtime.engine, job, now, now + horizon))

"""Asks a forked copy of a live engine what would happen."""

import asyncio
import time

from moorage.engine import preview
from moorage.engine.views.jobs import cost_of_explaining
from moorage.model.events import Submit
from moorage.model.reasons import Cause, Explanation
from moorage.model.views import ConfigPreview, DryRun
from moorage.runtime.forked import ForkedCall, run_forked
from moorage.runtime.loop import Runtime

CONFIG_HORIZON = 86_400.0
JOB_HORIZON = 30 * 86_400.0
_MAX_RECORDS_WITHOUT_FORK = 5000
"""Reading more records than this would hold up scheduling for longer than making a copy does."""
_SECONDS_FOR_CAUSES = 0.3


class Explainer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._one_at_a_time = asyncio.Lock()

    async def explain(self, job: str) -> Explanation | None:
        """As of now, which on an idle engine is later than its last event."""
        engine, now = self._runtime.engine, self._runtime.now()
        if cost_of_explaining(engine, job) <= _MAX_RECORDS_WITHOUT_FORK:
            explanation = preview.explain_at(engine, job, now, look_ahead=False)
            if not (explanation and preview.may_have_expected_start(engine, explanation)):
                return explanation
        async with self._one_at_a_time:
            return await run_forked(lambda: preview.explain_at(engine, job, self._runtime.now(), look_ahead=True))

    async def causes(self, jobs: list[str]) -> dict[str, Cause]:
        """The binding cause of each job that waits. Jobs that there is no time for are left out."""
        engine = self._runtime.engine

        def find() -> dict[str, Cause]:
            deadline = time.thread_time() + _SECONDS_FOR_CAUSES
            explanations = (engine.explain(job, look_ahead=False) for job in jobs if time.thread_time() < deadline)
            return {each.job: each.waits[0].cause for each in explanations if each and each.waits}

        if sum(cost_of_explaining(engine, job) for job in jobs) <= _MAX_RECORDS_WITHOUT_FORK:
            return find()
        async with self._one_at_a_time:
            return await run_forked(find)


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

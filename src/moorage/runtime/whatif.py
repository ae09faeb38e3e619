"""Asks a forked copy of a live engine what would happen."""

import asyncio

from msgspec.structs import replace

from moorage.engine import preview
from moorage.engine.views.jobs import cost_of_explaining
from moorage.model.events import Submit
from moorage.model.reasons import Explanation
from moorage.model.views import ConfigPreview, DryRun
from moorage.runtime.forked import ForkedCall, run_forked
from moorage.runtime.loop import Runtime

CONFIG_HORIZON = 86_400.0
JOB_HORIZON = 30 * 86_400.0
_MAX_RECORDS_WITHOUT_FORK = 5000
"""Reading more records than this would hold up scheduling for longer than making a copy does."""


class Explainer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._one_at_a_time = asyncio.Lock()

    async def explain(self, job: str) -> Explanation | None:
        """As of now, which on an idle engine is later than its last event."""
        engine = self._runtime.engine
        if cost_of_explaining(engine, job) > _MAX_RECORDS_WITHOUT_FORK:
            async with self._one_at_a_time:
                explanation = await run_forked(lambda: engine.explain(job))
        else:
            explanation = engine.explain(job)
        return explanation and replace(explanation, at=self._runtime.now())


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

"""Asks a forked copy of a live engine what would happen."""

import asyncio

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
        engine, now = self._runtime.engine, self._runtime.now()
        if cost_of_explaining(engine, job) <= _MAX_RECORDS_WITHOUT_FORK:
            explanation = preview.explain_at(engine, job, now, look_ahead=False)
            if not (explanation and preview.may_have_expected_start(engine, explanation)):
                return explanation
        async with self._one_at_a_time:
            return await run_forked(lambda: preview.explain_at(engine, job, self._runtime.now(), look_ahead=True))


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

"""The engine's explanation for each waiting pod. With a deep backlog it is computed in a forked process."""

import asyncio
import logging
import time
from collections.abc import Callable, Sized

from moorage.engine.engine import Engine
from moorage.kubernetes.actions.autoscaler_pods import AutoscalerPods
from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.sync.job_grouper import JobGrouper
from moorage.kubernetes.sync.records import OVER_QUOTA, SKIPPED, UNSCHEDULABLE, Explanation
from moorage.model.reasons import AwaitingTurn, OverQuota, QuotaReserved, TooManyJobs, Wait
from moorage.model.text.sentences import describe_wait
from moorage.runtime.forked import Busy, run_forked

MAX_INLINE_PODS = 200
MAX_INLINE_SECONDS = 0.02
"""After a survey that took longer, the next one is forked too, so that no bind waits for it."""
# A survey reads every waiting pod, so the pause after it grows with its cost.
PAUSE_PER_SECOND_OF_WORK = 5
MAX_PAUSE_SECONDS = 30

log = logging.getLogger(__name__)

Result = tuple[dict[str, Explanation], list[Wait], float]
"""The explanations by pod uid, the waits that include missing gang members, and the CPU seconds taken."""


class WaitSurvey:
    def __init__(
        self, engine: Engine, waiting: Sized, jobs: JobGrouper, autoscaler_pods: AutoscalerPods, spawn: Spawn
    ) -> None:
        self.is_stale = True
        """The engine has changed since the last survey began."""
        self.explanations: dict[str, Explanation] = {}
        """By pod uid."""
        self._engine = engine
        self._waiting = waiting
        self._jobs = jobs
        self._autoscaler_pods = autoscaler_pods
        self._spawn = spawn
        self._forked: asyncio.Task[None] | None = None
        self._seconds = 0.0
        self._next_at = 0.0

    def refresh(self, on_done: Callable[[], None]) -> None:
        """Begin a survey if one is due. `on_done` is called when `explanations` is new, which may be at once."""
        if not self.is_stale or time.monotonic() < self._next_at or (self._forked and not self._forked.done()):
            return
        self.is_stale = False
        if len(self._waiting) <= MAX_INLINE_PODS and self._seconds <= MAX_INLINE_SECONDS:
            self._adopt(self._survey(), on_done)
        else:
            self._forked = self._spawn(self._survey_forked(on_done))

    async def _survey_forked(self, on_done: Callable[[], None]) -> None:
        try:
            self._adopt(await run_forked(self._survey), on_done)
        except Busy as error:
            log.warning("cannot explain the waiting pods now: %s", error)
            self.is_stale, self._next_at = True, time.monotonic() + MAX_PAUSE_SECONDS

    def _adopt(self, result: Result, on_done: Callable[[], None]) -> None:
        self.explanations, gang_waits, self._seconds = result
        self._next_at = time.monotonic() + min(self._seconds * PAUSE_PER_SECOND_OF_WORK, MAX_PAUSE_SECONDS)
        self._autoscaler_pods.want(gang_waits)
        on_done()

    def _survey(self) -> Result:
        started, explanations, gang_waits = time.thread_time(), {}, []
        for wait in self._engine.survey():
            if wait.holds:
                gang_waits.append(wait)
            if not isinstance(wait.cause, AwaitingTurn):
                explanation = _explanation_of(wait)
                for name in wait.tasks:
                    if record := self._jobs.find(wait.job, name):
                        explanations[record.pod.metadata.uid] = explanation
        return explanations, gang_waits, time.thread_time() - started


def _explanation_of(wait: Wait) -> Explanation:
    reason = OVER_QUOTA if isinstance(wait.cause, OverQuota | QuotaReserved | TooManyJobs) else SKIPPED
    return Explanation(UNSCHEDULABLE if wait.needs_nodes else reason, type(wait.cause).__name__, describe_wait(wait))

"""Shows on each waiting pod why it waits. It compares what should show with what does, so it needs no retry list."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence

from moorage.engine.engine import Engine
from moorage.kubernetes.actions.autoscaler_pods import AutoscalerPods
from moorage.kubernetes.actions.conditions import patch_status, unscheduled
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.event_recorder import EventRecorder, KubernetesEvent
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.sync.job_grouper import JobGrouper
from moorage.kubernetes.sync.reconciler import Reconciler
from moorage.kubernetes.sync.records import OVER_QUOTA, REJECTED, SKIPPED, UNSCHEDULABLE, Explanation, PodRecord
from moorage.model.reasons import AwaitingTurn, OverQuota, TooManyJobs, Wait
from moorage.model.text.sentences import describe_wait

ROUND_SECONDS = 0.25
IDLE_ROUND_SECONDS = 10
# A round reads every waiting pod, so the pause after it grows with its cost.
PAUSE_PER_SECOND_OF_WORK = 10
WRITES_PER_ROUND = 500
WRITERS = 8
# New numbers for an unchanged cause are written after this long, or later if there are many such pods.
REFRESH_SECONDS = 15
REFRESHES_PER_SECOND = 10
# Events expire after an hour, and `kubectl describe` shows only them.
REPEAT_SECONDS = 1800

log = logging.getLogger(__name__)


class StatusWriter:
    def __init__(
        self,
        writer: Writer,
        engine: Engine,
        reconciler: Reconciler,
        jobs: JobGrouper,
        events: EventRecorder,
        autoscaler_pods: AutoscalerPods,
    ) -> None:
        self.is_stale = True
        self._writer = writer
        self._engine = engine
        self._unbound = reconciler.unbound
        self._jobs = jobs
        self._events = events
        self._autoscaler_pods = autoscaler_pods
        self._about_to_fail: set[PodRecord] = set()

    async def run(self) -> None:
        last_round = time.monotonic()
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            await self._writer.leadership.held()
            overdue = time.monotonic() > last_round + IDLE_ROUND_SECONDS
            if overdue or (self.is_stale and self._events.binder_is_idle.is_set()):
                self.is_stale, last_round = False, time.monotonic()
                due = self._survey()
                pause = asyncio.sleep(min((time.monotonic() - last_round) * PAUSE_PER_SECOND_OF_WORK, 5))
                await asyncio.gather(pause, *(self._write_all(due) for _ in range(WRITERS)))

    def _survey(self) -> Iterator[tuple[PodRecord, Explanation]]:
        waits = list(self._engine.survey())
        self._autoscaler_pods.want(waits)
        wanted = self._explanations(waits)
        # Failing is final, so it waits one round for a change of configuration that was written just before the pod.
        about_to_fail, self._about_to_fail = (
            self._about_to_fail,
            {record for record in self._unbound.values() if record.fatal_reason},
        )
        for record in self._unbound.values():
            if explanation := record.fatal_reason if record in about_to_fail else record.wait_reason:
                wanted[record] = explanation

        refresh_before = time.monotonic() - max(REFRESH_SECONDS, len(wanted) / REFRESHES_PER_SECOND)
        urgent, routine = [], []
        for record, explanation in wanted.items():
            if record.fatal_reason or _changes(record, explanation):
                urgent.append((record, explanation))
            elif record.shown_at < (refresh_before if record.shown != explanation else _repeat_before()):
                routine.append((record, explanation))
        # An autoscaler or a controller acts on these, while only people read the rest.
        urgent.sort(key=lambda pair: not (pair[0].fatal_reason or pair[0].nominated or pair[1].reason == UNSCHEDULABLE))
        self.is_stale = len(urgent) > WRITES_PER_ROUND or not self._about_to_fail <= about_to_fail
        return iter((urgent + routine)[:WRITES_PER_ROUND])

    def _explanations(self, waits: Sequence[Wait]) -> dict[PodRecord, Explanation]:
        wanted = {}
        for wait in waits:
            if isinstance(wait.cause, AwaitingTurn):
                continue
            kind, message = type(wait.cause).__name__, describe_wait(wait)
            reason = OVER_QUOTA if isinstance(wait.cause, OverQuota | TooManyJobs) else SKIPPED
            explanation = Explanation(UNSCHEDULABLE if wait.needs_nodes else reason, kind, message)
            for name in wait.tasks:
                if record := self._jobs.find(wait.job, name):
                    wanted[record] = explanation
        return wanted

    async def _write_all(self, due: Iterator[tuple[PodRecord, Explanation]]) -> None:
        for record, explanation in due:
            await self._writer.leadership.held()
            try:
                is_withdrawn = explanation.reason == REJECTED and explanation not in (
                    record.fatal_reason,
                    record.wait_reason,
                )
                if not (record.node or is_withdrawn) and self._unbound.get(record.pod.key) is record:
                    await self._write(record, explanation)
            except ApiError as error:
                log.log(logging.DEBUG if error.status in (404, 409) else logging.WARNING, "%s", error)
                self.is_stale = True
                await asyncio.sleep(error.retry_after or (error.status not in (404, 409)))

    async def _write(self, record: PodRecord, explanation: Explanation) -> None:
        pod = record.pod
        status = unscheduled(pod, explanation)
        if explanation is record.fatal_reason:
            status |= {"phase": "Failed", "reason": explanation.reason, "message": explanation.message}
        if record.nominated != pod.status.nominated_node_name:
            status["nominatedNodeName"] = record.nominated or None

        shown_before_restart = record.shown is None and not status
        if not shown_before_restart and (record.shown != explanation or record.shown_at < _repeat_before()):
            reason = explanation.reason if explanation is record.fatal_reason else "FailedScheduling"
            await self._events.send(KubernetesEvent(pod, "Warning", reason, explanation.message, time.time()))
        record.shown, record.shown_at = explanation, time.monotonic()
        if status and not record.node:
            await patch_status(self._writer, pod, status)


def _changes(record: PodRecord, explanation: Explanation) -> bool:
    condition = record.pod.condition("PodScheduled")
    return (
        record.shown is None
        or record.shown.kind != explanation.kind
        or condition is None
        or condition.reason != explanation.reason
        or record.nominated != record.pod.status.nominated_node_name
    )


def _repeat_before() -> float:
    return time.monotonic() - REPEAT_SECONDS

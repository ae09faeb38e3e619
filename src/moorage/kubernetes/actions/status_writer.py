"""Shows on each waiting pod why it waits. It compares what should show with what does, so it needs no retry list."""

import asyncio
import logging
import time
from collections.abc import Iterator

from moorage.kubernetes.actions.conditions import patch_status, unscheduled
from moorage.kubernetes.actions.wait_survey import WaitSurvey
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.event_recorder import EventRecorder, KubernetesEvent
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.sync.records import UNSCHEDULABLE, Explanation, PodRecord

ROUND_SECONDS = 0.25
# While binds are queued, or nothing changes, a round is put off for this long.
LATE_ROUND_SECONDS = 10
# A round reads every waiting pod, so the pause after it grows with their number, and it lets other work in meanwhile.
PAUSE_SECONDS_PER_POD = 0.00003
PODS_PER_STEP = 1000
WRITES_PER_ROUND = 500
WRITERS = 8
# New numbers for an unchanged cause are written after this long, or later if there are many such pods.
REFRESH_SECONDS = 15
REFRESHES_PER_SECOND = 10
# Events expire after an hour, and `kubectl describe` shows only them.
REPEAT_SECONDS = 1800

log = logging.getLogger(__name__)

Write = tuple[PodRecord, Explanation]


class StatusWriter:
    def __init__(
        self, writer: Writer, unbound: dict[str, PodRecord], survey: WaitSurvey, events: EventRecorder
    ) -> None:
        self._writer = writer
        self._unbound = unbound
        self._survey = survey
        self._events = events
        self._is_stale = True
        self._about_to_fail: set[PodRecord] = set()

    def mark_stale(self) -> None:
        self._is_stale = True

    async def run(self) -> None:
        last_round = time.monotonic()
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            await self._writer.leadership.held()
            is_late = time.monotonic() > last_round + LATE_ROUND_SECONDS
            if not (is_late or self._events.binder_is_idle.is_set()):
                continue
            self._survey.refresh(self.mark_stale)
            if is_late or self._is_stale:
                self._is_stale, last_round = False, time.monotonic()
                due = iter(await self._due_writes())
                pause = asyncio.sleep(len(self._unbound) * PAUSE_SECONDS_PER_POD)
                await asyncio.gather(pause, *(self._write_all(due) for _ in range(WRITERS)))

    async def _due_writes(self) -> list[Write]:
        """First those that an autoscaler or a controller acts on, then other new causes, then new numbers."""
        actionable: list[Write] = []
        changed: list[Write] = []
        refreshed: list[Write] = []
        about_to_fail, self._about_to_fail = self._about_to_fail, set()
        refresh_before = time.monotonic() - max(REFRESH_SECONDS, len(self._unbound) / REFRESHES_PER_SECOND)
        repeat_before = _repeat_before()
        for number, record in enumerate(list(self._unbound.values()), 1):
            if number % PODS_PER_STEP == 0:
                await asyncio.sleep(0)
            explanation = self._explanation_of(record)
            if explanation is None:
                continue
            if record.fatal_reason:
                self._about_to_fail.add(record)
                # Failing is final, so it waits one round for a configuration that was written just before the pod.
                if record in about_to_fail:
                    actionable.append((record, explanation))
            elif _changes(record, explanation):
                is_actionable = record.nominated or explanation.reason == UNSCHEDULABLE
                (actionable if is_actionable else changed).append((record, explanation))
            elif record.shown_at < (refresh_before if record.shown != explanation else repeat_before):
                refreshed.append((record, explanation))
        if len(actionable) + len(changed) > WRITES_PER_ROUND or not self._about_to_fail <= about_to_fail:
            self._is_stale = True
        return (actionable + changed + refreshed)[:WRITES_PER_ROUND]

    def _explanation_of(self, record: PodRecord) -> Explanation | None:
        surveyed = self._survey.explanations.get(record.pod.metadata.uid) if record.task and not record.node else None
        return record.fatal_reason or record.wait_reason or surveyed

    async def _write_all(self, due: Iterator[Write]) -> None:
        for record, explanation in due:
            await self._writer.leadership.held()
            try:
                if explanation == self._explanation_of(record) and self._unbound.get(record.pod.key) is record:
                    await self._write(record, explanation)
            except ApiError as error:
                log.log(logging.DEBUG if error.status in (404, 409) else logging.WARNING, "%s", error)
                self._is_stale = True
                await asyncio.sleep(error.retry_after or (error.status not in (404, 409)))

    async def _write(self, record: PodRecord, explanation: Explanation) -> None:
        pod = record.pod
        status = unscheduled(pod, explanation)
        if explanation == record.fatal_reason:
            status |= {"phase": "Failed", "reason": explanation.reason, "message": explanation.message}
        if record.nominated != pod.status.nominated_node_name:
            status["nominatedNodeName"] = record.nominated or None

        shown_before_restart = record.shown is None and not status
        if not shown_before_restart and (record.shown != explanation or record.shown_at < _repeat_before()):
            reason = explanation.reason if explanation == record.fatal_reason else "FailedScheduling"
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

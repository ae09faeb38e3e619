"""Checks an in-place resize of a pod against its quotas, before the API server stores it."""

import asyncio
import time
from collections.abc import Callable, Mapping

from moorage.engine.engine import Engine
from moorage.engine.views.growth import limit_against_growth
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.pod_requests import pod_request
from moorage.kubernetes.sync.records import PodRecord
from moorage.model.errors import MoorageError
from moorage.model.resources import NOTHING, Resources

GRANT_SECONDS = 10
"""How long an admitted resize counts against other resizes, if the watch does not show it sooner."""
CACHE_WAIT_SECONDS = 2
POLL_SECONDS = 0.05


class ResizeQuota:
    def __init__(self, engine: Engine, records: Mapping[str, PodRecord], serves: Callable[[Pod], bool]) -> None:
        self._engine = engine
        self._records = records
        self._serves = serves
        self._grants: dict[PodRecord, tuple[Resources, float]] = {}
        """The admitted size, and when it expires on the monotonic clock."""

    async def check(self, old: Pod, new: Pod, dry_run: bool) -> None:
        """Raises MoorageError with the reason for a refusal."""
        # A status may say that an earlier resize is infeasible, which tells nothing about this one.
        before, size = (pod_request(Pod(pod.metadata, pod.spec)) for pod in (old, new))
        size = Resources({name: amount for name, amount in size.items() if amount > before.get(name, 0)})
        if not size or new.spec.scheduling_gates or new.is_finished or not self._serves(new):
            return
        record = await self._record_of(new)
        if record.job is None:
            return
        now = time.monotonic()
        self._grants = {other: grant for other, grant in self._grants.items() if grant[1] > now}
        granted = [
            (other.job.header.id, _growth(other, other_size))
            for other, (other_size, _) in self._grants.items()
            if other.job and other is not record
        ]
        if limit := limit_against_growth(self._engine, record.job.header.id, _growth(record, size), granted):
            raise MoorageError(f"pod {new.key} cannot grow to {size}: {limit}")
        if not dry_run:
            self._grants[record] = size, now + GRANT_SECONDS

    async def _record_of(self, pod: Pod) -> PodRecord:
        for _ in range(round(CACHE_WAIT_SECONDS / POLL_SECONDS)):
            record = self._records.get(pod.key)
            if record and record.pod.metadata.uid == pod.metadata.uid and not record.awaits_submission:
                return record
            await asyncio.sleep(POLL_SECONDS)
        raise MoorageError(f"the scheduler has not read pod {pod.key} yet; try again")


def _growth(record: PodRecord, size: Resources) -> Resources:
    """A pod that waits may be placed at its old size at any moment, so all of its new size must fit."""
    charged = record.task.resources if record.task and record.node else NOTHING
    return Resources({name: max(0, amount - charged.get(name, 0)) for name, amount in size.items()})

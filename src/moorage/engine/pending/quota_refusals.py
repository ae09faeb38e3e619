"""The indexed classes that a quota is known to refuse."""

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.pending.class_index import ClassIndex
from moorage.engine.state.quota import Quota, Stage
from moorage.engine.vectors import Vector


class QuotaRefusals:
    """A class has at most one quota at each stage, so one bitmap for each stage serves any number of quotas.

    A refusal stays true until the quota's usage falls, and `update` must be called then.
    """

    def __init__(self, index: ClassIndex) -> None:
        self._index = index
        self.all: Bitmap = 0
        self.at_job_limit: Bitmap = 0
        self.beyond_preemption: Bitmap = 0
        """Refused by a user's or group's limit or by `maxapplications`, for which nothing is evicted."""
        self._above_max: dict[Stage, Bitmap] = {}
        self._at_job_limit: dict[Stage, Bitmap] = {}
        self._latest: tuple[tuple[Quota, Vector, int, Bitmap], Bitmap] | None = None
        """What the latest `update` was given, and its result. One change tends to be followed by several."""

    def update(self, quota: Quota) -> Bitmap:
        """Test all the classes of one quota. Returns those that would take it above its maximum."""
        index, stage = self._index, quota.stage
        own = index.by_quota[quota]
        given = quota, quota.used, len(quota.running_job_ids), own
        if self._latest and self._latest[0] == given:
            return self._latest[1]
        above = index.exceeding(own, quota.max_vector - quota.used, quota.limited_mask) if quota.limited_mask else 0
        self._above_max[stage] = except_for(self._above_max.get(stage, 0), own) | above
        if quota.max_jobs:
            capped = own & index.needs_slot if quota.has_no_slot() else 0
            self._at_job_limit[stage] = except_for(self._at_job_limit.get(stage, 0), own) | capped
        self._combine()
        self._latest = given, above
        return above

    def before(self, stage: Stage) -> Bitmap:
        """Refused by `maxapplications`, or by a quota at an earlier stage."""
        refused = self.at_job_limit
        for other, above in self._above_max.items():
            if other < stage:
                refused |= above
        return refused

    def forget(self, slots: Bitmap) -> None:
        self._latest = None
        for by_stage in self._above_max, self._at_job_limit:
            for stage in by_stage:
                by_stage[stage] = except_for(by_stage[stage], slots)
        self._combine()

    def _combine(self) -> None:
        self.at_job_limit = 0
        for capped in self._at_job_limit.values():
            self.at_job_limit |= capped
        self.all = self.beyond_preemption = self.at_job_limit
        for (is_queue, _, _), above in self._above_max.items():
            self.all |= above
            if not is_queue:
                self.beyond_preemption |= above

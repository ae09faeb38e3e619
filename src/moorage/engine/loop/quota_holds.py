"""The classes that a reservation on a quota holds back from round to round. Releasing them early costs only a visit."""

from collections.abc import Iterable
from math import inf

from moorage.engine.backfill.quota_reservations import QuotaReservation
from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.pending.class_index import ClassIndex
from moorage.engine.state.quota import Quota


class QuotaHolds:
    def __init__(self, index: ClassIndex) -> None:
        self.all: Bitmap = 0
        self._index = index
        self._by_quota: dict[Quota, tuple[Bitmap, QuotaReservation]] = {}
        self._may_lose_holder: dict[Quota, QuotaReservation] = {}
        self._expiries: dict[Quota, float] = {}

    def next_expiry(self) -> float:
        return min(self._expiries.values()) if self._expiries else inf

    def add(self, classes: Bitmap, reservation: QuotaReservation) -> None:
        """They stay behind it until it expires or loses its holder, or the quota's usage or classes change."""
        quota = reservation.quota
        before = self._by_quota.get(quota)
        self._by_quota[quota] = classes | before[0] if before else classes, reservation
        self.all |= classes
        self._expiries.pop(quota, None)
        if reservation.expiry < inf:
            self._expiries[quota] = reservation.expiry
        if reservation.may_lose_holder():
            self._may_lose_holder[quota] = reservation
        self._index.watched.add(quota)

    def release(self, quotas: Iterable[Quota]) -> bool:
        """Says whether any classes have been released."""
        released = self._index.watched.intersection(quotas)
        for quota in released:
            self.all = except_for(self.all, self._by_quota.pop(quota)[0])
            self._expiries.pop(quota, None)
            self._may_lose_holder.pop(quota, None)
            self._index.watched.remove(quota)
            self._index.changed_quotas.discard(quota)
        return bool(released)

    def release_changed(self, now: float) -> bool:
        self._index.catch_up()
        changed = self._index.changed_quotas.copy()
        for quota, reservation in self._may_lose_holder.items():
            if reservation.has_lost_holder():
                changed.add(quota)
        if self.next_expiry() <= now:
            changed.update(quota for quota, expiry in self._expiries.items() if expiry <= now)
        return self.release(changed)

    def forget(self, slots: Bitmap) -> None:
        if self.all & slots:
            self.release([quota for quota, (classes, _) in self._by_quota.items() if classes & slots])

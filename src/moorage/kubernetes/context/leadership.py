"""Whether this replica is the leader, and so may write."""

import asyncio
import time

# Writes stop this long before another replica may take over, so that those in flight can finish.
SAFETY_MARGIN_SECONDS = 3


class Leadership:
    def __init__(self) -> None:
        self._until = 0.0
        self._has_ended = False
        self._extended = asyncio.Event()

    def extend(self, until: float) -> None:
        """No other replica starts before `until`, on the monotonic clock."""
        if not self._has_ended:
            self._until = until
            self._extended.set()

    def end(self) -> None:
        """End the leadership permanently: a renewal that is still in flight changes nothing."""
        self._until, self._has_ended = 0.0, True

    @property
    def is_held(self) -> bool:
        return self._until - time.monotonic() > SAFETY_MARGIN_SECONDS

    async def held(self) -> float:
        """Wait until it is safe to write, and return the seconds within which the write must finish."""
        while not self.is_held:
            self._extended.clear()
            await self._extended.wait()
        return self._until - time.monotonic()

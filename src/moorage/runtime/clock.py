"""The time of a live engine."""

import time

STEP_SECONDS = 1
SETTLE_SECONDS = 600


class SteadyClock:
    """Unix time that keeps running at its normal rate when the system's clock is set.

    An engine's time cannot go back. If it followed a step forward that was then undone, it would stand still until the
    wall clock had caught up, and no timer would fire. So a step forward is followed only once it has lasted, and a
    step back never is.
    """

    def __init__(self) -> None:
        self._boot_time = time.time() - _since_boot()
        self._ahead_since: float | None = None

    def __call__(self) -> float:
        since_boot = _since_boot()
        boot_time = time.time() - since_boot
        if boot_time < self._boot_time + STEP_SECONDS:
            self._ahead_since = None
        elif self._ahead_since is None:
            self._ahead_since = since_boot
        elif since_boot - self._ahead_since >= SETTLE_SECONDS:
            self._boot_time = boot_time
        return self._boot_time + since_boot


def _since_boot() -> float:
    """Unlike `time.monotonic`, it goes on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)

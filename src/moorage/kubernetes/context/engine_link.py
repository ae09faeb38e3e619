"""How the parts of the driver reach the engine: they apply events, and may pause its scheduling."""

from collections.abc import Callable, Sequence

from moorage.model.decisions import Decision
from moorage.model.events import Event
from moorage.runtime.loop import Runtime

Apply = Callable[[Event], Sequence[Decision]]
"""Applies an event to the engine, at the present time in place of the event's own."""


class SchedulingPause:
    """Scheduling is paused for as long as any part of the driver holds the pause."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._holders: set[object] = set()

    def hold(self, holder: object) -> None:
        self._holders.add(holder)
        self._runtime.pause()

    def release(self, holder: object) -> None:
        if holder in self._holders:
            self._holders.remove(holder)
            if not self._holders:
                self._runtime.resume()

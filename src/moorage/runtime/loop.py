"""The one writer of a live engine."""

import asyncio
import gc
import signal
from collections.abc import Callable, Iterable, Sequence

from moorage.engine.engine import Engine
from moorage.model.decisions import Decision
from moorage.model.events import Event, Slice
from moorage.runtime.clock import SteadyClock
from moorage.runtime.outcomes import Outcomes

# Steps of scheduling between two looks at the event loop: a few milliseconds, which is all that a burst can delay
# an HTTP reply or the Lease. It is a count and not a time, so that a recording replays exactly.
SLICE_BUDGET = 250
# Young objects are collected in small steps. A full collection stops everything, so it waits for 12 million more.
GC_THRESHOLDS = 20_000, 2, 200

Listener = Callable[[Event, Sequence[Decision]], None]


def stop_signal() -> asyncio.Event:
    """An event that SIGTERM and SIGINT set from now on."""
    stop = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


class Runtime:
    """Feeds an engine with a driver's events and with real time, on one asyncio loop.

    Listeners get every event, slices included, with the decisions that it caused. They must be quick, and answer
    a decision only later (`loop.call_soon`), so that all of them see events in the same order.
    """

    def __init__(self, engine: Engine, clock: Callable[[], float] | None = None) -> None:
        self.engine = engine
        self.listeners: list[Listener] = []
        self.outcomes = Outcomes()
        self.measured: Callable[[str], tuple[int, float]] = lambda job: (0, 0)
        """A job's peak memory in bytes and its CPU seconds, if the driver measures them."""
        self.warnings: list[Callable[[], Iterable[str]]] = []
        """Each gives what an operator should see on every page, such as why a configuration was refused."""
        self._clock = clock or SteadyClock()
        self._paused = False
        self._wake = asyncio.Event()

    def now(self) -> float:
        """The time for a new event. It never runs backwards."""
        return max(self._clock(), self.engine.now)

    def apply(self, event: Event) -> Sequence[Decision]:
        """Apply an event at once. Scheduling follows when the caller next yields to the loop."""
        decisions = self.engine.apply(event)
        for listener in self.listeners:
            listener(event, decisions)
        self._wake.set()
        return decisions

    def pause(self) -> None:
        """Apply events but schedule nothing, as a standby or a driver that is still catching up must."""
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        self._wake.set()

    async def run(self) -> None:
        """Schedule until cancelled."""
        gc.set_threshold(*GC_THRESHOLDS)
        while True:
            due = None if self._paused else self.engine.next_wakeup(housekeeping=True)
            if due is not None and due <= self.now():
                self.apply(Slice(at=self.now(), budget=SLICE_BUDGET))
                await asyncio.sleep(0)
                continue
            self._wake.clear()
            alarm = None if due is None else asyncio.get_running_loop().call_later(due - self.now(), self._wake.set)
            await self._wake.wait()
            if alarm:
                alarm.cancel()

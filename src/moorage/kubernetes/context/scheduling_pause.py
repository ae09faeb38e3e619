"""Pauses the engine's choices for as long as any part of the driver has a reason to."""

from moorage.runtime.loop import Runtime


class Brake:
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

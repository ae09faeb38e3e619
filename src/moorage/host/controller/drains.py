"""Stores the machine's drains, and tells the engine of them."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from moorage.host.controller.schema import StoreError
from moorage.host.controller.store import Store
from moorage.host.machine.node_monitor import NodeMonitor
from moorage.model.events import Drain, Resume
from moorage.runtime.loop import Runtime


class Drains:
    def __init__(self, runtime: Runtime, store: Store, machine: NodeMonitor) -> None:
        self._runtime, self._store, self._machine = runtime, store, machine
        self._drains = store.metadata("drains", list[Drain]) or []
        """One for the machine, which names no device, and one for each GPU."""

    def recover(self) -> None:
        for drain in self._drains:
            self._runtime.apply(replace(drain, node=self._machine.name, at=self._runtime.now()))

    def drain(self, gpus: Sequence[int], start: float | None, reason: str) -> None:
        """`start` is by the wall clock, which may have been set since the server started."""
        now = self._runtime.now()
        start = None if start is None or start <= time.time() else start + round(now - time.time())
        targets: list[tuple[str, ...]] = [(device,) for device in self._machine.gpus.devices_of(gpus)] or [()]
        new = [Drain(self._machine.name, devices, start, reason, at=now) for devices in targets]
        self._replace([drain for drain in self._drains if drain.devices not in targets] + new)
        for drain in new:
            self._runtime.apply(drain)

    def resume(self, gpus: Sequence[int]) -> None:
        devices = self._machine.gpus.devices_of(gpus)
        self._replace([drain for drain in self._drains if devices and not set(drain.devices) & set(devices)])
        self._runtime.apply(Resume(self._machine.name, devices, at=self._runtime.now()))

    def is_machine_drained(self) -> bool:
        return any(not drain.devices for drain in self._begun())

    def drained_gpus(self) -> set[str]:
        return {device for drain in self._begun() for device in drain.devices or self._machine.gpus.numbers}

    def remarks(self) -> list[str]:
        return [self._describe(drain) for drain in self._drains]

    def _begun(self) -> list[Drain]:
        return [drain for drain in self._drains if (drain.start or 0) <= self._runtime.now()]

    def _describe(self, drain: Drain) -> str:
        what = "".join(f"GPU {number}" for number in self._machine.gpus.numbers_of(drain.devices))
        when = "" if drain in self._begun() else time.strftime(" from %Y-%m-%d %H:%M:%S", time.localtime(drain.start))
        what = what or "".join(drain.devices) or "the machine"
        return f"{what} is drained{when}" + (f": {drain.reason}" if drain.reason else "")

    def _replace(self, drains: list[Drain]) -> None:
        self._store.stage_metadata("drains", drains)
        try:
            self._store.commit()
        except StoreError as error:
            self._store.stage_metadata("drains", self._drains)
            raise StoreError(f"nothing was changed, because the change cannot be stored: {error}") from None
        self._drains = drains

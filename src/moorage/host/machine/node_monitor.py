"""This machine as the engine's only node: its hardware, its GPUs' health, and who uses them outside the queue."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from msgspec.structs import replace

from moorage.devices.discovery import discover
from moorage.devices.hardware import AMD_GPU
from moorage.devices.hwloc import read_hwloc
from moorage.devices.nvml import GpuState, Nvml
from moorage.host.machine.foreign_processes import TaskProcesses, foreign_pids_on
from moorage.model.events import RemoveForeign, SetForeign, SetNode
from moorage.model.text.wording import plural
from moorage.runtime.loop import Runtime

POLL_SECONDS = 2
IDLE_POLL_SECONDS = 30
REFRESH_TIMEOUT_SECONDS = 3

log = logging.getLogger(__name__)


class NodeMonitor:
    def __init__(self, topology: str | None, runtime: Runtime, our_processes: Callable[[], TaskProcesses]) -> None:
        self.name = os.uname().nodename
        self._runtime, self._our_processes = runtime, our_processes
        self._nvml, self._has_gpus = Nvml(), True
        self._thread = ThreadPoolExecutor(1)
        self._refreshing, self._refreshed_at = asyncio.Lock(), -math.inf
        found = read_hwloc(topology) if topology else discover(self._nvml)
        # Jobs are confined to NVIDIA's GPUs alone, so no others are given out.
        self._hardware = replace(found, devices=tuple(device for device in found.devices if device.resource != AMD_GPU))
        self._unhealthy = {device.id for device in self._hardware.devices if not device.healthy}
        self._foreign: dict[str, list[int]] = {}
        self.error = (
            None if topology or not self._nvml.fault else f"{self._nvml.fault}; fix that, and restart the server"
        )
        if self.error:
            log.warning("%s", self.error)

    def healthy_node(self) -> SetNode:
        """A GPU that is unhealthy now may come back."""
        return self._hardware.with_health(dict.fromkeys(self._unhealthy, True)).node_event(self.name, at=0)

    def report_node(self) -> None:
        self._runtime.apply(self._hardware.node_event(self.name, self._runtime.now()))

    def remarks(self) -> list[str]:
        used = [f"{gpu} is used outside the queue, by {_processes(pids)}" for gpu, pids in self._foreign.items()]
        return used + [f"{gpu} is unhealthy" for gpu in sorted(self._unhealthy)] + ([self.error] if self.error else [])

    async def watch(self, has_jobs: Callable[[], bool]) -> None:
        while self._has_gpus:
            await asyncio.sleep(POLL_SECONDS)
            await self.refresh(0 if has_jobs() else IDLE_POLL_SECONDS)

    async def refresh_with_timeout(self) -> None:
        """Refresh, with a time limit: NVML blocks while a GPU hangs, and jobs must still be taken."""
        with suppress(TimeoutError):
            async with asyncio.timeout(REFRESH_TIMEOUT_SECONDS):
                await self.refresh()

    async def refresh(self, stale_after: float = POLL_SECONDS) -> None:
        """Tell the engine what has changed on the GPUs, unless the last poll is recent enough."""
        async with self._refreshing:
            if not self._has_gpus or time.monotonic() < self._refreshed_at + stale_after:
                return
            # A process of ours may start or end during the poll, so it is looked for on both sides of it.
            ours, loop = self._our_processes(), asyncio.get_running_loop()
            states = await loop.run_in_executor(self._thread, self._nvml.poll)
            ours = {**ours, **self._our_processes()}
            states = {device.id: states[device.id] for device in self._hardware.devices if device.id in states}
            foreign = await loop.run_in_executor(self._thread, _find_foreign, states, ours)
            self._refreshed_at, self._has_gpus = time.monotonic(), bool(states)
            self._report_health(states)
            self._report_foreign(foreign)

    def _report_foreign(self, users: dict[str, list[int]]) -> None:
        foreign, now = {gpu: pids for gpu, pids in users.items() if pids}, self._runtime.now()
        for gpu in sorted(self._foreign.keys() - foreign.keys()):
            self._runtime.apply(RemoveForeign(_foreign_id(gpu), at=now))
        for gpu in sorted(foreign.keys() - self._foreign.keys()):
            log.info("%s is used outside the queue, by %s", gpu, _processes(foreign[gpu]))
            self._runtime.apply(SetForeign(_foreign_id(gpu), self.name, devices=(gpu,), at=now))
        self._foreign = foreign

    def _report_health(self, states: dict[str, GpuState]) -> None:
        unhealthy = {gpu for gpu, state in states.items() if not state.healthy}
        if states and unhealthy != self._unhealthy:
            log.warning("Unhealthy GPUs: %s", ", ".join(sorted(unhealthy)) or "none")
            self._unhealthy = unhealthy
            self._hardware = self._hardware.with_health({gpu: state.healthy for gpu, state in states.items()})
            self.report_node()


def _find_foreign(states: dict[str, GpuState], ours: TaskProcesses) -> dict[str, list[int]]:
    return {gpu: foreign_pids_on(gpu, state.processes, ours) for gpu, state in states.items()}


def _foreign_id(gpu: str) -> str:
    return f"outside the queue on {gpu}"


def _processes(pids: list[int]) -> str:
    return f"{plural('process', len(pids))} {', '.join(map(str, pids))}"

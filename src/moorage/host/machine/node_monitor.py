"""This machine as the engine's only node: its hardware, its GPUs' health, and who uses them outside the queue."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from msgspec.structs import replace

from moorage.devices.discovery import discover, rocm_order
from moorage.devices.hwloc import read_hwloc
from moorage.devices.nvml import GpuState, Nvml
from moorage.host.machine.foreign_processes import TaskProcesses, foreign_pids_on
from moorage.host.machine.gpu_locks import GpuLocks
from moorage.host.machine.gpus import Gpus
from moorage.model.events import RemoveForeign, SetForeign, SetNode
from moorage.model.text.wording import plural
from moorage.model.topology import is_gpu
from moorage.runtime.loop import Runtime

POLL_SECONDS = 2
IDLE_POLL_SECONDS = 30
REFRESH_TIMEOUT_SECONDS = 3

log = logging.getLogger(__name__)


class NodeMonitor:
    def __init__(
        self,
        topology: str | None,
        runtime: Runtime,
        our_processes: Callable[[], TaskProcesses],
        drained_gpus: Callable[[], Collection[str]],
    ) -> None:
        self.name = os.uname().nodename
        self._runtime, self._our_processes, self._drained_gpus = runtime, our_processes, drained_gpus
        self._nvml = Nvml()
        self._thread = ThreadPoolExecutor(1)
        self._refreshing, self._refreshed_at = asyncio.Lock(), -math.inf

        found, nvidia = read_hwloc(topology) if topology else discover(self._nvml), self._nvml.gpus()
        self.gpus = Gpus(found.devices, [] if topology else [gpu.address for gpu in nvidia] or rocm_order())
        usable = (each for each in found.devices if each.id in self.gpus.numbers or not is_gpu(each.resource))
        self._hardware = replace(found, devices=tuple(usable))
        self._polled = self.gpus.numbers.keys() & {gpu.id for gpu in nvidia}
        real = self._polled if topology else self.gpus.numbers
        self.locks = GpuLocks(
            {gpu.id: gpu.id if gpu.id in self._polled else gpu.address for gpu in found.devices if gpu.id in real}
        )

        self._unhealthy = {device.id for device in self._hardware.devices if not device.healthy}
        self._foreign_pids: dict[str, list[int]] = {}
        self._foreign_users: dict[str, str] = {}
        error = None if topology else self._nvml.error
        self.error = error and f"{error}; fix that, and restart the server"
        self._warnings = [*([] if topology else self._nvml.warnings), *filter(None, [self.error])]
        for warning in self._warnings:
            log.warning("%s", warning)

    def healthy_node(self) -> SetNode:
        """A GPU that is unhealthy now may come back."""
        return self._hardware.with_health(dict.fromkeys(self._unhealthy, True)).node_event(self.name, at=0)

    def report_node(self) -> None:
        self._runtime.apply(self._hardware.node_event(self.name, self._runtime.now()))

    def remarks(self) -> list[str]:
        used = [f"{gpu} is used outside the queue, by {user}" for gpu, user in self._foreign_users.items()]
        return used + [f"{gpu} is unhealthy" for gpu in sorted(self._unhealthy)] + self._warnings

    def lock_gpus(self, devices: Collection[str], *, adopted: bool = False) -> bool:
        """If another server has just taken one of them, the engine is told."""
        if not (acquired := self.locks.acquire(devices, adopted=adopted)):
            self._report_foreign()
        return acquired

    async def watch(self, has_jobs: Callable[[], bool]) -> None:
        while self.gpus.numbers:
            await asyncio.sleep(POLL_SECONDS)
            await self.refresh(0 if has_jobs() else IDLE_POLL_SECONDS)

    async def refresh_with_timeout(self) -> None:
        """NVML blocks while a GPU hangs, and jobs must still be taken."""
        with suppress(TimeoutError):
            async with asyncio.timeout(REFRESH_TIMEOUT_SECONDS):
                await self.refresh()

    async def refresh(self, stale_after: float = POLL_SECONDS) -> None:
        """Tell the engine what has changed on the GPUs. NVML is not asked if its last answer is recent enough."""
        async with self._refreshing:
            if self._polled and time.monotonic() >= self._refreshed_at + stale_after:
                await self._poll()
            self._report_foreign()

    async def _poll(self) -> None:
        """A drained GPU is left alone, so that it can be reset."""
        # A process of ours may start or end during the poll, so it is looked for on both sides of it.
        ours, loop = self._our_processes(), asyncio.get_running_loop()
        states = await loop.run_in_executor(self._thread, self._nvml.poll, self._drained_gpus())
        ours = {**ours, **self._our_processes()}
        states = {gpu: state for gpu, state in states.items() if gpu in self._polled}
        self._foreign_pids = await loop.run_in_executor(self._thread, _find_foreign, states, ours)
        self._refreshed_at = time.monotonic()
        self._report_health(states)

    def _report_foreign(self) -> None:
        users = {gpu: _processes(pids) for gpu, pids in self._foreign_pids.items() if pids}
        users |= dict.fromkeys(self.locks.held_by_others(), "a job of another Moorage server")
        for gpu in sorted(self._foreign_users.keys() - users.keys()):
            self._runtime.apply(RemoveForeign(_foreign_id(gpu), at=self._runtime.now()))
        for gpu in sorted(users.keys() - self._foreign_users.keys()):
            log.info("%s is used outside the queue, by %s", gpu, users[gpu])
            self._runtime.apply(SetForeign(_foreign_id(gpu), self.name, devices=(gpu,), at=self._runtime.now()))
        self._foreign_users = users

    def _report_health(self, states: dict[str, GpuState]) -> None:
        unhealthy = (self._unhealthy - states.keys()) | {gpu for gpu, state in states.items() if not state.healthy}
        if unhealthy != self._unhealthy:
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

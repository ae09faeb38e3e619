"""The Kubernetes Events about devices."""

import time

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.context.event_recorder import EventRecorder, KubernetesEvent
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.plugins.dra.inventory import Inventory
from moorage.kubernetes.plugins.dra.objects import PoolKey


class Events:
    def __init__(self, writer: Writer, spawn: Spawn, inventory: Inventory) -> None:
        self._writer = writer
        self._recorder = EventRecorder(writer)
        self._spawn = spawn
        self._inventory = inventory
        self._unreported: set[PoolKey] = set()
        inventory.error_handlers.append(self._on_malformed)

    def waits_for_devices(self, pod: Pod, conditions: str) -> None:
        event = KubernetesEvent(pod, "Normal", "BindingConditionsPending", f"Waiting for {conditions}", time.time())
        self._spawn(self._send(event))

    def _on_malformed(self, key: PoolKey) -> None:
        if key not in self._unreported:
            self._unreported.add(key)
            self._spawn(self._report_malformed(key))

    async def _report_malformed(self, key: PoolKey) -> None:
        """Slices are first read before this replica leads, so the Event waits for that instead of being dropped."""
        await self._writer.leadership.held()
        self._unreported.remove(key)
        if (pool := self._inventory.pools.get(key)) and pool.error:
            note = f"No device is allocated while {pool.unusable}"
            for each in pool.slices:
                await self._send(KubernetesEvent(each, "Warning", "MalformedPool", note, time.time()))

    async def _send(self, event: KubernetesEvent) -> None:
        await self._recorder.send(event)

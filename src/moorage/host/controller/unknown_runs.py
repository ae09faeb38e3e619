"""Tasks that still run although the database has lost them. They keep their CPUs, memory and GPUs until they end."""

import logging
from collections.abc import Iterable
from functools import partial

from moorage.host.machine.node_monitor import NodeMonitor
from moorage.host.machine.runs import Runs
from moorage.host.supervisor.messages import Record
from moorage.model.events import RemoveForeign, SetForeign
from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.model.resources import Resources
from moorage.runtime.loop import Runtime

log = logging.getLogger(__name__)


class UnknownRuns:
    def __init__(self, runtime: Runtime, runs: Runs, machine: NodeMonitor) -> None:
        self.remarks: dict[str, str] = {}
        self._runtime, self._runs, self._machine = runtime, runs, machine

    def adopt(self, names: Iterable[str]) -> None:
        """Those that have ended only lose their files."""
        for name in sorted(names):
            if not self._runs.adopt(name, partial(self._ended, name)):
                self._runs.forget(name)
                continue
            record = self._runs.record(name) or Record(0)
            task = name.rpartition(".")[0]
            self.remarks[name] = f"task {task} is not in the database, and still runs under process {record.supervisor}"
            log.error("%s", self.remarks[name])
            used = Resources({VCORE: len(record.cpus) * UNIT, MEMORY: record.memory * UNIT})
            now = self._runtime.now()
            self._runtime.apply(SetForeign(name, self._machine.name, used, record.devices, cpus=record.cpus, at=now))

    def _ended(self, name: str, record: Record | None) -> None:
        if record and record.outcome is None:
            self._runs.kill_leftovers(name, record)
        del self.remarks[name]
        self._runs.forget(name)
        self._runtime.apply(RemoveForeign(name, at=self._runtime.now()))

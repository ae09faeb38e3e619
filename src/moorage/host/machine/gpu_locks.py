"""Keeps the servers of different users from giving out the same GPU.

A lock is a name in Linux's abstract socket namespace, so it needs no file that all users may write, and it ends with
its process. A server binds the GPU's name, which settles races. Each supervisor binds `NAME/PID`, which covers the time
in which its server is down. NVML alone would not do: a task uses its GPU only some time after it starts.
"""

import re
import socket
from collections.abc import Collection, Mapping
from pathlib import Path

from moorage.host.supervisor.linux import bind_abstract_name

_BOUND_NAME = re.compile(rb" @(moorage-gpu-[^/\s]+)")


class GpuLocks:
    def __init__(self, keys: Mapping[str, str]) -> None:
        """By device id, what all servers call the GPU. A GPU that exists only in a description needs no lock."""
        self._names = {device: f"moorage-gpu-{key}" for device, key in keys.items()}
        self._held: dict[str, socket.socket] = {}

    def names(self, devices: Collection[str]) -> tuple[str, ...]:
        return tuple(self._names[device] for device in devices if device in self._names)

    def acquire(self, devices: Collection[str], *, adopted: bool) -> bool:
        """Whether we now hold them all. The supervisors on the GPUs of an `adopted` task are our own."""
        wanted = self._names.keys() & devices
        if missing := wanted - self._held.keys():
            for device in missing if adopted else missing.difference(self.held_by_others()):
                if lock := bind_abstract_name(self._names[device]):
                    self._held[device] = lock
        return wanted <= self._held.keys()

    def release_all_but(self, devices: Collection[str]) -> None:
        for device in self._held.keys() - devices:
            self._held.pop(device).close()

    def held_by_others(self) -> list[str]:
        bound = set(_BOUND_NAME.findall(Path("/proc/net/unix").read_bytes())) if self._names else set()
        return [device for device, name in self._names.items() if name.encode() in bound and device not in self._held]

"""Keeps the servers of different users from giving out the same GPU.

A lock is a name in Linux's abstract socket namespace. It needs no file that all users may write, and it ends with its
server. NVML alone would not do: a task uses its GPU only some time after it starts.
"""

import socket
from collections.abc import Collection, Mapping


class GpuLocks:
    def __init__(self, keys: Mapping[str, str]) -> None:
        """By device id, what all servers call the GPU. A GPU that exists only in a description needs no lock."""
        self._addresses = {device: f"\0moorage-gpu-{key}" for device, key in keys.items()}
        self._held: dict[str, socket.socket] = {}

    def acquire(self, devices: Collection[str]) -> bool:
        """Whether we now hold them all."""
        wanted = self._addresses.keys() & devices
        for device in wanted - self._held.keys():
            lock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            try:
                lock.bind(self._addresses[device])
            except OSError:
                lock.close()
            else:
                self._held[device] = lock
        return wanted <= self._held.keys()

    def release_all_but(self, devices: Collection[str]) -> None:
        for device in self._held.keys() - devices:
            self._held.pop(device).close()

    def held_by_others(self) -> list[str]:
        return [device for device, address in self._addresses.items() if device not in self._held and _exists(address)]


def _exists(address: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(address) == 0

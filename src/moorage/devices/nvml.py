"""NVIDIA's GPUs, as their driver reports them. Calls block, and a machine without the driver has no GPUs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from moorage.model.quantity import GPU
from moorage.model.topology import Device


class GpuState(Struct, frozen=True):
    healthy: bool
    processes: dict[int, int] = {}
    """Bytes in use by each computing process, or 0 where the driver does not say."""


def _if_supported(function: Callable[..., Any], *arguments: object, otherwise: Any = None) -> Any:
    """Ask what only some GPUs and drivers can answer. Other errors mean that the GPU is in trouble."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        harmless = (
            pynvml.NVML_ERROR_NOT_SUPPORTED,
            pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            pynvml.NVML_ERROR_INVALID_ARGUMENT,
            pynvml.NVML_ERROR_NO_PERMISSION,
            pynvml.NVML_ERROR_INSUFFICIENT_SIZE,
        )
        if error.value in harmless:
            return otherwise
        raise


def _address(pci_info: Any) -> str:
    """NVML's `00000000:3B:00.0` as sysfs spells it."""
    domain, _, rest = pci_info.busId.partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}".lower()


def _is_healthy(handle: object) -> bool:
    _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)  # This fails if the GPU has fallen off the bus.
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    errors = _if_supported(pynvml.nvmlDeviceGetTotalEccErrors, handle, uncorrected, pynvml.NVML_VOLATILE_ECC)
    *_, remap_pending, remap_failed = _if_supported(pynvml.nvmlDeviceGetRemappedRows, handle, otherwise=(0, 0))
    partitioned, _ = _if_supported(pynvml.nvmlDeviceGetMigMode, handle, otherwise=(0, 0))
    return not (errors or remap_pending or remap_failed or partitioned)


def _state(handle: object) -> GpuState:
    try:
        # Under MPS the first list has only the MPS server, and the second has its clients.
        lists = pynvml.nvmlDeviceGetComputeRunningProcesses_v3, pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3
        processes = [process for listed in lists for process in _if_supported(listed, handle, otherwise=())]
        return GpuState(_is_healthy(handle), {process.pid: process.usedGpuMemory or 0 for process in processes})
    except pynvml.NVMLError:
        return GpuState(healthy=False)


def _link_ends(handle: object) -> tuple[Counter[str], int]:
    """The addresses at which a GPU's live NVLinks end, and how many of the links end at a switch instead."""
    ends: Counter[str] = Counter()
    switched = 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _if_supported(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        if (
            _if_supported(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
        ):
            switched += 1
        elif remote := _if_supported(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            ends[_address(remote)] += 1
    return ends, switched


@contextmanager
def _session() -> Iterator[None]:
    """NVML holds each GPU that it has been asked about open until it is shut down, and an open GPU cannot be reset."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


class Nvml:
    def __init__(self) -> None:
        self.error: str | None = None
        """Why there are no GPUs although NVIDIA's library is installed, as after an upgrade without a reboot."""
        self.warnings: list[str] = []
        """The GPUs that are left out, or whose links are unknown, each with the cause."""
        self._indices: dict[str, int] = {}
        self._by_address: dict[str, Device] = {}
        self._link_ends: dict[str, Counter[str]] = {}
        try:
            with _session():
                for index in range(pynvml.nvmlDeviceGetCount()):
                    self._add_gpu(index)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                self.error = f"NVIDIA's GPUs cannot be used: {error}"

    def gpus(self) -> tuple[Device, ...]:
        """In PCI order, with their UUIDs as ids. Their NUMA nodes are for sysfs to tell."""
        gpus, ends = self._by_address, self._link_ends

        def links(address: str) -> tuple[tuple[str, int], ...]:
            # A link that is down at either end carries nothing.
            counts = {peer: min(ends[address][peer], ends[peer][address]) for peer in gpus if peer != address}
            return tuple((gpus[peer].id, count) for peer, count in counts.items() if count)

        return tuple(replace(gpus[address], links=links(address)) for address in sorted(gpus))

    def poll(self, skip: Collection[str] = ()) -> dict[str, GpuState]:
        """By UUID. The GPUs in `skip` are not touched. A GPU is healthy again once a reset has cleared its errors."""
        states = {uuid: GpuState(healthy=False) for uuid in self._indices if uuid not in skip}
        if states:
            with suppress(pynvml.NVMLError), _session():
                for uuid in states:
                    with suppress(pynvml.NVMLError):
                        handle = pynvml.nvmlDeviceGetHandleByIndex(self._indices[uuid])
                        if pynvml.nvmlDeviceGetUUID(handle) == uuid:
                            states[uuid] = _state(handle)
        return states

    def _add_gpu(self, index: int) -> None:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid, address = pynvml.nvmlDeviceGetUUID(handle), _address(pynvml.nvmlDeviceGetPciInfo(handle))
            memory, model = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle), pynvml.nvmlDeviceGetName(handle)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:  # A cgroup denies it, so it is not ours to give out.
                self.warnings.append(f"NVIDIA's GPU {index} is left out, because it does not answer: {error}")
            return
        try:
            ends, switched = _link_ends(handle)
        except pynvml.NVMLError as error:
            ends, switched = Counter(), 0
            self.warnings.append(f"{uuid} is given out as if it had no NVLinks, because they cannot be read: {error}")
        self._indices[uuid], self._link_ends[address] = index, ends
        self._by_address[address] = Device(
            uuid,
            GPU,
            healthy=_state(handle).healthy,
            memory=memory.total if memory else 0,
            model=model,
            address=address,
            switch_links=switched,
        )

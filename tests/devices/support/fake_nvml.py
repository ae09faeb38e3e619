"""A stand-in for NVIDIA's C library, loaded beneath the real `pynvml`, so that its signatures and structures apply."""

# ruff: noqa: N802 - the names are NVIDIA's

from ctypes import addressof
from types import SimpleNamespace

import pynvml

SUCCESS = pynvml.NVML_SUCCESS


def gpu(number, address, links=()):
    """A link is the address at its other end, or "switch"."""
    return SimpleNamespace(
        uuid=f"GPU-{number:04}", address=address, links=links, processes={}, lost=False, ecc_errors=0, mig=0
    )


def _answers(function):
    def call(self, handle, *arguments):
        device = self._by_handle[addressof(handle.contents)]
        targets = [getattr(argument, "_obj", argument) for argument in arguments]
        return pynvml.NVML_ERROR_GPU_IS_LOST if device.lost else function(self, device, *targets) or SUCCESS

    return call


class Driver:
    """Functions that are left out answer "not found", as those of an old driver do."""

    def __init__(self, gpus):
        self._handles = [pynvml.struct_c_nvmlDevice_t.from_buffer(bytearray(8)) for _ in gpus]
        self._by_handle = dict(zip(map(addressof, self._handles), gpus, strict=True))

    def install(self, monkeypatch):
        monkeypatch.setattr(pynvml, "nvmlLib", self)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def nvmlInitWithFlags(self, flags):
        return SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self._handles)
        return SUCCESS

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle._obj.contents = self._handles[index.value]
        return SUCCESS

    @_answers
    def nvmlDeviceGetUUID(self, device, text, size):
        text.value = device.uuid.encode()

    @_answers
    def nvmlDeviceGetName(self, device, text, size):
        text.value = b"Model A"

    @_answers
    def nvmlDeviceGetPciInfo_v3(self, device, info):
        info.busId = f"0000{device.address.upper()}".encode()

    @_answers
    def nvmlDeviceGetMemoryInfo(self, device, memory):
        memory.total = 80 << 30

    @_answers
    def nvmlDeviceGetTotalEccErrors(self, device, kind, counter, count):
        count.value = device.ecc_errors

    @_answers
    def nvmlDeviceGetMigMode(self, device, current, pending):
        current.value = device.mig

    @_answers
    def nvmlDeviceGetNvLinkState(self, device, link, active):
        active.value = 1
        return SUCCESS if link < len(device.links) else pynvml.NVML_ERROR_INVALID_ARGUMENT

    @_answers
    def nvmlDeviceGetNvLinkRemoteDeviceType(self, device, link, kind):
        kind.value = pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH if device.links[link] == "switch" else 0

    @_answers
    def nvmlDeviceGetNvLinkRemotePciInfo_v2(self, device, link, info):
        info.busId = f"0000{device.links[link].upper()}".encode()

    @_answers
    def nvmlDeviceGetComputeRunningProcesses_v3(self, device, count, processes):
        count.value = len(device.processes)
        for process, (pid, used) in zip(processes or (), device.processes.items(), strict=False):
            process.pid, process.usedGpuMemory = pid, used
        return pynvml.NVML_ERROR_INSUFFICIENT_SIZE if device.processes and processes is None else SUCCESS

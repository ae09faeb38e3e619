"""Stands in for `pynvml` in a server. It answers from `gpus.json` beside it, and notes each call that holds a GPU."""

# ruff: noqa: N802 - the names are NVIDIA's

import json
from pathlib import Path
from types import SimpleNamespace

NVML_NVLINK_MAX_LINKS = 1
_HERE = Path(__file__).parent


class NVMLError(Exception):
    value = "unknown"


def _facts():
    return json.loads((_HERE / "gpus.json").read_text())


def _note(call):
    with (_HERE / "nvml-calls").open("a") as calls:
        print(call, file=calls)


def nvmlShutdown():
    _note("shutdown")


def nvmlDeviceGetCount():
    return _facts()["count"]


def nvmlDeviceGetHandleByIndex(index):
    _note(index)
    return index


def nvmlDeviceGetUUID(gpu):
    return f"{_facts()['prefix']}{gpu}"


def nvmlDeviceGetName(gpu):
    return "Model A"


def nvmlDeviceGetPciInfo(gpu):
    return SimpleNamespace(busId=f"00000000:{_facts()['buses'][gpu]:02X}:00.0")


def nvmlDeviceGetMemoryInfo(gpu):
    return SimpleNamespace(total=80 * 10**9)


def nvmlDeviceGetNvLinkState(gpu, link):
    if gpu in _facts()["bad_links"]:
        raise NVMLError("Unknown Error")
    return 0


def nvmlDeviceGetTotalEccErrors(gpu, *kind):
    return gpu in _facts()["broken"]


def _processes(kind, gpu):
    return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, on, used in _facts()[kind] if on == gpu]


def nvmlDeviceGetComputeRunningProcesses_v3(gpu):
    return _processes("users", gpu)


def nvmlDeviceGetMPSComputeRunningProcesses_v3(gpu):
    return _processes("mps_users", gpu)


def __getattr__(name):
    return lambda *_: (0, 0)

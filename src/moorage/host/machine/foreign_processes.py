"""Which of the processes that NVML lists on a GPU are not those of our tasks.

In a container, older drivers give the host's process ids, and nothing in the container can translate them. There an
unknown id counts as ours while the GPU's tasks have as many processes that may compute and are not listed.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

# A desktop and the MPS server stay below this for as long as they run. A framework that loads a model goes above it.
SMALL_PROCESS_BYTES = 512 * 2**20
_INITIAL_PID_NAMESPACE = 0xEFFFFFFC  # The kernel's PROC_PID_INIT_INO.

TaskProcesses = Mapping[int, Collection[str]]
"""Each process of a running task, with the task's GPUs."""


def foreign_pids_on(gpu: str, listed: Mapping[int, int], ours: TaskProcesses) -> list[int]:
    """`listed` has each process's bytes on the GPU, or 0 if they are unknown. It may block."""
    foreign = {pid for pid, used in listed.items() if not 0 < used < SMALL_PROCESS_BYTES} - ours.keys()
    if foreign and Path("/proc/self/ns/pid").stat().st_ino != _INITIAL_PID_NAMESPACE:
        unknown = {pid for pid in foreign if not _has_cuda(pid, if_unseen=False)}
        unlisted = [pid for pid, gpus in ours.items() if gpu in gpus and pid not in listed]
        if len(unknown) <= sum(_has_cuda(pid, if_unseen=True) for pid in unlisted):
            foreign -= unknown
    return sorted(foreign)


def _has_cuda(pid: int, *, if_unseen: bool) -> bool:
    """No process computes on a GPU without the driver's library."""
    try:
        return b"/libcuda.so" in Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return if_unseen

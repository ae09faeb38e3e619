"""The few things that supervision needs from Linux and that Python's library lacks.

psutil finds descendants by reading every process of the machine, and it would be copied with each fork.
"""

import ctypes
import os
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from resource import struct_rusage

_PR_SET_CHILD_SUBREAPER = 36
_MPOL_DEFAULT, _MPOL_PREFERRED, _MPOL_PREFERRED_MANY = 0, 1, 5
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261, "s390x": 270}.get(os.uname().machine)

_libc = ctypes.CDLL(None, use_errno=True)
_prctl, _syscall = _libc.prctl, _libc.syscall


def adopt_orphans() -> None:
    """Descendants whose parents die become our children, so none can escape by forking twice."""
    if _prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def prefer_memory(numa: Sequence[int]) -> None:
    """It is only a preference, so a kernel or container that refuses it is not an error."""
    if _SET_MEMPOLICY:
        words = max(numa, default=0) // 64 + 1
        mask = (ctypes.c_uint64 * words)()
        for node in numa:
            mask[node // 64] |= 1 << node % 64
        mode = {0: _MPOL_DEFAULT, 1: _MPOL_PREFERRED}.get(len(numa), _MPOL_PREFERRED_MANY)
        # A kernel that refuses the preference must not leave that of the task before.
        if _syscall(ctypes.c_long(_SET_MEMPOLICY), ctypes.c_long(mode), mask, ctypes.c_ulong(words * 64 + 1)) and numa:
            prefer_memory(())


def bind_abstract_name(name: str) -> socket.socket | None:
    """A socket that holds the name until it is closed. None if another has it."""
    holder = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        holder.bind(f"\0{name}")
    except OSError:
        holder.close()
        return None
    return holder


def can_find_children() -> bool:
    return Path(f"/proc/self/task/{os.getpid()}/children").exists()


def children(pid: int) -> list[int]:
    found: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                found += map(int, (thread / "children").read_bytes().split())
    return found


def with_descendants(pids: Iterable[int]) -> list[int]:
    tree = list(pids)
    for pid in tree:
        tree += children(pid)
    return tree


def signal_all(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def handles_signal(pid: int, number: int) -> bool:
    with suppress(OSError, IndexError):
        caught = Path(f"/proc/{pid}/status").read_bytes().partition(b"\nSigCgt:")[2].split()[0]
        return bool(int(caught, 16) >> (number - 1) & 1)
    return False


def reap() -> tuple[dict[int, tuple[int, struct_rusage]], bool]:
    """The wait status and the resource usage of each child that has ended, and whether any child is left."""
    ended: dict[int, tuple[int, struct_rusage]] = {}
    try:
        while (child := os.wait4(-1, os.WNOHANG))[0]:
            ended[child[0]] = child[1:]
    except ChildProcessError:
        return ended, False
    return ended, True


def start_ticks(pid: int) -> int | None:
    """When the process started, in clock ticks since the boot."""
    return next(iter(_stat_fields(pid, 22, 22)), None)


def cpu_seconds(pids: Iterable[int]) -> float:
    """Of the processes, and of the children that they have reaped."""
    return sum(sum(_stat_fields(pid, 14, 17)) for pid in pids) / os.sysconf("SC_CLK_TCK")


def _stat_fields(pid: int, first: int, last: int) -> list[int]:
    """By their numbers in proc(5). There are none if the process has gone."""
    with suppress(OSError):
        return list(map(int, Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[first - 3 : last - 2]))
    return []


def with_variable(name: str, value: str) -> list[int]:
    """The processes that started with this in their environment. It reads every process of the machine."""
    wanted, found = os.fsencode(f"{name}={value}"), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if wanted in (process / "environ").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return found


def memory_above(pids: Sequence[int], floor: int) -> int:
    """The bytes that the processes hold and that the kernel could not just drop, or 0 if that is at most `floor`.

    Forked workers share most of their pages. The quick count has those once for each worker, so the slow,
    proportional count decides.
    """
    quick = {pid: _sum_rows(_sizes_in(f"/proc/{pid}/status"), b"RssAnon:", b"RssShmem:") for pid in pids}
    if (held := sum(quick.values())) > floor and len(quick) > 1:
        held = sum(_proportional_size(pid, at_most) for pid, at_most in quick.items())
    return held if held > floor else 0


def _proportional_size(pid: int, at_most: int) -> int:
    sizes = _sizes_in(f"/proc/{pid}/smaps_rollup")
    if sizes is None:
        return at_most
    # Before Linux 5.3 the share is not split by kind, and so includes mapped files.
    return (
        _sum_rows(sizes, b"Pss_Anon:", b"Pss_Shmem:")
        if b"Pss_Anon:" in sizes
        else min(at_most, _sum_rows(sizes, b"Pss:"))
    )


def _sum_rows(sizes: dict[bytes, int] | None, *rows: bytes) -> int:
    return sum(sizes.get(row, 0) for row in rows) if sizes else 0


def _sizes_in(table: str) -> dict[bytes, int] | None:
    """Bytes by row. None if the table is closed to us, and empty if its process has gone."""
    try:
        rows = map(bytes.split, Path(table).read_bytes().splitlines())
    except PermissionError:
        return None
    except OSError:
        return {}
    return {row[0]: 1024 * int(row[1]) for row in rows if row[2:] == [b"kB"] and row[1].isdigit()}

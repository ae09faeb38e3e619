"""cgroup v2: finding a subtree that is delegated to us, and keeping one task in a group of its own."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

SERVER_GROUP = "moorage-server"
CONTROLLERS = ("memory", "cpuset")


def own_cgroup() -> Path | None:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines()]
    roots = [Path(mount[1]) for mount in mounts if mount[2] == "cgroup2"]
    paths = [line[4:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::/")]
    return roots[0] / paths[0] if roots and paths else None


def claim_subtree(own: Path | None) -> Path | None:
    """The cgroup under which tasks get theirs, if the server may write to it and has it to itself."""
    if own is None:
        return None
    with suppress(OSError):
        if own.name == SERVER_GROUP:
            subtree = own.parent
        # systemd cannot restart a service into a cgroup that has become a parent, so a service must have been
        # started in a subgroup (DelegateSubgroup=).
        elif own.suffix != ".service" and (own / "cgroup.procs").read_text().split() == [str(os.getpid())]:
            subtree = own
            (own / SERVER_GROUP).mkdir(exist_ok=True)
            (own / SERVER_GROUP / "cgroup.procs").write_text("0")
        else:
            return None
        offered = (subtree / "cgroup.controllers").read_text().split()
        (subtree / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in CONTROLLERS if name in offered))
        return subtree
    return None


def describe_confinement(subtree: Path | None) -> str:
    if subtree is None:
        return "CPUs are pinned, memory is watched, and a supervisor ends each job's descendants (no cgroup v2)"
    if "memory" in (subtree / "cgroup.subtree_control").read_text().split():
        return f"CPUs are pinned, and cgroup v2 limits memory and ends each job's descendants ({subtree})"
    return f"CPUs are pinned, memory is watched, and cgroup v2 ends each job's descendants ({subtree})"


class TaskCgroup:
    def __init__(self, path: Path) -> None:
        self._path = path

    def create(self, memory: int, cpus: Sequence[int]) -> bool:
        """Whether the kernel now enforces the memory limit."""
        self._path.mkdir(exist_ok=True)
        if cpus:
            self._set("cpuset.cpus", ",".join(map(str, cpus)))
        if not memory:
            return False
        self._set("memory.swap.max", 0)
        self._set("memory.oom.group", 1)
        return self._set("memory.max", memory)

    def enter(self) -> None:
        (self._path / "cgroup.procs").write_text("0")

    def ran_out_of_memory(self) -> bool:
        with suppress(FileNotFoundError):
            counts = dict(line.split() for line in (self._path / "memory.events").read_text().splitlines())
            return counts["oom"] != "0" and counts["oom_kill"] != "0"
        return False

    def kill(self) -> None:
        self._set("cgroup.kill", 1)

    def remove(self) -> None:
        with suppress(OSError):
            self._path.rmdir()

    def _set(self, name: str, value: object) -> bool:
        """Which files exist depends on the kernel and on the controllers that were delegated."""
        setting = self._path / name
        if not setting.exists():
            return False
        setting.write_text(str(value))
        return True

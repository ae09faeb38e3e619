"""Where a server keeps its state, and how clients find it."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moorage.model.errors import MoorageError

STATE_VARIABLE = "MOORAGE_STATE_DIR"
SOCKET = "socket"
MOUNTS = Path("/proc/self/mountinfo")
_NETWORK_KINDS = tuple(b"nfs cifs smb lustre gpfs beegfs ceph afs wekafs panfs fuse.ceph fuse.glusterfs".split())

# While this directory exists the machine belongs to root's server, even if that is just restarting. Private servers
# beside it would hand out the same GPUs a second time.
SYSTEM_DIR = Path("/run/moorage")


def state_dir() -> Path:
    if chosen := os.environ.get(STATE_VARIABLE):
        return Path(chosen).absolute()
    base = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute()
    # Machines that share a home must not run each other's jobs, and SQLite's log works only within one machine.
    return base / (f"moorage-{os.uname().nodename}" if _is_on_network(base) else "moorage")


def _is_on_network(path: Path) -> bool:
    device = next(each for each in (path, *path.parents) if os.access(each, os.F_OK)).stat().st_dev
    number = b"%d:%d" % (os.major(device), os.minor(device))
    mounts = (line.split() for line in MOUNTS.read_bytes().splitlines())
    return any(mount[2] == number and mount[mount.index(b"-") + 1].startswith(_NETWORK_KINDS) for mount in mounts)


def socket_dir() -> Path:
    """The directory whose socket a client should use."""
    return SYSTEM_DIR if not os.environ.get(STATE_VARIABLE) and SYSTEM_DIR.is_dir() else state_dir()


@contextmanager
def socket_address(directory: Path) -> Iterator[str]:
    """An address for the directory's socket that fits the kernel's 108 bytes, however deep the directory lies."""
    handle = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{handle}/{SOCKET}"
    finally:
        os.close(handle)


def try_lock(directory: Path) -> int | None:
    """A descriptor that makes its holder the directory's only server, or None if there already is one."""
    directory.mkdir(mode=0o755, parents=True, exist_ok=True)
    _make_safe(directory)
    lock = os.open(directory / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    return lock


def _make_safe(directory: Path) -> None:
    """Whoever can change the state can run commands as the server's user."""
    status = directory.stat()
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
        raise MoorageError(f"{directory} is not a directory of your own, so it cannot hold your server's state")
    if status.st_mode & 0o022:
        directory.chmod(stat.S_IMODE(status.st_mode) & ~0o022)

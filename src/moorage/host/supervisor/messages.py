"""What the server and a task's supervisor tell each other. A newer server must still read an older supervisor."""

from typing import Literal

from msgspec import Struct, field

from moorage.host.api.jobs import Command, Owner

STOP = b"s"
"""Written to a supervisor's pipe: SIGTERM now, and SIGKILL after the grace."""

RECORD_BYTES = 1024

Cause = Literal["exit", "not-runnable", "stopped", "time-limit", "memory-limit", "lost"]


class Launch(Struct, frozen=True):
    command: Command
    owner: Owner
    record: str
    log: str | None
    """None if the task comes with its own three streams."""
    log_limit: int
    terminal: bool
    cpus: tuple[int, ...]
    numa: tuple[int, ...]
    memory: int
    time_limit: float | None
    grace: float
    cgroup: str | None


class RunResult(Struct, frozen=True):
    cause: Cause
    status: int
    at: float
    detail: str = ""
    log_loss: str = ""
    """What is missing from its log, and why."""


class Record(Struct, frozen=True):
    """The content of a run's record file, which exists from just before the command starts."""

    supervisor: int = field(name="shepherd")
    outcome: RunResult | None = None

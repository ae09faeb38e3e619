"""What the server and a task's supervisor send each other. A newer server must still read an older supervisor."""

from typing import Literal

from msgspec import Struct, field

from moorage.host.api.jobs import EarlySignal, Owner, SignalTarget

VERSION = 2
"""A supervisor of version 1 takes any control message for a `Stop`."""

RESULT_BYTES = 1024
RUN_VARIABLE = "MOORAGE_RUN"
"""Marks the processes of a run, so that the server can find them if their supervisor is killed."""

Cause = Literal["exit", "not-runnable", "stopped", "time-limit", "memory-limit", "lost"]


class OutputFile(Struct, frozen=True):
    path: str
    truncate: bool


class Launch(Struct, frozen=True):
    """It stays small whatever the job's environment holds, because the `Command` travels beside it as a file."""

    owner: Owner
    record: str
    variables: dict[str, str]
    """They are added to the command's environment."""
    log: str | None
    """None if the task comes with its own three streams."""
    log_limit: int
    grace: float
    time_limit: float | None
    item: bytes | None = None
    is_on_end: bool = False
    """Run the command's `on_end` line, and not its words."""
    terminal: bool = False
    cpus: tuple[int, ...] = ()
    numa: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()
    gpu_locks: tuple[str, ...] = ()
    """The names by which other servers see that these devices are taken."""
    memory: int = 0
    cgroup: str | None = None
    output: OutputFile | None = None
    error: OutputFile | None = None
    early_signal: EarlySignal | None = None


class Stop(Struct, frozen=True, tag=True):
    """SIGTERM, and SIGKILL after the grace. With a `delay`, the early signal comes that long before SIGTERM."""

    delay: float | None = None


class SendSignal(Struct, frozen=True, tag=True):
    number: int
    target: SignalTarget | None


class SetTimeLimit(Struct, frozen=True, tag=True):
    seconds: float


Control = Stop | SendSignal | SetTimeLimit
"""Each is a line of JSON on the run's pipe."""


class Usage(Struct, frozen=True):
    peak_memory: int = 0
    cpu_seconds: float = 0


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
    version: int = 1
    usage: Usage = Usage()
    main_process: tuple[int, int] | None = None
    """Its id and its start time in clock ticks, which together no other process of this boot has."""
    cpus: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()
    memory: int = 0
    """These three let a server that has lost the job keep its resources from others."""

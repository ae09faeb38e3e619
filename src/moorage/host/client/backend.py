"""What a `Client` needs from the scheduler behind it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from moorage.host.api.jobs import Job
from moorage.host.api.protocol import Call, Enqueue

T = TypeVar("T")

Idle = Callable[[int], None]
"""Does something useful until the descriptor is readable, which means that there is news of the job."""


class Backend(Protocol):
    """Each method raises `MoorageError` for what the scheduler refuses or cannot do."""

    is_local: bool
    """Whether jobs run on the caller's machine, with its files and environment."""

    def call(self, call: Call, kind: type[T]) -> T:
        """The reply to one call."""

    def attach(self, call: Enqueue, streams: Sequence[int], idle: Idle | None) -> Iterator[Job]:
        """Run a job on three open files, and yield it whenever its state changes. Leaving early cancels it."""

    def log(self, job: int, task: int, *, follow: bool, tail: int | None) -> Iterator[bytes]:
        """One task's output, or its last `tail` lines. With `follow` it goes on until the task has ended."""

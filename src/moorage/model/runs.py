"""Run records: who ran what, where and when. Summaries, reports, events and the history are all made from them."""

from typing import Literal

from msgspec import Struct

from moorage.model.decisions import Preempt
from moorage.model.events import Outcome, TaskGroup
from moorage.model.resources import Resources

EndCause = Outcome | Literal["ended", "requeued", "resized"]
"""`ended` is an end for which the driver reported no outcome. `requeued` is a failed start or a retry."""


class Run(Struct, frozen=True, gc=False):
    """One task on one node at one size. It is reported twice: at its start, and again with its `end`.

    A victim's run lasts until the driver reports it gone. A resize ends one run and starts the next of the same
    attempt. Placeholders and nominations are not runs.
    """

    job: str
    task: str
    attempt: int
    """From 1."""
    queue: str
    user: str
    node: str
    resources: Resources
    """What it is charged, including the devices that it claimed."""
    devices: tuple[str, ...]
    wait: float
    """Seconds from the task's submission, or from its eviction, to the start of this attempt."""
    start: float
    """For a task that was reported as already running, this is earlier than the report."""
    spec: TaskGroup
    gang: int | None
    """Members of one gang have the same number, which is unique within the job."""
    continued: bool = False
    """It follows a resize, so it is not a new start."""
    end: float | None = None
    cause: EndCause | None = None
    exit_status: int | None = None
    eviction: Preempt | None = None

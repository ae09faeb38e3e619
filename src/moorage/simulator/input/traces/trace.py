"""What all trace formats have in common."""

from msgspec import Struct

from moorage.model.errors import MoorageError
from moorage.model.quantity import GPU, UNIT
from moorage.model.resources import Resources
from moorage.simulator.input.workload import Skipped

EXAMPLE_LINES = 3
# The machine of the public GPU traces that do not describe their own.
EIGHT_GPUS = Resources({GPU: 8 * UNIT})


class BadRow(Exception):
    """A row cannot be used. The message names the cause and not the value, so that rows can be counted by it."""


class TraceJob(Struct, gc=False):
    """Amounts are in thousandths, and are totals over the job's `nodes`."""

    id: str
    submit: float
    duration: float | None
    time_limit: float | None = None
    queue: str = ""
    user: str = ""
    group: str = ""
    cpus: int = 0
    memory: int = 0
    gpus: int = 0
    nodes: int | None = 1
    """None if it runs on as few as can hold it."""
    copies: int = 1
    priority: int = 0
    gpu_models: tuple[str, ...] = ()


class Trace:
    def __init__(self, source: str) -> None:
        self.source = source
        self.jobs: list[TraceJob] = []
        self.notes: list[str] = []
        self.skipped: dict[str, Skipped] = {}
        self.machine: Resources | None = None
        """The size of a node, where the format implies one."""
        self.is_single_pool = False

    def skip(self, line: int, cause: object) -> None:
        skipped = self.skipped.setdefault(str(cause), Skipped(str(cause)))
        skipped.rows += 1
        if len(skipped.lines) < EXAMPLE_LINES:
            skipped.lines.append(line)


def truncated_error(source: str, line: int) -> MoorageError:
    return MoorageError(
        f"{source}, line {line}: the file ends in the middle of a row; copy it again, or delete the row"
    )

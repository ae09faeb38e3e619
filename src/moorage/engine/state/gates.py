"""A job's gate, which keeps tasks out of the pending queue until they are eligible. `gates/` opens and closes it."""

from heapq import heappop, heappush
from math import inf
from typing import Generic, TypeVar

from msgspec import Struct

from moorage.model.events import Dependency

Task = TypeVar("Task")


class Gate(Struct, Generic[Task], eq=False):
    """A job has one only while it has a hold, a dependency or a throttle, or while its partition has a drain."""

    held: bool = False
    held_tasks: dict[Task, None] = {}
    after: dict[str, list[Dependency]] = {}
    """The dependencies that are not met yet, by the job that they name."""
    unchecked: list[str] = []
    """The jobs in `after` that may have ended since the last review."""
    max_running: int | None = None

    tasks: dict[int, Task] = {}
    """The gated tasks, by number."""
    numbers: list[int] = []
    """A heap of the keys of `tasks`. It may include tasks that have left, and lack held ones."""
    arrivals: dict[Task, None] = {}
    """Gated since the last review. If they pass at once, their wait has not been interrupted."""
    time_limit: float = 0
    """The longest time limit of any task that has been gated."""

    is_open: bool = True
    """Tasks of the job may be in the pending queue."""
    eligible_since: float = 0
    """Since when only a drain has kept the gate closed. Infinite while a hold or a dependency does."""
    review_at: float = inf

    def add(self, task: Task, number: int, time_limit: float | None) -> None:
        self.tasks[number] = task
        self.arrivals[task] = None
        self.time_limit = max(self.time_limit, time_limit or 0)
        heappush(self.numbers, number)

    def pop_first(self) -> Task | None:
        """Remove and return the lowest-numbered task that is not held individually."""
        while self.numbers:
            number = heappop(self.numbers)
            if number in self.tasks and self.tasks[number] not in self.held_tasks:
                return self.tasks.pop(number)
        return None

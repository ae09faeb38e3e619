"""Reading tasks."""

from msgspec import Struct

from moorage.engine.state.jobs import GATED, NOMINATED, RUNNING, TERMINATING, WAITING, Task
from moorage.model.events import TaskGroup
from moorage.model.reasons import TaskState
from moorage.model.views import TaskView

UNSTARTED = (GATED, WAITING, NOMINATED)
STARTED = (RUNNING, TERMINATING)


class TaskReader(Struct, frozen=True, gc=False):
    record: Task
    """The engine's own record. As in every reader, only `views` may use it."""

    @property
    def state(self) -> TaskState:
        return self.record.state

    @property
    def spec(self) -> TaskGroup:
        return self.record.spec

    def view(self) -> TaskView:
        task, grant = self.record, self.record.grant
        return TaskView(
            name=task.name,
            job=task.job.id,
            state=task.state,
            resources=task.shape.resources,
            priority=task.spec.priority,
            asked=task.since,
            started=task.started if task.state in STARTED else None,
            node=task.node.id if task.node else None,
            devices=grant.devices if grant else (),
            cpus=grant.cpus if grant else (),
            numa=grant.numa if grant else (),
            time_limit=task.spec.time_limit,
        )

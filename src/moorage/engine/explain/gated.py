"""Why tasks wait behind their job's gate, and which drains are in the way of those that do not."""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage.engine.partition.partition import Partition
from moorage.engine.state.gates import Gate
from moorage.engine.state.jobs import Job, Task
from moorage.model import reasons
from moorage.model.events import Drain
from moorage.model.reasons import Cause, Wait


def gated_waits(partition: Partition, job: Job) -> Iterator[Wait]:
    if (gate := job.gate) is None:
        return
    tasks = [task for _, task in sorted(gate.tasks.items())]
    for held in False, True:
        if some := [task for task in tasks if (task in gate.held_tasks) is held]:
            cause = reasons.Held() if held else _cause(partition, job, gate)
            yield Wait(job.id, tuple(task.name for task in some), some[0].shape.resources, cause, some[0].since)


def with_drains(partition: Partition, wait: Wait) -> Wait:
    """If there is no room for it, name the drains that take some away."""
    cause = wait.cause
    if not (partition.drains and isinstance(cause, reasons.NoRoom | reasons.GangIncomplete)):
        return wait
    drains = tuple(
        _described(one)
        for one in partition.drains.values()
        if (one.start or 0) <= partition.now and (not one.devices or _resource_of(partition, one) in wait.resources)
    )
    # A drained device still counts as free, so with one the figures of the cause would mislead.
    blocker = None if cause.never or any(part.device for part in drains) else cause
    return replace(wait, cause=reasons.Drained(drains, blocker)) if drains else wait


def _cause(partition: Partition, job: Job, gate: Gate[Task]) -> Cause:
    if gate.held:
        return reasons.Held()
    if gate.after:
        return reasons.AwaitingJobs(tuple(each for dependencies in gate.after.values() for each in dependencies))
    if partition.now >= partition.drained_from - gate.time_limit:
        drains = tuple(_described(one) for one in partition.drains.values() if not one.devices)
        return reasons.Drained(drains, start=partition.drained_from if partition.now < partition.drained_from else None)
    if gate.max_running and len(job.tasks) - len(gate.tasks) >= gate.max_running:
        return reasons.Throttled(gate.max_running)
    return reasons.AwaitingTurn()


def _described(one: Drain) -> reasons.DrainedPart:
    return reasons.DrainedPart(one.node, next(iter(one.devices), None), one.reason)


def _resource_of(partition: Partition, one: Drain) -> str | None:
    return next((each.resource for each in partition.node_set.nodes[one.node].devices if each.id in one.devices), None)

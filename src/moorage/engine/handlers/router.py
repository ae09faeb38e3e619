"""Which partition an event concerns, and what it does there."""

from collections.abc import Callable
from typing import Any

from moorage.engine.gates import drains
from moorage.engine.handlers import reports, submit
from moorage.engine.handlers.kubelet_reports import observe, regrant
from moorage.engine.handlers.update_job import update_job
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import RUNNING, TERMINATING, Task
from moorage.engine.state.runs import amend_run, current_run
from moorage.model import events
from moorage.model.decisions import Notice, RejectNode

_AboutAJob = events.End | events.Requeue | events.Update | events.UpdateJob | events.Finish | events.Cancel


class Router:
    """Applies each event to its partition. A reload makes a new router."""

    def __init__(self, partitions: list[Partition], main: Partition) -> None:
        self._partitions = partitions
        self._main = main
        self.routes: dict[type[events.Event], Callable[[Any], Partition | None]] = {
            events.Submit: self._submit,
            events.SetNode: self._set_node,
            events.RemoveNode: self._remove_node,
            events.SetForeign: self._set_foreign,
            events.RemoveForeign: self._remove_foreign,
            events.Observe: self._observe,
            events.Regrant: self._regrant,
            events.End: self._apply_to_job,
            events.Requeue: self._apply_to_job,
            events.Update: self._apply_to_job,
            events.UpdateJob: self._apply_to_job,
            events.Drain: self._drain_or_resume,
            events.Resume: self._drain_or_resume,
            events.Finish: self._apply_to_job,
            events.Cancel: self._apply_to_job,
        }
        """Each applies an event, and returns the partition that it has changed."""

    def _apply_to_job(self, event: _AboutAJob) -> Partition | None:
        for partition in self._partitions:
            if job := partition.jobs.get(event.job):
                break
        else:
            return None
        if isinstance(event, events.End):
            if task := job.tasks.get(event.task):
                _note_reported_end(task, event, partition.now)
                if event.outcome and event.outcome != "completed":
                    job.succeeded = False
                reports.end_task(partition, task, event.vacate)
        elif isinstance(event, events.Requeue):
            if task := job.tasks.get(event.task):
                _note_reported_end(task, event, partition.now)
                reports.requeue(partition, task, event.avoid_node)
        elif isinstance(event, events.Update):
            if error := self._wrong_partition(partition, event.task):
                partition.decisions.append(Notice(partition.now, job.id, error))
            elif task := job.tasks.get(event.task.name or ""):
                reports.update(partition, task, event.task)
        elif isinstance(event, events.UpdateJob):
            update_job(partition, job, event)
        elif isinstance(event, events.Finish):
            reports.finish(partition, job, event.count)
        else:
            reports.cancel(partition, job)
        return partition

    def _submit(self, event: events.Submit) -> Partition | None:
        for partition in self._partitions:
            if event.id in partition.jobs:
                break
        else:
            if (named := self._named(event.partition)) is None:
                submit.reject(self._main, event, f"there is no partition {event.partition}")
                return None
            partition = named
        if len(self._partitions) > 1 and (error := self._wrong_partition(partition, *event.tasks)):
            submit.reject(partition, event, error)
        else:
            submit.submit(partition, event)
        return partition

    def _wrong_partition(self, partition: Partition, *groups: events.TaskGroup) -> str | None:
        """A node is in the accounting of one partition only, or its capacity would be given out twice."""
        for group in groups:
            if group.node and (home := self._with_node(group.node)) and home is not partition:
                return f"node {group.node} belongs to partition {home.policy.name}, not to {partition.policy.name}"
        return None

    def _set_node(self, event: events.SetNode) -> Partition | None:
        home, named = self._with_node(event.id), self._named(event.partition)
        if home and (event.partition is None or named is home or home.node_set.nodes[event.id].registered):
            reports.set_node(home, event)
            return home
        if named is None:
            return self._refuse(event, f"there is no partition {event.partition}")
        if home:
            # Its use was reported before the node said where it belongs.
            node = home.node_set.nodes[event.id]
            if node.tasks:
                return self._refuse(event, f"tasks of partition {home.policy.name} run on node {event.id}")
            for use in list(node.foreign.values()):
                home.node_set.remove_foreign(use.report.id, home.now)
                reports.set_foreign(named, use.report)
        reports.set_node(named, event)
        return named

    def _refuse(self, event: events.SetNode, reason: str) -> Partition | None:
        self._main.decisions.append(RejectNode(self._main.now, event.id, reason))
        return None

    def _remove_node(self, event: events.RemoveNode) -> Partition | None:
        if partition := self._with_node(event.id):
            reports.remove_node(partition, event.id)
        return partition

    def _drain_or_resume(self, event: events.Drain | events.Resume) -> Partition | None:
        partition = self._with_node(event.node)
        if partition is None or not partition.node_set.nodes[event.node].registered:
            return None
        if isinstance(event, events.Drain):
            drains.drain(partition, event)
        else:
            drains.resume(partition, event)
        return partition

    def _set_foreign(self, event: events.SetForeign) -> Partition:
        partition = self._with_node(event.node) or self._main
        for other in self._partitions:
            if other is not partition and event.id in other.node_set.foreign:
                other.node_set.remove_foreign(event.id, other.now)
                other.dirty = True
        reports.set_foreign(partition, event)
        return partition

    def _remove_foreign(self, event: events.RemoveForeign) -> Partition | None:
        if partition := next((each for each in self._partitions if event.id in each.node_set.foreign), None):
            partition.node_set.remove_foreign(event.id, partition.now)
        return partition

    def _observe(self, event: events.Observe) -> Partition | None:
        if partition := self._with_node(event.node):
            observe(partition, event)
        return partition

    def _regrant(self, event: events.Regrant) -> Partition | None:
        if partition := self._with_node(event.node):
            regrant(partition, event)
        return partition

    def _with_node(self, node_id: str) -> Partition | None:
        for partition in self._partitions:
            if node_id in partition.node_set.nodes:
                return partition
        return None

    def _named(self, name: str | None) -> Partition | None:
        if name is None:
            return self._main
        return next((each for each in self._partitions if each.policy.name.lower() == name.lower()), None)


def _note_reported_end(task: Task, event: events.End | events.Requeue, now: float) -> None:
    """Put what the driver knows of the task's end into its run record."""
    if (event.outcome or event.stopped_at is not None) and task.state in (RUNNING, TERMINATING):
        end = now if event.stopped_at is None else max(current_run(task).start, min(event.stopped_at, now))
        amend_run(task, end=end, cause=event.outcome, exit_status=event.exit_status)

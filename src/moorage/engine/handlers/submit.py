"""Taking in jobs and their tasks."""

from itertools import repeat
from operator import attrgetter

from msgspec.structs import replace

from moorage.config.dynamic import NAMESPACE_TAGS, with_namespace_tags
from moorage.config.placement import RECOVERY_QUEUE, Refused, place
from moorage.engine.gangs.lifecycle import form_gang
from moorage.engine.gangs.placeholders import replace_placeholder
from moorage.engine.gates.review import add_rules
from moorage.engine.handlers import reports
from moorage.engine.handlers.queue_limits import policy_at, with_queue_defaults
from moorage.engine.partition.new_tasks import new_tasks, shape_of
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import enqueue, remember, retire, set_state
from moorage.engine.pending.pending_queue import pending_units
from moorage.engine.state.jobs import Job, PastJob, Task
from moorage.engine.state.queues import Queue, update_limiting_quotas
from moorage.engine.state.timers import Patience
from moorage.engine.vectors import ALL
from moorage.model.decisions import Accept, Reject
from moorage.model.errors import MoorageError
from moorage.model.events import GangSpec, Submit
from moorage.model.quantity import largest_amount
from moorage.model.resources import NOTHING, Limit

_TASKS_PER_TIMER = 500
_PLAIN_GANG = GangSpec()
_is_hold = attrgetter("hold")


def submit(partition: Partition, event: Submit) -> None:
    job = partition.jobs.get(event.id)
    if job and not job.tasks and _starts_anew(partition, job, event):
        retire(partition, job, partition.now)
        job = None
    try:
        shapes = list(map(shape_of, repeat(partition), event.tasks))
        path = job.queue.path if job else _queue_for(partition, event)
        if not event.as_requested and (queue := policy_at(partition, path)).properties.limits_tasks:
            specs = [with_queue_defaults(queue, *each) for each in zip(event.tasks, shapes, strict=True)]
            event, shapes = replace(event, tasks=specs), [shape_of(partition, spec) for spec in specs]
        if event.gang:
            _check_gang(partition, event, path)
        elif any(map(_is_hold, event.tasks)):
            raise Refused("a hold is a declared member of a gang, so the job needs `gang`")
    except (Refused, MoorageError) as refusal:
        reject(partition, event, str(refusal))
        return
    if job is None:
        job = _accept(partition, event, path)
    elif event.tags and event.tags != job.tags and event.tags.get("namespace") == job.tags.get("namespace"):
        job.tags, job.search_text = event.tags, None
        _apply_namespace_tags(partition, job.queue, event.tags)
    if event.held or event.after or event.max_running or partition.drains:
        add_rules(partition, job, event)
    if not job.succeeded and (not job.tasks or any(spec.name for spec in event.tasks)):
        job.succeeded = True  # Its tasks are being run again.
    groups = []
    for spec, shape in zip(event.tasks, shapes, strict=True):
        if tasks := new_tasks(partition, job, spec, shape):
            groups.append(tasks)
    if groups:
        _add_tasks(partition, job, event, groups)
        if event.patience is not None:
            added = [task for tasks in groups for task in tasks]
            for first in range(0, len(added), _TASKS_PER_TIMER):
                partition.patience.add(
                    partition.now + event.patience, Patience(added[first : first + _TASKS_PER_TIMER])
                )


def _starts_anew(partition: Partition, idle: Job, event: Submit) -> bool:
    """Whether a submission replaces an idle job of its id, whose queue and user are for its own late tasks only."""
    if idle.failed or (event.user != idle.user and (event.queue or event.tags)):
        return True
    try:
        return bool(event.gang and event.queue) and _queue_for(partition, event) != idle.queue.path
    except Refused:
        return True


def reject(partition: Partition, event: Submit, reason: str) -> None:
    now = partition.now
    partition.decisions.append(Reject(now, event.id, reason))
    if event.id not in partition.jobs:
        past = PastJob(event.id, None, event.user, event.groups, now, [(now, "rejected")], message=reason)
        remember(partition, past)


def _is_running(event: Submit) -> bool:
    return any(spec.node for spec in event.tasks)


def _queue_for(partition: Partition, event: Submit) -> str:
    tree, request = partition.tree, (event.queue, event.user, event.groups, *event.tags.items())
    try:
        if (path := tree.placements.get(request)) is None:
            path = place(partition.policy.rules, tree.by_path, event, event.groups or (event.user,))
            tree.placements.put(request, path, times_the_usual=64)
        return path
    except Refused:
        if _is_running(event):
            return RECOVERY_QUEUE
        raise


def _check_gang(partition: Partition, event: Submit, path: str) -> None:
    if _is_running(event):
        return
    holds = any(map(_is_hold, event.tasks))
    total = NOTHING
    for spec in event.tasks:
        if spec.hold or not spec.role or not holds:
            certain = spec.claims[0].resources if len(spec.claims) == 1 else NOTHING
            total += (spec.resources + certain) * spec.count
    for name, amount in total.items():
        if amount > largest_amount(name):
            raise Refused(f"the gang's total of {name} is too large; it must fit in 63 bits")
    if holds and not (isinstance(event.gang, GangSpec) and event.gang.min):
        while path not in partition.tree.by_path:
            path = path.rpartition(".")[0]
        maximum = partition.tree.by_path[path].effective_max()
        if exceeded := maximum.exceeded_by(total):
            allowed = Limit({name: maximum[name] for name in exceeded})
            raise Refused(f"the gang declares {total} in all, but queue {path} allows at most {allowed}")


def _accept(partition: Partition, event: Submit, path: str) -> Job:
    now, queue = partition.now, partition.tree.leaf(path)
    if event.tags:
        _apply_namespace_tags(partition, queue, event.tags)
    partition.submissions += 1
    job = Job(event, partition.submissions, queue, now)
    if past := partition.past.pop(event.id, None):
        job.next_number = past.next_number
    partition.jobs[job.id] = queue.jobs[job.id] = job
    partition.tree.open_quotas(job)
    partition.decisions.append(Accept(now, job.id, path))
    return job


def _apply_namespace_tags(partition: Partition, queue: Queue, tags: dict[str, str]) -> None:
    if queue.managed or queue.path == RECOVERY_QUEUE or NAMESPACE_TAGS.isdisjoint(tags):
        return
    policy = with_namespace_tags(queue.policy, tags)
    if policy is queue.policy:
        return
    # One namespace must not set the quota of a queue that it shares with another.
    if any(job.tags.get("namespace") != tags.get("namespace") for job in queue.jobs.values()):
        return
    if not partition.lanes.has_room_for({*policy.max, *policy.guaranteed}):
        return
    queue.order.flush_usage(partition.now)
    partition.tree.set_policy(queue, policy)
    partition.maybe_over_quota[queue] = None
    for job in queue.jobs.values():
        update_limiting_quotas(job)
    partition.pending.refile(unit for job in queue.jobs.values() for unit in pending_units(job))
    partition.usage_changed.update(dict.fromkeys(queue.jobs.values()))
    partition.changed_types = ALL


def _add_tasks(partition: Partition, job: Job, event: Submit, groups: list[list[Task]]) -> None:
    if job.state == "new" or job.state == "completing":
        partition.completing.pop(job, None)
        set_state(partition, job, "accepted")
    if event.gang:
        held_roles = {spec.role for spec in event.tasks if spec.hold and spec.role}
        members = [task for tasks in groups if not _is_replacement(tasks[0], held_roles) for task in tasks]
        if members:
            form_gang(partition, members, event.gang if isinstance(event.gang, GangSpec) else _PLAIN_GANG)
    for tasks in groups:
        spec = tasks[0].spec
        partition.choice.observe(tasks[0].shape, len(tasks))
        if spec.node is None:
            enqueue(partition, tasks)
            continue
        for task in tasks:
            if not spec.hold:
                replace_placeholder(partition, task)
            reports.force(partition, task, spec.node)


def _is_replacement(task: Task, held_roles: set[str]) -> bool:
    return task.spec.role in held_roles and not task.spec.hold and task.spec.node is None

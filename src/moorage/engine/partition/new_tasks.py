"""Making task records from a submitted group."""

from moorage.engine.partition.partition import Partition
from moorage.engine.placement.soft_rule_order import SoftRuleOrder
from moorage.engine.state.jobs import Job, Task
from moorage.engine.state.shapes import Shape
from moorage.model.errors import MoorageError
from moorage.model.events import TaskGroup
from moorage.model.topology import is_gpu

# Well below the limit for nodes and queues, so that made-up requests cannot keep a new kind of node out.
MAX_TYPES_ASKED = 256


def shape_of(partition: Partition, spec: TaskGroup) -> Shape:
    resources = spec.resources
    if spec.node is None and not partition.lanes.has_room_for(resources, MAX_TYPES_ASKED):
        raise MoorageError(f"it asks for resource types that no node has, and at most {MAX_TYPES_ASKED} can be known")
    if spec.gpu_memory and not any(map(is_gpu, resources)):
        resources += partition.node_set.gpu_share(spec.gpu_memory)
    if spec.constraints and not isinstance(partition.choice, SoftRuleOrder):
        partition.choice = SoftRuleOrder(partition.node_set, partition.choice)
    return partition.shapes.of_task(spec, resources)


def new_tasks(partition: Partition, job: Job, spec: TaskGroup, shape: Shape | None = None) -> list[Task]:
    """Add the group's tasks to the job. They wait, but are not yet in the pending queue."""
    shape = shape or shape_of(partition, spec)
    since = partition.now if spec.since is None else min(spec.since, partition.now)
    if spec.name is None:
        tasks, by_name, prefix = [], job.tasks, job.id + "-"
        for number in range(job.next_number, job.next_number + spec.count):
            name = f"{prefix}{number!r}"
            task = by_name[name] = Task(job, name, number, spec, shape, since)
            tasks.append(task)
        job.next_number += spec.count
    elif spec.name in job.tasks:
        return []
    else:
        tasks = [Task(job, spec.name, job.next_number, spec, shape, since)]
        # After a restart a driver reports tasks by their generated names, which no later task may get.
        stem, _, digits = spec.name.rpartition("-")
        taken = int(digits) if stem == job.id and digits.isdecimal() else 0
        job.next_number = max(job.next_number, taken) + 1
        job.tasks[spec.name] = tasks[0]
    if spec.hold:
        for task in tasks:
            add_task(task)
    if shape.alternatives:
        partition.with_alternatives.update(dict.fromkeys(tasks))
    return tasks


def add_task(task: Task) -> None:
    task.job.tasks[task.name] = task
    if task.spec.hold:
        task.job.placeholders.setdefault(task.spec.role, {})[task] = None

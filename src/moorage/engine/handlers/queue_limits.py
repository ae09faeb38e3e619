"""A queue's default and maximum time limit, and its default CPUs and memory for each GPU."""

from msgspec.structs import replace

from moorage.config.dynamic import dynamic_queue
from moorage.config.placement import Refused
from moorage.config.policy import Properties, QueuePolicy
from moorage.engine.partition.partition import Partition
from moorage.engine.state.shapes import Shape
from moorage.model.events import TaskGroup
from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.model.resources import Resources
from moorage.model.text.durations import describe_duration
from moorage.model.topology import is_gpu


def policy_at(partition: Partition, path: str, is_leaf: bool = True) -> QueuePolicy:
    """The policy of a queue that exists, or that would be made for a job."""
    if queue := partition.tree.by_path.get(path):
        return queue.policy
    above, _, name = path.rpartition(".")
    return dynamic_queue(policy_at(partition, above, is_leaf=False), name, is_leaf)


def time_limit_in(queue: QueuePolicy, asked: float | None) -> float | None:
    """The time limit that a task gets in a queue. Raises Refused if it asks for more than the maximum."""
    default, maximum = queue.properties.default_time_limit, queue.properties.max_time_limit
    if asked is None:
        return min(filter(None, (default, maximum)), default=None)
    if maximum and asked > maximum:
        allowed = f"queue {queue.path} allows at most {describe_duration(maximum)}"
        raise Refused(f"it asks for a time limit of {describe_duration(asked)}, but {allowed}")
    return asked


def with_queue_defaults(queue: QueuePolicy, spec: TaskGroup, shape: Shape) -> TaskGroup:
    """Fill in the queue's defaults. A task that already runs stays as reported."""
    if spec.node:
        return spec
    charged = shape.resources
    gpus = sum(amount for name, amount in charged.items() if is_gpu(name))
    defaults = {name: amount for name, amount in _per_gpu(queue.properties, gpus).items() if name not in charged}
    return replace(
        spec, resources=spec.resources + Resources(defaults), time_limit=time_limit_in(queue, spec.time_limit)
    )


def _per_gpu(properties: Properties, gpus: int) -> dict[str, int]:
    """A share of a GPU gets that share, with CPUs rounded up to whole ones and memory down to whole bytes."""
    cpus, memory = (amount * gpus // UNIT for amount in (properties.cpus_per_gpu, properties.memory_per_gpu))
    return {VCORE: -(-cpus // UNIT) * UNIT, MEMORY: memory // UNIT * UNIT}

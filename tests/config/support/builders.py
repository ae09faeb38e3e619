"""Short ways to write configurations."""

from types import SimpleNamespace

from moorage.config.load import check, load_policy


def text_of(queues="", root="", partition=""):
    """A configuration that is open to everybody. Each argument is YAML in flow style, without its brackets."""
    extra = f"{root}, " if root else ""
    return f"partitions: [{{queues: [{{name: root, submitacl: '*', {extra}queues: [{queues}]}}], {partition}}}]"


def partition_of(*parts, **named):
    return load_policy(text_of(*parts, **named)).partitions[0]


def walk(queue):
    yield queue
    for child in queue.children:
        yield from walk(child)


def queues_of(*parts, **named):
    return {queue.path: queue for queue in walk(partition_of(*parts, **named).root)}


def queue_states_of(partition, draining=()):
    return {
        queue.path: SimpleNamespace(policy=queue, draining=queue.path in draining) for queue in walk(partition.root)
    }


def said(text, severity):
    return [problem.message for problem in check(text) if problem.severity == severity]

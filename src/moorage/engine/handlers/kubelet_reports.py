"""Where a kubelet picks the devices and CPUs, our grants are predictions, and its reports correct them."""

from moorage.engine.partition.partition import Partition
from moorage.engine.planning.commit import recheck
from moorage.engine.state.jobs import RUNNING, TERMINATING, Task
from moorage.engine.state.node import Foreign
from moorage.model.events import Observe, Regrant, SetForeign


def observe(partition: Partition, event: Observe) -> None:
    node_set, node = partition.node_set, partition.node_set.nodes[event.node]
    unexplained = f"unexplained use of {node.id}"
    node_set.remove_foreign(unexplained, partition.now)
    if node.machine is None:
        return
    users: list[tuple[str, Task | Foreign]] = [(t.name, t) for t in node.tasks if t.state in (RUNNING, TERMINATING)]
    users += node.foreign.items()
    seen = [(user, user.grant) for name, user in users if user.grant and name in event.started]
    unseen = [user.grant for name, user in users if user.grant and name not in event.started]
    grants, rest = node.machine.reconcile(event.used, [grant for _, grant in seen], unseen)
    for (user, predicted), grant in zip(seen, grants, strict=True):
        node_set.regrant(node, user, predicted, grant)
    if rest.load:
        node_set.add_foreign(SetForeign(unexplained, node.id, devices=rest.devices, cpus=rest.cpus, at=event.at))
    recheck(partition, node)


def regrant(partition: Partition, event: Regrant) -> None:
    node = partition.node_set.nodes[event.node]
    tasks = {(task.job.id, task.name): task for task in node.tasks}
    for new in event.grants:
        task = tasks.get((new.job, new.task))
        if task and task.grant and (grant := node.force(task.shape.request, new.devices, new.cpus)):
            partition.node_set.regrant(node, task, task.grant, grant)
    recheck(partition, node)

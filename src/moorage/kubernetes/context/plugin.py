"""How features such as volumes and device claims take part in translating and binding pods."""

from collections.abc import Awaitable

from moorage.kubernetes.api.objects import Node, Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.model.decisions import Place
from moorage.model.errors import MoorageError
from moorage.model.events import SetForeign, SetNode, TaskGroup


class PodMustWait(MoorageError):
    """The pod cannot be offered to the engine yet. The message appears on the pod."""


class Plugin:
    """Override what you need. Add informers in `__init__` with `cluster.watch`.

    Translations depend only on the caches, and may run any number of times, on standbys too. When something that one
    has read changes, call `cluster.retranslate_pod` or `cluster.retranslate_node`. Nodes are translated before pods.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def amend_node(self, node: Node, event: SetNode) -> SetNode:
        """`event` has the capacity, labels and cordon. Always set your fields: one left out keeps its old value."""
        return event

    def amend_task(self, pod: Pod, task: TaskGroup) -> TaskGroup:
        """Add to the task of one of our pods. It may raise `PodMustWait`, but only while `task.node` is unset.

        The members that a gang declares come through here too, with `task.hold` and a synthetic pod that has no uid.
        """
        return task

    def amend_foreign(self, pod: Pod, event: SetForeign) -> SetForeign:
        """Add to the report of a pod that another scheduler has bound or nominated."""
        return event

    def before_bind(self, pod: Pod, place: Place) -> Awaitable[None] | None:
        """Called on the leader as soon as the engine has placed the pod, before anything is translated again.

        Record your assumptions here, and return the writes that must precede the bind, or None. If this or they raise
        MoorageError, its message becomes an Event and the pod waits again. They are cancelled if the pod is deleted.
        Any number of them run at once, and each write should first await `Leadership.held()`.
        """
        return None

    def bind_abandoned(self, pod: Pod) -> None:
        """After `before_bind`, the pod was not bound there after all: forget the assumptions."""

    def holds_resources_after_end(self, pod: Pod) -> bool:
        """Whether a deleted or finished pod of ours still holds a resource. Its task then stays allocated."""
        return False

    def forget(self, pod: Pod) -> None:
        """A pod, ours or foreign, is deleted or finished, and the engine has been told. `pod` is its last state."""

    def before_sync(self) -> None:
        """Called before dirty nodes and pods are translated. A plugin handles changes that it has batched here."""

    def caught_up(self) -> None:
        """Called when no node or pod is dirty, before the engine schedules. A plugin applies its own events here."""

    def unsure_until(self) -> float:
        """Until this monotonic time, a write that the next leader must not miss may still take effect."""
        return 0

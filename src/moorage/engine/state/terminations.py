"""The state of a partition once its terminating tasks have left, which every preemption starts from."""

from itertools import islice

from moorage.engine.state.jobs import Task
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan


class Terminations:
    """Valid until a terminating task is released. Until then, a run of preemptions only adds to it."""

    def __init__(self, node_set: NodeSet) -> None:
        self.version = node_set.version
        self._plan = Plan(node_set)
        self._counted = 0
        self._constrained: list[Task] = []
        """A plan's inter-task rules last only until the real ones change, so these are evicted anew each time."""

    def plan(self, terminating: dict[Task, None], overdue: dict[Task, None]) -> Plan:
        added = [
            task for task in islice(reversed(terminating), len(terminating) - self._counted) if task not in overdue
        ]
        self._counted = len(terminating)
        self._constrained += [task for task in added if task.spec.constraints]
        self._plan.evict([task for task in added if not task.spec.constraints])
        self._plan.settle_charges()
        plan = self._plan.copy()
        plan.evict(self._constrained)
        return plan

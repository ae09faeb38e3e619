"""A task's inter-task rules one at a time, each with the indexed classes to which it closes the same nodes."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.constraints.conflicts import NODE
from moorage.engine.constraints.inter_task import InterTaskState
from moorage.engine.pending.rule_index import RuleIndex
from moorage.engine.state.node import Node
from moorage.model.constraints import Constraints, Volume


class SingleRule(Struct):
    constraints: Constraints
    members: str
    """Which members of the classes have it."""
    classes: Bitmap
    apart: Bitmap
    """Those of the classes of which no two tasks may be in one domain."""
    scope: str = NODE

    def sharing(self, nodes: Iterable[Node]) -> Bitmap:
        """The classes to which it closes any of these nodes that it closes to the task."""
        return self.classes


class _AttachLimit(SingleRule, kw_only=True):
    rules: RuleIndex
    inter_task: InterTaskState

    def sharing(self, nodes: Iterable[Node]) -> Bitmap:
        classes = self.classes
        for volume in self.inter_task.volumes_attached_to(nodes):
            classes = except_for(classes, self.rules["volume", volume])
        return classes


def single_rules(own: Constraints, members: str, rules: RuleIndex, inter_task: InterTaskState) -> Iterator[SingleRule]:
    """Those that do not depend on who asks."""
    for peers in own.anti_affinity:
        apart = rules[members, ("apart", peers)]
        yield SingleRule(Constraints(anti_affinity=(peers,)), members, rules[members, peers], apart, peers.topology_key)
    for port in own.ports:
        yield SingleRule(Constraints(ports=(port,)), members, rules[members, port], rules[members, port])
    for volume in own.volumes:
        if volume.exclusive:
            yield SingleRule(Constraints(volumes=(volume,)), members, rules[members, volume], rules[members, volume])
    for driver in dict.fromkeys(volume.driver for volume in own.volumes if volume.driver):
        one_more = Constraints(volumes=(Volume("", driver),))
        yield _AttachLimit(one_more, members, rules[members, driver], 0, rules=rules, inter_task=inter_task)

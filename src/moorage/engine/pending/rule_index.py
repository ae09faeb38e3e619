"""The indexed classes by their inter-task rules, to find those that a start or an end elsewhere can let in."""

from collections.abc import Hashable, Iterator

from moorage.engine.bitmaps.slots import Bitmap, Grouping
from moorage.engine.constraints.conflicts import CLUSTER, NODE
from moorage.engine.constraints.node_rules import NodeInfo
from moorage.engine.constraints.selector_index import SelectorIndex
from moorage.engine.state.shapes import Shape, most_numerous
from moorage.model.constraints import Constraints, Peers

_ANY_RULE, _FOLLOWS = "any rule", "affinity or spread"
ALL_MEMBERS, MOST_MEMBERS = "all", "most"
"""Who has a rule: the whole unit, or in a gang only some members, among them the most numerous kind."""


def _keys(shape: Shape) -> set[Hashable]:
    """The peers that it avoids or follows, each hard rule itself, and the ports and volumes that it competes for."""
    keys: set[Hashable] = set()
    for member in shape.members or (shape,):
        if rules := member.constraints:
            followed = (*rules.affinity, *(spread.peers for spread in rules.spread))
            keys.update(followed, rules.anti_affinity, rules.ports, rules.volumes, _contested(rules))
            keys.update(("follows", peers) for peers in followed)
            keys.update(("avoids", peers) for peers in rules.anti_affinity)
            keys.update([_FOLLOWS] if followed else ())
    shared = set.intersection(*[_single_rules(member.constraints) for member in shape.members or (shape,)])
    keys.update((ALL_MEMBERS, rule) for rule in shared)
    if len(shape.members) > 1:
        keys.update((MOST_MEMBERS, rule) for rule in _single_rules(most_numerous(shape.members).constraints) - shared)
    return keys and keys | {_ANY_RULE}


def _single_rules(rules: Constraints | None) -> set[Hashable]:
    """For `loop/single_rules.py`."""
    if rules is None:
        return set()
    drivers = [volume.driver for volume in rules.volumes if volume.driver]
    apart = [("apart", peers) for peers in rules.anti_affinity if peers.include(rules.identity)]
    return {*apart, *rules.anti_affinity, *rules.ports, *rules.volumes, *drivers}


def _contested(rules: Constraints) -> list[tuple[str, Hashable]]:
    ports = [("port", port.port) for port in rules.ports]
    drivers = [("driver", volume.driver) for volume in rules.volumes if volume.driver]
    return [*ports, *drivers, *[("volume", volume.id) for volume in rules.volumes]]


class RuleIndex(Grouping[Shape]):
    def __init__(self) -> None:
        super().__init__(_keys)
        self._selectors = SelectorIndex[Peers]()

    def with_any_rule(self) -> Bitmap:
        return self[_ANY_RULE]

    def following_any(self) -> Bitmap:
        return self[_FOLLOWS]

    def following(self, task: Constraints) -> Bitmap:
        """The classes with an affinity or a spread that counts this task."""
        classes = 0
        for peers in self._selectors.candidates(task.identity):
            if ("follows", peers) in self.groups and peers.include(task.identity):
                classes |= self["follows", peers]
        return classes

    def freed_by(self, task: Constraints, barred: Bitmap) -> Iterator[tuple[str, Bitmap]]:
        """The classes for which nodes may have opened now that this task has ended, with the scope of those nodes."""
        for peers in self._selectors.candidates(task.identity):
            if peers.include(task.identity):
                yield peers.topology_key, self["avoids", peers]
                if ("follows", peers) in self.groups:
                    yield CLUSTER, self["follows", peers]
        for peers in task.anti_affinity:
            yield peers.topology_key, self[peers] | barred
        for key in _contested(task):
            yield CLUSTER if key[0] == "volume" else NODE, self[key]

    def kept_off_by(self, task: Constraints, node: NodeInfo) -> Bitmap:
        """Classes with a member that cannot run on the node while this task does. Some others cannot either."""
        classes = 0
        for peers in self._selectors.candidates(task.identity) if task.identity.labels else ():
            if peers.topology_key in node.labels and peers.include(task.identity):
                classes |= self["avoids", peers]
        for port in task.ports:
            classes |= self[port]
        for volume in task.volumes:
            classes |= self["volume", volume.id] if volume.exclusive else 0
        return classes

    def sharing_a_volume(self, task: Constraints) -> Bitmap:
        classes = 0
        for volume in task.volumes:
            classes |= self["volume", volume.id]
        return classes

    def _group_added(self, key: Hashable) -> None:
        if isinstance(key, Peers):
            self._selectors.add(key, key)

    def _group_removed(self, key: Hashable) -> None:
        if isinstance(key, Peers):
            self._selectors.remove(key)

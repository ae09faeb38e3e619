"""The indexed classes by their inter-task rules, to find those that a start or an end elsewhere can let in."""

from collections.abc import Hashable

from moorage.engine.bitmaps.slots import Bitmap, Grouping
from moorage.engine.constraints.selector_index import SelectorIndex
from moorage.engine.state.shapes import Shape
from moorage.model.constraints import Constraints, Peers

_ANY_RULE = "any rule"


def _keys(shape: Shape) -> set[Hashable]:
    """The peers that it avoids or follows, each hard rule itself, and the ports and volumes that it competes for."""
    keys: set[Hashable] = set()
    for member in shape.members or (shape,):
        if rules := member.constraints:
            followed = (*rules.affinity, *(spread.peers for spread in rules.spread))
            keys.update(followed, rules.anti_affinity, rules.ports, rules.volumes, _contested(rules))
            keys.update(("follows", peers) for peers in followed)
            keys.update(("avoids", peers) for peers in rules.anti_affinity)
    return keys and keys | {_ANY_RULE}


def _contested(rules: Constraints) -> list[Hashable]:
    ports: list[Hashable] = [("port", port.port) for port in rules.ports]
    drivers = [("driver", volume.driver) for volume in rules.volumes if volume.driver]
    return [*ports, *drivers, *[("volume", volume.id) for volume in rules.volumes]]


class RuleIndex(Grouping[Shape]):
    def __init__(self) -> None:
        super().__init__(_keys)
        self._selectors = SelectorIndex[Peers]()

    def with_any_rule(self) -> Bitmap:
        return self[_ANY_RULE]

    def concerned_by(self, task: Constraints, has_started: bool) -> Bitmap:
        """The classes for which a node may have opened, now that this task has started or ended."""
        concerned = 0
        for peers in self._selectors.candidates(task.identity):
            if peers.include(task.identity):
                concerned |= self["follows", peers] if has_started else self[peers]
        for key in () if has_started else (*task.anti_affinity, *_contested(task)):
            concerned |= self[key]
        return concerned

    def _group_added(self, key: Hashable) -> None:
        if isinstance(key, Peers):
            self._selectors.add(key, key)

    def _group_removed(self, key: Hashable) -> None:
        if isinstance(key, Peers):
            self._selectors.remove(key)

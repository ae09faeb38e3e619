"""Every possible victim, by node and by queue and priority. It is brought up to date only when a preemptor reads it."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import islice, repeat

from moorage.engine.constraints.overlay_counter import adjust
from moorage.engine.state.jobs import PLACEHOLDER, RUNNING, TERMINATING, Gang, Task
from moorage.engine.state.node import Node
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import Demand, Types
from moorage.engine.victims.victim import (
    Holding,
    Victim,
    VictimGroup,
    by_order,
    newest_first,
    protection_of,
)

MAX_GONE_LEAVES = 1024


class VictimIndex:
    def __init__(self, node_set: NodeSet) -> None:
        self.changed: dict[Node, None] = {}
        """Nodes on which a task has been allocated or has changed its state. Releases are in the node set's log."""
        self.groups: dict[Queue, dict[tuple[int, Types], VictimGroup]] = {}
        self.holdings: dict[Node, dict[Victim, Holding]] = {}
        self.nodes: list[Node] = []
        """In the order of names, which is that of the bits in a bitmap of nodes."""
        self.bits: dict[Node, int] = {}
        self.shielding_types: Types = 0
        """The resource types of gang members whose end could leave the rest of their gang less protected."""
        self.changed_leaves: dict[Queue, None] = {}
        """The leaves in which `catch_up` has seen a task come or go."""
        self._lowered: dict[Queue, int] = {}
        self._node_set = node_set
        self._change_seq = -1
        self._victims: dict[Task | Gang, Victim] = {}
        self._regrouped: dict[Gang, None] = {}
        self._stale: dict[Node, None] = {}

    def forget(self, gang: Gang) -> None:
        """The gang's members have changed."""
        if victim := self._victims.get(gang):
            self.changed.update(dict.fromkeys(victim.holdings))
            self._remove(victim)

    def note_priority(self, leaf: Queue, priority: int) -> None:
        """The leaf may have had no task of so low a priority."""
        self._lowered[leaf] = min(priority, self._lowered.get(leaf, priority))
        if len(self._lowered) > 2 * len(self.groups) + MAX_GONE_LEAVES:
            self._lowered = {each: lowest for each, lowest in self._lowered.items() if each.jobs}

    def take_lowered(self) -> dict[Queue, int]:
        """The leaves whose lowest priority may have fallen since the last call, and to what."""
        lowered, self._lowered = self._lowered, {}
        return lowered

    def lowest_priority(self) -> int:
        return min([group.priorities[0] for own in self.groups.values() for group in own.values()], default=2**31)

    def is_behind(self) -> bool:
        return bool(self.changed) or self._change_seq != self._node_set.change_seq

    def catch_up(self, most_nodes: int | None = None) -> int | None:
        """Returns a bitmap of the nodes on which anything has changed, or None if the nodes have been renumbered."""
        node_set = self._node_set
        renumbered = node_set.by_name() is not self.nodes and self._renumber()
        if self._change_seq != node_set.change_seq:
            if node_set.has_forgotten(self._change_seq):
                self.changed.update(dict.fromkeys(self.holdings))
            self.changed.update(dict.fromkeys(node_set.changed_since(self._change_seq)))
            self._change_seq = node_set.change_seq
        if not self.changed:
            return None if renumbered else 0
        changed = list(islice(self.changed, most_nodes))
        self._stale, self.changed = dict.fromkeys(changed), dict.fromkeys(islice(self.changed, len(changed), None))
        # A partial `catch_up` that saw a moved task's new node first has taken the task for a known one.
        moved_to = [task.node for node in changed for task in self._remove_departed(node) if task.node]
        for node in dict.fromkeys(changed + moved_to):
            self._add_arrived(node)
        for gang in self._regrouped:
            self._add_gang(gang)
        self._regrouped.clear()
        return None if renumbered else self.bitmap(self._stale)

    def bitmap(self, nodes: Iterable[Node]) -> int:
        return sum(map(self.bits.get, nodes, repeat(0)))

    def nodes_in(self, bitmap: int) -> Iterator[Node]:
        while bitmap:
            lowest = bitmap & -bitmap
            yield self.nodes[lowest.bit_length() - 1]
            bitmap ^= lowest

    def _renumber(self) -> bool:
        before, self.nodes = self.nodes, self._node_set.by_name()
        if before == self.nodes:
            return False
        self.bits = {node: 1 << position for position, node in enumerate(self.nodes)}
        for groups in self.groups.values():
            for group in groups.values():
                for priority, victims in group.victims.items():
                    group.nodes[priority] = self.bitmap({node for victim in victims for node in victim.holdings})
        return True

    def _remove_departed(self, node: Node) -> list[Task]:
        """Returns those of the tasks that were victims of their own."""
        serials = node.tasks
        departed = [
            victim
            for victim, holding in self.holdings.get(node, {}).items()
            for task, serial in holding.tasks.items()
            if serials.get(task) != serial or task.state is TERMINATING
        ]
        for victim in dict.fromkeys(departed):
            self._remove(victim)
            if gang := victim.gang or victim.tasks[0].elastic_gang:
                self._regrouped[gang] = None
        return [victim.tasks[0] for victim in departed if not victim.gang]

    def _add_arrived(self, node: Node) -> None:
        known = self._victims
        for task in node.tasks:
            if task in known:
                continue
            self.changed_leaves[task.job.queue] = None
            if not _is_evictable(task):
                continue
            if gang := task.gang:
                if not (
                    (victim := known.get(gang)) and node in victim.holdings and task in victim.holdings[node].tasks
                ):
                    self._regrouped[gang] = None
            else:
                self._add([task], None, [], task.shape, protection_of(task.spec), task.spec.priority)
                if task.elastic_gang:
                    self._regrouped[task.elastic_gang] = None

    def _add_gang(self, gang: Gang) -> None:
        """A gang goes whole, so it is as hard to evict as the hardest of its tasks."""
        if gang in self._victims:
            self._remove(self._victims[gang])
        if members := list(filter(_is_evictable, gang.members)):
            elastic = [self._victims[task] for task in gang.elastic_tasks if task in self._victims]
            extras = [each.tasks[0] for each in elastic]
            specs = {id(task.spec): task.spec for task in (*gang.members, *extras)}.values()
            levels = {(protection_of(spec), spec.priority) for spec in specs}
            demand = Demand(sum([task.shape.need for task in members + extras]))
            if len(levels) > 1:
                self.shielding_types |= demand.types
            self._add(members, gang, elastic, demand, *map(max, zip(*levels, strict=True)))

    def _add(
        self,
        tasks: list[Task],
        gang: Gang | None,
        elastic: list[Victim],
        demand: Demand,
        protection: int,
        priority: int,
    ) -> None:
        first = tasks[0]
        groups = self.groups.setdefault(first.job.queue, {})
        group = groups.get((protection, demand.types))
        if group is None:
            group = groups[protection, demand.types] = VictimGroup(first.job.queue, protection, demand.types)
        order = protection, priority, len(tasks) + len(elastic), *newest_first(first)
        victim = self._victims[gang or first] = Victim(tasks, gang, elastic, demand, group, priority, order)
        if priority not in group.victims:
            group.victims[priority], group.nodes[priority] = {}, 0
            insort(group.priorities, priority)
            if priority == group.priorities[0]:
                self.note_priority(group.queue, priority)
        group.victims[priority][victim] = None
        adjust(group.sizes, demand.need, 1)
        if group.ordered is not None:
            insort(group.ordered, victim, key=by_order)
        for task in tasks:
            node = task.node
            assert node
            if holding := victim.holdings.get(node):
                holding.tasks[task] = node.tasks[task]
                holding.need += task.shape.need
                continue
            victim.holdings[node] = holding = Holding(victim, {task: node.tasks[task]}, task.shape.need)
            self.holdings.setdefault(node, {})[victim] = holding
            self._stale[node] = None
            group.nodes[priority] |= self.bits.get(node, 0)

    def _remove(self, victim: Victim) -> None:
        group, priority = victim.group, victim.priority
        del self._victims[victim.gang or victim.tasks[0]], group.victims[priority][victim]
        adjust(group.sizes, victim.demand.need, -1)
        self.changed_leaves[group.queue] = None
        if group.ordered is not None:
            del group.ordered[bisect_left(group.ordered, victim.order, key=by_order)]
        for node in victim.holdings:
            self._stale[node] = None
            others = self.holdings[node]
            del others[victim]
            if group.victims[priority].keys().isdisjoint(others.keys()):
                group.nodes[priority] &= ~self.bits.get(node, 0)
                if not others:
                    del self.holdings[node]
        victim.holdings.clear()  # So that it is freed at once, even while the cycle collector is off.
        if not group.victims[priority]:
            del (
                group.victims[priority],
                group.nodes[priority],
                group.priorities[bisect_left(group.priorities, priority)],
            )
            if not group.victims:
                del self.groups[group.queue][group.protection, group.types]
                if not self.groups[group.queue]:
                    del self.groups[group.queue]


def _is_evictable(task: Task) -> bool:
    return task.state is RUNNING or task.state is PLACEHOLDER

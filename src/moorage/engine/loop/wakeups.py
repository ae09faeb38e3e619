"""Between rounds: bringing the order up to date, and reopening just the lines that a change may have helped."""

from collections.abc import Collection, Sequence

from moorage.engine.partition.partition import Partition
from moorage.engine.pending.heaps import Strand
from moorage.engine.state.jobs import Unit, by_number
from moorage.engine.state.node import Node
from moorage.engine.state.quota import Account, first_refusing
from moorage.engine.state.shapes import Shape

# Past this many changed nodes, trying a shape again costs less than asking each of them.
MAX_NODES_ASKED = 100


class Wakeups:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._backlog = partition.backlog
        self._agenda = partition.backlog.agenda
        self._position = partition.fleet.position
        self._capacity: int | None = None
        self.reserved: dict[Shape, None] = {}
        """Shapes that count as full for this round only, because all the room for them is reserved."""
        self.gated: dict[Shape, None] = {}
        """Full shapes that their neighbours may have kept out, so that any start or end can let them in."""

    def found_reserved(self, shape: Shape) -> None:
        self._agenda.mark_full(shape)
        self.reserved[shape] = None

    def found_full(self, shape: Shape) -> None:
        self._agenda.mark_full(shape)
        neighbours = self._partition.fleet.neighbours
        for member in shape.members or (shape,):
            if neighbours.gate(member.constraints):
                self.gated[shape] = None

    def catch_up(self) -> None:
        partition, agenda, fleet = self._partition, self._agenda, self._partition.fleet
        self._backlog.root.epoch += 1
        if fleet.capacity != self._capacity:
            self._capacity = fleet.capacity
            partition.tree.set_capacity(partition.capacity, partition.now)
            self._backlog.rerank_all()
        if partition.relieved:
            self._wake_accounts()

        if self.reserved:
            self._reconsider(self.reserved)
        position = fleet.position
        if agenda.full_shapes and position != self._position:
            changed = fleet.changed_since(self._position)
            for shape in [shape for shape in agenda.full_shapes if _may_fit(shape, changed)]:
                agenda.mark_hopeful(shape)
        self._position = position
        if fleet.neighbours_changed:
            fleet.neighbours_changed = False
            self._reconsider(self.gated)

    def _reconsider(self, shapes: dict[Shape, None]) -> None:
        for shape in shapes:
            if shape.full:
                self._agenda.mark_hopeful(shape)
        shapes.clear()

    def _wake_accounts(self) -> None:
        agenda = self._agenda
        accounts: dict[Account, None] = {}
        self._backlog.rerank_each(self._partition.relieved)
        for job in self._partition.relieved:
            for account in job.accounts:
                if account.parked:
                    accounts[account] = None
            for queue in job.queue.lineage:
                if queue.claimants:
                    agenda.wake(queue.claimants)
        self._partition.relieved.clear()
        for account in accounts:
            for line in [
                line for line in account.parked if not first_refusing((account,), line.shape, line.needs_slot)
            ]:
                del account.parked[line]
                agenda.open(line, urgent=True)

    def set_timers(self) -> None:
        """For the units that still wait, so that they move to another line when they may reserve or preempt."""
        due: dict[tuple[Strand, float], list[Unit]] = {}
        for strand, at, units in self._backlog.maturing:
            if strand.entry and (waiting := _still_in(strand, units)):
                due.setdefault((strand, at), []).extend(waiting)
        self._backlog.maturing.clear()
        for (strand, at), units in reversed(due.items()):
            self._set_timer(at, strand, sorted(dict.fromkeys(units), key=by_number))

    def _set_timer(self, at: float, strand: Strand, units: list[Unit]) -> None:
        backlog = self._backlog
        self._partition.timers.add(
            at,
            lambda: any(unit.strand is strand for unit in reversed(units)),
            lambda: backlog.refile(_still_in(strand, units)),
        )


def _still_in(strand: Strand, units: Sequence[Unit]) -> list[Unit]:
    return [unit for unit in units if unit.strand is strand]


def _may_fit(shape: Shape, nodes: Collection[Node]) -> bool:
    if len(nodes) > MAX_NODES_ASKED:
        return True
    for member in shape.members or (shape,):
        probe, types = member.probe, member.types
        for node in nodes:
            if (node.free + probe) & types == types:
                return True
    return False

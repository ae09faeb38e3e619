"""Preemption for an asker: to restore a guarantee, or for a task that is tied to a node."""

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import evict
from moorage.engine.planning.commit import after_departures, promise
from moorage.engine.planning.planner import domains, members_by_shape, plan_unit
from moorage.engine.preemption.eligibility import GuaranteeRights, Rights
from moorage.engine.preemption.victims import Eviction
from moorage.engine.state.jobs import LEAVING, Gang, Tier, Unit
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Trial
from moorage.engine.state.quota import first_refusing
from moorage.engine.vectors import Vector


class Hopeless:
    """The nodes on which evicting all that a line may evict would not make room for it.

    That stays so until something leaves the node, or the line may take more.
    """

    def __init__(self) -> None:
        self._nodes: set[Node] = set()
        self._tiers: dict[Tier, Vector] = {}
        self._position = -1

    def still(self, trial: Trial, tiers: dict[Tier, Vector]) -> set[Node]:
        """Those of which it is still true, for the next search to skip and to add to."""
        if tiers != self._tiers and any(mask & ~self._tiers.get(tier, 0) for tier, mask in tiers.items()):
            self._nodes.clear()
        elif self._nodes:
            self._nodes.difference_update(trial.fleet.changed_since(self._position), trial.touched)
        self._tiers, self._position = tiers, trial.fleet.position
        return self._nodes


def rights_of(partition: Partition, unit: Unit) -> Rights | None:
    """None where the limit of a user or group, a cap on jobs, or for a tied task any quota, is in the way."""
    job, trial = unit.job, after_departures(partition)
    if not job.has_slot and any(account.has_no_slot() for account in job.accounts):
        return None
    if unit.shape.required_node:
        return None if first_refusing(job.accounts, unit.shape, needs_slot=False) else Rights(unit, trial)
    personal = job.accounts[len(job.queue.lineage) :]
    return None if first_refusing(personal, unit.shape, needs_slot=False) else GuaranteeRights(unit, trial)


def plan_eviction(partition: Partition, rights: Rights, hopeless: Hopeless | None = None) -> Eviction | None:
    """A plan after which the whole unit fits. Reserved nodes are open to it, so free room may suffice."""
    unit, tiers = rights.unit, rights.tiers()
    if isinstance(unit, Gang):
        return _plan_gang(partition, rights, tiers, unit)
    eviction = Eviction(partition, rights, tiers, rights.trial.copy())
    skipped = hopeless.still(rights.trial, tiers) if hopeless else set()
    seated = eviction.seat(unit, partition.fleet.candidates(unit.shape), skipped)
    return eviction if seated and eviction.complete() else None


def carry_out(partition: Partition, rights: Rights, eviction: Eviction) -> None:
    short = tuple(partition.lanes.names(eviction.short))
    tasks = [task for victim in eviction.victims for task in victim]
    evict(partition, tasks, rights.cause, rights.unit.job.id, rights.claim.path if rights.claim else None, short)
    # Every victim is needed, but what a gang only holds or has been promised is free at once.
    must_wait = any(task.state is LEAVING and not (task.gang or task.follows) for task in tasks)
    promise(partition, rights.unit, eviction.trial, must_wait)


def _plan_gang(partition: Partition, rights: Rights, tiers: dict[Tier, Vector], gang: Gang) -> Eviction | None:
    if trial := plan_unit(partition, gang, rights.trial):
        eviction = Eviction(partition, rights, tiers, trial)
        return eviction if eviction.complete() else None
    if not tiers:
        return None
    members = [task for tasks in members_by_shape(partition.fleet, gang).values() for task in tasks]
    plans: list[Eviction] = []
    for nodes in domains(gang, rights.trial):
        if nodes is None and plans:
            break
        eviction = Eviction(partition, rights, tiers, rights.trial.copy())
        eviction.trial.among = nodes
        seated = all(
            eviction.seat(task, partition.fleet.by_name() if nodes is None else nodes, set()) for task in members
        )
        if seated and eviction.complete():
            plans.append(eviction)
    return min(plans, key=Eviction.cost, default=None)

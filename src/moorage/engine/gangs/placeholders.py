"""Real tasks taking over the holds of declared gang members, and leaving holds behind."""

from msgspec.structs import replace

from moorage.engine.partition.new_tasks import add_task, new_tasks
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import LINGER, begin, end, notify, withdraw_promise
from moorage.engine.pending.pending_queue import units_in_line
from moorage.engine.planning.claim_alternatives import choose_beside
from moorage.engine.planning.planner import home_of
from moorage.engine.state.jobs import HELD, WAITING, Gang, Job, Task
from moorage.engine.state.plan import Trial
from moorage.engine.state.quota import first_refusing
from moorage.engine.vectors import Demand, at_least_zero, larger_of
from moorage.model.events import TaskGroup
from moorage.model.resources import Resources


def settle_heirs(partition: Partition) -> None:
    """Give each task that has a role one of its job's holds, or else an ordinary place in line."""
    stopping = {task.job for task in partition.leaving if task.gang}
    for task in list(partition.heirs):
        hold = _free_hold(task)
        if hold is None and task.job in stopping:
            continue  # A member that is on its way out may yet leave a hold.
        del partition.heirs[task]
        if hold is None or not _inherit(partition, task, hold):
            partition.backlog.enqueue((task,))


def take_place_of_hold(partition: Partition, task: Task) -> None:
    """A task that is reported as running makes one hold of its role needless."""
    if not (task.gang or task.follows) and (hold := _free_hold(task)):
        _substitute(partition, hold, task)


def remodel_holds(partition: Partition, member: Task) -> None:
    """A waiting member claims other devices than before, so the holds that wait with it do too."""
    for hold in list(member.job.holds.get(member.spec.role, ())):
        if hold.state is WAITING and (spec := _modelled_on(member.spec, hold.spec)) != hold.spec:
            _substitute(partition, hold, _grown(partition, hold, spec, member))


def leave_hold(partition: Partition, member: Task) -> None:
    """Put a waiting hold in the place of a gang member that is about to end."""
    job, gang, spec = member.job, member.gang, member.spec
    assert gang
    if gang in partition.promises:
        withdraw_promise(partition, gang)
    vacancy = replace(spec, hold=True, count=1, name=None, since=None, node=None, devices=(), cpus=(), leaving=False)
    (hold,) = new_tasks(partition, job, vacancy)
    hold.gang, gang.members[hold] = gang, None
    if member.state is not WAITING:
        gang.since = partition.now
        gang.lost_member = True
    partition.changed_gangs[gang] = None
    early = (unit for unit in units_in_line(job) if isinstance(unit, Task) and unit.spec.role == spec.role)
    if spec.role and (replacement := next(early, None)):
        partition.backlog.withdraw(replacement)
        partition.heirs[replacement] = None


def watch_orphans(partition: Partition, job: Job, grace: float = LINGER) -> None:
    """Holds outlive the last real task of their job only briefly."""

    def orphaned() -> bool:
        return bool(job.tasks) and job.next_number == known and len(job.tasks) == sum(map(len, job.holds.values()))

    def drop_holds() -> None:
        for hold in list(job.tasks.values()):
            end(partition, hold)

    known = job.next_number
    if orphaned():
        partition.timers.add(partition.now + grace, orphaned, drop_holds)


def _free_hold(task: Task) -> Task | None:
    holds = task.job.holds.get(task.spec.role) if task.spec.role else None
    return next((hold for hold in holds if hold.state is HELD), next(iter(holds))) if holds else None


def _inherit(partition: Partition, task: Task, hold: Task) -> bool:
    """A task larger than its hold shows that all holds of its role are too small, so they grow or go together."""
    job, gang = task.job, hold.gang
    assert gang
    if gang in partition.promises:
        withdraw_promise(partition, gang)
    successors = {hold: task}
    if task.shape.alternatives:
        choose_beside(partition, task, hold)
    spec = _modelled_on(task.spec, hold.spec)
    grows = spec != hold.spec and not task.shape.fits(hold.shape.need)
    if spec != hold.spec:
        others = [old for old in job.holds[task.spec.role] if old is not hold]
        successors |= {old: _grown(partition, old, spec, task) for old in others}
    trial = _reseat(partition, gang, successors)
    sizes = f"asks for {task.shape.resources}, but its gang declared {hold.shape.resources}"
    if trial is None:
        if grows:
            notify(partition, job, f"Task {task.name} {sizes}. That much cannot be held, so the holds are released.")
        else:
            notify(partition, job, f"Task {task.name} cannot use the room that was held for it, and waits by itself.")
        for old in successors:
            end(partition, old)
        return False
    if grows:
        notify(partition, job, f"Task {task.name} {sizes}. The holds have grown to match.")
    for old, new in successors.items():
        _substitute(partition, old, new)
    for new, (node, grant) in trial.placements.items():
        partition.book(new, node, grant)
        begin(partition, new, partition.now)
    return True


def _modelled_on(real: TaskGroup, declared: TaskGroup) -> TaskGroup:
    """A hold that is large enough for the real task, and asks for devices in the way that it does."""
    if real.resources.fits_in(declared.resources) and not (real.claims or declared.claims or real.containers):
        return declared
    copies = not any(claim.shared for claim in real.claims)
    claimed = {need.resource for claim in real.claims for need in claim.needs if copies}
    size = {name: amount for name, amount in declared.resources.items() if name not in claimed}
    size |= {name: max(amount, size.get(name, 0)) for name, amount in real.resources.items()}
    claims = real.claims if copies else declared.claims
    return replace(declared, resources=Resources(size), claims=claims, containers=real.containers)


def _grown(partition: Partition, hold: Task, spec: TaskGroup, model: Task) -> Task:
    shape = partition.shapes.of_task(spec, spec.resources)
    if shape.alternatives and spec.claims == model.spec.claims:
        shape = shape.alternatives[model.shape.alternatives.index(model.shape)]
    tier = hold.job.queue.tier(hold.tier.protection, hold.tier.priority, shape)
    grown = Task(hold.job, hold.name, hold.number, spec, shape, tier, hold.since)
    if shape.alternatives:
        partition.undecided[grown] = None
    return grown


def _reseat(partition: Partition, gang: Gang, successors: dict[Task, Task]) -> Trial | None:
    """Nodes for the successors of placed holds, each where its hold was if it can be."""
    accounts = gang.job.accounts
    whole = Demand(sum(successors.get(member, member).shape.need for member in gang.members))
    placed = {old: new for old, new in successors.items() if old.node}
    growth = Demand(at_least_zero(sum(new.shape.need - old.shape.need for old, new in placed.items())))
    if first_refusing(accounts, growth, needs_slot=False):
        return None
    if whole.need != sum(member.shape.need for member in gang.members) and any(
        whole.short(account.ceiling) & account.limited for account in accounts
    ):
        return None
    trial = Trial(partition.fleet)
    if gang.rules.same:
        trial.among = partition.fleet.domains(gang.rules.same).get(home_of(gang) or "", [])
    for old, new in placed.items():
        node, shape = old.node, new.shape
        assert node
        trial.evict((old,))
        gate = trial.gate(shape)
        fit = None
        if node.penalty(shape) is not None and not (gate and gate(node)):
            # The hold's own room is there even while a promise overbooks the node.
            fit = node.fit(shape, larger_of(trial.free(node), old.shape.need), trial.busy(node))
        fit = fit or partition.choice.best(shape, trial)
        if fit is None:
            return None
        trial.assign(new, fit)
    return trial


def _substitute(partition: Partition, old: Task, new: Task) -> None:
    gang = old.gang
    assert gang
    end(partition, old)
    if new.spec.hold:
        add_task(new)
    new.gang, gang.members[new] = gang, None
    partition.changed_gangs[gang] = None

"""Real tasks taking over the placeholders of declared gang members, and leaving placeholders behind."""

from itertools import chain

from msgspec.structs import replace

from moorage.engine.gangs.pooled_holds import draw_from_pool
from moorage.engine.partition.new_tasks import add_task, new_tasks
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import COMPLETING_SECONDS, begin, dequeue, end, notify, withdraw_nomination
from moorage.engine.pending.pending_queue import pending_units
from moorage.engine.planning.claim_alternatives import choose_beside
from moorage.engine.planning.topology import home_of
from moorage.engine.state.jobs import PLACEHOLDER, WAITING, Gang, Job, Task
from moorage.engine.state.plan import Plan
from moorage.engine.state.quota import could_ever_admit, first_refusing
from moorage.engine.state.timers import OrphanedPlaceholders
from moorage.engine.vectors import Demand, at_least_zero, larger_of
from moorage.model.events import TaskGroup
from moorage.model.resources import Resources


def match_replacements(partition: Partition) -> None:
    """Give each task that has a role one of its job's placeholders, or else an ordinary place in the pending queue."""
    stopping = {task.job for task in partition.terminating if task.gang}
    for task in list(partition.replacements):
        placeholder = _free_placeholder(task)
        if placeholder is None and task.job in stopping:
            continue  # A terminating member may still leave a placeholder.
        del partition.replacements[task]
        if placeholder and _take_over(partition, task, placeholder):
            continue
        if not (gang := _open_gang(task.job)):
            partition.pending.enqueue((task,))
        elif placeholder := draw_from_pool(partition, task):
            _take_over_pooled(partition, task, placeholder)
        else:
            _join_as_elastic(partition, task, gang)


def replace_placeholder(partition: Partition, task: Task) -> None:
    """A task that is reported as running makes one placeholder of its role needless."""
    if task.gang or task.elastic_gang or not task.spec.role:
        return
    gang = _open_gang(task.job)
    if placeholder := _free_placeholder(task) or (draw_from_pool(partition, task) if gang else None):
        _substitute(partition, placeholder, task)
    elif gang:
        _join_as_elastic(partition, task, gang)


def update_waiting_placeholders(partition: Partition, member: Task) -> None:
    """A waiting member claims other devices than before, so the placeholders that wait with it do too."""
    for placeholder in list(member.job.placeholders.get(member.spec.role, ())):
        if (
            placeholder.state is WAITING
            and (spec := _placeholder_spec_for(member.spec, placeholder.spec)) != placeholder.spec
        ):
            _substitute(partition, placeholder, _grown(partition, placeholder, spec, member))


def leave_placeholder(partition: Partition, member: Task) -> None:
    """Put a waiting placeholder in the place of a gang member that is about to end."""
    job, gang, spec = member.job, member.gang, member.spec
    assert gang
    if gang in partition.nominations:
        withdraw_nomination(partition, gang)
    vacancy = replace(spec, hold=True, count=1, name=None, since=None, node=None, devices=(), cpus=(), leaving=False)
    (placeholder,) = new_tasks(partition, job, vacancy)
    placeholder.gang, gang.members[placeholder] = gang, None
    if member.state is not WAITING:
        gang.since = partition.now
        gang.lost_member = True
    partition.changed_gangs[gang] = None
    waiting = chain(pending_units(job), (task for task in gang.elastic_tasks if task.state is WAITING))
    early = (unit for unit in waiting if isinstance(unit, Task) and unit.spec.role == spec.role)
    if spec.role and (replacement := next(early, None)):
        dequeue(partition, replacement)
        if replacement.elastic_gang:
            del replacement.elastic_gang.elastic_tasks[replacement]
            replacement.elastic_gang = None
        partition.replacements[replacement] = None


def time_orphaned_placeholders(partition: Partition, job: Job, grace: float = COMPLETING_SECONDS) -> None:
    """Set the timer that releases the placeholders of a job that has no real task left."""
    timer = OrphanedPlaceholders(job, job.next_number)
    if timer.is_current():
        partition.timers.add(partition.now + grace, timer)


def _free_placeholder(task: Task) -> Task | None:
    placeholders = task.job.placeholders.get(task.spec.role) if task.spec.role else None
    return (
        next(
            (placeholder for placeholder in placeholders if placeholder.state is PLACEHOLDER), next(iter(placeholders))
        )
        if placeholders
        else None
    )


def _open_gang(job: Job) -> Gang | None:
    return next((gang for gang in job.gangs if gang.rules.open), None)


def _join_as_elastic(partition: Partition, task: Task, gang: Gang) -> None:
    task.elastic_gang, gang.elastic_tasks[task] = gang, None
    partition.changed_gangs[gang] = None


def _take_over_pooled(partition: Partition, task: Task, placeholder: Task) -> None:
    """If the task fits nowhere now, it waits as a missing member, ahead of the pending queue."""
    gang = placeholder.gang
    assert gang
    if gang in partition.nominations:
        withdraw_nomination(partition, gang)
    if task.shape.alternatives:
        choose_beside(partition, task, placeholder)
    plan = _replan(partition, gang, {placeholder: task})
    _substitute(partition, placeholder, task)
    if plan:
        _start(partition, plan)


def _start(partition: Partition, plan: Plan) -> None:
    for task, (node, grant) in plan.placements.items():
        partition.allocate(task, node, grant)
        begin(partition, task, partition.now)


def _take_over(partition: Partition, task: Task, placeholder: Task) -> bool:
    """A task larger than its placeholder shows that all those of its role are too small, so they grow or go as one."""
    job, gang = task.job, placeholder.gang
    assert gang
    if gang in partition.nominations:
        withdraw_nomination(partition, gang)
    successors = {placeholder: task}
    if task.shape.alternatives:
        choose_beside(partition, task, placeholder)
    spec = _placeholder_spec_for(task.spec, placeholder.spec)
    grows = spec != placeholder.spec and not task.shape.fits(placeholder.shape.need)
    if spec != placeholder.spec:
        others = [old for old in job.placeholders[task.spec.role] if old is not placeholder]
        successors |= {old: _grown(partition, old, spec, task) for old in others}
    plan = _replan(partition, gang, successors)
    sizes = f"asks for {task.shape.resources}, but its gang declared {placeholder.shape.resources}"
    if plan is None:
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
    _start(partition, plan)
    return True


def _placeholder_spec_for(real: TaskGroup, declared: TaskGroup) -> TaskGroup:
    """A placeholder that is large enough for the real task, and asks for devices in the way that it does."""
    if real.resources.fits_in(declared.resources) and not (real.claims or declared.claims or real.containers):
        return declared
    copies = not any(claim.shared for claim in real.claims)
    claimed = {need.resource for claim in real.claims for need in claim.needs if copies}
    size = {name: amount for name, amount in declared.resources.items() if name not in claimed}
    size |= {name: max(amount, size.get(name, 0)) for name, amount in real.resources.items()}
    claims = real.claims if copies else declared.claims
    return replace(declared, resources=Resources(size), claims=claims, containers=real.containers)


def _grown(partition: Partition, placeholder: Task, spec: TaskGroup, model: Task) -> Task:
    shape = partition.shapes.of_task(spec, spec.resources)
    if shape.alternatives and spec.claims == model.spec.claims:
        shape = shape.alternatives[model.shape.alternatives.index(model.shape)]
    grown = Task(placeholder.job, placeholder.name, placeholder.number, spec, shape, placeholder.since)
    if shape.alternatives:
        partition.with_alternatives[grown] = None
    return grown


def _replan(partition: Partition, gang: Gang, successors: dict[Task, Task]) -> Plan | None:
    """Nodes for the successors of placed placeholders, each where its placeholder was if it can be."""
    quotas = gang.job.quotas
    whole = Demand(sum(successors.get(member, member).shape.need for member in gang.members))
    placed = {old: new for old, new in successors.items() if old.node}
    growth = Demand(at_least_zero(sum(new.shape.need - old.shape.need for old, new in placed.items())))
    if first_refusing(quotas, growth, needs_slot=False):
        return None
    if whole.need != sum(member.shape.need for member in gang.members) and not could_ever_admit(quotas, whole):
        return None
    plan = Plan(partition.node_set)
    if gang.rules.same:
        plan.candidate_nodes = partition.node_set.domains(gang.rules.same).get(home_of(gang) or "", [])
    for old, new in placed.items():
        node, shape = old.node, new.shape
        assert node
        plan.evict((old,))
        excludes = plan.filter_for(shape)
        fit = None
        if node.penalty(shape) is not None and not (excludes and excludes(node)):
            # The placeholder's own capacity is there even while a nomination overbooks the node.
            fit = node.fit(shape, larger_of(plan.free(node), old.shape.need), plan.device_usage(node))
        fit = fit or partition.choice.best(shape, plan)
        if fit is None:
            return None
        plan.assign(new, fit)
    return plan


def _substitute(partition: Partition, old: Task, new: Task) -> None:
    gang = old.gang
    assert gang
    end(partition, old)
    if new.spec.hold:
        add_task(new)
    new.gang, gang.members[new] = gang, None
    partition.changed_gangs[gang] = None

"""Whether what the engine says of waiting work is so. Call these only when scheduling has come to rest."""

from itertools import product

from moorage.engine.state.jobs import NOMINATED, WAITING
from moorage.model import reasons
from moorage.model.resources import NOTHING
from moorage.model.text import sentences


def total(tasks):
    return sum((task.shape.resources for task in tasks), NOTHING)


def jobs_of(engine):
    return [(partition, job) for partition in engine.partitions.values() for job in partition.jobs.values()]


def explanations(world):
    """Every waiting task is explained once, by a cause whose numbers are those of the raw records."""
    engine = world.engine
    surveyed = [name for wait in engine.survey() for name in wait.tasks]
    waiting, causes = [], dict(engine.causes([job.id for _, job in jobs_of(engine)]))
    for partition, job in jobs_of(engine):
        explanation = engine.explain(job.id)
        assert causes.get(job.id) == next((wait.cause for wait in explanation.waits), None), explanation
        names = [name for name, task in job.tasks.items() if task.state in (WAITING, NOMINATED) and not task.spec.hold]
        assert sorted(name for wait in explanation.waits for name in wait.tasks) == sorted(names), explanation
        assert all(line.endswith(".") for line in sentences.narrate(explanation))
        for wait in explanation.waits:
            assert _is_true(partition, job, wait), wait
            assert wait.expected_start is None or wait.expected_start >= engine.now, wait
            about_to_preempt = (
                isinstance(wait.cause, reasons.NoRoom) and not wait.cause.never and not wait.no_preemption
            )
            assert not (about_to_preempt and wait.tasks and job.tasks[wait.tasks[0]].job_entries), wait
        waiting += names
    assert sorted(surveyed) == sorted(waiting)


def _is_true(partition, job, wait):
    cause = wait.cause
    match cause:
        case reasons.OverQuota():
            quota, jobs = _charged(partition, job, cause)
            used = total(task for each in jobs for task in each.tasks.values() if task.node).get(cause.resource, 0)
            numbers = quota.max[cause.resource], used, wait.resources[cause.resource]
            return (cause.limit, cause.used, cause.asked) == numbers and used + cause.asked > cause.limit
        case reasons.TooManyJobs():
            quota, jobs = _charged(partition, job, cause)
            return cause.running == sum(each.counts_as_running for each in jobs) >= cause.limit == quota.max_jobs
        case reasons.NoRoom():
            nodes = partition.node_set.by_name()
            roomy = sum(wait.resources.fits_in(_free(node)) for node in nodes)
            return cause.nodes == len(nodes) and (cause.misalignment or roomy <= sum(cause.ruled_out.values()))
        case reasons.GangIncomplete():
            return cause.fitting < cause.members and (len(wait.tasks) + sum(wait.holds.values())) % cause.members == 0
        case reasons.Reserved() | reasons.QuotaReserved():
            return any(task.state is WAITING for task in partition.jobs[cause.holder].tasks.values())
        case reasons.AwaitingVictims():
            return 0 < cause.leaving <= len(partition.terminating)
        case reasons.AwaitingGang():
            return bool(job.gangs)
    return False  # At rest, nothing is merely waiting for its turn.


def _charged(partition, job, cause):
    whose = cause.queue, cause.user, cause.group
    (quota,) = (quota for quota in job.quotas if (quota.path, quota.user, quota.group) == whose)
    return quota, [other for other in partition.jobs.values() if quota in other.quotas]


def _free(node):
    foreign = sum((use.report.resources for use in node.foreign.values()), NOTHING)
    return node.capacity - foreign - total(node.tasks)


def only_infeasible_work_waits(world):
    """With nothing running, what still waits must be beyond its quotas or, by brute force, beyond the nodes."""
    for partition, job in jobs_of(world.engine):
        units = [gang.waiting() for gang in job.gangs]
        units += [
            [task]
            for task in job.tasks.values()
            if not task.gang and not (task.elastic_gang and task.elastic_gang.members)
        ]
        for tasks in filter(None, units):
            exceeds = any(total(tasks).get(n, 0) > a.max[n] for a in job.quotas for n in a.max)
            lacks_slot = not job.counts_as_running and any(quota.has_no_slot() for quota in job.quotas)
            assert exceeds or lacks_slot or not _could_be_packed(partition, tasks), f"{tasks} could run, but wait"


def _could_be_packed(partition, tasks):
    if any(task.spec.constraints for task in tasks):
        return False  # Whether they could is the matter of the tests of constraints.
    same = tasks[0].gang and tasks[0].gang.rules.same
    options = [[node for node in partition.node_set.by_name() if _holds(node, [task])] for task in tasks]
    for choice in product(*options):
        if not same or len({node.labels[same] for node in choice}) == 1:
            by_node = {node: [task for task, on in zip(tasks, choice, strict=True) if on is node] for node in choice}
            if all(_holds(*pair) for pair in by_node.items()):
                return True
    return False


def _holds(node, tasks):
    busy = node.device_usage
    for task in tasks:
        if node.penalty(task.shape) is None or task.shape in node.refused:
            return False
        if node.machine:
            if not (grant := node.machine.choose(busy, task.shape.request)):
                return False
            busy += grant.load
    return total(tasks).fits_in(_free(node))

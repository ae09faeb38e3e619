"""Whether quotas allow running tasks to grow."""

from collections.abc import Iterable

from moorage.engine.engine import Engine
from moorage.model.resources import Limit, Resources


def limit_against_growth(
    engine: Engine, job_id: str, growth: Resources, granted: Iterable[tuple[str, Resources]]
) -> str | None:
    """Names the first limit that the job would exceed, after the jobs in `granted` have grown by their amounts."""
    others = [(job, amount) for other_id, amount in granted if (job := engine.job(other_id))]
    for partition in engine.partitions.values():
        for quota in partition.jobs[job_id].quotas if job_id in partition.jobs else ():
            used = partition.lanes.unpack(quota.used) + growth
            used = sum((amount for job, amount in others if quota in job.quotas), used)
            if exceeded := [name for name in quota.max.exceeded_by(used) if name in growth]:
                holder = f"user {quota.user} in " if quota.user else f"group {quota.group} in " if quota.group else ""
                return f"{holder}queue {quota.path} may use at most {Limit({n: quota.max[n] for n in exceeded})}"
    return None

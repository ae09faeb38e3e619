"""Turns the engine's records into the history's rows."""

from collections.abc import Mapping
from functools import lru_cache

from moorage.accounting.schema import JobRow, RunRow
from moorage.model.codec import encoder
from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.model.resources import Resources
from moorage.model.runs import Run
from moorage.model.text.wording import search_text
from moorage.model.topology import is_gpu
from moorage.model.views import JobView
from moorage.runtime.outcomes import JobResult

# PostgreSQL refuses an index entry of more than about 2,700 bytes.
_MAX_SEARCH_TEXT = 600


def to_json(value: object) -> str:
    return encoder.encode(value).decode()


def job_row(job: JobView, tags: Mapping[str, str], result: JobResult | None) -> JobRow:
    """Of the tags, it keeps those that placement rules and namespace quotas usually read."""
    row = JobRow(
        job.id,
        job.user,
        job.queue,
        job.partition,
        job.name,
        to_json(job.groups),
        to_json({name: text for name, text in tags.items() if name.startswith("namespace")}),
        search_text(job.id, job.user, job.queue, job.name)[:_MAX_SEARCH_TEXT],
        job.state,
        round(job.submitted, 3),
        message=job.message,
        gang=job.gang,
    )
    if job.ended is not None:
        row.ended = round(job.ended, 3)
        if result and job.state != "rejected":
            row.outcome, row.exit_status, row.message = result.outcome, result.exit_status, result.message()
            row.state = "completed" if result.outcome == "completed" else "failed"
        elif job.state == "failed":
            row.outcome = "failed"
        elif job.state == "completing":
            row.state = "completed"
    return row


def run_row(run: Run, attempt: int, part: int, started: float) -> RunRow:
    resources, gpus, cpus, gib = _amounts(run.resources)
    return RunRow(
        run.job,
        run.task,
        attempt,
        part,
        run.user,
        run.queue,
        run.node,
        resources,
        to_json(run.devices),
        gpus,
        cpus,
        gib,
        run.spec.priority,
        run.spec.time_limit,
        run.gang is not None,
        0 if part else round(run.wait, 3),
        round(started, 3),
    )


def resources_json(resources: Resources) -> str:
    return _amounts(resources)[0]


@lru_cache(maxsize=4096)
def _amounts(resources: Resources) -> tuple[str, float, float, float]:
    gpus = sum(amount for name, amount in resources.items() if is_gpu(name))
    return to_json(resources), gpus / UNIT, resources.get(VCORE, 0) / UNIT, resources.get(MEMORY, 0) / UNIT / 2**30

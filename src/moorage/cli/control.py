"""The commands that follow or change jobs after their submission. Each takes a task, such as 12-3, for a job."""

import sys
from collections.abc import Callable

import click
from msgspec.structs import replace

from moorage.cli.clients import TARGET, Target, client, context_option, exit_like, print_notice, tasks_by_job, whole_job
from moorage.host.api.jobs import LOG_LOSS, MAX_TASK_INDEX, Job, SignalTarget
from moorage.host.client.client import Client
from moorage.model.errors import MoorageError

_jobs_argument = click.argument("jobs", type=TARGET, nargs=-1, required=True)


@click.command()
@click.argument("job", type=TARGET)
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job has ended.")
@click.option(
    "--task", type=click.IntRange(0, MAX_TASK_INDEX), metavar="INDEX", help="Only this task, and not each in turn."
)
@click.option("-n", "--tail", type=click.IntRange(0, 2**31), metavar="N", help="Only the last N lines of each task.")
@context_option
def logs(job: Target, follow: bool, task: int | None, tail: int | None) -> None:
    """Print what JOB has written to its standard output and error, in all its starts."""
    jobs, output, task = client(), sys.stdout.buffer, job.task if task is None else task
    for chunk in jobs.logs(job.job, task=task, follow=follow, tail=tail):
        output.write(chunk)
        output.flush()
    for shown in jobs.job(job.job).tasks:
        if task in (None, shown.index) and LOG_LOSS in (shown.reason or ""):
            print_notice(f"task {shown.index}: {shown.reason}")


@click.command()
@click.argument("jobs", type=TARGET, nargs=-1)
@click.option("-a", "--all", "everything", is_flag=True, help="Wait until you have no unfinished job.")
@context_option
def wait(jobs: tuple[Target, ...], everything: bool) -> None:
    """Wait until JOBS have ended, and exit with the status of the first that did not complete."""
    _check_jobs_or_all(jobs, everything)
    asked = client()
    ended = asked.wait_all() if everything else [_wait_for(asked, target) for target in jobs]
    if ended:
        exit_like(next((job for job in ended if job.exit_status), ended[0]))


@click.command()
@click.argument("jobs", type=TARGET, nargs=-1)
@click.option("-a", "--all", "everything", is_flag=True, help="Cancel all your unfinished jobs.")
@context_option
def cancel(jobs: tuple[Target, ...], everything: bool) -> None:
    """Cancel JOBS. What is running gets SIGTERM, and SIGKILL if it outlasts its grace."""

    def cancel_one(jobs: Client, job: int, tasks: list[int]) -> None:
        if (after := jobs.cancel(job, tasks)).ended and after.state != "cancelled" and not tasks:
            print_notice(f"job {job} had already ended as {after.state}")

    _check_jobs_or_all(jobs, everything)
    if everything:
        client().cancel_all()
    else:
        _for_each(jobs, cancel_one)


@click.command()
@_jobs_argument
@context_option
def hold(jobs: tuple[Target, ...]) -> None:
    """Start no task of JOBS until `moorage release`. Tasks that are running continue."""
    _for_each(jobs, Client.hold)


@click.command()
@_jobs_argument
@context_option
def release(jobs: tuple[Target, ...]) -> None:
    """Let held JOBS start."""
    _for_each(jobs, Client.release)


@click.command()
@_jobs_argument
@click.option("--failed", is_flag=True, help="Only the tasks that have ended without completing.")
def requeue(jobs: tuple[Target, ...], failed: bool) -> None:
    """Run JOBS again under the same ids, whether they have ended or are running. Their logs are added to."""
    _for_each(jobs, lambda jobs, job, tasks: jobs.requeue(job, tasks, failed=failed))


@click.command()
@click.argument("name", metavar="SIGNAL")
@_jobs_argument
@click.option(
    "--to",
    "target",
    type=click.Choice(["main", "handlers", "all"]),
    help="Which processes of each task.  [default: those with a handler for it, or else all]",
)
def signal(name: str, jobs: tuple[Target, ...], target: SignalTarget | None) -> None:
    """Send SIGNAL, such as USR1, to the running tasks of JOBS."""
    _for_each(jobs, lambda jobs, job, tasks: jobs.signal(job, name, tasks, target=target))


@click.command()
@click.argument("job", type=TARGET)
@click.option("--time", metavar="LIMIT", help="A new time limit, counted from each task's start.")
@click.option("--priority", type=int, help="Above 0 is for administrators.")
@click.option("--queue", metavar="NAME", help="Only while none of its tasks runs.")
@click.option("--max-running", type=int, metavar="N", help="Tasks that are already running continue.")
def update(job: Target, time: str | None, priority: int | None, queue: str | None, max_running: int | None) -> None:
    """Change an unfinished JOB, within what its queue allows."""
    if all(value is None for value in (time, priority, queue, max_running)):
        raise click.UsageError("Give at least one of --time, --priority, --queue and --max-running.")
    client().update(whole_job(job), time=time, priority=priority, queue=queue, max_running=max_running)


def _check_jobs_or_all(jobs: tuple[Target, ...], everything: bool) -> None:
    if bool(jobs) == everything:
        raise click.UsageError("Give either JOBS or --all.")


def _wait_for(jobs: Client, target: Target) -> Job:
    """For a task, the job with that task's result."""
    job = jobs.wait(*target)
    if target.task is not None:
        for task in jobs.job(job.id).tasks:
            if task.index == target.task and task.exit_status is not None:
                return replace(job, state=task.state, exit_status=task.exit_status, reason=task.reason)
    return job


def _for_each(targets: tuple[Target, ...], act: Callable[[Client, int, list[int]], object]) -> None:
    """A refusal for one job does not keep the others from being done."""
    jobs, refusals = client(), []
    for job, tasks in tasks_by_job(targets).items():
        try:
            act(jobs, job, tasks)
        except MoorageError as error:
            refusals.append(str(error))
    if refusals:
        raise MoorageError("\n".join(dict.fromkeys(refusals)))

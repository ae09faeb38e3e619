"""`moorage run` and `moorage submit`."""

import functools
import os
import select
import signal
import sys
from collections.abc import Callable
from typing import Any, Unpack

import click
from msgspec.structs import replace

from moorage.cli.clients import TARGET, Target, client, context_option, exit_like, print_notice, whole_job
from moorage.host.api.jobs import MAX_TASKS, Job
from moorage.host.api.protocol import Enqueue
from moorage.host.client.client import Client, SubmitOptions, enqueue_call
from moorage.host.client.command import STANDARD_INPUT, split_at_standard_input
from moorage.host.client.options import is_in_queue
from moorage.host.client.terminal import Terminal, in_foreground
from moorage.model.errors import MoorageError

INTERRUPTED = 128 + signal.SIGINT
QUIET_SECONDS = 1


def _after_option(name: str, when: str) -> Callable[..., Any]:
    def job_ids(_: click.Context, __: click.Parameter, targets: tuple[Target, ...]) -> list[int]:
        return list(map(whole_job, targets))

    return click.option(name, type=TARGET, multiple=True, callback=job_ids, help=f"Start only {when}. May be repeated.")


_PARAMETERS = (
    click.option(
        "--cpus", metavar="N", help="CPUs for each task; a fraction shares one.  [default: 1, or more with GPUs]"
    ),
    click.option("--memory", metavar="SIZE", help="Set aside this much, such as 4Gi, and stop a task that uses more."),
    click.option("--gpus", metavar="N", help="Whole GPUs, or a share of one such as 0.25."),
    click.option("--gpu-memory", metavar="SIZE", help="A share of one GPU with this much free memory, such as 20Gi."),
    click.option(
        "--time", metavar="LIMIT", help="Stop after this long, such as 90s or 1h30m. It lets a job fill gaps."
    ),
    click.option("--queue", metavar="NAME", help="The queue to ask for."),
    click.option("--priority", type=int, help="Higher goes first. Above 0 is for administrators.  [default: 0]"),
    click.option("--name", help="A name for listings.  [default: the program's]"),
    click.option(
        "--count", type=click.IntRange(1, MAX_TASKS), help="Run so many tasks, told apart by $MOORAGE_TASK_INDEX."
    ),
    click.option("--gang", is_flag=True, help="Start all the tasks together, and stop them all if one fails."),
    click.option("--each", metavar="FILE", help="Run a task for each line, with the line in place of {}."),
    click.option("--max-running", type=int, metavar="N", help="Run at most so many tasks at once."),
    click.option("--retries", type=int, metavar="N", help="Start a task that fails again, up to so many times."),
    click.option("--hold", is_flag=True, help="Start nothing until `moorage release`."),
    _after_option("--after", "once that job has completed"),
    _after_option("--after-any", "once that job has ended"),
    _after_option("--after-failure", "if that job ends without completing"),
    click.option(
        "--script", metavar="FILE", help="Keep a copy of this script, or of - for standard input, and run it."
    ),
    click.option("--ignore-sbatch", is_flag=True, help="Run a script although its #SBATCH lines have no effect."),
    click.option(
        "--output", metavar="FILE", help="Write the output there; %j is the job's id and %a the task's index."
    ),
    click.option("--error", metavar="FILE", help="Write standard error there."),
    click.option("--append", is_flag=True, help="Add to those files, and do not empty them first."),
    click.option("--on-end", metavar="LINE", help="A line of shell to run when the job has ended, however it ends."),
    click.option(
        "--signal", metavar="SIG@TIME", help="Such as USR1@90s: sent that long before a time limit or preemption."
    ),
    click.option("--grace", metavar="TIME", help="From SIGTERM to SIGKILL.  [default: the server's]"),
    click.option("--requeue/--no-requeue", default=True, help="Whether a preempted task starts again."),
    click.option("--comment", help="Any text, for `moorage jobs JOB`."),
    click.option("--aligned", is_flag=True, help="Wait for GPUs and CPUs on as few NUMA nodes as the machine allows."),
    click.option("--chdir", "folder", metavar="DIR", help="Run there, and not in the current directory."),
    click.option("--env", "variables", metavar="NAME[=VALUE]", multiple=True, help="Set a variable. May be repeated."),
    context_option,
    click.option("--image", help="On a cluster, the container's image.  [default: the pod template's]"),
    click.option("--dry-run", is_flag=True, help="Only say where and when the job would start."),
    click.argument("command", nargs=-1),
)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not (equals or name in os.environ):
        raise MoorageError(f"--env {text}: write NAME=VALUE, or the name of a variable that is set here")
    return name, value if equals else os.environ[name]


def _job_command(act: Callable[[Client, Enqueue], None]) -> click.Command:
    @functools.wraps(act)
    def command(
        command: tuple[str, ...], dry_run: bool, variables: tuple[str, ...], **options: Unpack[SubmitOptions]
    ) -> None:
        if not (command or options["script"]):
            raise click.UsageError("Give a COMMAND, or a script with --script.")
        if act.__name__ == "submit" and not options["script"] and (parts := split_at_standard_input(command)):
            if sys.stdin is None or os.isatty(0):
                raise MoorageError(f"{command[0]} would have nothing to run; give it a script, or use `moorage run`")
            options["script"], options["interpreter"] = STANDARD_INPUT, parts[0]
            command = tuple(parts[1])
        jobs = client()
        options["env"] = (dict(os.environ) if jobs.is_local else {}) | dict(map(_variable, variables))
        call = enqueue_call(command, options, jobs.is_local)
        if not dry_run:
            return act(jobs, call)
        from moorage.cli.preview import describe_dry_run

        return click.echo("\n".join(describe_dry_run(jobs.dry_run_request(call.request))))

    decorated: Callable[..., Any] = command
    for parameter in reversed(_PARAMETERS):
        decorated = parameter(decorated)
    # Options after the program's name are the program's, so `--` may be left out.
    return click.command(context_settings={"allow_interspersed_args": False})(decorated)


@_job_command
def submit(jobs: Client, call: Enqueue) -> None:
    """Queue COMMAND and print its job id.

    On this machine, it runs in this directory with this environment. `moorage logs` shows its output.
    """
    job = jobs.enqueue(call)
    _warn_if_other_queue(job)
    click.echo(job.id)


@_job_command
def run(jobs: Client, call: Enqueue) -> None:
    """Run COMMAND in its turn, as if it were started here, and exit with its status.

    Ctrl-C cancels the job.
    """
    Foreground(jobs, call).run()


class Foreground:
    _job: Job

    def __init__(self, jobs: Client, call: Enqueue) -> None:
        self._client = jobs
        self._cancelled = self._explained = False
        # Input is for one reader, and a terminal's only while we are in its foreground.
        reads = call.request.count == 1 and sys.stdin is not None and (not os.isatty(0) or in_foreground())
        self._terminal = Terminal() if jobs.is_local and reads and os.isatty(0) and os.isatty(1) else None
        self._streams = self._terminal.streams if self._terminal else (0 if reads else os.open(os.devnull, 0), 1, 2)
        self._call = replace(call, terminal=self._terminal is not None)

    def run(self) -> None:
        states = self._client.attach(self._call, self._streams, self._idle)
        try:
            _on_interrupt(signal.default_int_handler)
            self._job = next(states)
            _on_interrupt(self._interrupt)
            _warn_if_other_queue(self._job)
            for self._job in states:
                if self._job.state == "waiting" and self._job.reason:
                    self._explained = self._explained or not self._job.started
                    print_notice(f"job {self._job.id} waits{' again' if self._job.started else ''}: {self._job.reason}")
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)
        if self._terminal:
            self._terminal.drain()
        exit_like(self._job, INTERRUPTED if self._cancelled else None)

    def _interrupt(self, *_: object) -> None:
        """The first time, cancel the job and wait for its end. The second time, exit at once."""
        if self._cancelled:
            raise KeyboardInterrupt
        self._cancelled = True
        try:
            self._client.cancel(self._job.id)
        except MoorageError:
            raise KeyboardInterrupt from None  # Hanging up also cancels the job, even on a full disk.

    def _idle(self, connection: int) -> None:
        if self._job.state == "running":
            if self._terminal:
                self._terminal.relay(connection)
        elif not self._explained and not select.select([connection], [], [], QUIET_SECONDS)[0]:
            from moorage.cli.listings import cause_of_wait

            self._explained = True
            if cause := cause_of_wait(self._client.why(self._job.id)):
                print_notice(f"job {self._job.id} waits. {cause}")


def _on_interrupt(handler: Callable[..., object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _warn_if_other_queue(job: Job) -> None:
    """Placement rules skip a misspelt queue silently."""
    asked = job.request.queue
    if asked and not is_in_queue(job.queue, asked):
        print_notice(f"the placement rules put job {job.id} in {job.queue}, not in {asked}; see `moorage queues`")

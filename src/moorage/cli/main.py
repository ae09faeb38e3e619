"""The `moorage` command. A subcommand's module is imported only when it runs, which keeps start-up short."""

import importlib
from typing import Any

import click

from moorage.model.errors import MoorageError

# Name: (module in this package, which defines a command of that name; summary for `--help`).
COMMANDS = {
    "run": ("submit", "Run a command in its turn, here in the terminal."),
    "submit": ("submit", "Queue a command and print its job id."),
    "jobs": ("listings", "List jobs."),
    "queues": ("listings", "Show who has what in each queue."),
    "why": ("listings", "Say why a job waits."),
    "usage": ("usage", "Show who used how many GPU-hours."),
    "logs": ("control", "Print a job's output."),
    "wait": ("control", "Wait for a job and exit with its status."),
    "cancel": ("control", "Cancel jobs."),
    "hold": ("control", "Keep jobs from starting."),
    "release": ("control", "Let held jobs start."),
    "requeue": ("control", "Run jobs, or their failed tasks, again."),
    "signal": ("control", "Send a signal to running jobs."),
    "update": ("control", "Change a job's time limit, priority or queue."),
    "drain": ("drain", "Start no more jobs on the machine, or on a GPU."),
    "resume": ("drain", "End a drain."),
    "slurm": ("slurm", "Install sbatch, squeue and Slurm's other commands."),
    "serve": ("serve", "Schedule this machine, or a Kubernetes cluster."),
    "config": ("config", "Check or preview a queues.yaml."),
    "topology": ("topology", "Draw a machine's NUMA nodes and devices."),
    "simulate": ("simulate", "Replay a workload or a trace."),
    "compare": ("compare", "Replay a workload under two configurations, or on two clusters."),
    "plan": ("plan", "Find how many nodes a trace needs, and propose guarantees."),
    "webhook": ("webhook", "Serve the Kubernetes admission webhook."),
    "snapshot": ("snapshot", "Write a Kubernetes cluster as a workload."),
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"moorage.cli.{COMMANDS[cmd_name][0]}"), cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:
            # click suggests only commands that are loaded.
            raise click.NoSuchCommand(error.command_name, possibilities=COMMANDS, ctx=ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except KeyboardInterrupt:
            ctx.exit(130)  # As a shell reports it. click's own 1 would look like the status of a failed job.
        except (MoorageError, OSError) as error:
            from moorage.model.text.escaping import plain

            named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
            raise click.ClickException("\n".join(map(plain, (named or str(error)).splitlines()))) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="moorage")
def main() -> None:
    """Share machines and GPUs between teams: queues, quotas, gangs, and a reason for every wait."""

"""`moorage config`: check a queues.yaml."""

import importlib
from pathlib import Path

import click

from moorage.cli.output import print_json
from moorage.config import load
from moorage.model.text.escaping import plain
from moorage.model.text.wording import counted


class ConfigCommands(click.Group):
    """`preview` needs the engine, so it is imported only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*super().list_commands(ctx), "preview"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name != "preview":
            return super().get_command(ctx, cmd_name)
        preview: click.Command = importlib.import_module("moorage.cli.preview").preview
        return preview


@click.group(cls=ConfigCommands)
def config() -> None:
    """Check or preview a queues.yaml."""


@config.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print the result and the problems as JSON.")
def check(file: Path, as_json: bool) -> None:
    """List every problem in FILE, and exit 1 if it cannot be used.

    FILE is a queues.yaml, or a ConfigMap or Helm values that hold one.
    """
    problems = load.check_file(file)
    errors = sum(problem.severity == "error" for problem in problems)
    if as_json:
        print_json({"valid": not errors, "problems": problems})
    else:
        for problem in problems:
            severity = click.style(problem.severity, fg="red" if problem.severity == "error" else "yellow")
            queue = f"queue {problem.queue}: " if problem.queue else ""
            click.echo(f"{plain(str(file))}:{problem.line}: {severity}: {plain(queue + problem.message)}")
        counts = {"error": errors, "warning": len(problems) - errors}
        summary = "".join(f", {counted(count, word)}" for word, count in counts.items() if count)
        click.echo(f"{plain(str(file))}: {'not valid' if errors else 'valid'}{summary}")
    if errors:
        raise SystemExit(1)

"""`moorage slurm`: installing Slurm's commands."""

import shlex
import shutil
import sys
from pathlib import Path

import click

from moorage.model.errors import MoorageError
from moorage.model.text.escaping import plain
from moorage.slurm import COMMANDS

_MARK = b"# Installed by `moorage slurm --install`."


@click.command()
@click.option(
    "--install",
    "directory",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory for them. It is made if need be.",
)
def slurm(directory: Path) -> None:
    """Install sbatch, srun, squeue, sacct, scancel, scontrol, sinfo and sacctmgr, which act on Moorage's jobs."""
    if not (bash := shutil.which("bash")):
        raise MoorageError("Slurm's commands need bash, which is not on PATH")
    paths = [directory / name for name in COMMANDS]
    for path in paths:
        if path.is_symlink() or (path.exists() and _MARK not in path.read_bytes()):
            raise MoorageError(
                f"{path} exists and is not Moorage's, so nothing was installed; choose another directory"
            )
    directory.mkdir(parents=True, exist_ok=True)
    # `bash -p` reads no start-up file and, unlike dash, passes on exported functions such as `module`.
    # `-E` keeps the PYTHONPATH and PYTHONHOME of a job's own environment from breaking this Python.
    line = f'exec {shlex.quote(sys.executable)} -E -P -m moorage.slurm "$0" "$@"'
    for path in paths:
        path.write_text(f"#!{bash} -p\n{_MARK.decode()}\n{line}\n", errors="surrogateescape")
        path.chmod(0o755)
    click.echo(f'To use them: export PATH={plain(shlex.quote(str(directory.absolute())))}:"$PATH"', err=True)

"""Turns a job's stored command into one task's words and environment."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from moorage.host.api.jobs import ITEM_MARK, Command, Script
from moorage.host.supervisor.messages import RUN_VARIABLE, Launch

THREAD_VARIABLES = [f"{library}_NUM_THREADS".encode() for library in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")]
_RANK_VARIABLES = (b"RANK", b"WORLD_SIZE", b"LOCAL_RANK", b"LOCAL_WORLD_SIZE", b"MASTER_ADDR", b"MASTER_PORT")
_OPTIONAL_VARIABLES = (b"MOORAGE_TASK_ITEM", b"MOORAGE_GANG", b"MOORAGE_JOB_STATE", b"MOORAGE_EXIT_STATUS")

_commands = msgspec.json.Decoder(Command)


def read_command(descriptor: int) -> Command | None:
    """None if what was stored is damaged. Other supervisors share the file's position, so it is not used."""
    try:
        return _commands.decode(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    except (msgspec.DecodeError, UnicodeError):
        return None
    finally:
        os.close(descriptor)


@contextmanager
def task_command(command: Command, launch: Launch) -> Iterator[Command]:
    """The copy of a script lasts as long as the context."""
    words = command.words
    if launch.item is not None:
        words = [word.replace(ITEM_MARK.encode(), launch.item) for word in words]
    command = replace(command, words=words, environment=_environment(command.environment, launch))
    if launch.is_on_end:
        yield replace(command, words=[b"/bin/sh", b"-c", command.on_end or b""])
    elif script := command.script:
        with _copy_of(script, launch.owner.uid) as path:
            yield replace(command, words=[*words[: script.position], path, *words[script.position :]])
    else:
        yield command


def _environment(submitted: dict[bytes, bytes], launch: Launch) -> dict[bytes, bytes]:
    # Python buffers output that does not go to a terminal, and a time limit would lose it.
    environment = {b"PYTHONUNBUFFERED": b"1"} | _without_parent_job(submitted)
    environment |= {os.fsencode(name): os.fsencode(value) for name, value in launch.variables.items()}
    environment[RUN_VARIABLE.encode()] = os.fsencode(launch.record)
    if launch.item is not None:
        environment[b"MOORAGE_TASK_ITEM"] = launch.item
    cpus = environment[b"MOORAGE_CPUS"]
    for name in THREAD_VARIABLES:
        # Fewer threads than CPUs can be deliberate, as with one for each of several worker processes.
        asked = environment.get(name, b"")[:9]
        if not (asked.isdigit() and 0 < int(asked) <= int(cpus)):
            environment[name] = cpus
    return environment


def _without_parent_job(environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """A job that is submitted from within another must not take what was set for that one as its owner's choice."""
    if b"MOORAGE_JOB_ID" not in environment:
        return environment
    inherited = {name for name in THREAD_VARIABLES if environment.get(name) == environment.get(b"MOORAGE_CPUS")}
    inherited.update(_OPTIONAL_VARIABLES, _RANK_VARIABLES if b"MOORAGE_GANG" in environment else ())
    if b"MOORAGE_SLURM_JOB" in environment:
        inherited.update(name for name in environment if name.startswith((b"SLURM_", b"MOORAGE_SLURM_")))
    return {name: value for name, value in environment.items() if name not in inherited}


@contextmanager
def _copy_of(script: Script, owner: int) -> Iterator[bytes]:
    """Outside the server's state, which the owner may be unable to reach. Only the file is the owner's."""
    directory = Path(tempfile.mkdtemp(prefix="moorage-script-"))
    try:
        directory.chmod(0o711)
        name = script.name.replace(b"/", b"_").replace(b"\0", b"_").lstrip(b".")[-200:] or b"script"
        path = directory / os.fsdecode(name)
        path.touch(0o700)
        path.write_bytes(script.text)
        os.chown(path, owner, -1)
        yield os.fsencode(path)
    finally:
        shutil.rmtree(directory, ignore_errors=True)

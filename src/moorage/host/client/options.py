"""A job as people write it, checked and turned into a `Request` and a `Command`. This runs with the caller's rights."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict, Unpack

import msgspec

from moorage.host.api.jobs import Command, Request
from moorage.model.errors import MoorageError, quoted
from moorage.model.quantity import GPU, MEMORY, UNIT, VCORE, parse_quantity
from moorage.model.text.durations import read_duration

Word = str | os.PathLike[str]

_SMALLEST_MEMORY = 2**20


class SubmitOptions(TypedDict, total=False):
    """The options of `moorage submit`. Quantities are numbers, or text such as `4Gi` and `1h30m`."""

    cpus: float | str | None
    memory: int | str | None
    gpus: float | str | None
    gpu_memory: int | str | None
    time: float | str | None
    queue: str | None
    priority: int
    name: str | None
    count: int
    gang: bool
    aligned: bool
    after: Sequence[int]


def request_for(**options: Unpack[SubmitOptions]) -> Request:
    fields: dict[str, object] = {}
    for name, value in options.items():
        try:
            if value is not None:
                fields[name] = _READERS[name](value) if name in _READERS else value
        except ValueError as error:
            raise MoorageError(f"--{name.replace('_', '-')}: {error}") from None
    if fields.get("gpus") and fields.get("gpu_memory"):
        raise MoorageError("--gpu-memory asks for a part of one GPU, so it cannot go with --gpus; keep one of them")
    try:
        return msgspec.convert(fields, Request)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).replace("Expected `float`", "give a number").partition(" - at `$.")
        raise MoorageError(f"--{place.rstrip('`').replace('_', '-')}: {cause}" if place else cause) from None


def command_for(words: Sequence[Word], folder: Word | None, env: Mapping[str, str] | None, request: Request) -> Command:
    """What `env` and `folder` leave open is taken from the caller."""
    if isinstance(words, str) or not words:
        raise MoorageError("a command is a list of words, such as ['python', 'train.py']")
    try:
        where = Path(folder or ".").absolute()
    except FileNotFoundError:
        raise MoorageError("the current directory no longer exists") from None
    if not where.is_dir():
        raise MoorageError(f"{where}: there is no such directory")
    environment = dict(os.environ if env is None else env)
    if folder is not None:
        environment["PWD"] = str(where)
    program = os.fspath(words[0])
    # An earlier job may be about to build it.
    if not (request.after and "/" in program):
        _check_program(program, where, environment)
    return Command(
        words=[os.fsencode(word) for word in words],
        folder=os.fsencode(where),
        environment={os.fsencode(name): os.fsencode(value) for name, value in environment.items()},
        umask=_umask(),
    )


def queue_path(name: str) -> str:
    """`team-a` is short for `root.team-a`."""
    path = name.lower()
    return path if path.partition(".")[0] == "root" else f"root.{path}"


def _check_program(program: str, folder: Path, environment: Mapping[str, str]) -> None:
    if "/" in program:
        if not shutil.which(folder / program):
            exists = (folder / program).exists()
            raise MoorageError(
                f"{program}: {'this is not an executable file' if exists else 'there is no such program'}"
            )
    elif not shutil.which(program, path=":".join(str(folder / step) for step in os.get_exec_path(environment))):
        hint = ""
        if " " in program:
            hint = "; to run a line of shell, write sh -c 'LINE'"
        elif (folder / program).is_file():
            hint = f"; did you mean ./{program}?"
        raise MoorageError(f"{program}: there is no such program on PATH{hint}")


def _umask() -> int:
    """`os.umask` can only be read by setting it, which would race with the caller's other threads."""
    return int(Path("/proc/self/status").read_bytes().partition(b"\nUmask:")[2].split()[0], 8)


def _read_gpus(value: object) -> float:
    amount = parse_quantity(value, GPU)
    if amount > UNIT and amount % UNIT:
        raise ValueError("ask for whole GPUs, or for a share of one such as 0.25")
    return amount / UNIT


def read_bytes(value: object) -> int:
    size = parse_quantity(value, MEMORY) // UNIT
    if 0 < size < _SMALLEST_MEMORY:
        raise ValueError(f"`{value}` is only {size} bytes; give a unit, as in 512Mi or 4Gi")
    return size


def _read_seconds(value: object) -> float:
    text = str(value).strip()
    seconds = read_duration(f"{text}s" if text.replace(".", "", 1).isdecimal() else text)
    if seconds is None:
        raise ValueError(f"{quoted(text)} is not a length of time; write one such as 90s, 1h30m, 2d or 01:30:00")
    return seconds


_READERS = {
    "cpus": lambda value: parse_quantity(value, VCORE) / UNIT,
    "gpus": _read_gpus,
    "memory": read_bytes,
    "gpu_memory": read_bytes,
    "time": _read_seconds,
}

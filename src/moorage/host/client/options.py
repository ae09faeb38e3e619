"""What a job asks for as people write it, checked and turned into a `Request`."""

import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypedDict, TypeVar, Unpack

import msgspec

from moorage.host.api import output_paths
from moorage.host.api.jobs import MAX_TASKS, EarlySignal, Request
from moorage.model.errors import MoorageError, quoted
from moorage.model.quantity import GPU, MEMORY, UNIT, VCORE, parse_quantity
from moorage.model.text.durations import read_duration

T = TypeVar("T")

_SMALLEST_MEMORY = 2**20
_SMALLEST_CPUS = 0.01


class RequestOptions(TypedDict, total=False):
    """Quantities are numbers, or text such as `4Gi` and `1h30m`. None is the same as leaving an option out."""

    cpus: float | str | None
    memory: int | str | None
    gpus: float | str | None
    gpu_memory: int | str | None
    time: float | str | None
    queue: str | None
    priority: int | None
    name: str | None
    count: int | None
    indices: Iterable[int] | None
    """In place of `count`: the tasks' indices."""
    gang: bool
    aligned: bool
    after: Sequence[int]
    after_any: Sequence[int]
    after_failure: Sequence[int]
    max_running: int | None
    retries: int | None
    hold: bool
    requeue: bool
    signal: str | EarlySignal | None
    grace: float | str | None
    output: str | os.PathLike[str] | None
    error: str | os.PathLike[str] | None
    append: bool
    comment: str | None
    tags: dict[str, str]


def request_for(**options: Unpack[RequestOptions]) -> Request:
    fields: dict[str, object] = dict(options)
    if (indices := options.get("indices")) is not None:
        if options.get("count"):
            raise MoorageError("give a job's `indices` or its `count`, not both")
        fields |= _index_ranges(indices)
    fields.pop("indices", None)
    request = convert_options(fields, Request)
    if request.gpus and request.gpu_memory:
        raise MoorageError("--gpu-memory asks for a part of one GPU, so it cannot go with --gpus; keep one of them")
    return request


def convert_options(options: Mapping[str, object], kind: type[T]) -> T:
    """An error names the option as the command line spells it."""
    fields: dict[str, object] = {}
    for name, value in options.items():
        try:
            if value is not None:
                fields[name] = _READERS[name](value) if name in _READERS else value
        except (ValueError, MoorageError) as error:
            raise MoorageError(f"--{name.replace('_', '-')}: {error}") from None
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).replace("Expected `float`", "give a number").partition(" - at `$.")
        raise MoorageError(f"--{place.rstrip('`').replace('_', '-')}: {cause}" if place else cause) from None


def queue_path(name: str) -> str:
    """`team-a` is short for `root.team-a`."""
    path = name.lower()
    return path if path.partition(".")[0] == "root" else f"root.{path}"


def is_in_queue(path: str, asked: str) -> bool:
    """Whether placement rules that gave `path` have heeded the name. They may put a parent before it."""
    return path == queue_path(asked) or path.endswith(f".{asked.lower()}")


def read_bytes(value: object) -> int:
    size = parse_quantity(value, MEMORY) // UNIT
    if 0 < size < _SMALLEST_MEMORY:
        raise ValueError(f"`{value}` is only {size} bytes; give a unit, as in 512Mi or 4Gi")
    return size


def read_signal(value: int | str) -> int:
    """From `USR1`, `sigusr1` or `10`."""
    text = str(int(value) if isinstance(value, int) else value).strip().upper()
    numbers = {name.removeprefix("SIG"): int(number) for name, number in signal.Signals.__members__.items()}
    numbers |= {str(int(number)): int(number) for number in signal.valid_signals()}
    if number := numbers.get(text.removeprefix("SIG")):
        return number
    raise MoorageError(f"{quoted(str(value))} is not a signal; write one such as USR1, SIGINT or 10")


def _index_ranges(indices: Iterable[int]) -> dict[str, object]:
    """The request's fields for these indices. Each run with an even step becomes one range."""
    ascending = sorted(set(islice(indices, MAX_TASKS + 1)))
    ranges: list[list[int]] = []
    for index in ascending:
        if ranges and (ranges[-1][0] == ranges[-1][1] or index - ranges[-1][1] == ranges[-1][2]):
            ranges[-1][1:] = index, index - ranges[-1][1]
        else:
            ranges.append([index, index, 1])
    return {"count": len(ascending), "index_ranges": ranges}


def _read_cpus(value: object) -> float:
    if (cpus := parse_quantity(value, VCORE) / UNIT) < _SMALLEST_CPUS:
        raise ValueError(f"ask for at least {_SMALLEST_CPUS}")
    return cpus


def _read_gpus(value: object) -> float:
    amount = parse_quantity(value, GPU)
    if amount > UNIT and amount % UNIT:
        raise ValueError("ask for whole GPUs, or for a share of one such as 0.25")
    return amount / UNIT


def _read_seconds(value: object) -> float:
    text = str(value).strip()
    seconds = read_duration(f"{text}s" if text.replace(".", "", 1).isdecimal() else text)
    if seconds is None:
        raise ValueError(f"{quoted(text)} is not a length of time; write one such as 90s, 1h30m, 2d or 01:30:00")
    return seconds


def _read_early_signal(value: str | EarlySignal) -> object:
    """From `USR1@90s`, where a `B:` before it means the main process alone, as in Slurm."""
    if isinstance(value, str):
        main_only = value[:2].upper() == "B:"
        name, at, lead = value[2 * main_only :].partition("@")
        value = EarlySignal(read_signal(name), _read_seconds(lead) if at else 60, "main" if main_only else "handlers")
    return msgspec.to_builtins(value)


def _read_pattern(value: str | os.PathLike[str]) -> str:
    return output_paths.checked(os.fspath(value))


_READERS: dict[str, Callable[[Any], object]] = {
    "cpus": _read_cpus,
    "gpus": _read_gpus,
    "memory": read_bytes,
    "gpu_memory": read_bytes,
    "time": _read_seconds,
    "grace": _read_seconds,
    "signal": _read_early_signal,
    "output": _read_pattern,
    "error": _read_pattern,
}

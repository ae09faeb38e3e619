"""The patterns of `--output` and `--error`."""

import re

from moorage.host.api.jobs import Job
from moorage.model.errors import quoted

_FIELD = re.compile(r"%([0-9]{0,2})(.?)", re.DOTALL)
_LETTERS = ("j", "a", "x", "u", "%")


def checked(pattern: str) -> str:
    """Raises ValueError."""
    if not pattern or "\0" in pattern:
        raise ValueError(f"{quoted(pattern)} is not a file name")
    for field in _FIELD.finditer(pattern):
        if field[2] not in _LETTERS:
            raise ValueError(f"{quoted(field[0])} is unknown; write %j (job id), %a (task), %x (name), %u (user) or %%")
    return pattern


def expand(pattern: str, job: Job, index: int) -> str:
    """A number after the `%` pads with zeros. A name stays within one part of the path, whatever it holds."""
    name = re.sub(r"[/\0]|^\.(?=\.?$)", "_", job.name)
    values = {"j": str(job.id), "a": str(index), "x": name, "u": job.user, "%": "%"}
    return _FIELD.sub(lambda field: values.get(field[2], field[0]).zfill(int(field[1] or 0)), pattern)


def is_per_task(pattern: str) -> bool:
    return any(field[2] == "a" for field in _FIELD.finditer(pattern))

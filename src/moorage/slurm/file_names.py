"""Slurm's file name patterns, turned into those of `output_paths`, which keeps a job's name within one path part."""

import re
from collections.abc import Mapping

_FIELD = re.compile(r"%([0-9]*)(.?)", re.DOTALL)
_MAX_WIDTH = 10
_NO_INDEX = "4294967294"


def translate(pattern: str, *, is_array: bool, known: Mapping[str, str | int | None]) -> str:
    """`known` has the values of %N, %n, %s and %t. Raises ValueError for one that is None."""
    if "\\" in pattern:
        return pattern.replace("\\", "").replace("%", "%%")

    def replacement(field: re.Match[str]) -> str:
        width, letter = min(int(field[1][:4] or 0), _MAX_WIDTH) or "", field[2]
        # In Slurm each task of an array has its own %j, and so its own file.
        job = f"%{width}j_%a" if is_array else f"%{width}j"
        step = f".{known['s']}" if isinstance(known["s"], int) else ""
        index = f"%{width}a" if is_array else _NO_INDEX
        ours = {"j": job, "J": job + step, "A": f"%{width}j", "a": index, "x": "%x", "u": "%u", "%": "%%"}
        if letter not in known:
            return ours.get(letter, field[0].replace("%", "%%"))
        if (value := known[letter]) is None:
            raise ValueError(f"%{letter} in a file name is not possible on Kubernetes")
        return str(value).zfill(int(width or 0)) if isinstance(value, int) else value.replace("%", "%%")

    return _FIELD.sub(replacement, pattern)

"""The `%.10j` formats of squeue and sinfo, and users' text within any format."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from moorage.model.errors import quoted
from moorage.model.text.escaping import plain
from moorage.slurm.options import Given, unsupported

T = TypeVar("T")


class Field(NamedTuple, Generic[T]):
    heading: str
    value: Callable[[T], object]
    name: str = ""
    """For --Format."""
    is_text: bool = False
    """Users choose it."""


class Column(NamedTuple, Generic[T]):
    field: Field[T]
    is_right: bool
    width: int | None
    """None is that of its longest value, and 0 is that of each value."""
    suffix: str


def escaped(text: str, separators: str = "") -> str:
    """Users' text, which must not end its line or its field."""
    text = plain(text)
    return text.translate({ord(mark): f"\\x{ord(mark):02x}" for mark in separators}) if separators else text


def format_table(given: Given, default: str, fields: Mapping[str, Field[T]], rows: Sequence[T]) -> list[str]:
    """By --format, --Format and --noheader. `fields` are by their letters."""
    prefix, columns = (
        _by_name(given["Format"], fields) if "Format" in given else _by_letter(given.get("format", default), fields)
    )
    separators = "".join(mark for mark in "|,;" if any(mark in column.suffix for column in columns))
    cells, layout = [], prefix.replace("%", "%%")
    for field, is_right, width, suffix in columns:
        values = [field.heading] * ("noheader" not in given)
        values += (
            [escaped(str(field.value(row)), separators) for row in rows]
            if field.is_text
            else map(str, map(field.value, rows))
        )
        cells.append(values)
        width = max(map(len, values), default=0) if width is None else width
        layout += (f"%{'' if is_right else '-'}{width}.{width}s" if width else "%s") + suffix.replace("%", "%%")
    return [layout % line for line in zip(*cells, strict=True)]


def _by_letter(text: str, fields: Mapping[str, Field[T]]) -> tuple[str, list[Column[T]]]:
    columns = []
    for whole, dot, width, letter, suffix in re.findall(r"(%(\.?)(#|[0-9]{0,4})(all|.?))([^%]*)", text, re.DOTALL):
        if letter not in fields:
            raise unsupported(f"the field {quoted(whole)}", f"it has {' '.join(f'%{each}' for each in fields)}")
        columns.append(Column(fields[letter], bool(dot), None if width == "#" else int(width or 0), suffix))
    return text.partition("%")[0], columns


def _by_name(text: str, fields: Mapping[str, Field[T]]) -> tuple[str, list[Column[T]]]:
    named = {field.name.lower(): field for field in fields.values() if field.name}
    columns = []
    for name, colon, dot, width, suffix in re.findall(r"([^,:]+)(?:(:)(\.?)([0-9]{0,4})([^,]*))?", text):
        if name.lower() not in named:
            raise unsupported(f"the field {quoted(name)}", f"it has {', '.join(named)}")
        columns.append(Column(named[name.lower()], bool(dot), int(width or 0) if colon else 20, suffix))
    return "", columns

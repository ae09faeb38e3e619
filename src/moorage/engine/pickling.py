"""Pickling an engine. Its records refer to one another in chains that are too long for `pickle` to follow by recursion.

So a record is first written without its fields, and those follow later, in the same stream.
"""

import io
import pickle
from functools import cache
from typing import Any

from msgspec import Struct


@cache
def _slots(cls: type) -> tuple[str, ...] | None:
    """None unless the class is one of the engine's mutable records, which are equal only to themselves."""
    if not cls.__module__.startswith(f"{__package__}.") or issubclass(cls, dict | list | set | str):
        return None
    if issubclass(cls, Struct):
        config = cls.__struct_config__
        return None if config.eq or config.frozen else cls.__struct_fields__
    return tuple(name for base in cls.__mro__ for name in vars(base).get("__slots__", ()))


def _blank(cls: Any) -> object:
    return cls(*[None] * len(cls.__struct_fields__)) if issubclass(cls, Struct) else object.__new__(cls)


class _Pickler(pickle.Pickler):
    unwritten: list[tuple[object, dict[str, Any]]]

    def reducer_override(self, record: Any) -> Any:
        cls: type = type(record)
        slots = _slots(cls)
        if slots is None:
            return NotImplemented
        fields = {name: getattr(record, name) for name in slots if hasattr(record, name)}
        self.unwritten.append((record, fields | getattr(record, "__dict__", {})))
        return _blank, (cls,)


def dumps(root: object) -> bytes:
    stream = io.BytesIO()
    pickler = _Pickler(stream, pickle.HIGHEST_PROTOCOL)
    pickler.unwritten = []
    pickler.dump(root)
    while True:
        records, pickler.unwritten = pickler.unwritten, []
        pickler.dump(records)
        if not records:
            return stream.getvalue()


def loads(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    root = unpickler.load()
    while records := unpickler.load():
        for record, fields in records:
            for name, value in fields.items():
                setattr(record, name, value)
    return root

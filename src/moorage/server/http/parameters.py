"""Reads a request's query string into a typed value."""

import re
from typing import TypeVar

import msgspec
from aiohttp import web
from msgspec import inspect

from moorage.model.errors import quoted
from moorage.server.http.responses import HttpError

T = TypeVar("T", bound=msgspec.Struct)


def read_query(request: web.Request, kind: type[T]) -> T:
    """A parameter without a value, as an empty form field sends it, counts as absent."""
    given = {name: value for name, value in request.query.items() if value}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        name = re.findall(r"`\$\.(\w+)", str(error))[-1]
        field = next(field for field in msgspec.structs.fields(kind) if field.name == name)
        expected = _describe(inspect.type_info(field.type))
        raise HttpError(400, f"The parameter `{name}` must be {expected}, and not {quoted(given[name])}") from None


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata():
            return _describe(kind.type)
        case inspect.UnionType():
            return " or ".join(_describe(each) for each in kind.types if not isinstance(each, inspect.NoneType))
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, kind.values))}"
        case inspect.EnumType():
            return f"one of {', '.join(member.value for member in kind.cls)}"
        case inspect.IntType() | inspect.FloatType():
            number = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            return f"{number} from {kind.ge:,.0f} to {kind.le:,.0f}"
        case inspect.StrType():
            return f"text of at most {kind.max_length:,} characters"
        case _:
            return "true or false"

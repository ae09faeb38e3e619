"""YAML to a tree of text with line numbers.

The tree is built from libyaml's events, without recursion, so that size, depth and aliases are bounded as they are
read. Scalars stay text, as in YuniKorn: a queue may be called `no` or `007`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from msgspec import Struct
from yaml.reader import ReaderError

from moorage.config.names import MAX_QUEUE_DEPTH
from moorage.config.problems import ConfigError, Problem, Report
from moorage.model.errors import quoted

MAX_NESTING = 2 * MAX_QUEUE_DEPTH + 20
MAX_VALUES = 500_000
_CHARACTERS_PER_VALUE = 64
_NULLS = frozenset(["", "~", "null", "Null", "NULL"])
_COMMON_MISTAKES = (
    (b"\t", "indent with spaces, not tabs"),
    ("\u00a0".encode(), "replace the non-breaking spaces with plain ones"),
    (b"```", "remove the Markdown fence"),
)


class Node(Struct, gc=False):
    line: int
    """In a mapping, the line of its key."""
    value: "str | list[Node] | dict[str, Node] | None"


class _Anchored(Struct, gc=False):
    node: Node
    values: int
    height: int


class _OpenCollection(Struct, gc=False):
    """A list or mapping whose end has not come yet. The items of a mapping are its keys and values in turn."""

    line: int
    anchor: str | None
    values_before: int
    items: list[Node]
    height: int = 1


def parse(text: str, report: Report) -> Node:
    """The first document in `text`. Raises ConfigError if it is not YAML, or is past the limits."""
    data = text.encode(errors="surrogatepass")
    parser = yaml.CSafeLoader(data)
    try:
        with syntax_errors(data):
            return _build(parser, report)
    finally:
        parser.dispose()


@contextmanager
def syntax_errors(data: bytes) -> Iterator[None]:
    """Turn the errors of parsing `data` into a ConfigError."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, data) from None
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise fatal(line, f"not YAML: {error.reason}; save the file as UTF-8 text") from None


def _build(parser: yaml.CSafeLoader, report: Report) -> Node:
    top = _OpenCollection(1, None, 0, [])
    outer: list[_OpenCollection] = []
    anchors: dict[str, _Anchored] = {}
    values = 0
    event: Any  # Dispatched on its exact type, which is several times faster than a `match`.
    for event in iter(parser.get_event, None):
        kind = type(event)
        line = event.start_mark.line + 1
        if kind is yaml.ScalarEvent:
            text = event.value
            node = Node(line, None if text in _NULLS and event.implicit[0] else text)
            weight = 1 + len(text) // _CHARACTERS_PER_VALUE
            values += weight
            if event.anchor:
                anchors[event.anchor] = _Anchored(node, weight, 0)
            top.items.append(node)
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            anchors.pop(event.anchor, None)
            outer.append(top)
            top = _OpenCollection(line, event.anchor, values, [])
            values += 1
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            closed, top = top, outer.pop()
            node = Node(closed.line, closed.items if kind is yaml.SequenceEndEvent else _mapping(closed.items, report))
            if closed.anchor:
                anchors[closed.anchor] = _Anchored(node, values - closed.values_before, closed.height)
            top.height = max(top.height, closed.height + 1)
            top.items.append(node)
        elif kind is yaml.AliasEvent:
            anchored = anchors.get(event.anchor)
            if anchored is None:
                raise fatal(line, f"the alias {quoted('*' + event.anchor)} needs an anchor that ends before it")
            values += anchored.values
            top.height = max(top.height, anchored.height + 1)
            top.items.append(Node(line, anchored.node.value))
        elif kind is yaml.DocumentStartEvent and top.items:
            report.add(Problem(line, None, "only the first YAML document is read; remove what follows", "warning"))
            break
        if values > MAX_VALUES:
            raise fatal(line, f"more than {MAX_VALUES:,} values, counting each alias in full; use fewer")
        if len(outer) + top.height > MAX_NESTING:
            raise fatal(line, f"nested more than {MAX_NESTING} deep; use at most {MAX_QUEUE_DEPTH} levels of queues")
    return top.items[0] if top.items else Node(1, None)


def _mapping(items: list[Node], report: Report) -> dict[str, Node]:
    mapping: dict[str, Node] = {}
    for key, node in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key.value, str):
            report.add(Problem(key.line, None, "a key must be plain text; look for a stray `{`, `[`, `?` or `:`"))
        elif key.value in mapping:
            first = mapping[key.value].line
            report.add(Problem(key.line, None, f"{quoted(key.value)} is already set on line {first}; keep one of them"))
        else:
            node.line = key.line
            mapping[key.value] = node
    if merged := mapping.pop("<<", None):
        for source in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(source.value, dict):
                report.add(Problem(source.line, None, "`<<` merges mappings only; point it at one"))
                continue
            for name, node in source.value.items():
                mapping.setdefault(name, node)
    return mapping


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes) -> ConfigError:
    lines = data.splitlines() or [b""]
    line = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    start = min(error.context_mark.line, line) if error.context_mark else line
    # The mistake is often on the line before the one where the parser gives up.
    nearby = b"\n".join(lines[max(line - 1, 0) : line + 1])
    hint = next(
        (hint for sign, hint in _COMMON_MISTAKES if sign in nearby), "check the indentation, brackets and quotes"
    )
    if "alias" in (error.context or ""):
        hint = "put a star in quotes: '*'"
    context = f", {error.context} from line {start + 1}" if start < line else ""
    return fatal(line + 1, f"not YAML: {error.problem}{context}; {hint}")


def fatal(line: int, message: str) -> ConfigError:
    return ConfigError([Problem(line, None, message)])

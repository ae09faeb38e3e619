"""Typed reading of one YAML mapping. A bad value is reported and read as absent, so that checking can go on."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from moorage.config.problems import Problem, Report, Severity, closest, suggestion
from moorage.model.errors import quoted
from moorage.model.quantity import GPU, MEMORY, VCORE, parse_quantity, resource_name
from moorage.model.resources import UNLIMITED, Limit

if TYPE_CHECKING:
    from moorage.config.document import Node

MAX_ENTRIES = 256
_LARGEST_COUNT = 2**64 - 1
_FLAGS = dict.fromkeys(["true", "yes", "y", "on"], True) | dict.fromkeys(["false", "no", "n", "off"], False)
_USUAL_RESOURCES = ("cpu", VCORE, MEMORY, GPU, "pods", "ephemeral-storage")

Choice = TypeVar("Choice", bound=str)


class Section:
    """A mapping whose keys are read in any letter case. A key with no value counts as absent."""

    __slots__ = ("_nodes", "_report", "_spelled", "_title", "_written", "line", "queue")

    def __init__(self, node: "Node | None", title: str, report: Report, queue: str | None = None) -> None:
        self.line = node.line if node else 1
        self.queue = queue
        self._title = title
        self._report = report
        self._written = node.value if node else None
        self._spelled = self._written if isinstance(self._written, dict) else {}
        self._nodes = {key.lower(): child for key, child in self._spelled.items() if child.value is not None}

    def expect(self, keys: Collection[str]) -> "Section":
        """Report an error unless this is a mapping whose keys are among `keys`."""
        self._expect_mapping()
        if not self._spelled.keys() - keys:
            return self
        seen = set()
        for spelling, node in self._spelled.items():
            key = spelling.lower()
            if key not in keys:
                self.report(node.line, f"unknown key {quoted(spelling)}; {suggestion(key, keys)}")
            elif key in seen:
                self.report(node.line, f"`{key}` is set twice, in different letter case; keep one of them")
            seen.add(key)
        return self

    def __contains__(self, key: str) -> bool:
        return key in self._nodes

    def error(self, key: str, message: str) -> None:
        self.report(self.line_of(key), message)

    def warn(self, key: str, message: str) -> None:
        self.report(self.line_of(key), message, "warning")

    def report(self, line: int, message: str, severity: Severity = "error") -> None:
        self._report.add(Problem(line, self.queue, message, severity))

    def line_of(self, key: str) -> int:
        return self._nodes[key].line if key in self._nodes else self.line

    def is_text(self, key: str) -> bool:
        return key in self._nodes and isinstance(self._nodes[key].value, str)

    def is_filled(self, key: str) -> bool:
        return key in self._nodes and bool(self._nodes[key].value)

    def section(self, key: str) -> "Section":
        return Section(self._nodes.get(key), f"`{key}`", self._report, self.queue)

    def sections(self, key: str) -> list["Section"]:
        return [Section(node, f"each item of `{key}`", self._report, self.queue) for node in self._items(key)]

    def text(self, key: str) -> str:
        return self._text(self._nodes[key], f"`{key}`") if key in self._nodes else ""

    def texts(self, key: str) -> list[str]:
        return [self._text(node, f"each item of `{key}`") for node in self._items(key)]

    def choice(self, key: str, choices: tuple[Choice, ...]) -> Choice | None:
        text = self.text(key)
        for choice in choices:
            if choice == text.lower():
                return choice
        if text:
            self.error(key, f"`{key}` cannot be {quoted(text)}; {suggestion(text, choices)}")
        return None

    def flag(self, key: str, default: bool = False) -> bool:
        if key not in self._nodes:
            return default
        flag = _FLAGS.get(self.text(key).lower())
        if flag is None:
            self.error(key, f"`{key}` must be true or false")
        return default if flag is None else flag

    def count(self, key: str) -> int | None:
        """A whole number: 0 if it is absent, and None if it is unreadable."""
        if key not in self._nodes:
            return 0
        text = self.text(key)
        with suppress(ValueError):
            count = int(text.removesuffix(".0"), 0 if text.startswith(("0x", "0o")) else 10)
            if 0 <= count <= _LARGEST_COUNT:
                return count
        self.error(key, f"`{key}` cannot be {quoted(text)}; write a whole number of 0 or more that fits in 64 bits")
        return None

    def entries(self) -> Iterator[tuple[str, str, int]]:
        """The name, text and line of each entry of a mapping with free keys."""
        self._expect_mapping()
        if len(self._spelled) > MAX_ENTRIES:
            self.report(self.line, f"{self._title} may have at most {MAX_ENTRIES} entries")
            return
        for name, node in self._spelled.items():
            if node.value is None or isinstance(node.value, str):
                yield name, node.value or "", node.line
            else:
                self._text(node, quoted(name))

    def resource_entries(self) -> Iterator[tuple[str, str, int]]:
        """Like `entries`, with each resource type under its canonical name."""
        seen = set()
        for spelling, text, line in self.entries():
            name = spelling if spelling in (VCORE, MEMORY, GPU) else self._resource_name(spelling, line)
            if name in seen:
                self.report(line, f"{self._title} names {name} twice (`cpu` is `vcore`); keep one of them")
            seen.add(name)
            yield name, text, line

    def amounts(self, key: str) -> Limit:
        if key not in self._nodes:
            return UNLIMITED
        amounts = {}
        for name, text, line in self.section(key).resource_entries():
            try:
                amounts[name] = parse_quantity(text, name)
            except ValueError as error:
                self.report(line, f"{quoted(name)} in `{key}`: {error}")
        return Limit(amounts)

    def _resource_name(self, spelling: str, line: int) -> str:
        if spelling.lower() in _USUAL_RESOURCES:
            name = resource_name(spelling.lower())
            if name != spelling:
                self.report(line, f"`{spelling}` is read as `{name}`; in YuniKorn it would have no effect", "warning")
            return name
        meant = {"gpu": GPU, "gpus": GPU, "mem": MEMORY}.get(spelling.lower())
        if meant or ("/" not in spelling and (meant := closest(spelling, _USUAL_RESOURCES))):
            self.report(line, f"few tasks ask for {quoted(spelling)}; did you mean `{meant}`?", "warning")
        return spelling

    def _expect_mapping(self) -> None:
        if self._written is not None and not isinstance(self._written, dict):
            self.report(self.line, f"{self._title} must be a mapping; write `key: value` pairs")

    def _items(self, key: str) -> list["Node"]:
        if key not in self._nodes:
            return []
        items = self._nodes[key].value
        if not isinstance(items, list):
            self.error(key, f"`{key}` must be a list; start each item with `- `, or write [one, two]")
            return []
        return [item for item in items if item.value is not None]

    def _text(self, node: "Node", title: str) -> str:
        if isinstance(node.value, str):
            return node.value
        self.report(node.line, f"{title} must be one value, not a list or a mapping")
        return ""

"""Finds the text of a `queues.yaml` inside a ConfigMap or Helm values, and the file's line for each of its lines."""

import re
from collections.abc import Iterator
from typing import Any

import yaml
from msgspec import Struct
from msgspec.structs import replace

from moorage.config.document import MAX_NESTING, fatal, syntax_errors
from moorage.config.problems import Problem

_OVERRIDING_CONFIG_MAP = "yunikorn-configs"


class Embedded(Struct, frozen=True):
    text: str
    lines: list[int]
    """The file's line for each line of `text`."""

    def file_line(self, line: int) -> int:
        return self.lines[min(max(line, 1), len(self.lines)) - 1]

    def relocated(self, problem: Problem) -> Problem:
        """A message may refer to another line, outside the user's text that it quotes."""

        def renumbered(match: re.Match[str]) -> str:
            return f"line {self.file_line(int(match[1]))}" if match[1] else match[0]

        message = re.sub(r"`[^`]*`|\bline (\d+)", renumbered, problem.message)
        return replace(problem, line=self.file_line(problem.line), message=message)


def find_embedded(text: str) -> Embedded | None:
    """None if the text is no wrapper. Raises ConfigError if it holds no configuration, or several."""
    if re.search("^partitions:", text, re.MULTILINE):
        return None
    found = _find_all(text)
    if len({embedded.text for embedded in found}) > 1:
        lines = ", ".join(str(embedded.lines[0]) for embedded in found[:10])
        raise fatal(found[1].lines[0], f"the file holds several configurations (lines {lines}); keep one of them")
    if not found and re.search(r'^( *"apiVersion"|apiVersion|yunikornDefaults):', text, re.MULTILINE):
        packed = "; unpack `queues.yaml.gz` with `base64 -d | gunzip`" if "queues.yaml.gz" in text else ""
        raise fatal(1, f"found no `queues.yaml` text under `data` or `yunikornDefaults`{packed}")
    return found[0] if found else None


def _find_all(text: str, may_recurse: bool = True) -> list[Embedded]:
    found: list[tuple[int, Embedded]] = []
    overriding = None
    for owner, key, event in _scalar_entries(text):
        if key == "name" and event.value == _OVERRIDING_CONFIG_MAP:
            overriding = owner
        elif key == "queues.yaml" or (key.endswith((".yaml", "configuration")) and "partitions:" in event.value):
            found.append((owner, Embedded(event.value, _file_lines(event, text))))
        elif key == "values" and may_recurse and "queues.yaml" in event.value:  # Argo CD keeps Helm values as text.
            outer = Embedded(event.value, _file_lines(event, text))
            inner = _find_all(event.value, may_recurse=False)
            found += [(owner, Embedded(each.text, list(map(outer.file_line, each.lines)))) for each in inner]
    return [embedded for owner, embedded in found if owner == overriding] or [embedded for _, embedded in found]


def _scalar_entries(text: str) -> Iterator[tuple[int, str, Any]]:
    """The key and the value's event of each entry with a scalar value, after a number for the enclosing object."""
    data = text.encode(errors="surrogatepass")
    open_collections: list[tuple[int, bool, list[str]]] = [(0, False, []), (0, False, [])]
    with syntax_errors(data):
        for number, event in enumerate(yaml.parse(data, yaml.CSafeLoader)):
            _, is_mapping, pending_key = open_collections[-1]
            if is_mapping and isinstance(event, yaml.NodeEvent):
                if not pending_key:
                    pending_key.append(getattr(event, "value", ""))
                elif (key := pending_key.pop()) and isinstance(event, yaml.ScalarEvent):
                    yield open_collections[-2][0], key, event
            if isinstance(event, yaml.CollectionStartEvent):
                open_collections.append((number, isinstance(event, yaml.MappingStartEvent), []))
                if len(open_collections) > MAX_NESTING:
                    return
            elif isinstance(event, yaml.CollectionEndEvent):
                open_collections.pop()


def _file_lines(event: Any, text: str) -> list[int]:
    line, inner_lines = event.start_mark.line + 1, event.value.split("\n")
    if event.style == "|":
        return [min(line + number, event.end_mark.line + 1) for number in range(1, len(inner_lines) + 1)]
    # kubectl often prints the text quoted and folded, so each line is found by its words.
    source, offset, lines = text.split("\n", line - 1)[-1], event.start_mark.column, []
    for inner in inner_lines:
        word_lines = []
        for word in re.findall(r"[A-Za-z]{2,}", inner):
            if (position := source.find(word, offset, offset + 1000)) >= 0:
                line, offset = line + source.count("\n", offset, position), position + len(word)
                word_lines.append(line)
        lines.append(min(word_lines, default=line))
    return lines

"""The `admissionController.filtering.*` settings, which say in which namespaces pods are taken over."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Struct

from moorage.config.filters import searcher
from moorage.kubernetes.api.objects import Metadata
from moorage.kubernetes.context.labels import PREFIX
from moorage.kubernetes.context.settings import Settings
from moorage.model.errors import MoorageError, quoted

T = TypeVar("T")


class Patterns:
    """Unanchored regular expressions in Go's syntax, with commas between them."""

    def __init__(self, text: str) -> None:
        self._searches = [searcher(pattern) for pattern in map(str.strip, text.split(",")) if pattern]

    def __bool__(self) -> bool:
        return bool(self._searches)

    def match_any(self, names: Iterable[str]) -> bool:
        return any(search(name.encode()) is not None for name in names for search in self._searches)


class NamespaceFilter(Struct, frozen=True):
    included: Patterns
    """None at all means every namespace."""
    excluded: Patterns
    override: str
    """The annotation by which a namespace decides for itself."""

    def passes(self, namespace: Metadata) -> bool:
        if choice := namespace.annotations.get(self.override):
            return choice.lower() == "true"
        names = [namespace.name]
        return (not self.included or self.included.match_any(names)) and not self.excluded.match_any(names)


def admission_setting(settings: Settings, name: str, parse: Callable[[str], T], default: str = "") -> T:
    """Raises MoorageError, naming the key."""
    key = f"admissionController.{name}"
    text = settings.raw.get(key, default).strip()
    try:
        return parse(text)
    except ValueError as error:
        raise MoorageError(f"{key} is {quoted(text)}; {error}") from None


def scheduled_namespaces(settings: Settings) -> NamespaceFilter:
    return NamespaceFilter(
        admission_setting(settings, "filtering.processNamespaces", Patterns),
        admission_setting(settings, "filtering.bypassNamespaces", Patterns, "^kube-system$"),
        PREFIX + "namespace.enableYuniKorn",
    )

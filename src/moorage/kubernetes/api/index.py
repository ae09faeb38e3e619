"""Finding an informer's objects by something other than their key."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic

from moorage.kubernetes.api.informer import Informer, T


class Index(Generic[T]):
    """An informer's objects by values that each yields."""

    def __init__(self, informer: Informer[T], values_of: Callable[[T], Iterable[Hashable]]) -> None:
        self._values_of = values_of
        self._objects: dict[Hashable, dict[str, T]] = {}
        informer.handlers.append(self._on_change)

    def __getitem__(self, value: Hashable) -> list[T]:
        return list(self._objects.get(value, {}).values())

    def __contains__(self, value: Hashable) -> bool:
        return value in self._objects

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._objects)

    def _on_change(self, old: T | None, new: T | None) -> None:
        if old:
            for value in set(self._values_of(old)):
                del self._objects[value][old.key]
                if not self._objects[value]:
                    del self._objects[value]
        if new:
            for value in self._values_of(new):
                self._objects.setdefault(value, {})[new.key] = new

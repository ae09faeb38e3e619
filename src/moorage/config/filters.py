"""The filter of a placement rule: the users and groups to which the rule applies."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from msgspec import Struct


@lru_cache(maxsize=1024)
def searcher(pattern: str) -> Callable[[bytes], object]:
    """An unanchored search in Go's syntax, which takes linear time on any pattern. Raises ValueError."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        search: Callable[[bytes], object] = re2.compile(pattern.encode(), options).search
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")[:100]) from None
    return search


class Names(Struct, frozen=True):
    """The users or the groups of a filter: a list, or one regular expression."""

    listed: frozenset[str] = frozenset()
    pattern: str = ""

    def __contains__(self, name: str) -> bool:
        if self.pattern:
            return searcher(self.pattern)(name.encode(errors="replace")) is not None
        return name in self.listed


class Filter(Struct, frozen=True):
    allow: bool = True
    users: Names | None = None
    groups: Names | None = None

    def passes(self, user: str, groups: Sequence[str]) -> bool:
        if self.users is None and self.groups is None:
            return self.allow
        hit = (self.users is not None and user in self.users) or (
            self.groups is not None and any(group in self.groups for group in groups)
        )
        return hit == self.allow

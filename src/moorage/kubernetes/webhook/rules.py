"""The `admissionController.*` settings: which namespaces are ours, and who may set another user's identity."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Struct

from moorage.config.filters import searcher
from moorage.kubernetes.api.objects import Metadata
from moorage.kubernetes.context.labels import PREFIX
from moorage.kubernetes.context.settings import Settings, parse_bool
from moorage.kubernetes.webhook.review import Requester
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


class Rules:
    def __init__(self, settings: Settings) -> None:
        """Raises MoorageError, naming the key."""

        def read(name: str, parse: Callable[[str], T], default: str = "") -> T:
            key = f"admissionController.{name}"
            text = settings.raw.get(key, default).strip()
            try:
                return parse(text)
            except ValueError as error:
                raise MoorageError(f"{key} is {quoted(text)}; {error}") from None

        self.scheduled = NamespaceFilter(
            read("filtering.processNamespaces", Patterns),
            read("filtering.bypassNamespaces", Patterns, "^kube-system$"),
            PREFIX + "namespace.enableYuniKorn",
        )
        self.labelled = NamespaceFilter(
            read("filtering.labelNamespaces", Patterns),
            read("filtering.noLabelNamespaces", Patterns),
            PREFIX + "namespace.generateAppId",
        )
        self.scheduler_names = settings.scheduler_names
        self.unique_job_ids = settings.unique_job_ids
        self.bypass_auth = settings.bypass_auth
        self._trust_controllers = read("accessControl.trustControllers", lambda text: parse_bool(text or "true"))
        self._system_users = read("accessControl.systemUsers", Patterns, "^system:serviceaccount:kube-system:")
        self._external_users = read("accessControl.externalUsers", Patterns)
        self._external_groups = read("accessControl.externalGroups", Patterns)

    def is_controller(self, requester: Requester) -> bool:
        return self._system_users.match_any([requester.username])

    def may_set_other_users(self, requester: Requester) -> bool:
        return (
            (self._trust_controllers and self.is_controller(requester))
            or self._external_users.match_any([requester.username])
            or self._external_groups.match_any(requester.groups)
        )

"""The `admissionController.*` settings: which namespaces are ours, and who may set another user's identity."""

from collections.abc import Callable
from typing import TypeVar

from moorage.kubernetes.context.labels import PREFIX
from moorage.kubernetes.context.namespace_filter import (
    NamespaceFilter,
    Patterns,
    admission_setting,
    scheduled_namespaces,
)
from moorage.kubernetes.context.settings import Settings, parse_bool
from moorage.kubernetes.webhook.review import Requester

T = TypeVar("T")


class Rules:
    def __init__(self, settings: Settings) -> None:
        """Raises MoorageError, naming the key."""

        def read(name: str, parse: Callable[[str], T], default: str = "") -> T:
            return admission_setting(settings, name, parse, default)

        self.scheduled = scheduled_namespaces(settings)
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

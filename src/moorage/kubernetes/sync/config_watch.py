"""Applies the ConfigMaps, completely or not at all."""

import logging

from msgspec.structs import replace

from moorage.config.load import load_policy
from moorage.config.resolvers import resolver_for
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.context.settings import RESTART_ONLY, Settings, read_settings, restore_settings
from moorage.kubernetes.sync.users import Users
from moorage.model.decisions import RejectConfig
from moorage.model.errors import MoorageError
from moorage.model.events import Configure

log = logging.getLogger(__name__)


class ConfigWatcher:
    def __init__(self, cluster: Cluster, apply: Apply, users: Users, events: EventRecorder) -> None:
        self.is_stale = False
        self.error: str | None = None
        """Why the ConfigMaps are not in force, if they are not."""
        self._cluster = cluster
        self._apply = apply
        self._users = users
        self._events = events
        self._resolver_kind = ""
        cluster.on_config_change(self._changed)

    def start(self, last_good: dict[str, str] | None = None) -> None:
        """Raises MoorageError if neither the ConfigMaps nor `last_good` is valid: the default is never a fallback."""
        self.is_stale = False
        try:
            self._use(read_settings(self._cluster.config_maps()))
        except MoorageError as error:
            if last_good is None:
                raise
            self._use(restore_settings(last_good))
            self._report_invalid(error)

    def reload(self) -> None:
        self.is_stale = False
        present = self._cluster.settings
        if not present.hot_refresh:
            log.warning("ignoring a change to the ConfigMaps, because service.enableConfigHotRefresh is off")
            return
        try:
            settings = read_settings(self._cluster.config_maps())
            for key, field in RESTART_ONLY.items():
                if getattr(settings, field) != getattr(present, field):
                    log.warning("the change to %s takes effect at the next restart", key)
            kept = {field: getattr(present, field) for field in RESTART_ONLY.values()}
            self._use(replace(settings, **kept))
            log.info("reloaded the configuration")
        except MoorageError as error:
            self._report_invalid(error)

    def _changed(self) -> None:
        self.is_stale = True
        self._cluster.changed.set()

    def _use(self, settings: Settings) -> None:
        text = settings.queues_yaml
        if text != self._cluster.settings.queues_yaml:
            policy = load_policy(text, f"{settings.policy_group}.yaml")
            kind = policy.main_partition.resolver
            resolver = self._users.resolver if kind == self._resolver_kind else resolver_for(kind) if kind else None
            for decision in self._apply(Configure(at=0, yaml=text)):
                if isinstance(decision, RejectConfig):
                    raise MoorageError(decision.reason)
            self._users.resolver, self._resolver_kind = resolver, kind
        self._cluster.settings, self.error = settings, None
        logging.getLogger("moorage").setLevel(settings.log_level)

    def _report_invalid(self, error: MoorageError) -> None:
        message = f"keeping the last good configuration: {error}"
        log.error("%s", message)
        self.error = f"The configuration was refused, so the last good one stays in force: {error}"
        for config_map in self._cluster.config_maps().values():
            self._events.warn(config_map, "InvalidConfiguration", message)

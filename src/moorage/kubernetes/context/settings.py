"""YuniKorn's two ConfigMaps, read into settings."""

import gzip
import io
import logging
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from moorage.config.properties import parse_duration
from moorage.kubernetes.api.objects import ConfigMap, Metadata
from moorage.model.errors import MoorageError, quoted

CONFIG_MAPS = ("yunikorn-defaults", "yunikorn-configs")
"""Keys in the second ConfigMap override those in the first."""
MAX_UNZIPPED_BYTES = 16 * 2**20

_TRUTH = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)
_LOG_LEVELS = {
    name: level
    for level, names in {
        logging.DEBUG: "debug -1",
        logging.INFO: "info 0",
        logging.WARNING: "warn warning 1",
        logging.ERROR: "error 2",
        logging.CRITICAL: "dpanic panic fatal 3 4 5",
    }.items()
    for name in names.split()
}


class Settings(Struct, frozen=True):
    raw: dict[str, str] = {}
    """Every key of both ConfigMaps, merged and unzipped."""

    policy_group: str = "queues"
    cluster_id: str = "mycluster"
    hot_refresh: bool = True
    volume_bind_timeout: float = 600
    disable_gangs: bool = False
    unique_job_ids: bool = False
    placeholder_image: str = "registry.k8s.io/pause:3.7"
    placeholder_user: int = 0
    placeholder_group: int = 0
    placeholder_fs_group: int = 0
    qps: int = 0
    """Binds a second; 0 leaves the rate to the API server's own flow control."""
    burst: int = 1000
    log_level: int = logging.INFO
    scheduler_names: tuple[str, ...] = ("yunikorn", "moorage")
    spread_replicas: bool = True
    trust_user_info: bool = False
    """Trust the `user.info` annotation although no webhook of ours validates it."""
    bypass_auth: bool = False

    @property
    def queues_yaml(self) -> str:
        """Empty means the built-in configuration."""
        return self.raw.get(f"{self.policy_group}.yaml", "")


def parse_bool(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError("write true or false")
    return _TRUTH[text.lower()]


def _parse_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise ValueError("write a whole number of 0 or more")
    return int(text)


def _parse_log_level(text: str) -> int:
    if text.lower() not in _LOG_LEVELS:
        raise ValueError("write DEBUG, INFO, WARN or ERROR")
    return _LOG_LEVELS[text.lower()]


def _parse_names(text: str) -> tuple[str, ...]:
    names = tuple(text.replace(",", " ").split())
    if not names:
        raise ValueError("write one or more names, with commas between them")
    return names


# Key: (field, parser, whether a change takes effect without a restart).
_KEYS: dict[str, tuple[str, Callable[[str], Any], bool]] = {
    "service.policyGroup": ("policy_group", str, False),
    "service.clusterId": ("cluster_id", str, False),
    "service.enableConfigHotRefresh": ("hot_refresh", parse_bool, True),
    "service.volumeBindTimeout": ("volume_bind_timeout", parse_duration, True),
    "service.disableGangScheduling": ("disable_gangs", parse_bool, False),
    "service.placeholderImage": ("placeholder_image", str, True),
    "service.placeholderRunAsUser": ("placeholder_user", _parse_count, True),
    "service.placeholderRunAsGroup": ("placeholder_group", _parse_count, True),
    "service.placeholderFsGroup": ("placeholder_fs_group", _parse_count, True),
    "admissionController.filtering.generateUniqueAppId": ("unique_job_ids", parse_bool, False),
    "kubernetes.qps": ("qps", _parse_count, True),
    "kubernetes.burst": ("burst", _parse_count, True),
    "log.level": ("log_level", _parse_log_level, True),
    "service.schedulerNames": ("scheduler_names", _parse_names, False),
    "service.spreadReplicas": ("spread_replicas", parse_bool, False),
    "service.trustUserInfo": ("trust_user_info", parse_bool, True),
    "admissionController.accessControl.bypassAuth": ("bypass_auth", parse_bool, True),
}
RESTART_ONLY = {key: field for key, (field, _, live) in _KEYS.items() if not live}


def read_settings(config_maps: Mapping[str, ConfigMap | None]) -> Settings:
    """Settings from the ConfigMaps by name. Raises MoorageError, naming the ConfigMap and the key."""
    raw: dict[str, str] = {}
    source: dict[str, str] = {}
    for name in CONFIG_MAPS:
        if config_map := config_maps.get(name):
            entries = _entries(name, config_map)
            raw |= entries
            source |= dict.fromkeys(entries, name)
    fields = {}
    for key, (field, parse, _) in _KEYS.items():
        if text := raw.get(key, "").strip():
            try:
                fields[field] = parse(text)
            except ValueError as error:
                raise MoorageError(f"ConfigMap {source[key]}: {key} is {quoted(text)}; {error}") from None
    return Settings(raw, **fields)


def restore_settings(raw: dict[str, str]) -> Settings:
    """Settings from the `raw` of earlier settings."""
    return read_settings({CONFIG_MAPS[-1]: ConfigMap(Metadata(), raw)})


def _entries(name: str, config_map: ConfigMap) -> dict[str, str]:
    entries = dict(config_map.data)
    # Zipped keys come last, because they override plain ones.
    for key, content in sorted(config_map.binary_data.items(), key=lambda entry: entry[0].lower().endswith(".gz")):
        try:
            if key.lower().endswith(".gz"):
                entries[key[:-3]] = _unzip(content).decode("utf-8-sig")
            else:
                entries[key] = content.decode("utf-8-sig")
        except (OSError, EOFError, zlib.error, ValueError) as error:
            raise MoorageError(f"ConfigMap {name}: cannot read {key}: {error}") from None
    return entries


def _unzip(content: bytes) -> bytes:
    if not content:
        raise ValueError("it is empty, which no gzip file is")
    unzipped = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_UNZIPPED_BYTES + 1)
    if len(unzipped) > MAX_UNZIPPED_BYTES:
        raise ValueError(f"it unzips to more than {MAX_UNZIPPED_BYTES >> 20} MiB")
    return unzipped

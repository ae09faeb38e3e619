"""The options of `moorage serve`. They are stored with the jobs, so that a private server uses the same ones."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

GRACE_SECONDS = 30
KEEP_DAYS = 30
LOG_LIMIT_BYTES = 2**30


class Settings(Struct, frozen=True):
    config: str | None = None
    topology: str | None = None
    grace: float = GRACE_SECONDS
    keep_days: float = KEEP_DAYS
    log_limit: int = LOG_LIMIT_BYTES

    def without_missing_files(self) -> "Settings":
        config, topology = (file if file and Path(file).exists() else None for file in (self.config, self.topology))
        return replace(self, config=config, topology=topology)

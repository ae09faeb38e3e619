"""The options of `moorage serve`. They are stored with the jobs, so that a private server uses the same ones."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

GRACE_SECONDS = 30
MAX_GRACE_SECONDS = 300
KEEP_DAYS = 30
LOG_LIMIT_BYTES = 2**30


class Settings(Struct, frozen=True):
    config: str | None = None
    topology: str | None = None
    grace: float = GRACE_SECONDS
    keep_days: float = KEEP_DAYS
    log_limit: int = LOG_LIMIT_BYTES
    max_grace: float = MAX_GRACE_SECONDS

    def grace_cap(self) -> float:
        """The longest that a job can delay its own stop. The default grace is always allowed."""
        return max(self.grace, self.max_grace)

    def without_missing_files(self) -> "Settings":
        config, topology = (file if file and Path(file).exists() else None for file in (self.config, self.topology))
        return replace(self, config=config, topology=topology)

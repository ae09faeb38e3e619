"""The machine's `queues.yaml`: the built-in one, or a file that is loaded again whenever it changes."""

import asyncio
import logging
from pathlib import Path

from moorage.config.load import default_policy, load_file, load_policy
from moorage.config.policy import Policy
from moorage.host.controller.identities import resolver_of
from moorage.model.decisions import RejectConfig
from moorage.model.errors import MoorageError
from moorage.model.events import Configure
from moorage.runtime.loop import Runtime

POLL_SECONDS = 1
SETTLE_SECONDS = 0.25

BUILT_IN = """\
partitions:
  - name: default
    nodesortpolicy:
      type: least-fragmentation
    queues:
      - name: root
        submitacl: "*"
        queues:
          - name: default
            properties:
              application.sort.policy: user-fair
"""

log = logging.getLogger(__name__)


class ConfigWatcher:
    def __init__(self, file: str | None) -> None:
        self.error: str | None = None
        self._file = file
        self._loaded_version = self._version()

    def load(self) -> Policy:
        if self._file is None:
            return load_policy(BUILT_IN)
        policy, warnings = load_file(self._file)
        # This is also what a full disk or an interrupted editor leaves of a file.
        if policy == default_policy():
            raise MoorageError(f"{self._file} has no `partitions`; to use the built-in queue, leave out --config")
        resolver_of(policy)
        for warning in warnings:
            log.warning("%s, %s", self._file, warning)
        return policy

    async def watch(self, runtime: Runtime) -> None:
        """Polling also sees a file that was replaced, reached through a new link, or edited over NFS."""
        while self._file:
            await asyncio.sleep(POLL_SECONDS)
            version = self._version()
            if version != self._loaded_version:
                await asyncio.sleep(SETTLE_SECONDS)
                if version == self._version():
                    self._loaded_version = version
                    self._reload(runtime)

    def _reload(self, runtime: Runtime) -> None:
        try:
            for decision in runtime.apply(Configure(self.load().text, at=runtime.now())):
                if isinstance(decision, RejectConfig):
                    raise MoorageError(decision.reason)
        except (MoorageError, OSError) as error:
            self.error = f"the last edit of {self._file} is ignored: {error}"
            log.error("%s", self.error)
        else:
            self.error = None
            log.info("Reloaded %s", self._file)

    def _version(self) -> tuple[int, ...]:
        try:
            status = Path(self._file or "").stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_ctime_ns

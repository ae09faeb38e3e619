"""What the API server's objects cannot tell a new leader, kept in the annotations of a Lease."""

import asyncio
import base64
import logging
import zlib

import msgspec

from moorage.kubernetes.api.client import ApiError
from moorage.kubernetes.api.objects import Object
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.ha.election import leases_path
from moorage.kubernetes.sync.job_grouper import Origin
from moorage.kubernetes.sync.namespaces import Tags
from moorage.model.errors import quoted
from moorage.model.events import Restore

NAME = "moorage-memory"
KEY = "moorage.io/memory"
FORMAT_VERSION = 1
MAX_BYTES = 240_000
"""An object's annotations may hold 256 KiB."""
MAX_UNZIPPED_BYTES = 64 * 2**20

log = logging.getLogger(__name__)


class Memory(msgspec.Struct, frozen=True):
    engine: Restore
    jobs: list[Origin] = []
    """In the order of submission."""
    settings: dict[str, str] | None = None
    """The last good content of the ConfigMaps."""
    namespaces: dict[str, Tags] = {}
    """By uid, the last good tags of those with a malformed annotation."""


class MemoryStore:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._path = leases_path(cluster.namespace)
        self._version: str | None = None

    async def load(self) -> Memory | None:
        """Waits out a server that is away: starting without the memory would reset deadlines."""
        failures = 0
        while True:
            try:
                text = await self._look()
                return decode(text) if text else None
            except ApiError as error:
                if not error.is_transient:
                    raise
                failures += 1
                await error.pause(failures)

    async def save(self, memory: Memory) -> int:
        """Returns the size written. Raises ApiError."""
        text = await asyncio.to_thread(encode, memory)
        if self._version == "":
            await self._look()
        metadata = {"name": NAME, "resourceVersion": self._version, "annotations": {KEY: text}}
        method, path = ("PUT", f"{self._path}/{NAME}") if self._version else ("POST", self._path)
        self._version = ""  # Unknown, should the write fail.
        reply = await self._cluster.client.request(method, path, {"metadata": metadata}, timeout=3, attempts=1)
        self._version = msgspec.json.decode(reply, type=Object).metadata.resource_version
        return len(text)

    async def _look(self) -> str | None:
        lease = await self._cluster.client.find(f"{self._path}/{NAME}", Object)
        self._version = lease.metadata.resource_version if lease else None
        return lease.metadata.annotations.get(KEY) if lease else None


def encode(memory: Memory) -> str:
    """What does not fit is left out: first the newest jobs, then last good values, then the users' past usage."""
    while True:
        text = f"{FORMAT_VERSION}:{base64.b64encode(zlib.compress(msgspec.json.encode(memory))).decode()}"
        if len(text) <= MAX_BYTES or not (memory.jobs or memory.settings or memory.namespaces or memory.engine.usage):
            return text
        if memory.jobs:
            memory = msgspec.structs.replace(memory, jobs=memory.jobs[: len(memory.jobs) // 2])
        elif memory.settings or memory.namespaces:
            memory = Memory(memory.engine)
        else:
            memory = Memory(msgspec.structs.replace(memory.engine, usage={}))


def decode(text: str) -> Memory | None:
    version, _, content = text.partition(":")
    try:
        if version != str(FORMAT_VERSION):
            raise ValueError(f"its format is {quoted(version)}, and this release reads {FORMAT_VERSION}")
        unzipped = zlib.decompressobj().decompress(base64.b64decode(content), MAX_UNZIPPED_BYTES)
        return msgspec.json.decode(unzipped, type=Memory)
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        log.warning("ignoring the Lease %s, so quota-cut deadlines start afresh: %s", NAME, error)
        return None

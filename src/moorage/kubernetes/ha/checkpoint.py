"""The state that a new leader cannot rebuild from the API server's objects, kept in the annotations of a Lease."""

import asyncio
import base64
import logging
import zlib

import msgspec

from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.objects import Object
from moorage.kubernetes.api.retry import retry
from moorage.kubernetes.ha.election import leases_path
from moorage.kubernetes.sync.job_grouper import JobOrigin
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


class Checkpoint(msgspec.Struct, frozen=True):
    engine: Restore
    jobs: list[JobOrigin] = []
    """In the order of submission."""
    settings: dict[str, str] | None = None
    """The last good content of the ConfigMaps."""
    namespaces: dict[str, Tags] = {}
    """By uid, the last good tags of the namespaces with a malformed annotation."""


class CheckpointStore:
    def __init__(self, client: Client, namespace: str) -> None:
        self._client = client
        self._path = leases_path(namespace)
        self._version: str | None = None

    async def load(self) -> Checkpoint | None:
        """Retries while the server is unreachable, because starting without the checkpoint would reset deadlines."""
        text = await retry(self._read)
        return decode(text) if text else None

    async def save(self, checkpoint: Checkpoint) -> int:
        """Returns the size written. Raises ApiError."""
        text = await asyncio.to_thread(encode, checkpoint)
        if self._version == "":
            await self._read()
        metadata = {"name": NAME, "resourceVersion": self._version, "annotations": {KEY: text}}
        method, path = ("PUT", f"{self._path}/{NAME}") if self._version else ("POST", self._path)
        self._version = ""  # Unknown, should the write fail.
        reply = await self._client.request(method, path, {"metadata": metadata}, timeout=3, attempts=1)
        self._version = msgspec.json.decode(reply, type=Object).metadata.resource_version
        return len(text)

    async def _read(self) -> str | None:
        lease = await self._client.find(f"{self._path}/{NAME}", Object)
        self._version = lease.metadata.resource_version if lease else None
        return lease.metadata.annotations.get(KEY) if lease else None


def encode(checkpoint: Checkpoint) -> str:
    """What does not fit is left out: first the newest jobs, then last good values, then the users' past usage."""
    while True:
        text = f"{FORMAT_VERSION}:{base64.b64encode(zlib.compress(msgspec.json.encode(checkpoint))).decode()}"
        if len(text) <= MAX_BYTES or not (
            checkpoint.jobs or checkpoint.settings or checkpoint.namespaces or checkpoint.engine.usage
        ):
            return text
        if checkpoint.jobs:
            checkpoint = msgspec.structs.replace(checkpoint, jobs=checkpoint.jobs[: len(checkpoint.jobs) // 2])
        elif checkpoint.settings or checkpoint.namespaces:
            checkpoint = Checkpoint(checkpoint.engine)
        else:
            checkpoint = Checkpoint(msgspec.structs.replace(checkpoint.engine, usage={}))


def decode(text: str) -> Checkpoint | None:
    version, _, content = text.partition(":")
    try:
        if version != str(FORMAT_VERSION):
            raise ValueError(f"its format is {quoted(version)}, and this release reads {FORMAT_VERSION}")
        unzipped = zlib.decompressobj().decompress(base64.b64decode(content), MAX_UNZIPPED_BYTES)
        return msgspec.json.decode(unzipped, type=Checkpoint)
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        log.warning("ignoring the Lease %s, so the deadlines of over-quota evictions restart: %s", NAME, error)
        return None

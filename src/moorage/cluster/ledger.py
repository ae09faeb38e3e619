"""A namespace's ConfigMap `moorage-jobs`: the last id that was given out, and the latest jobs that were cancelled.

A Job's name alone would not do for ids, since a deleted job's id would be given out again.
"""

import asyncio
import itertools
from collections.abc import Callable

import msgspec
from msgspec import Struct

from moorage.cluster.objects import FORMAT_VERSION
from moorage.host.api.jobs import Job
from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.objects import ConfigMap
from moorage.kubernetes.api.retry import ApiError, back_off
from moorage.model.errors import MoorageError

NAME = "moorage-jobs"
KEY = "ledger.json"
MAX_CANCELLED = 500
MAX_BYTES = 500_000
MAX_CONFLICTS = 200


class Entries(Struct):
    version: int = FORMAT_VERSION
    last_id: int = 0
    cancelled: list[Job] = []
    """Oldest first."""


class Ledger:
    def __init__(self, client: Client, namespace: str) -> None:
        self._client = client
        self._path = f"/api/v1/namespaces/{namespace}/configmaps"

    async def read(self) -> Entries:
        return _entries(await self._client.find(f"{self._path}/{NAME}", ConfigMap))

    async def next_id(self) -> int:
        def count(entries: Entries) -> None:
            entries.last_id += 1

        return (await self._change(count)).last_id

    async def add_cancelled(self, job: Job) -> None:
        def add(entries: Entries) -> None:
            entries.cancelled = [*(each for each in entries.cancelled if each.id != job.id), job][-MAX_CANCELLED:]
            while len(msgspec.json.encode(entries)) > MAX_BYTES:
                del entries.cancelled[0]

        await self._change(add)

    async def _change(self, change: Callable[[Entries], None]) -> Entries:
        for conflicts in itertools.count():
            stored = await self._client.find(f"{self._path}/{NAME}", ConfigMap)
            change(entries := _entries(stored))
            metadata = {"name": NAME, "resourceVersion": stored.metadata.resource_version if stored else ""}
            body = {"metadata": metadata, "data": {KEY: msgspec.json.encode(entries).decode()}}
            try:
                await self._client.request(*(("PUT", f"{self._path}/{NAME}") if stored else ("POST", self._path)), body)
                break
            except ApiError as error:
                if error.status != 409 or conflicts == MAX_CONFLICTS:
                    raise
                await asyncio.sleep(back_off(conflicts - 2, longest=1))
        return entries


def _entries(stored: ConfigMap | None) -> Entries:
    if stored is None:
        return Entries()
    try:
        entries = msgspec.json.decode(stored.data.get(KEY, ""), type=Entries)
    except msgspec.DecodeError as error:
        raise MoorageError(f"ConfigMap {stored.key} is damaged, and may be deleted: {error}") from None
    if entries.version != FORMAT_VERSION:
        raise MoorageError(f"ConfigMap {stored.key} was written by a newer Moorage")
    return entries

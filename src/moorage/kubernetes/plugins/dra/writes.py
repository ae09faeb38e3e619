"""The writes to claims. Each names the version that it follows, so it lands once, and only on what we have seen."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from moorage.kubernetes.api.client import MERGE_PATCH
from moorage.kubernetes.api.objects import Object, Pod
from moorage.kubernetes.api.retry import ApiError, back_off
from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.plugins.dra import protobuf
from moorage.kubernetes.plugins.dra.ledger import Intent, Ledger
from moorage.kubernetes.plugins.dra.objects import FINALIZER, Consumer, ResourceClaim
from moorage.model.errors import MoorageError

IN_FLIGHT = 32
TIMEOUT_SECONDS = 10
PATIENCE_SECONDS = 30
"""How long a pod keeps its place on the node while an allocation gets no answer."""
MAX_ATTEMPTS = 5
CONFLICT, NOT_FOUND = 409, 404

log = logging.getLogger(__name__)


class Writes:
    def __init__(
        self, writer: Writer, spawn: Spawn, ledger: Ledger, is_stranded: Callable[[ResourceClaim], bool]
    ) -> None:
        self._writer = writer
        self._spawn = spawn
        self._ledger = ledger
        self._is_stranded = is_stranded
        self._slots = asyncio.Semaphore(IN_FLIGHT)
        self._sharers: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._deadlines: dict[object, float] = {}
        self._unanswered_until = 0.0
        self._stranded: dict[str, None] = {}
        self._releasing: asyncio.Task[None] | None = None

    def unsure_until(self) -> float:
        return max([self._unanswered_until, *self._deadlines.values()])

    async def allocate(self, intent: Intent, pod: Pod) -> None:
        claim = intent.claim
        version = claim.metadata.resource_version
        async with self._slots:
            if FINALIZER not in claim.metadata.finalizers:
                # Without it, the controller would never take the allocation back.
                version = await self._protect(claim)
            self._ledger.demand_unallocated(intent.allocation)
            # From here on the devices may be taken, so the write is followed to its end even if the pod goes.
            intent.is_sent = True
            answer: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()
            self._spawn(self._see_through(intent, version, pod, answer))
            await asyncio.wait([answer], timeout=PATIENCE_SECONDS)
        if not answer.done():
            raise MoorageError(f"the allocation of claim {claim.key} got no answer")
        if refusal := answer.result():
            raise refusal

    async def reserve(self, known: ResourceClaim, pod: Pod) -> None:
        """Add a pod to those that use an allocated claim."""
        async with self._sharers.setdefault(known.key, asyncio.Lock()), self._slots:
            for attempt in itertools.count(1):
                claim = await self._writer.client.get(known.path, ResourceClaim)
                if claim.metadata.uid != known.metadata.uid or claim.status.allocation != known.status.allocation:
                    raise MoorageError(f"claim {claim.key} has lost its allocation")
                if claim.is_reserved_for(pod):
                    return
                try:
                    await self._add_consumer(claim, _consumer(pod))
                    return
                except ApiError as error:
                    if error.status != CONFLICT or attempt == MAX_ATTEMPTS:
                        raise

    def release(self, key: str) -> None:
        """Take back a stranded allocation, as soon as this replica leads."""
        self._stranded[key] = None
        if self._releasing is None or self._releasing.done():
            self._releasing = self._spawn(self._release_all())

    def forget(self, key: str) -> None:
        self._stranded.pop(key, None)

    async def _see_through(
        self, intent: Intent, version: str, pod: Pod, answer: asyncio.Future[ApiError | None]
    ) -> None:
        """Repeat the write until the server has taken it, or holds a version on which it can no longer land."""
        claim, refusal, was_unsure = intent.claim, None, False
        for attempt in itertools.count(1):
            try:
                await self._set_status(claim, version, allocation=intent.allocation, reservedFor=[_consumer(pod)])
                break
            except ApiError as error:
                if not error.is_transient:
                    refusal = error
                    break
                was_unsure |= error.fate_is_unknown
                await error.pause(attempt)
        answer.set_result(refusal)
        if refusal is None or refusal.status in (CONFLICT, NOT_FOUND):
            self._ledger.conclude(intent, {claim.metadata.resource_version, version})
        else:
            await asyncio.sleep(2 * TIMEOUT_SECONDS if was_unsure else 0)
            self._ledger.conclude(intent, set())

    async def _release_all(self) -> None:
        failures = 0
        while self._stranded:
            await self._writer.leadership.held()
            keys, self._stranded = self._stranded, {}
            await asyncio.gather(*map(self._release, keys))
            if keys.keys() & self._stranded:
                failures += 1
                await asyncio.sleep(back_off(failures))

    async def _release(self, key: str) -> None:
        async with self._slots:
            claim = self._ledger.claims.items.get(key)
            if not (claim and self._is_stranded(claim)):
                return
            try:
                # The watch of pods may lag behind that of claims, and a bound pod must never lose its devices.
                for consumer in claim.status.reserved_for:
                    path = f"/api/v1/namespaces/{claim.metadata.namespace}/pods/{consumer.name}"
                    pod = await self._writer.client.find(path, Pod)
                    if pod and pod.spec.node_name:
                        return
                version = claim.metadata.resource_version
                await self._set_status(claim, version, allocation=None, reservedFor=None, devices=None)
            except ApiError as error:
                if error.status not in (CONFLICT, NOT_FOUND):
                    log.warning("%s; trying again", error)
                    self._stranded[key] = None

    async def _protect(self, claim: ResourceClaim) -> str:
        """Returns the new version. A busy server is waited for, as it is by a bind."""
        attempt = 0
        while True:
            try:
                return msgspec.json.decode(await self._add_finalizer(claim), type=Object).metadata.resource_version
            except ApiError as error:
                attempt += 1
                if not error.is_transient or (attempt >= MAX_ATTEMPTS and error.fate_is_unknown):
                    raise
                await error.pause(attempt)

    async def _add_finalizer(self, claim: ResourceClaim) -> bytes:
        if b'"opaque"' in bytes(claim.spec):
            return await self._extend(claim, claim.path, protobuf.finalizer(FINALIZER))
        finalizers = [*claim.metadata.finalizers, FINALIZER]
        metadata = {"resourceVersion": claim.metadata.resource_version, "finalizers": finalizers}
        return await self._write("PATCH", claim.path, {"metadata": metadata}, MERGE_PATCH)

    async def _add_consumer(self, claim: ResourceClaim, consumer: Consumer) -> None:
        status = claim.status
        if status.allocation and status.allocation.devices.config:
            await self._extend(claim, f"{claim.path}/status", protobuf.reservation(consumer))
        else:
            await self._set_status(claim, claim.metadata.resource_version, reservedFor=[*status.reserved_for, consumer])

    async def _extend(self, claim: ResourceClaim, path: str, addition: bytes) -> bytes:
        stored = await self._writer.client.request("GET", claim.path, accept=protobuf.CONTENT_TYPE)
        body = protobuf.extended(stored, addition, claim.metadata.resource_version)
        return await self._write("PUT", path, body, protobuf.CONTENT_TYPE)

    async def _set_status(self, claim: ResourceClaim, version: str, **status: Any) -> None:
        changes = {"metadata": {"resourceVersion": version}, "status": status}
        await self._write("PATCH", f"{claim.path}/status", changes, MERGE_PATCH)

    async def _write(self, method: str, path: str, body: object, content_type: str) -> bytes:
        # The server drops the request at its timeout, which is before another replica can take over.
        seconds = int(min(await self._writer.leadership.held(), TIMEOUT_SECONDS))
        request = object()
        self._deadlines[request] = time.monotonic() + seconds + 1
        try:
            return await self._writer.client.request(
                method,
                path,
                body,
                params={"timeout": f"{seconds}s"},
                content_type=content_type,
                timeout=seconds + 1,
                attempts=1,
            )
        except ApiError as error:
            if error.fate_is_unknown:
                self._unanswered_until = max(self._unanswered_until, self._deadlines[request])
            raise
        finally:
            del self._deadlines[request]


def _consumer(pod: Pod) -> Consumer:
    return Consumer("pods", pod.metadata.name, pod.metadata.uid)

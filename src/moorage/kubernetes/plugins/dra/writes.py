"""The writes to claims. Each names the version that it follows, so it applies once, and only to what we have seen."""

import asyncio
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from moorage.kubernetes.api.client import JSON, MERGE_PATCH
from moorage.kubernetes.api.objects import ExtendedClaimStatus, Pod
from moorage.kubernetes.api.retry import ApiError, log_and_retry, retry
from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.plugins.dra import protobuf
from moorage.kubernetes.plugins.dra.alternatives import spec_of
from moorage.kubernetes.plugins.dra.conflicts import Conflicts
from moorage.kubernetes.plugins.dra.extended import owner_of
from moorage.kubernetes.plugins.dra.objects import FINALIZER, Consumer, ResourceClaim
from moorage.kubernetes.plugins.dra.tracker import AllocationTracker, InFlight
from moorage.model.errors import MoorageError

IN_FLIGHT = 32
TIMEOUT_SECONDS = 10
ALLOCATION_TIMEOUT_SECONDS = 30
"""How long a pod keeps its place on the node while an allocation gets no answer."""
MAX_ATTEMPTS = 5
CONFLICT, NOT_FOUND = 409, 404

_decode_claim = msgspec.json.Decoder(ResourceClaim).decode


class Writes:
    def __init__(
        self,
        writer: Writer,
        spawn: Spawn,
        tracker: AllocationTracker,
        conflicts: Conflicts,
        is_left_over: Callable[[ResourceClaim], bool],
    ) -> None:
        self._writer = writer
        self._spawn = spawn
        self._tracker = tracker
        self._conflicts = conflicts
        self._is_left_over = is_left_over
        self._slots = asyncio.Semaphore(IN_FLIGHT)
        self._claim_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._deadlines: dict[object, float] = {}
        self._unanswered_until = 0.0
        self._left_over: dict[str, None] = {}
        self._releasing: asyncio.Task[None] | None = None

    def unsure_until(self) -> float:
        return max([self._unanswered_until, *self._deadlines.values()])

    async def create(self, in_flight: InFlight) -> None:
        """Create the claim for a pod's extended resources, and wait until the cache has it."""
        claim = in_flight.claim
        try:
            async with self._slots:
                await retry(lambda: self._write("POST", claim.path.rpartition("/")[0], claim, JSON), _is_worth_retrying)
        except ApiError as error:
            if error.status != CONFLICT:  # An earlier attempt, whose answer was lost, has created it.
                raise
        try:
            async with asyncio.timeout(ALLOCATION_TIMEOUT_SECONDS):
                while not (created := self._tracker.claims.items.get(claim.key)):
                    await self._tracker.next_change(claim.key)
        except TimeoutError:
            raise MoorageError(f"claim {claim.key} was created, but the watch has not shown it") from None
        is_ours = owner_of(created) == owner_of(claim) and spec_of(created) == spec_of(claim)
        if not is_ours or created.status.allocation or created.metadata.deletion_timestamp:
            raise MoorageError(f"a claim called {claim.key} exists already")
        in_flight.claim = created

    async def allocate(self, in_flight: InFlight) -> None:
        claim = in_flight.claim
        version = claim.metadata.resource_version
        async with self._slots:
            if FINALIZER not in claim.metadata.finalizers:
                # Without it, the controller would never take the allocation back.
                version = await retry(lambda: self._add_finalizer(claim), _is_worth_retrying)
            self._conflicts.check(in_flight)
            # From here on the devices may be taken, so the write is followed to its end even if the pod is deleted.
            in_flight.is_sent = True
            answer: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()
            self._spawn(self._write_allocation(in_flight, version, answer))
            await asyncio.wait([answer], timeout=ALLOCATION_TIMEOUT_SECONDS)
        if not answer.done():
            raise MoorageError(f"the allocation of claim {claim.key} got no answer")
        if refusal := answer.result():
            raise refusal

    async def set_extended_status(self, pod: Pod, status: ExtendedClaimStatus | None) -> None:
        """Tell the kubelet which claim serves the pod's extended resources, or that none does."""
        changes = {"metadata": {"uid": pod.metadata.uid}, "status": {"extendedResourceClaimStatus": status}}
        async with self._slots:
            await retry(lambda: self._write("PATCH", f"{pod.path}/status", changes, MERGE_PATCH), _is_worth_retrying)

    async def reserve(self, known: ResourceClaim, pod: Pod) -> None:
        """Add a pod to those that use an allocated claim."""

        async def attempt() -> None:
            claim = await self._writer.client.get(known.path, ResourceClaim)
            if claim.metadata.uid != known.metadata.uid or claim.status.allocation != known.status.allocation:
                raise MoorageError(f"claim {claim.key} has lost its allocation")
            if not claim.is_reserved_for(pod):
                await self._add_consumer(claim, _consumer(pod))

        async with self._claim_locks.setdefault(known.key, asyncio.Lock()), self._slots:
            await retry(attempt, lambda error, failures: error.status == CONFLICT and failures < MAX_ATTEMPTS)

    def release(self, key: str) -> None:
        """Take back a left-over allocation, and delete a left-over claim of extended resources, once we lead."""
        self._left_over[key] = None
        if self._releasing is None or self._releasing.done():
            self._releasing = self._spawn(self._release_all())

    def forget(self, key: str) -> None:
        self._left_over.pop(key, None)

    async def _write_allocation(
        self, in_flight: InFlight, version: str, answer: asyncio.Future[ApiError | None]
    ) -> None:
        """Repeat the write until the server has taken it, or holds a version to which it can no longer apply."""
        claim, refusal, unanswered = in_flight.claim, None, []
        status = {"allocation": in_flight.allocation, "reservedFor": [_consumer(in_flight.pod)]}

        def is_transient(error: ApiError, failures: int) -> bool:
            unanswered.append(error.fate_is_unknown)
            return error.is_transient

        try:
            await retry(lambda: self._set_status(claim, version, **status), is_transient)
        except ApiError as error:
            refusal = error
        answer.set_result(refusal)
        if refusal is None or refusal.status in (CONFLICT, NOT_FOUND):
            self._tracker.conclude(in_flight, {claim.metadata.resource_version, version})
        else:
            await asyncio.sleep(2 * TIMEOUT_SECONDS if any(unanswered) else 0)
            self._tracker.conclude(in_flight, set())

    async def _release_all(self) -> None:
        failures = 0
        while self._left_over:
            await self._writer.leadership.held()
            keys, self._left_over = self._left_over, {}
            errors = [error for error in await asyncio.gather(*map(self._try_release, keys)) if error]
            failures = failures + 1 if errors else 0
            if errors:
                log_and_retry(errors[0], failures)
                await errors[0].pause(failures)

    async def _try_release(self, key: str) -> ApiError | None:
        """A claim that has changed meanwhile is looked at again when the watch shows that."""
        try:
            async with self._slots:
                if (claim := self._tracker.claims.items.get(key)) and self._is_left_over(claim):
                    await self._release(claim)
        except ApiError as error:
            if error.status not in (CONFLICT, NOT_FOUND):
                self._left_over[key] = None
                return error
        return None

    async def _release(self, claim: ResourceClaim) -> None:
        # The watch of pods may lag behind that of claims, and a running pod must never lose its devices.
        for consumer in claim.status.reserved_for:
            path = f"/api/v1/namespaces/{claim.metadata.namespace}/pods/{consumer.name}"
            pod = await self._writer.client.find(path, Pod)
            if pod and pod.spec.node_name and not pod.is_finished:
                return
        version = claim.metadata.resource_version
        if claim.status.allocation:
            await self._set_status(claim, version, allocation=None, reservedFor=None, devices=None)
        elif owner_of(claim) and not claim.metadata.deletion_timestamp:
            await self._write("DELETE", claim.path, {"preconditions": {"resourceVersion": version}}, JSON)

    async def _add_finalizer(self, claim: ResourceClaim) -> str:
        """Returns the claim's new version."""
        if b'"opaque"' in bytes(claim.spec):
            updated = await self._extend(claim, claim.path, protobuf.finalizer(FINALIZER))
        else:
            finalizers = [*claim.metadata.finalizers, FINALIZER]
            changes = {"metadata": {"resourceVersion": claim.metadata.resource_version, "finalizers": finalizers}}
            updated = _decode_claim(await self._write("PATCH", claim.path, changes, MERGE_PATCH))
        if FINALIZER not in updated.metadata.finalizers:
            raise MoorageError(f"the API server did not add the finalizer to claim {claim.key}")
        return updated.metadata.resource_version

    async def _add_consumer(self, claim: ResourceClaim, consumer: Consumer) -> None:
        status = claim.status
        if not (status.allocation and status.allocation.devices.config):
            await self._set_status(claim, claim.metadata.resource_version, reservedFor=[*status.reserved_for, consumer])
            return
        updated = await self._extend(claim, f"{claim.path}/status", protobuf.reservation(consumer))
        if consumer not in updated.status.reserved_for:
            raise MoorageError(f"the API server did not reserve claim {claim.key} for the pod")

    async def _extend(self, claim: ResourceClaim, path: str, addition: bytes) -> ResourceClaim:
        stored = await self._writer.client.request("GET", claim.path, accept=protobuf.CONTENT_TYPE)
        body = protobuf.extended(stored, claim, addition)
        return _decode_claim(await self._write("PUT", path, body, protobuf.CONTENT_TYPE))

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


def _is_worth_retrying(error: ApiError, failures: int) -> bool:
    """A server that throttles is waited for without a limit, as it is by a bind."""
    return error.is_transient and (failures < MAX_ATTEMPTS or not error.fate_is_unknown)


def _consumer(pod: Pod) -> Consumer:
    return Consumer("pods", pod.metadata.name, pod.metadata.uid)

"""Leader election on a Lease. Clocks are never compared: a standby counts from when it saw the Lease last change."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import time
from datetime import UTC, datetime

import msgspec

from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.objects import Object, Part, micro_time
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.leadership import Leadership
from moorage.model.errors import MoorageError

NAME = "moorage"
DURATION_SECONDS = 10
RENEW_SECONDS = 2
POLL_SECONDS = 0.5
REQUEST_SECONDS = 3
MAX_DURATION_SECONDS = 300

log = logging.getLogger(__name__)


class _LeaseSpec(Part):
    holder_identity: str = ""
    lease_duration_seconds: int = DURATION_SECONDS
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class _Lease(Object):
    spec: _LeaseSpec = msgspec.field(default_factory=_LeaseSpec)


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


class Election:
    """Acquires the Lease and keeps it, extending the `Leadership` with each renewal."""

    def __init__(self, client: Client, namespace: str, leadership: Leadership) -> None:
        # The suffix keeps a restarted container from taking its predecessor's Lease for its own.
        self.identity = f"{os.environ.get('POD_NAME') or socket.gethostname()}_{secrets.token_hex(4)}"
        self._client = client
        self._leadership = leadership
        self._path = leases_path(namespace)
        self._seen: _Lease | None = None
        self._free_from = 0.0

    async def try_to_win(self) -> bool:
        """Raises ApiError if the Lease can never be acquired, as with a missing permission."""
        try:
            await self._read()
            if self._is_ours() or time.monotonic() >= self._free_from:
                await self._write(self.identity)
                return True
        except ApiError as error:
            if not error.is_transient and error.status != 409:
                raise
        return False

    async def win(self) -> None:
        while True:
            remaining = self._free_from - time.monotonic()
            await asyncio.sleep(remaining if 0 < remaining < POLL_SECONDS else POLL_SECONDS)
            try:
                if await self.try_to_win():
                    return
            except ApiError as error:
                log.debug("%s", error)

    async def keep(self) -> None:
        """Renew until cancelled. Without an answer the leadership expires, and resumes with the next renewal.

        Raises MoorageError once another replica has led, because the plans in our engine are then outdated.
        """
        failing = False
        while True:
            await asyncio.sleep(POLL_SECONDS if failing else RENEW_SECONDS)
            try:
                if failing:
                    await self._read()
                if self._seen and not self._is_ours():
                    self._leadership.end()
                    raise MoorageError(
                        f"lost the leader election to {self._seen.spec.holder_identity or 'another replica'}"
                    )
                await self._write(self.identity)
                failing = False
            except ApiError as error:
                log.log(logging.DEBUG if failing else logging.WARNING, "cannot renew the Lease: %s", error)
                failing = True

    async def resign(self) -> None:
        """Let a standby start at once."""
        with contextlib.suppress(ApiError):
            await self._read()
            if self._is_ours():
                await self._write("")

    def _is_ours(self) -> bool:
        return self._seen is not None and self._seen.spec.holder_identity == self.identity

    async def _read(self) -> None:
        try:
            lease: _Lease | None = await self._request("GET", f"{self._path}/{NAME}")
        except ApiError as error:
            if error.status != 404:
                raise
            lease = None
        if lease != self._seen:
            # The holder of a deleted Lease does not know it yet, so its time runs out like any other's.
            terms = next(known.spec for known in (lease, self._seen) if known)
            duration = min(terms.lease_duration_seconds, MAX_DURATION_SECONDS) if terms.holder_identity else 0
            self._seen, self._free_from = lease, time.monotonic() + duration

    async def _write(self, holder: str) -> None:
        started, now = time.monotonic(), micro_time(datetime.now(UTC))
        before = self._seen.spec if self._seen else _LeaseSpec(lease_transitions=-1)
        spec = {
            "holderIdentity": holder,
            "leaseDurationSeconds": DURATION_SECONDS,
            "acquireTime": before.acquire_time if self._is_ours() else now,
            "renewTime": now,
            "leaseTransitions": before.lease_transitions + (not self._is_ours()),
        }
        if self._seen:
            metadata = {"name": NAME, "resourceVersion": self._seen.metadata.resource_version}
            self._seen = await self._request("PUT", f"{self._path}/{NAME}", {"metadata": metadata, "spec": spec})
        else:
            self._seen = await self._request("POST", self._path, {"metadata": {"name": NAME}, "spec": spec})
        if holder:
            self._leadership.extend(started + DURATION_SECONDS)

    async def _request(self, method: str, path: str, body: object = None) -> _Lease:
        reply = await self._client.request(method, path, body, timeout=REQUEST_SECONDS, attempts=1)
        return msgspec.json.decode(reply, type=_Lease)

"""Keeps the Secret, the API server's trust and our own certificate in sync. It runs on every replica."""

import asyncio
import contextlib
import logging
import ssl
from datetime import UTC, datetime

from cryptography import x509
from msgspec import field

from moorage.kubernetes.api.client import MERGE_PATCH, STRATEGIC_PATCH, Client
from moorage.kubernetes.api.informer import Informer, T
from moorage.kubernetes.api.objects import Object, Part
from moorage.kubernetes.api.retry import ApiError, back_off
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.webhook.certificates import KeyPair, renewed, server_certificate, signer

NAME = "moorage-webhook"
"""The name of the Secret and of the Service."""
REGISTRATIONS = {
    "moorage-mutations": "mutatingwebhookconfigurations",
    "moorage-identity": "validatingwebhookconfigurations",
    "moorage-configuration": "validatingwebhookconfigurations",
    "moorage-resize": "validatingwebhookconfigurations",
}
SECRET_KEYS = ("authority.pem", "successor.pem")
APPLY_PATCH = "application/apply-patch+yaml"
CHECK_SECONDS = 3600
CONFLICT = 409

log = logging.getLogger(__name__)


class Secret(Object):
    data: dict[str, bytes] = field(default_factory=dict)


class ClientConfig(Part):
    ca_bundle: bytes = b""


class Hook(Part):
    name: str
    client_config: ClientConfig = field(default_factory=ClientConfig)


class Registration(Object):
    webhooks: tuple[Hook, ...] = ()


class CertRotator:
    def __init__(self, cluster: Cluster, client: Client, service: str = NAME) -> None:
        def watch(path: str, name: str, kind: type[T]) -> Informer[T]:
            informer = cluster.watch(path, kind, {"fieldSelector": f"metadata.name={name}"})
            informer.handlers.append(lambda old, new: self._changed.set())
            return informer

        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.ready = asyncio.Event()
        """Set once `tls` holds a certificate that the API server trusts."""
        self._client = client
        self._host = f"{service}.{cluster.namespace}.svc"
        self._signer: x509.Certificate | None = None
        self._secret = watch(f"/api/v1/namespaces/{cluster.namespace}/secrets", NAME, Secret)
        self._registrations = [
            watch(f"/apis/admissionregistration.k8s.io/v1/{resource}", name, Registration)
            for name, resource in REGISTRATIONS.items()
        ]
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Call it once the cluster's informers are filled."""
        failures = 0
        while True:
            self._changed.clear()
            try:
                await self._reconcile(datetime.now(UTC))
                failures = 0
            except ApiError as error:
                failures += 1
                # A conflict is another replica doing the same work.
                log.log(logging.DEBUG if error.status == CONFLICT else logging.WARNING, "%s; trying again", error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), back_off(failures) if failures else CHECK_SECONDS)

    async def _reconcile(self, now: datetime) -> None:
        secret = next(iter(self._secret.items.values()), None)
        stored = secret.data if secret else {}
        authorities = renewed(_authorities_in(stored), now)
        wanted = {key: one.private_pem for key, one in zip(SECRET_KEYS, authorities, strict=False)}
        if wanted != {key: stored[key] for key in SECRET_KEYS if key in stored}:
            # We go on when the write comes back through the watch, so all replicas use whichever write won.
            await self._store(wanted, secret)
            return
        await self._publish(b"".join(authority.public_pem for authority in authorities))
        authority = signer(authorities, now)
        if authority.certificate != self._signer:
            server_certificate(authority, self._host, now).serve_with(self.tls)
            self._signer = authority.certificate
            log.info("serving with a certificate that lasts until %s", authority.expires.date())
        self.ready.set()

    async def _store(self, data: dict[str, bytes], old: Secret | None) -> None:
        path = f"{self._secret.path}/{NAME}"
        if old:
            version = {"resourceVersion": old.metadata.resource_version}
            changes = {"metadata": version, "data": {key: data.get(key) for key in SECRET_KEYS}}
            await self._client.request("PATCH", path, changes, content_type=MERGE_PATCH)
        else:
            # Unlike a POST, an apply can create under a permission that is limited to one name.
            whole = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": NAME}, "data": data}
            await self._client.request("PATCH", path, whole, params={"fieldManager": NAME}, content_type=APPLY_PATCH)

    async def _publish(self, bundle: bytes) -> None:
        trust = ClientConfig(bundle)
        for informer in self._registrations:
            for name, registration in list(informer.items.items()):
                if stale := [Hook(hook.name, trust) for hook in registration.webhooks if hook.client_config != trust]:
                    body = {"metadata": {"resourceVersion": registration.metadata.resource_version}, "webhooks": stale}
                    await self._client.request("PATCH", f"{informer.path}/{name}", body, content_type=STRATEGIC_PATCH)


def _authorities_in(data: dict[str, bytes]) -> list[KeyPair]:
    found = []
    for key in data.keys() & SECRET_KEYS:
        try:
            found.append(KeyPair.from_pem(data[key]))
        except (ValueError, TypeError) as error:
            log.warning("Secret %s: ignoring %s: %s", NAME, key, error)
    return found

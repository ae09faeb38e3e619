"""The admission route for in-place resizes. The scheduler serves it, because only the scheduler knows the usage."""

from collections.abc import Awaitable, Callable

import msgspec

from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.webhook.cert_rotator import CertRotator
from moorage.kubernetes.webhook.review import Changes, Request
from moorage.kubernetes.webhook.server import listen, review_application

SERVICE = "moorage-resize"


class ResizeWebhook:
    def __init__(self, cluster: Cluster, client: Client, check: Callable[[Pod, Pod, bool], Awaitable[None]]) -> None:
        """`check` gets the pod before and after, and whether it is a dry run. It refuses by raising MoorageError."""
        self.rotator = CertRotator(cluster, client, SERVICE)
        self._check = check

    async def serve(self, host: str, port: int) -> None:
        """Answer until cancelled. `rotator` must be running."""
        await listen(review_application({"/validate-resize": self._validate}), host, port, self.rotator)

    async def _validate(self, request: Request) -> Changes:
        old, new = (
            msgspec.json.decode(msgspec.json.encode(pod), type=Pod) for pod in (request.old_object, request.object)
        )
        await self._check(old, new, request.dry_run)
        return {}

"""The webhook's routes, and the process that serves them."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
from aiohttp import web

from moorage.config.load import load_policy
from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.objects import ConfigMap, Metadata, Namespace
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.background import BackgroundTasks, Spawn
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.settings import read_settings, restore_settings
from moorage.kubernetes.ha.checkpoint import CheckpointStore
from moorage.kubernetes.webhook.cert_rotator import CertRotator
from moorage.kubernetes.webhook.identity import check_identity
from moorage.kubernetes.webhook.mutation import changes_for
from moorage.kubernetes.webhook.review import Changes, Request, Review, admit, refuse
from moorage.kubernetes.webhook.rules import Rules
from moorage.model.errors import MoorageError

# The API server takes objects of 3 MiB, and a review holds the old one and the new.
MAX_BODY_BYTES = 8 * 2**20
# Any pod can connect. The API server itself gives up on a review within 30 s, and on an idle connection after 90 s.
BODY_SECONDS = 30
IDLE_SECONDS = 120

log = logging.getLogger(__name__)

Decide = Callable[[Request], Awaitable[Changes]]
"""Returns the changes to an object, or refuses it by raising MoorageError."""


class Webhook:
    rules: Rules
    """The last valid rules."""

    def __init__(self, cluster: Cluster, client: Client) -> None:
        self._cluster = cluster
        self._client = client
        # A large queue file takes long to check, and pods must not wait behind it.
        self._checker = ThreadPoolExecutor(max_workers=1)

    async def follow_settings(self) -> None:
        """Call it once the informers are filled. Raises MoorageError if no good settings are on record."""
        try:
            self.rules = Rules(read_settings(self._cluster.config_maps()))
        except MoorageError:
            checkpoint = await CheckpointStore(self._client, self._cluster.namespace).load()
            if checkpoint is None or checkpoint.settings is None:
                raise
            self.rules = Rules(restore_settings(checkpoint.settings))
            self._reload()
        self._cluster.on_config_change(self._reload)

    def application(self) -> web.Application:
        return review_application(
            {
                "/mutate": self._mutate,
                "/validate-identity": self._validate_identity,
                "/validate-conf": self._validate_configuration,
            }
        )

    async def _mutate(self, request: Request) -> Changes:
        # The validating webhook lets Kubernetes' controllers pass unchecked, but the settings may trust fewer of them.
        check_identity(request, self.rules)
        namespace = await self._namespace(request.namespace)
        return changes_for(request, self.rules, namespace, self._cluster.priority_classes.items)

    async def _validate_identity(self, request: Request) -> Changes:
        check_identity(request, self.rules)
        return {}

    async def _validate_configuration(self, request: Request) -> Changes:
        # Before it is stored, its creation time may be null.
        proposal = msgspec.convert((request.object or {}) | {"metadata": {}}, ConfigMap)
        proposed = self._cluster.config_maps() | {request.name: proposal}
        await asyncio.get_running_loop().run_in_executor(self._checker, _check_configuration, proposed)
        return {}

    async def _namespace(self, name: str) -> Metadata:
        """A namespace may be moments older than its first pod, and not yet in the cache."""
        cache = self._cluster.namespaces
        found = cache.items.get(name) or await self._client.find(f"{cache.path}/{name}", Namespace)
        return found.metadata if found else Metadata(name)

    def _reload(self) -> None:
        try:
            self.rules = Rules(read_settings(self._cluster.config_maps()))
        except MoorageError as error:
            log.error("keeping the last good settings: %s", error)


def _check_configuration(config_maps: Mapping[str, ConfigMap]) -> None:
    settings = read_settings(config_maps)
    Rules(settings)
    load_policy(settings.queues_yaml, f"{settings.policy_group}.yaml")


def review_application(routes: Mapping[str, Decide]) -> web.Application:
    application = web.Application(client_max_size=MAX_BODY_BYTES, handler_args={"keepalive_timeout": IDLE_SECONDS})
    for path, decide in routes.items():
        application.router.add_post(path, _reviewing(decide))
    application.router.add_get("/health", _health)
    return application


def _reviewing(decide: Decide) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def route(http: web.Request) -> web.Response:
        try:
            body = await asyncio.wait_for(http.read(), BODY_SECONDS)
            request = msgspec.json.decode(body, type=Review).request
            answer = admit(request, await decide(request))
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise web.HTTPBadRequest(text=f"not an AdmissionReview that can be read: {error}") from None
        except TimeoutError:
            raise web.HTTPRequestTimeout from None
        except ApiError as error:  # This is no decision, so the failure policy decides.
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        except MoorageError as error:
            answer = refuse(request, str(error))
        return web.Response(body=answer, content_type="application/json")

    return route


async def _health(http: web.Request) -> web.Response:
    return web.Response(text="ok")


async def serve(host: str, port: int) -> None:
    """Answer until SIGTERM or SIGINT."""
    async with Client() as client:
        background = BackgroundTasks()
        answering = background.spawn(_answer(client, background.spawn, host, port))
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, answering.cancel)
        await asyncio.wait([answering, background.failure], return_when=asyncio.FIRST_COMPLETED)
        await background.cancel_all()
        if background.failure.done():
            background.failure.result()


async def _answer(client: Client, spawn: Spawn, host: str, port: int) -> None:
    cluster = Cluster(client)
    webhook, rotator = Webhook(cluster, client), CertRotator(cluster, client)
    informers = [informer for informer in cluster.informers if informer not in (cluster.pods, cluster.nodes)]
    for informer in informers:
        spawn(informer.run())
    for informer in informers:
        await informer.synced.wait()
    await webhook.follow_settings()
    spawn(rotator.run())
    await listen(webhook.application(), host, port, rotator)


async def listen(application: web.Application, host: str, port: int, rotator: CertRotator) -> None:
    """Serve until cancelled. The port opens only once the API server trusts the certificate."""
    await rotator.ready.wait()
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=5)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, ssl_context=rotator.tls, backlog=1024).start()
        log.info("answering admission requests at %s:%d", *runner.addresses[0][:2])
        await asyncio.Future()
    finally:
        await runner.cleanup()

"""The HTTP server that runs beside every driver, on the engine's own loop."""

import asyncio
import errno
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from moorage.accounting.database import HistoryError
from moorage.accounting.history import History
from moorage.model.codec import encoder
from moorage.model.errors import MoorageError
from moorage.runtime.forked import Busy
from moorage.runtime.loop import Runtime
from moorage.server.api import routes
from moorage.server.api.queries import QUERY_SERVICE, QueryService
from moorage.server.http.auth import METRICS_PATHS, Authenticator
from moorage.server.http.responses import JSON, MAX_BODY_BYTES, HttpError, Problem
from moorage.server.http.settings import DEFAULT_PORT, DriverInfo, Listen
from moorage.server.pages import routes as pages
from moorage.server.telemetry.observer import Observer
from moorage.server.yunikorn import routes as yunikorn

MAX_OPEN_REQUESTS = 256
IDLE_SECONDS = 75
"""A connection is closed if no whole request begins on it for this long."""

_PROBES = ("/healthz", "/readyz")
_API_PREFIXES = ("/ws/", "/api/", "/debug/", "/metrics")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}

log = logging.getLogger(__name__)


@asynccontextmanager
async def serving(
    runtime: Runtime,
    history: History,
    listen: Listen,
    driver: DriverInfo | None = None,
    observer: Observer | None = None,
) -> AsyncIterator[str]:
    """Serve until the block exits, and yield the server's URL.

    Enter it before the runtime applies events, or pass an observer that has received them all.
    """
    driver = driver or DriverInfo()
    authenticator = Authenticator(listen, driver)
    observer = observer or Observer(runtime)
    application = web.Application(middlewares=[_middleware(authenticator)], client_max_size=MAX_BODY_BYTES)
    application[QUERY_SERVICE] = QueryService(runtime, driver, observer, history)
    application.on_response_prepare.append(_add_security_headers)
    application.add_routes([web.get(probe, _probe) for probe in _PROBES])
    application.add_routes([web.get(path, _scrape) for path in METRICS_PATHS])
    for route in *routes.routes(), *yunikorn.routes(), *pages.routes():
        # By default a part of the path may hold no braces, but a job's id may.
        application.router.add_route(route.method, route.path.replace("}", ":[^/]+}"), route.handler)

    runner = web.AppRunner(
        application, access_log=None, handler_cancellation=True, keepalive_timeout=IDLE_SECONDS, shutdown_timeout=0.2
    )
    with _bind(listen) as listener:
        await runner.setup()
        runtime.listeners.append(observer)
        try:
            await web.SockSite(runner, listener).start()
            yield _url(listener)
        finally:
            runtime.listeners.remove(observer)
            await runner.cleanup()


def _bind(listen: Listen) -> socket.socket:
    port = DEFAULT_PORT if listen.port is None else listen.port
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        return socket.create_server((listen.host, port), family=family, dualstack_ipv6=listen.host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE and listen.port is None:
            return socket.create_server((listen.host, 0), family=family)
        raise MoorageError(f"cannot listen on {listen.host}:{port}: {error.strerror}") from None


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _probe(request: web.Request) -> web.Response:
    if request.path == "/readyz" and not request.app[QUERY_SERVICE].driver.ready():
        return web.Response(status=503, text="not ready\n")
    return web.Response(text="ok\n")


async def _scrape(request: web.Request) -> web.StreamResponse:
    # A server that starts for one `moorage run` is never scraped, and should not wait for this import.
    metrics = await asyncio.to_thread(import_module, "moorage.server.metrics")
    response: web.StreamResponse = await metrics.scrape(request)
    return response


async def _add_security_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")


def _middleware(authenticator: Authenticator) -> Middleware:
    open_requests = 0

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        nonlocal open_requests
        if request.path in _PROBES:
            return await handler(request)
        open_requests += 1
        try:
            if open_requests > MAX_OPEN_REQUESTS:
                raise HttpError(503, f"{MAX_OPEN_REQUESTS} requests are open already; try again in a moment")
            await authenticator.check(request)
            return await handler(request)
        except web.HTTPNotFound:
            if request.path.startswith("/ws/"):
                return web.Response(status=404, text="404 page not found\n")
            return await _error_response(request, 404, "There is nothing at this address")
        except HttpError as error:
            return await _error_response(request, error.status, str(error))
        except HistoryError as error:
            return await _error_response(request, 503, str(error))
        except MoorageError as error:
            return await _error_response(request, 429 if isinstance(error, Busy) else 400, str(error))
        except ConnectionError:
            log.debug("%s disconnected before the response was complete", request.remote)
            return web.Response(status=408)
        finally:
            open_requests -= 1

    return middleware


async def _error_response(request: web.Request, status: int, message: str) -> web.Response:
    if request.path.startswith(_API_PREFIXES):
        response = web.Response(body=encoder.encode(Problem(status, message, message)), headers={"Content-Type": JSON})
    else:
        response = await pages.error_page(status, message)
    response.set_status(status)
    if status == 401:
        for scheme in "Bearer", "Basic":
            response.headers.add("WWW-Authenticate", f'{scheme} realm="Moorage"')
    return response

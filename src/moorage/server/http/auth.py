"""Authentication: checks of the Host header and the local user for requests without a token, and of tokens."""

import asyncio
import base64
import hashlib
import hmac
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from moorage.model.errors import MoorageError
from moorage.server.http.responses import HttpError
from moorage.server.http.settings import Authoriser, AuthResult, DriverInfo, Listen, is_loopback

METRICS_PATHS = ("/metrics", "/ws/v1/metrics")
SHORTEST_TOKEN = 16
REVIEWS_PER_SECOND = 20
_CACHE_SECONDS = {"allowed": 60, "forbidden": 5, "unknown": 5}
_CACHE_SIZE = 1024


class Authenticator:
    def __init__(self, listen: Listen, driver: DriverInfo) -> None:
        self._listen = listen
        self._authorise: Authoriser | None = None
        # Only `kubectl port-forward`, which the API server has authorised, reaches a pod's loopback from outside.
        self._trusts_loopback = driver.kind == "kubernetes" and not listen.token_required_locally
        # A server run by root serves all users. Any other is private to its user, although all users share loopback.
        self._is_personal = driver.kind == "simulation" or (driver.kind == "host" and os.geteuid() != 0)
        if not listen.needs_token:
            return
        if listen.token_file:
            self._authorise = _token_authoriser(_load_token(Path(listen.token_file)))
        elif driver.authorise:
            self._authorise = _CachedAuthoriser(driver.authorise)
        else:
            raise MoorageError(
                f"listening on {listen.host} needs a token: add --token-file FILE (it is made if it is missing), "
                "or --insecure-no-auth to show all jobs and users to anyone who can connect"
            )

    async def check(self, request: web.Request) -> None:
        """Raises HttpError if the request is not allowed."""
        if request.method == "POST" and request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            raise HttpError(403, "Another site's page may not post here")
        if self._listen.no_auth:
            return
        if self._authorise is None or (self._trusts_loopback and _arrived_on_loopback(request)):
            if not _names_loopback(request.headers.get("Host", "")):
                # DNS rebinding: another site can point its name at this machine and then read the responses.
                raise HttpError(403, "Unknown Host; use localhost or 127.0.0.1, or start the server with a token")
            if self._is_personal and request.path not in METRICS_PATHS and await _is_another_users(request):
                raise HttpError(403, "This server shows its jobs only to the user who runs it, unless it has a token")
            return
        token = _request_token(request)
        result = await self._authorise(token) if token else "unknown"
        if result == "unknown":
            raise HttpError(401, "A valid bearer token is needed. In a browser, give it as the password.")
        if result == "forbidden":
            raise HttpError(403, "The token is valid, but its owner may not read the scheduler's state")


def _arrived_on_loopback(request: web.Request) -> bool:
    own_address = request.get_extra_info("sockname")
    return bool(own_address) and is_loopback(own_address[0])


async def _is_another_users(request: web.Request) -> bool:
    near, far = request.get_extra_info("sockname"), request.get_extra_info("peername")
    return bool(near and far and await asyncio.to_thread(_socket_owners, far[1], near[1]) - {0, os.geteuid()})


def _socket_owners(from_port: int, to_port: int) -> set[int]:
    """Empty for a caller that is no process of this machine, as through a virtual machine's forwarded port."""
    rows: list[list[str]] = []
    for table in "tcp", "tcp6":
        with suppress(FileNotFoundError):
            rows += map(str.split, Path("/proc/net", table).read_text().splitlines())
    return {int(row[7]) for row in rows if row[1].endswith(f":{from_port:04X}") and row[2].endswith(f":{to_port:04X}")}


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _request_token(request: web.Request) -> str:
    """A browser cannot send a bearer token when it opens a page, but it can send a password."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            token = base64.b64decode(token).decode().partition(":")[2]
        except ValueError:
            return ""
    elif scheme.lower() != "bearer":
        return ""
    return token.strip() if token.isascii() else ""


def _load_token(path: Path) -> str:
    if not path.exists():
        path.touch(0o600, exist_ok=False)
        path.write_text(secrets.token_urlsafe(32) + "\n")
    token = path.read_text("utf-8-sig", errors="replace").strip()
    if len(token) < SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
        raise MoorageError(f"{path} must hold one line of at least {SHORTEST_TOKEN} ASCII characters, saved as UTF-8")
    return token


def _token_authoriser(secret: str) -> Authoriser:
    async def authorise(token: str) -> AuthResult:
        return "allowed" if hmac.compare_digest(token, secret) else "unknown"

    return authorise


class _CachedAuthoriser:
    """Caches and rate-limits a costly authoriser, such as the Kubernetes API server."""

    def __init__(self, authorise: Authoriser) -> None:
        self._authorise = authorise
        self._results: dict[bytes, tuple[AuthResult, float]] = {}
        self._window_ends = 0.0
        self._reviews = 0

    async def __call__(self, token: str) -> AuthResult:
        now, key = time.monotonic(), hashlib.sha256(token.encode()).digest()
        result, expiry = self._results.get(key, ("unknown", 0.0))
        if now < expiry:
            return result
        if now >= self._window_ends:
            self._window_ends, self._reviews = now + 1, 0
        self._reviews += 1
        if self._reviews > REVIEWS_PER_SECOND and result != "allowed":
            raise HttpError(429, "Too many new tokens at once; try again in a moment")
        try:
            result = await self._authorise(token)
        except MoorageError:
            raise HttpError(503, "Tokens cannot be checked at the moment") from None
        self._results[key] = result, now + _CACHE_SECONDS[result]
        if len(self._results) > _CACHE_SIZE:
            del self._results[min(self._results, key=lambda known: self._results[known][1])]
        return result

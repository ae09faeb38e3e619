"""Who may ask: the checks of Host and local user for those without a token, and the token check for everybody else."""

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
from moorage.server.http.responses import Refusal
from moorage.server.http.settings import Authoriser, Listen, Site, Verdict, is_loopback

METRICS_PATHS = ("/metrics", "/ws/v1/metrics")
SHORTEST_TOKEN = 16
REVIEWS_PER_SECOND = 20
_VERDICT_SECONDS = {"allowed": 60, "forbidden": 5, "unknown": 5}
_VERDICTS_KEPT = 1024


class Guard:
    def __init__(self, listen: Listen, site: Site) -> None:
        self._listen = listen
        self._authorise: Authoriser | None = None
        # Only `kubectl port-forward`, which the API server has authorised, reaches a pod's loopback from outside.
        self._trusts_loopback = site.kind == "kubernetes" and not listen.token_required_locally
        # Root's host is everybody's. Another user's jobs or trace are their own, though all users share loopback.
        self._is_personal = site.kind == "simulation" or (site.kind == "host" and os.geteuid() != 0)
        if not listen.needs_token:
            return
        if listen.token_file:
            self._authorise = _holder_of(_token_in(Path(listen.token_file)))
        elif site.authorise:
            self._authorise = _Reviews(site.authorise)
        else:
            raise MoorageError(
                f"listening on {listen.host} needs a token: add --token-file FILE (it is made if it is missing), "
                "or --insecure-no-auth to show all jobs and users to anyone who can connect"
            )

    async def admit(self, request: web.Request) -> None:
        """Raises Refusal."""
        if request.method == "POST" and request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            raise Refusal(403, "Another site's page may not post here")
        if self._listen.no_auth:
            return
        if self._authorise is None or (self._trusts_loopback and _arrived_on_loopback(request)):
            if not _names_loopback(request.headers.get("Host", "")):
                # A page elsewhere can point its own name at this machine, and then read what it is answered.
                raise Refusal(403, "Unknown Host; use localhost or 127.0.0.1, or start the server with a token")
            if self._is_personal and request.path not in METRICS_PATHS and await _is_another_users(request):
                raise Refusal(403, "This server shows its jobs only to the user who runs it, unless it has a token")
            return
        token = _token_of(request)
        verdict = await self._authorise(token) if token else "unknown"
        if verdict == "unknown":
            raise Refusal(401, "A valid bearer token is needed. In a browser, give it as the password.")
        if verdict == "forbidden":
            raise Refusal(403, "The token is valid, but its owner may not read the scheduler's state")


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


def _token_of(request: web.Request) -> str:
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


def _token_in(path: Path) -> str:
    if not path.exists():
        path.touch(0o600, exist_ok=False)
        path.write_text(secrets.token_urlsafe(32) + "\n")
    token = path.read_text("utf-8-sig", errors="replace").strip()
    if len(token) < SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
        raise MoorageError(f"{path} must hold one line of at least {SHORTEST_TOKEN} ASCII characters, saved as UTF-8")
    return token


def _holder_of(secret: str) -> Authoriser:
    async def authorise(token: str) -> Verdict:
        return "allowed" if hmac.compare_digest(token, secret) else "unknown"

    return authorise


class _Reviews:
    """Shields a costly authoriser, such as the Kubernetes API server, from repeated and from made-up tokens."""

    def __init__(self, authorise: Authoriser) -> None:
        self._authorise = authorise
        self._verdicts: dict[bytes, tuple[Verdict, float]] = {}
        self._window_ends = 0.0
        self._reviews = 0

    async def __call__(self, token: str) -> Verdict:
        now, key = time.monotonic(), hashlib.sha256(token.encode()).digest()
        verdict, expiry = self._verdicts.get(key, ("unknown", 0.0))
        if now < expiry:
            return verdict
        if now >= self._window_ends:
            self._window_ends, self._reviews = now + 1, 0
        self._reviews += 1
        if self._reviews > REVIEWS_PER_SECOND and verdict != "allowed":
            raise Refusal(429, "Too many new tokens at once; try again in a moment")
        try:
            verdict = await self._authorise(token)
        except MoorageError:
            raise Refusal(503, "Tokens cannot be checked at the moment") from None
        self._verdicts[key] = verdict, now + _VERDICT_SECONDS[verdict]
        if len(self._verdicts) > _VERDICTS_KEPT:
            del self._verdicts[min(self._verdicts, key=lambda known: self._verdicts[known][1])]
        return verdict

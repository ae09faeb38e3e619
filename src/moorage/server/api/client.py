"""A small client of `/api/v1`, for the command line."""

import os
import sys
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import msgspec
from msgspec.structs import asdict

from moorage.model.codec import decoder
from moorage.model.errors import MoorageError
from moorage.model.history import Selection, TracePart, TraceQuery, UsageQuery, UsageReport
from moorage.model.reasons import Explanation
from moorage.model.views import MAX_PAGE, ConfigPreview, JobPage, JobReport, Page, QueueView
from moorage.server.http.settings import is_loopback

T = TypeVar("T")
P = TypeVar("P", bound=Page[Any])
TIMEOUT_SECONDS = 90


class _ErrorBody(msgspec.Struct):
    message: str


class Remote:
    def __init__(self, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise MoorageError(f"{url} is not a server's address; write one such as http://127.0.0.1:9080")

    def jobs(self, limit: int = 100, **filters: str | None) -> Page[JobReport]:
        """The newest jobs that match `state`, `outcome`, `queue`, `user` and `search`."""
        found: Page[JobReport] = Page([], 0, 0)
        before = None
        while True:
            items, last = self._pages("jobs", JobPage, limit - len(found.items), {**filters, "ended_before": before})
            found, before = Page(found.items + items, found.total + last.total, 0, last.exact), last.searched_since
            if before is None or len(found.items) >= limit:
                return found

    def queues(self) -> list[QueueView]:
        """Every queue, each after its parent."""
        return self._pages("queues", Page[QueueView], sys.maxsize, {})[0]

    def explanation(self, job: str) -> Explanation:
        return self._request(f"jobs/{quote(job, safe='')}/explanation", Explanation)

    def usage(self, query: UsageQuery) -> UsageReport:
        return self._request("usage/totals", UsageReport, **asdict(query) | _period(query))

    def trace(self, query: TraceQuery) -> TracePart:
        time, job = (query.after.submitted, query.after.job) if query.after else (None, None)
        fields = {"user": query.user, "queue": query.queue, "nodes": int(query.nodes)} | _period(query)
        return self._request("usage/trace", TracePart, after_time=time, after_job=job, **fields)

    def warnings(self) -> list[str]:
        return self._request("warnings", list[str])

    def preview(self, yaml: str, horizon: float) -> ConfigPreview:
        return self._request("previews/config", ConfigPreview, yaml.encode(), horizon=horizon)

    def _pages(self, path: str, kind: type[P], limit: int, filters: Mapping[str, object]) -> tuple[list[Any], P]:
        """The first `limit` items, and the last page that was read."""
        items: list[Any] = []
        while True:
            page = self._request(
                path, kind, offset=len(items), limit=min(max(limit - len(items), 1), MAX_PAGE), **filters
            )
            items += page.items
            if not page.items or len(items) >= min(limit, page.total):
                return items[:limit], page

    def _request(self, path: str, kind: type[T], body: bytes | None = None, /, **query: object) -> T:
        encoded = urlencode({name: value for name, value in query.items() if value is not None})
        try:
            request = Request(f"{self.url}/api/v1/{path}?{encoded}", body)
            if token := os.environ.get("MOORAGE_TOKEN", "").strip():
                # A redirect must not carry the token to another server.
                request.add_unredirected_header("Authorization", f"Bearer {token}")
            proxies = ProxyHandler({} if is_loopback(urlsplit(self.url).hostname or "") else None)
            with build_opener(proxies).open(request, timeout=TIMEOUT_SECONDS) as reply:
                return decoder(kind).decode(reply.read())
        except HTTPError as error:
            raise MoorageError(self._error_message(error)) from None
        except msgspec.DecodeError as error:
            raise MoorageError(f"{self.url} does not answer like a Moorage server: {error}") from None
        except (OSError, ValueError, HTTPException) as error:
            raise MoorageError(f"cannot reach {self.url}: {getattr(error, 'reason', error)}") from None

    def _error_message(self, error: HTTPError) -> str:
        if error.code == 401:
            return f"{self.url} needs a valid token; put it in $MOORAGE_TOKEN"
        try:
            return decoder(_ErrorBody).decode(error.read()).message
        except msgspec.DecodeError:
            return f"{self.url} answered {error.code} {error.reason}"


def _period(selection: Selection) -> dict[str, object]:
    return {"since": f"{selection.since:.3f}", "until": f"{selection.until:.3f}"}

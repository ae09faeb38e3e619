"""Asks the API server who may do what."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from moorage.kubernetes.api.client import Client

READ_RIGHT = {"nonResourceAttributes": {"path": "/ws/v1", "verb": "get"}}


async def review_token(client: Client, token: str) -> Literal["allowed", "forbidden", "unknown"]:
    """May the bearer of this token read our pages and API? Raises ApiError if the server cannot tell."""
    status = await _review(client, "/apis/authentication.k8s.io/v1/tokenreviews", {"token": token})
    if not status.get("authenticated"):
        return "unknown"
    user = status.get("user", {})
    subject = {"user": user.get("username")} | {field: user.get(field) for field in ("uid", "groups", "extra")}
    return "allowed" if await is_allowed(client, subject | READ_RIGHT) else "forbidden"


async def is_allowed(client: Client, spec: Mapping[str, object]) -> bool:
    """The answer to a SubjectAccessReview."""
    return bool((await _review(client, "/apis/authorization.k8s.io/v1/subjectaccessreviews", spec)).get("allowed"))


async def _review(client: Client, path: str, spec: Mapping[str, object]) -> Any:
    reply = await client.request("POST", path, {"spec": spec}, timeout=10, attempts=2)
    return msgspec.json.decode(reply).get("status", {})

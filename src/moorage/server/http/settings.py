"""The server's listen address, access settings and driver details. Importing this is cheap."""

import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal

from msgspec import Struct

DEFAULT_PORT = 9080

AuthResult = Literal["allowed", "forbidden", "unknown"]
Authoriser = Callable[[str], Awaitable[AuthResult]]
"""Checks a bearer token. It raises MoorageError if the check itself fails."""


class Listen(Struct, frozen=True):
    """The listen address and access options from the command line."""

    host: str = "127.0.0.1"
    port: int | None = None
    """None is `DEFAULT_PORT`, or any free one if that is taken; 0 is any free one."""
    token_file: str | None = None
    require_token: bool = False
    no_auth: bool = False

    @property
    def needs_token(self) -> bool:
        return not self.no_auth and (self.token_required_locally or not is_loopback(self.host))

    @property
    def token_required_locally(self) -> bool:
        return self.require_token or self.token_file is not None


class DriverInfo(Struct, frozen=True):
    """Details that the driver supplies to the server."""

    cluster_id: Callable[[], str] = lambda: os.uname().nodename
    kind: Literal["host", "kubernetes", "simulation"] = "host"
    authorise: Authoriser | None = None
    ready: Callable[[], bool] = lambda: True
    extra: Callable[[], Mapping[str, str]] = dict
    """The settings besides `queues.yaml`. Those whose name suggests a secret are never shown."""
    task_tags: Callable[[str, str], Mapping[str, str]] = lambda job, task: {}
    """YuniKorn's `allocationTags` for a job's task."""


def is_loopback(host: str) -> bool:
    import ipaddress

    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"

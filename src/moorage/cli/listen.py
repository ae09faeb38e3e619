"""The options of commands that serve HTTP, and of those that ask a server."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from moorage.server.http.settings import DEFAULT_PORT, Listen

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]:|(?P<name>[\w.-]*):)?(?P<port>[0-9]{1,5})")

server_option = click.option(
    "--server",
    envvar="MOORAGE_SERVER",
    metavar="URL",
    help="Ask the server at this address ($MOORAGE_SERVER), with the token in $MOORAGE_TOKEN if it wants one.",
)


def listen_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the options of the HTTP server, which reach it as one argument, `listen: Listen`."""

    @click.option(
        "--listen",
        "address",
        envvar="MOORAGE_LISTEN",
        metavar="HOST:PORT",
        help=f"Serve the pages and the API here; port 0 is any free one.  [default: 127.0.0.1:{DEFAULT_PORT}]",
    )
    @click.option(
        "--token-file",
        type=click.Path(dir_okay=False),
        help="Require the token in this file, which is created if it is missing.",
    )
    @click.option("--require-token", is_flag=True, help="Ask for a token on loopback too.")
    @click.option("--insecure-no-auth", is_flag=True, help="Show everything to anyone who can reach the address.")
    @functools.wraps(command)
    def with_listen(
        *others: Any,
        address: str | None,
        token_file: str | None,
        require_token: bool,
        insecure_no_auth: bool,
        **named: Any,
    ) -> Any:
        if insecure_no_auth and (token_file or require_token):
            raise click.UsageError("--insecure-no-auth contradicts --token-file and --require-token; keep one.")
        listen = Listen(*host_and_port(address), token_file, require_token, insecure_no_auth)
        return command(*others, listen=listen, **named)

    return with_listen


def host_and_port(address: str | None, option: str = "--listen") -> tuple[str, int | None]:
    if address is None:
        return Listen().host, None
    match = _ADDRESS.fullmatch(address.strip())
    if not match or int(match["port"]) > 65535:
        raise click.BadParameter(
            f"{address!r} is not an address; write one such as 127.0.0.1:9080 or [::1]:9080", param_hint=option
        )
    return match["ipv6"] or match["name"] or Listen().host, int(match["port"])

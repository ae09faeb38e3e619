"""What all the commands share: their client, their caller and their output."""

import os
import pwd
import signal
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from moorage.model.errors import MoorageError
from moorage.model.text.escaping import plain

if TYPE_CHECKING:
    from moorage.client import Client


@cache
def client() -> "Client":
    from moorage.client import Client

    chosen = Client()
    if chosen.is_local and os.environ.get("MOORAGE_SERVER"):
        raise MoorageError("$MOORAGE_SERVER is set, and Slurm's commands do not act on that server; unset it first")
    return chosen


@cache
def node_name() -> str:
    """On a cluster, the name of its context."""
    return client().server_info().node


def login_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return str(uid)


@cache
def caller() -> str:
    return login_name(os.geteuid()) if client().is_local else client().server_info().caller


def user_named(name: str) -> str:
    """From a name or a user id. Programs pass the caller's login name, which need not be their name on a cluster."""
    name = login_name(int(name)) if name.isdecimal() and len(name) < 12 else name
    return caller() if name == login_name(os.geteuid()) else name


def outlast_own_job() -> None:
    """A job that requeues or cancels itself gets SIGTERM at once, and submitit fails if the command dies of that."""
    if "MOORAGE_JOB_ID" in os.environ:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def print_lines(lines: Iterable[str]) -> None:
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def print_notice(text: str) -> None:
    sys.stderr.write(f"{Path(sys.argv[0]).name}: {plain(text)}\n")
    sys.stderr.flush()


def print_error(error: Exception) -> None:
    named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
    for line in (named or str(error)).splitlines():
        print_notice(f"error: {line}")

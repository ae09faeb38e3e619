"""The grammar for the names of queues, users and groups."""

import re

from moorage.model.errors import quoted

ROOT = "root"
ANYONE = "*"
DEFAULT_PARTITION = "default"
MAX_QUEUE_DEPTH = 100

QUEUE_GRAMMAR = "1 to 64 letters, digits or characters of _:#/@-"
USER_GRAMMAR = "a letter or _, then letters, digits or characters of :#/_.@-"
GROUP_GRAMMAR = "a letter or _, then letters, digits or characters of :_.-"

_QUEUE = re.compile(r"[a-zA-Z0-9_:#/@-]{1,64}")
_USER = re.compile(r"[_a-zA-Z][a-zA-Z0-9:#/_.@-]*[$]?")
_GROUP = re.compile(r"[_a-zA-Z][a-zA-Z0-9:_.-]*")


def is_queue_name(name: str) -> bool:
    """Whether `name` can be one level of a queue's path."""
    return _QUEUE.fullmatch(name) is not None


def is_user_name(name: str) -> bool:
    return _USER.fullmatch(name) is not None


def is_group_name(name: str) -> bool:
    return _GROUP.fullmatch(name) is not None


def name_error(kind: str, name: str) -> str | None:
    """Why `name` cannot be one of the `users` or `groups`, if it cannot."""
    is_name, grammar = (is_user_name, USER_GRAMMAR) if kind == "users" else (is_group_name, GROUP_GRAMMAR)
    return None if is_name(name) else f"{quoted(name)} is not a {kind.removesuffix('s')} name ({grammar})"


def path_error(path: str) -> str | None:
    """Why `path` cannot be a queue's full path, if it cannot."""
    if path.count(".") > MAX_QUEUE_DEPTH:
        return f"queues may be at most {MAX_QUEUE_DEPTH} levels below root"
    for name in path.split("."):
        if not is_queue_name(name):
            return f"{quoted(name)} is not a queue name ({QUEUE_GRAMMAR})"
    return None


def parent_path(path: str) -> str:
    """The path one level up; that of root is empty."""
    return path.rpartition(".")[0]

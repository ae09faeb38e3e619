"""Finding the groups of a user who came without any. A look-up may block, so it is made outside the engine."""

import grp
import logging
import os
import pwd
import time
from collections.abc import Callable
from math import inf

from moorage.model.errors import MoorageError, quoted

HIT_SECONDS = 300
FAILURE_SECONDS = 30
OUTAGE_SECONDS = 86_400
OUTAGE_USERS = 16
"""After this many failures in a row, look-ups pause, so that no user waits for all other users' timeouts."""
MAX_CACHED_USERS = 100_000
LOOK_UPS_AT_ONCE = 16
_NO_FAILURE = "", -inf

Groups = tuple[str, ...]

log = logging.getLogger(__name__)


class GroupsUnknown(MoorageError):
    """The source has failed. To go on with no groups would reject a job permanently, or let it escape a limit."""


class GroupResolver:
    """A cache over one source of groups. Threads may share it."""

    def __init__(self, look_up: Callable[[str], Groups], clock: Callable[[], float] = time.monotonic) -> None:
        self._look_up = look_up
        self._clock = clock
        self._answers: dict[str, tuple[Groups, float]] = {}
        self._failures: dict[str, tuple[str, float]] = {}
        self._failed_in_a_row: set[str] = set()
        self._outage = _NO_FAILURE

    def groups(self, user: str) -> Groups:
        """The user's groups, the primary one first. While the source fails, its last answer holds for a while."""
        groups, found_at = self._answers.get(user, ((), -inf))
        if self._clock() < found_at + (HIT_SECONDS if groups else FAILURE_SECONDS):
            return groups
        try:
            return self._look_up_now(user)
        except MoorageError as error:
            if self._clock() < found_at + OUTAGE_SECONDS:
                return groups
            raise GroupsUnknown(f"the groups of {quoted(user)} cannot be looked up: {error}") from None

    def _look_up_now(self, user: str) -> Groups:
        for cause, retry_at in self._outage, self._failures.get(user, _NO_FAILURE):
            if self._clock() < retry_at:
                raise MoorageError(cause)
        for cache in self._answers, self._failures:
            if len(cache) >= MAX_CACHED_USERS:
                cache.clear()
        try:
            groups = self._look_up(user)
        except MoorageError as error:
            log.warning("cannot find the groups of %r: %s", user, error)
            failure = self._failures[user] = str(error), self._clock() + FAILURE_SECONDS
            self._failed_in_a_row.add(user)
            if len(self._failed_in_a_row) >= OUTAGE_USERS:
                self._outage, self._failed_in_a_row = failure, set()
            raise
        self._answers[user], self._failed_in_a_row = (groups, self._clock()), set()
        return groups


def resolver_for(kind: str) -> GroupResolver:
    """The resolver for a partition's `usergroupresolver.type`. Raises MoorageError if LDAP is not set up."""
    if kind == "ldap":
        try:
            from moorage.config.ldap import read_directory
        except ModuleNotFoundError:
            raise MoorageError("the ldap resolver needs an extra: pip install 'moorage[ldap]'") from None
        return GroupResolver(read_directory().groups)
    return GroupResolver(_system_groups if kind == "os" else lambda user: (user,))


def _system_groups(user: str) -> Groups:
    try:
        primary = pwd.getpwnam(user).pw_gid
    except (KeyError, ValueError):
        return ()
    return tuple(map(_group_name, dict.fromkeys([primary, *os.getgrouplist(user, primary)])))


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)

"""Who a caller is, and whose jobs they may control."""

import asyncio
import os
import pwd
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from msgspec.structs import replace

from moorage.config.policy import Policy
from moorage.config.resolvers import FAILURE_SECONDS, LOOK_UPS_AT_ONCE, GroupResolver, GroupsUnknown, resolver_for
from moorage.engine.engine import Engine
from moorage.host.api.jobs import Owner
from moorage.host.controller.store import StoredJob

_resolver_for = cache(resolver_for)


def resolver_of(policy: Policy) -> GroupResolver:
    """A machine's users have groups, so with no resolver named those count."""
    return _resolver_for(policy.main_partition.resolver or "os")


class Identities:
    """A look-up may go over the network, so it is kept off the loop, and one user's calls hold only one thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._threads = ThreadPoolExecutor(LOOK_UPS_AT_ONCE)
        self._user_locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._named: set[int] = set()

    async def with_groups(self, uid: int, gid: int) -> Owner:
        """Raises GroupsUnknown."""
        async with self._user_locks[uid]:
            try:
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, self._look_up, uid, gid, self._engine.policy)
            except GroupsUnknown as error:
                raise GroupsUnknown(f"{error}. Nothing was done; try again in {FAILURE_SECONDS} s") from None

    async def controller(self, uid: int, gid: int, stored: StoredJob) -> Owner | None:
        """The caller, if they may control the job. Its owner and root need no directory for that."""
        if uid == stored.owner.uid:
            return stored.owner
        if is_superuser(uid):
            return await asyncio.to_thread(_account, uid, gid) or _without_account(uid, gid)
        caller = await self.with_groups(uid, gid)
        return caller if may_administer(self._engine, caller, stored.job.queue) else None

    def _look_up(self, uid: int, gid: int, policy: Policy) -> Owner:
        if account := _account(uid, gid):
            self._named.add(uid)
            return replace(account, groups=resolver_of(policy).groups(account.name))
        # The C library answers alike for an account that does not exist and for one whose directory is down.
        if uid in self._named or policy.main_partition.resolver:
            raise GroupsUnknown(f"this machine cannot find the account of user id {uid}, and so its groups")
        return _without_account(uid, gid)


def _account(uid: int, gid: int) -> Owner | None:
    try:
        account = pwd.getpwuid(uid)
    except KeyError:
        return None
    return Owner(account.pw_name, uid, gid, tuple(os.getgrouplist(account.pw_name, account.pw_gid)), ())


def _without_account(uid: int, gid: int) -> Owner:
    return Owner(f"uid{uid}", uid, gid, (gid,), ())


def is_superuser(uid: int) -> bool:
    return uid in (0, os.geteuid())


def may_administer(engine: Engine, caller: Owner, queue: str) -> bool:
    return is_superuser(caller.uid) or engine.may_administer(caller.name, caller.groups, queue)

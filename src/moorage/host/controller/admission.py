"""Who a caller is, and whether what they ask for could ever be granted."""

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
from moorage.host.api.jobs import Owner, Request
from moorage.host.controller.live_job import submission
from moorage.host.controller.store import StoredJob
from moorage.model.decisions import Accept, Place, Reject
from moorage.model.errors import MoorageError
from moorage.model.events import SetNode
from moorage.model.text.sentences import describe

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
        if _is_superuser(uid):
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


def _is_superuser(uid: int) -> bool:
    return uid in (0, os.geteuid())


def may_administer(engine: Engine, caller: Owner, queue: str) -> bool:
    return _is_superuser(caller.uid) or engine.may_administer(caller.name, caller.groups, queue)


def admit(policy: Policy, machine: SetNode, request: Request, owner: Owner) -> str:
    """The queue that the job would join. A request that does not start on the empty machine never will."""
    engine = Engine(policy)
    engine.apply(machine)
    job = submission("job", request if request.gang else replace(request, count=1), owner, machine.at)
    decisions = [*engine.apply(job), *engine.schedule(machine.at)]
    if refusal := next((decision for decision in decisions if isinstance(decision, Reject)), None):
        raise MoorageError(refusal.reason)
    queue = next(decision.queue for decision in decisions if isinstance(decision, Accept))
    if request.priority > 0 and not may_administer(engine, owner, queue):
        raise MoorageError(f"only an administrator of {queue} may ask for a priority above 0")
    if not any(isinstance(decision, Place) for decision in decisions):
        explanation = engine.explain(job.id)
        causes = [describe(wait.cause) for wait in explanation.waits] if explanation else []
        raise MoorageError(" ".join(["the job was not queued.", *causes]))
    return queue

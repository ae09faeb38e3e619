"""A pod's user and groups. The `user.info` annotation is trusted only where a webhook validates it."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import msgspec

from moorage.config.resolvers import (
    FAILURE_SECONDS,
    LOOK_UPS_AT_ONCE,
    MAX_CACHED_USERS,
    GroupResolver,
    Groups,
    GroupsUnknown,
)
from moorage.kubernetes.api.objects import Object, Pod
from moorage.kubernetes.context import labels
from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.gangs.task_groups import MalformedAnnotation

IDENTITY_WEBHOOK = "moorage-identity"
TRUSTS_OLDER_PODS = "moorage.io/trusts-older-pods"


class User(msgspec.Struct, frozen=True):
    name: str = "nobody"
    groups: Groups = ()


class _UserInfo(msgspec.Struct):
    user: str | None = None
    groups: Groups | None = None


ANONYMOUS = User()


def claimed_user(pod: Pod) -> User:
    """What the annotation says, true or not. Raises MalformedAnnotation."""
    text = pod.metadata.annotations.get(labels.USER_INFO)
    return _read_user(text) if text else ANONYMOUS


@lru_cache(maxsize=4096)
def _read_user(text: str) -> User:
    try:
        fields = msgspec.json.decode(text, type=dict[str, object])
        info = msgspec.convert({name.lower(): value for name, value in fields.items()}, _UserInfo)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise MalformedAnnotation(labels.USER_INFO, error) from None
    return User(info.user, info.groups or ()) if info.user else ANONYMOUS


class Users:
    def __init__(self, cluster: Cluster, spawn: Spawn, trust_all: bool = False) -> None:
        self.resolver: GroupResolver | None = None
        self._cluster = cluster
        self._spawn = spawn
        self._trust_all = trust_all
        self._groups: dict[str, tuple[Groups, float]] = {}
        self._waiting: dict[str, set[str]] = {}
        self._errors: dict[str, str] = {}
        # A slow directory must not fill the loop's own threads, because renewing the Lease may need one.
        self._threads = ThreadPoolExecutor(LOOK_UPS_AT_ONCE)
        self._validators: dict[str, Object] = {}
        if not trust_all:
            path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
            self._validators = cluster.watch(
                path, Object, {"fieldSelector": f"metadata.name={IDENTITY_WEBHOOK}"}, optional=True
            ).items

    def trusts(self, pod: Pod) -> bool:
        settings = self._cluster.settings
        if self._trust_all or settings.trust_user_info or settings.bypass_auth:
            return True
        validator = self._validators.get(IDENTITY_WEBHOOK)
        return validator is not None and (
            pod.metadata.creation_timestamp > validator.metadata.creation_timestamp
            or validator.metadata.annotations.get(TRUSTS_OLDER_PODS) == "true"
        )

    def owner(self, pod: Pod) -> User:
        """The pod's user, with the groups that are known by now."""
        user = self._trusted_user(pod)
        if user.groups or not self.resolver or user.name not in self._groups:
            return user
        return User(user.name, self._groups[user.name][0])

    def require_groups(self, pod: Pod) -> None:
        """Raises PodMustWait until the resolver answers, so that a slow directory holds up only its own users."""
        if not self.resolver or not self._lacks_groups(user := self._trusted_user(pod)):
            return
        if user.name not in self._waiting:
            self._spawn(self._resolve_for_pods(user.name))
        self._waiting.setdefault(user.name, set()).add(pod.key)
        raise PodMustWait(self._errors.get(user.name) or f"looking up the groups of {user.name}")

    async def resolve_all(self) -> None:
        """Look up every present pod's user at once, so that a rebuild takes the jobs in their true order."""
        if self.resolver:
            users = {self._trusted_user(pod) for pod in self._cluster.pods.items.values() if not pod.is_finished}
            await asyncio.gather(*(self._resolve(user.name) for user in users if self._lacks_groups(user)))

    def _trusted_user(self, pod: Pod) -> User:
        try:
            return claimed_user(pod) if self.trusts(pod) else ANONYMOUS
        except MalformedAnnotation:
            return ANONYMOUS

    def _lacks_groups(self, user: User) -> bool:
        return not user.groups and self._groups.get(user.name, ((), 0.0))[1] < time.monotonic()

    async def _resolve_for_pods(self, user: str) -> None:
        """Ask until there is an answer, or no pod is left to wait for one."""
        while error := await self._resolve(user):
            self._errors[user] = f"{error}; it is tried again"
            self._retranslate(self._waiting[user])
            await asyncio.sleep(FAILURE_SECONDS)
            if not self._waiting[user]:
                break
        self._errors.pop(user, None)
        self._retranslate(self._waiting.pop(user))

    def _retranslate(self, keys: set[str]) -> None:
        while keys:
            self._cluster.retranslate_pod(keys.pop())

    async def _resolve(self, user: str) -> str | None:
        """Returns the error message if the lookup failed."""
        loop = asyncio.get_running_loop()
        try:
            groups = await loop.run_in_executor(self._threads, self.resolver.groups, user) if self.resolver else ()
        except GroupsUnknown as error:
            return str(error)
        if len(self._groups) >= MAX_CACHED_USERS:
            self._groups.clear()
        # The resolver has the real cache. This copy lasts as long as the shortest-lived of its entries.
        self._groups[user] = groups, time.monotonic() + FAILURE_SECONDS
        return None

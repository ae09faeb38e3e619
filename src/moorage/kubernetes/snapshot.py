"""Reads a cluster, without writing to it, into the events that would rebuild it in the simulator."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from moorage.kubernetes.actions.autoscaler_pods import is_decoy
from moorage.kubernetes.api.client import ApiError, Client
from moorage.kubernetes.api.informer import Informer
from moorage.kubernetes.api.objects import ConfigMap, Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.event_recorder import Announcer
from moorage.kubernetes.context.settings import CONFIG_MAPS, read_settings
from moorage.kubernetes.plugins.registry import extensions_for
from moorage.kubernetes.sync.job_grouper import Jobs
from moorage.kubernetes.sync.reconciler import Mirror
from moorage.kubernetes.sync.translator import Translator, is_owned_by
from moorage.kubernetes.sync.users import Users
from moorage.model.decisions import Decision
from moorage.model.errors import MoorageError
from moorage.model.events import Configure, Event, Submit, Update


class Snapshot:
    """Pods of any scheduler become tasks; only static pods are foreign. Time starts at 0, and no task ever ends."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.left_out: dict[str, str] = {}
        """Waiting pods that a scheduler would not take up either, with the reason."""
        self.namespace: str | None = None
        """Where the configuration was read, if the cluster has one."""

    async def take(self, client: Client, namespace: str | None) -> None:
        self.namespace = namespace or await _configured_namespace(client)
        cluster = Cluster(client, self.namespace)
        translator, users = Translator(cluster, extensions_for(cluster)), Users(cluster, believe_all=True)
        mirror = Mirror(cluster, translator, users, Jobs(cluster, translator, users, Announcer(cluster)), _is_task)
        await asyncio.gather(*(informer.load() for informer in cluster.informers))
        if namespace and not cluster.config_maps():
            raise MoorageError(f"namespace {namespace} has no ConfigMap {' or '.join(CONFIG_MAPS)}")
        cluster.settings = read_settings(cluster.config_maps())
        cluster.apply = self._note
        if cluster.settings.queues_yaml:
            self.events.append(Configure(at=0, yaml=cluster.settings.queues_yaml))
        # A first reading lets extensions learn which labels matter, so that no task has to be corrected later.
        for pod in cluster.pods.items.values():
            if not pod.is_finished:
                translator.task(pod, pod.spec.node_name or "any")
        for _ in mirror.catch_up():
            pass
        for key, record in mirror.unbound.items():
            if explanation := record.verdict or record.obstacle:
                self.left_out[key] = explanation.message

    def _note(self, event: Event) -> Sequence[Decision]:
        if isinstance(event, Submit):
            event = replace(event, submitted=None, tasks=[replace(task, since=None) for task in event.tasks])
        elif isinstance(event, Update):
            event = replace(event, task=replace(event.task, since=None))
        self.events.append(event)
        return ()


async def _configured_namespace(client: Client) -> str | None:
    found: set[str] = set()
    for name in CONFIG_MAPS:
        listing = Informer(client, "/api/v1/configmaps", ConfigMap, params={"fieldSelector": f"metadata.name={name}"})
        try:
            await listing.load()
        except ApiError as error:
            if error.status != 403:
                raise
            raise MoorageError(f"you may not look for {name} in every namespace; give --namespace") from None
        found.update(config_map.metadata.namespace for config_map in listing.items.values())
    if len(found) > 1:
        raise MoorageError(f"there are configurations in {', '.join(sorted(found))}; choose one with --namespace")
    return next(iter(found), None)


def _is_task(pod: Pod) -> bool:
    return not is_decoy(pod) and not is_owned_by(pod, "Node")

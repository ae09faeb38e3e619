"""Reads a cluster, without writing to it, into the events that would rebuild it in the simulator."""

import asyncio
import time
from collections.abc import Sequence

from msgspec.structs import replace

from moorage.kubernetes.actions.autoscaler_pods import is_placeholder
from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.informer import Informer
from moorage.kubernetes.api.objects import ConfigMap, Pod
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.background import BackgroundTasks
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.context.leadership import Leadership
from moorage.kubernetes.context.settings import CONFIG_MAPS, read_settings
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.gangs.catalog import Catalog
from moorage.kubernetes.plugins.registry import create_plugins
from moorage.kubernetes.sync.job_grouper import JobGrouper
from moorage.kubernetes.sync.reconciler import Reconciler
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
        """Waiting pods that a scheduler would not consider either, with the reason."""
        self.namespace: str | None = None
        """Where the configuration was read, if the cluster has one."""

    async def take(self, client: Client, namespace: str | None) -> None:
        self.namespace = namespace or await _configured_namespace(client)
        cluster = Cluster(client, self.namespace)
        # A snapshot never leads, so its writer sends nothing.
        writer, spawn = Writer(client, Leadership()), BackgroundTasks().spawn
        translator = Translator(cluster, create_plugins(cluster, self._record, writer, spawn))
        users = Users(cluster, spawn, trust_all=True)
        jobs = JobGrouper(cluster, self._record, time.time, translator, users, EventRecorder(writer), Catalog(cluster))
        reconciler = Reconciler(cluster, self._record, translator, users, jobs, _is_task)
        await asyncio.gather(*(informer.load() for informer in cluster.informers))
        if namespace and not cluster.config_maps():
            raise MoorageError(f"namespace {namespace} has no ConfigMap {' or '.join(CONFIG_MAPS)}")
        cluster.settings = read_settings(cluster.config_maps())
        if cluster.settings.queues_yaml:
            self.events.append(Configure(at=0, yaml=cluster.settings.queues_yaml))
        # A first reading lets plugins learn which labels matter, so that no task has to be corrected later.
        for pod in cluster.pods.items.values():
            if not pod.is_finished:
                translator.task(pod, pod.spec.node_name or "any")
        for _ in reconciler.catch_up():
            pass
        for key, record in reconciler.unbound.items():
            if explanation := record.fatal_reason or record.wait_reason:
                self.left_out[key] = explanation.message

    def _record(self, event: Event) -> Sequence[Decision]:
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
    return not is_placeholder(pod) and not is_owned_by(pod, "Node")

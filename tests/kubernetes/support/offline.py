"""The driver's reading side joined to an engine, with no server: objects go straight into the caches."""

import asyncio
import json
import time
from itertools import count

from moorage.engine.engine import Engine
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.context.leadership import Leadership
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.gangs.catalog import Catalog
from moorage.kubernetes.plugins.registry import create_plugins
from moorage.kubernetes.sync.job_grouper import JobGrouper
from moorage.kubernetes.sync.reconciler import Reconciler
from moorage.kubernetes.sync.translator import Translator
from moorage.kubernetes.sync.users import Users
from moorage.model.decisions import Place


class Offline:
    def __init__(self, serves=lambda pod: True):
        self.engine, self.events = Engine(), []
        self._skipped = 0
        self.cluster = cluster = Cluster(client=None)
        self.writer, spawn = Writer(None, Leadership()), asyncio.create_task
        translator = Translator(cluster, create_plugins(cluster, self._apply, self.writer, spawn))
        users = Users(cluster, spawn, trust_all=True)
        self.jobs = JobGrouper(
            cluster, self._apply, self._now, translator, users, EventRecorder(self.writer), Catalog(cluster)
        )
        self.reconciler = Reconciler(cluster, self._apply, translator, users, self.jobs, serves)
        self._versions = count(1)
        self.put("namespaces", {"metadata": {"name": "default"}})

    def put(self, resource, *bodies):
        """Create or replace objects, and bring the engine up to date."""
        informer = self._informer(resource)
        for body in bodies:
            made = {"uid": f"{body['metadata']['name']}-uid", "resourceVersion": str(next(self._versions))}
            if item := informer._read(json.dumps(body | {"metadata": body["metadata"] | made}).encode()):
                informer._store(item)
        return self._catch_up()

    def remove(self, resource, *keys):
        informer = self._informer(resource)
        for key in keys:
            informer._notify(informer.items.pop(key), None)
        return self._catch_up()

    def _informer(self, resource):
        return next(each for each in self.cluster.informers if each.path.endswith(f"/{resource}"))

    async def wait(self, seconds):
        """Put the running loop's clock forward."""
        loop = asyncio.get_running_loop()
        clock = loop.time
        loop.time = lambda: clock() + seconds
        self._skipped += seconds
        await asyncio.sleep(0.001)
        return self._catch_up()

    def _now(self):
        return time.time() + self._skipped

    def _catch_up(self):
        for _ in self.reconciler.catch_up():
            pass
        return self

    def schedule(self):
        """The names of the pods that get a node."""
        return list(self.placements())

    def placements(self):
        """By the name of each pod that now gets one, its node."""
        places = [each for each in self.engine.schedule(0) if isinstance(each, Place)]
        for place in places:
            if record := self.jobs.find(place.job, place.task):
                record.node = place.node
        return {place.task.rpartition(".")[0]: place.node for place in places}

    def explanation(self, name, namespace="default"):
        """Why a pod is refused or kept out of line, if it is."""
        record = self.reconciler.records[f"{namespace}/{name}"]
        return (record.fatal_reason or record.wait_reason) and (record.fatal_reason or record.wait_reason).message

    def _apply(self, event):
        self.events.append(event)
        return self.engine.apply(event)

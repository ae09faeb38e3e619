"""The driver's reading side joined to an engine, with no server: objects go straight into the caches."""

import asyncio
import json
from itertools import count

from moorage.engine.engine import Engine
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.event_recorder import Announcer
from moorage.kubernetes.plugins.registry import extensions_for
from moorage.kubernetes.sync.job_grouper import Jobs
from moorage.kubernetes.sync.reconciler import Mirror
from moorage.kubernetes.sync.translator import Translator
from moorage.kubernetes.sync.users import Users
from moorage.model.decisions import Place


class Offline:
    def __init__(self):
        async def make_cluster():
            return Cluster(client=None)

        self.engine, self.events = Engine(), []
        self.cluster = cluster = asyncio.run(make_cluster())
        cluster.apply = self._tell
        translator, users = Translator(cluster, extensions_for(cluster)), Users(cluster, believe_all=True)
        self.jobs = Jobs(cluster, translator, users, Announcer(cluster))
        self.mirror = Mirror(cluster, translator, users, self.jobs, serves=lambda pod: True)
        self._versions = count(1)
        self.put("namespaces", {"metadata": {"name": "default"}})

    def put(self, resource, *bodies):
        """Create or replace objects, and bring the engine up to date."""
        informer = next(each for each in self.cluster.informers if each.path.endswith(f"/{resource}"))
        for body in bodies:
            made = {"uid": f"{body['metadata']['name']}-uid", "resourceVersion": str(next(self._versions))}
            if item := informer._read(json.dumps(body | {"metadata": body["metadata"] | made}).encode()):
                informer._store(item)
        return self._catch_up()

    async def wait(self, seconds):
        """Put the running loop's clock forward."""
        loop = asyncio.get_running_loop()
        clock = loop.time
        loop.time = lambda: clock() + seconds
        await asyncio.sleep(0.001)
        return self._catch_up()

    def _catch_up(self):
        for _ in self.mirror.catch_up():
            pass
        return self

    def schedule(self):
        """The names of the pods that get a node."""
        return [each.task.rpartition(".")[0] for each in self.engine.schedule(0) if isinstance(each, Place)]

    def complaint(self, name, namespace="default"):
        """Why a pod is refused or kept out of line, if it is."""
        record = self.mirror.records[f"{namespace}/{name}"]
        return (record.verdict or record.obstacle) and (record.verdict or record.obstacle).message

    def _tell(self, event):
        self.events.append(event)
        return self.engine.apply(event)

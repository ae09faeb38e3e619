"""The jobs of one namespace: submitting, reading and changing them."""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import PurePosixPath

import msgspec
from msgspec.structs import replace

from moorage.cluster import manifest
from moorage.cluster.ledger import Ledger
from moorage.cluster.objects import FORMAT_VERSION, ID_LABEL, INDEX, BatchJob, Submission, TaskPod, object_name
from moorage.cluster.status import as_cancelled, describe
from moorage.host.api.jobs import Command, Details, Job
from moorage.host.api.protocol import Enqueue
from moorage.kubernetes.api.client import MERGE_PATCH, Client
from moorage.kubernetes.api.informer import Informer
from moorage.kubernetes.api.objects import Object
from moorage.kubernetes.api.retry import ApiError
from moorage.model.errors import MoorageError

TEMPLATE = "moorage"
SHARED_NAMESPACE = "kube-public"
MAX_SELECTED = 100
"""For more ids than this, all jobs are listed."""


class _PodTemplate(msgspec.Struct):
    template: manifest.Fields


class _Warning(Object):
    message: str = ""


class Jobs:
    def __init__(self, client: Client, namespace: str) -> None:
        self.client = client
        self.core_path = f"/api/v1/namespaces/{namespace}"
        self._namespace = namespace
        self._path = f"/apis/batch/v1/namespaces/{namespace}/jobs"
        self._ledger = Ledger(client, namespace)

    async def user(self) -> str:
        reply = await self.client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
        return str(msgspec.json.decode(reply)["status"]["userInfo"]["username"])

    async def submit(self, call: Enqueue) -> Job:
        manifest.check(call)
        user, template = await asyncio.gather(self.user(), self._template(call.command.image))
        call = manifest.in_directory(
            replace(call, request=replace(call.request, cpus=call.request.cpus or 1)), template
        )
        command = call.command
        words = list(map(os.fsdecode, command.words))
        name = call.request.name or PurePosixPath(os.fsdecode(command.script.name) if command.script else words[0]).name
        while True:
            job = await self._ledger.next_id()
            submission = Submission(
                FORMAT_VERSION, job, call.token, name, user, call.request, words, command.folder.decode()
            )
            await self._create(self._path, manifest.job_for(call, submission, template))
            # The name is taken by another job if the ledger was deleted.
            created = await self.client.get(f"{self._path}/{object_name(job)}", BatchJob)
            with contextlib.suppress(MoorageError):
                if created.submission().token == call.token:
                    break
        try:
            for resource, body in manifest.dependents_of(call, job, created.metadata.uid).items():
                await self._create(f"{self.core_path}/{resource}", body)
        except ApiError:
            await self._delete(job)
            raise
        return describe(created, ())[0]

    def informers(
        self, ids: Collection[int] | None, position: int | None = None
    ) -> tuple[Informer[BatchJob], Informer[TaskPod]]:
        """Of these jobs at least, and of their pods, or those of one task. They are not started."""
        jobs = f"{ID_LABEL} in ({','.join(map(str, ids))})" if ids and len(ids) <= MAX_SELECTED else ID_LABEL
        pods = jobs if position is None else f"{jobs},{INDEX}={position}"
        return (
            Informer(self.client, self._path, BatchJob, params={"labelSelector": jobs}),
            Informer(self.client, f"{self.core_path}/pods", TaskPod, params={"labelSelector": pods}),
        )

    async def read(self, ids: Collection[int] | None = None) -> dict[int, Details]:
        """By id. A Job that cannot be read is an error only if it is asked for."""
        batches, pods = self.informers(ids)
        # In this order, a Job that has ended comes with the last state of its pods, and a deleted one is in the ledger.
        await batches.load()
        _, ledger = await asyncio.gather(pods.load(), self._ledger.read())
        by_job = defaultdict(list)
        for pod in pods.items.values():
            by_job[pod.metadata.labels[ID_LABEL]].append(pod)
        found = {job.id: Details(job, [], None) for job in ledger.cancelled}
        for batch in batches.items.values():
            try:
                job, tasks = describe(batch, by_job[batch.metadata.labels[ID_LABEL]])
            except MoorageError:
                if ids is None:
                    continue
                raise
            stored = batch.submission()
            command = Command(list(map(os.fsencode, stored.words)), stored.directory.encode(), {}, 0o022)
            recorded = found[job.id].job if job.state == "cancelled" and job.id in found else job
            found[job.id] = Details(recorded, tasks, command)
        return {job: found[job] for job in sorted(found) if ids is None or job in ids}

    async def details(self, job: int) -> Details:
        if found := (await self.read([job])).get(job):
            return found
        raise MoorageError(f"there is no job {job} in namespace {self._namespace}")

    async def last_warning(self, job: int) -> str | None:
        """What stops a Job from making its pods, or a kubelet from starting them, shows only in Events."""
        params = {"fieldSelector": "type=Warning,reason!=FailedScheduling"}
        warnings = Informer(self.client, f"{self.core_path}/events", _Warning, params=params, optional=True)
        await warnings.load()
        prefixes = f"{object_name(job)}.", f"{object_name(job)}-"
        own = (each for each in warnings.items.values() if each.metadata.name.startswith(prefixes))
        latest = max(own, key=lambda each: each.metadata.creation_timestamp, default=None)
        return latest.message if latest else None

    async def cancel(self, job: int) -> Job:
        """The Job goes last, once its pods have stopped. The ledger then speaks for it."""
        before = (await self.details(job)).job
        if before.ended:
            return before
        await self._delete(job, dryRun=["All"])  # The ledger must not call it cancelled if the user may not do that.
        cancelled = as_cancelled(before, f"cancelled by {await self.user()}")
        await self._ledger.add_cancelled(cancelled)
        await self._delete(job)
        return before if before.running else cancelled

    async def suspend(self, job: int, value: bool) -> Job:
        details = await self.details(job)
        if details.job.ended:
            raise MoorageError(f"job {job} has already ended")
        if value and details.job.running:
            raise MoorageError(f"job {job} runs, and holding a Job on Kubernetes would stop its tasks")
        path = f"{self._path}/{object_name(job)}"
        await self.client.request("PATCH", path, {"spec": {"suspend": value}}, content_type=MERGE_PATCH)
        return (await self.details(job)).job

    async def _template(self, image: str | None) -> manifest.Fields:
        found = await self.client.find(f"{self.core_path}/podtemplates/{TEMPLATE}", _PodTemplate)
        try:
            shared = f"/api/v1/namespaces/{SHARED_NAMESPACE}/podtemplates/{TEMPLATE}"
            found = found or await self.client.find(shared, _PodTemplate)
        except ApiError as error:
            if error.status != 403:
                raise
        if not (found or image):
            places = f"{self._namespace} or {SHARED_NAMESPACE}"
            raise MoorageError(f"give an --image: there is no PodTemplate named {TEMPLATE} in namespace {places}")
        return found.template if found else {"spec": {"containers": [{"name": "main"}]}}

    async def _create(self, path: str, body: manifest.Fields) -> None:
        """It is no error if it exists: a request that got no answer is sent again."""
        try:
            await self.client.request("POST", path, body)
        except ApiError as error:
            if error.status != 409:
                raise

    async def _delete(self, job: int, **options: object) -> None:
        try:
            body = {"propagationPolicy": "Foreground", **options}
            await self.client.request("DELETE", f"{self._path}/{object_name(job)}", body)
        except ApiError as error:
            if error.status != 404:
                raise

"""The calls of the client's protocol, carried out on a cluster."""

import asyncio
import fcntl
import os
import re
import sys
import termios
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar, cast

from moorage.cluster.follow import JobWatch
from moorage.cluster.jobs import Jobs
from moorage.cluster.session import Emit, Session
from moorage.host.api import protocol
from moorage.host.api.jobs import Job, Listing, Task
from moorage.host.client.backend import Idle
from moorage.model.errors import MoorageError

T = TypeVar("T")

_REFUSALS: dict[type[protocol.BaseCall], str] = {
    protocol.DryRunJob: "a dry run; `moorage why` explains a job once it is submitted",
    protocol.ListQueues: "listing the queues with a context; use --server",
    protocol.PreviewConfig: "a preview with a context; use --server",
    protocol.RequeueJob: "running a job again under its id; submit it again",
    protocol.SignalJob: "sending a signal; use `kubectl exec`",
    protocol.UpdateJob: "changing a job; cancel it and submit it again",
    protocol.DrainMachine: "draining; use `kubectl cordon` or `kubectl drain`",
    protocol.ResumeMachine: "ending a drain; use `kubectl uncordon`",
}


class ClusterBackend:
    """Jobs in the namespace of a kubeconfig context."""

    is_local = False

    def __init__(self, context: str) -> None:
        self._context = context
        self._session = Session(context)
        self._jobs = Jobs(self._session.client, self._session.namespace)
        self._logged: Job | None = None
        """The job whose log was last read. Reading it again for each task would list all its pods each time."""

    def call(self, call: protocol.Call, kind: type[T]) -> T:
        return cast(T, self._session.run(self._answer(call)))

    def attach(self, call: protocol.Enqueue, streams: Sequence[int], idle: Idle | None) -> Iterator[Job]:
        if not os.isatty(streams[0]) and _has_data(streams[0]):
            raise MoorageError("a job on Kubernetes gets no standard input; use a shared volume, or add </dev/null")
        submitting, job = self._session.start(self._jobs.submit(call)), None
        try:
            yield (job := submitting.result())
            for news in self._session.iterate(partial(self._follow, job), idle):
                if isinstance(news, Job):
                    yield (job := news)
                else:
                    while news:
                        news = news[os.write(streams[1], news) :]
        finally:
            # Ctrl-C may come in the middle of the submission, which then ends first.
            if not (submitting.exception() or (job and job.ended)):
                self.call(protocol.CancelJob(submitting.result().id), Job)

    def log(self, job: int, task: int, *, follow: bool, tail: int | None) -> Iterator[bytes]:
        return self._session.iterate(partial(self._copy_task_log, job, task, follow, tail))

    async def _answer(self, call: protocol.Call) -> object:
        jobs = self._jobs
        if isinstance(call, protocol.JobCall) and call.tasks and (await jobs.details(call.job)).job.request.count > 1:
            raise MoorageError("not possible on Kubernetes: acting on single tasks of a job")
        match call:
            case protocol.Enqueue():
                return await jobs.submit(call)
            case protocol.ListJobs():
                return await self._list(call)
            case protocol.Show():
                return await jobs.details(call.job)
            case protocol.Why():
                return await self._why(call.job)
            case protocol.AwaitEnd():
                return await self._wait(call.job, call.task)
            case protocol.CancelJob():
                return await jobs.cancel(call.job)
            case protocol.HoldJob() | protocol.ReleaseJob():
                return await jobs.suspend(call.job, isinstance(call, protocol.HoldJob))
            case protocol.ListMine() | protocol.CancelAll():
                mine = (await self._list(protocol.ListJobs(user=await jobs.user(), unfinished=True))).jobs
                for job in mine if isinstance(call, protocol.CancelAll) else ():
                    await jobs.cancel(job.id)
                return [job.id for job in mine]
            case protocol.GetServerInfo():
                return protocol.ServerInfo(0, None, "containers", [], node=self._context, caller=await jobs.user())
        raise MoorageError(f"not possible on Kubernetes: {_REFUSALS.get(type(call), type(call).__name__)}")

    async def _list(self, call: protocol.ListJobs) -> Listing:
        found = await self._jobs.read(call.ids and set(call.ids))
        jobs = [details.job for details in found.values() if _matches(details.job, call)]
        ranked = sorted(jobs, key=lambda job: (not job.running, -job.ended if job.ended else -sys.maxsize, job.id))
        kept = sorted(ranked[: call.limit], key=lambda job: job.id)
        arrays = (job for job in kept if call.tasks and (job.request.count > 1 or job.request.index_ranges))
        return Listing(kept, len(jobs) - len(kept), {job.id: found[job.id].tasks for job in arrays})

    async def _why(self, job_id: int) -> protocol.JobStatus:
        job = (await self._jobs.details(job_id)).job
        if job.state == "waiting" and not (job.reason or job.held_by):
            job.reason = await self._jobs.last_warning(job_id)
        return protocol.JobStatus(job)

    async def _wait(self, job_id: int, task: int | None) -> Job:
        job = await self._job_with(job_id, task)
        if not job.ended:
            async with JobWatch(self._jobs, job) as watch:
                async for job, tasks in watch.states():
                    if job.ended or _has_ended(task, tasks):
                        break
        return job

    async def _copy_task_log(self, job_id: int, task: int, follow: bool, tail: int | None, emit: Emit[bytes]) -> None:
        if not (self._logged and self._logged.id == job_id and self._logged.request.has_task(task)):
            self._logged = await self._job_with(job_id, task)
        job = self._logged
        position = next(position for position, index in enumerate(job.request.indices()) if index == task)
        copied: set[str] = set()
        async with JobWatch(self._jobs, job, position) as watch:
            async for _, tasks in watch.states():
                pods = [pod for pod in watch.pods_with_output() if pod.key not in copied]
                copied.update(pod.key for pod in pods)
                for pod in pods if tail is None else pods[-1:]:
                    await watch.copy_log(pod, emit, follow, tail)
                if not follow or _has_ended(task, tasks):
                    return
                tail = None

    async def _follow(self, job: Job, emit: Emit[Job | bytes]) -> None:
        """The output of all tasks as it comes, and the job when its state changes. Its end comes after all output."""
        copies: dict[str, asyncio.Task[None]] = {}
        try:
            async with JobWatch(self._jobs, job) as watch:
                async for now, _ in watch.states():
                    for pod in watch.pods_with_output():
                        if pod.key not in copies:
                            copies[pod.key] = asyncio.create_task(watch.copy_log(pod, emit, follow=True))
                    await asyncio.gather(*(copy for copy in copies.values() if now.ended or copy.done()))
                    if _gist(now) != _gist(job):
                        await emit(job := now)
        finally:
            for copy in copies.values():
                copy.cancel()

    async def _job_with(self, job_id: int, task: int | None) -> Job:
        job = (await self._jobs.details(job_id)).job
        if task is not None and not job.request.has_task(task):
            raise MoorageError(f"job {job_id} has no task {task}")
        return job


def _matches(job: Job, call: protocol.ListJobs) -> bool:
    return (
        call.user in (None, job.user)
        and call.state in (None, job.state)
        and call.name in (None, job.name)
        and (call.queue is None or f"{job.queue}.".startswith(f"{call.queue}."))
        and not (job.ended and (call.unfinished or job.ended < (call.since or 0)))
    )


def _gist(job: Job) -> tuple[str, str]:
    """New numbers in the same reason are no news."""
    return job.state, re.sub(r"[0-9]+", "", job.reason or "")


def _has_ended(index: int | None, tasks: list[Task]) -> bool:
    return any(task.index == index and task.exit_status is not None for task in tasks)


def _has_data(descriptor: int) -> bool:
    """Whether a file or pipe has bytes to read now. An idle pipe is common, and must not be waited for."""
    with suppress(OSError):
        return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    return False

"""Answers each call, with the rights of whoever makes it."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from moorage.config.resolvers import GroupsUnknown
from moorage.engine.views.queues import queue_views
from moorage.host.api import protocol
from moorage.host.api.jobs import Details, Job, Owner, Request
from moorage.host.api.protocol import Call, JobStatus, Reply, ServerInfo
from moorage.host.controller.admission import Identities, admit
from moorage.host.controller.driver import Driver
from moorage.host.controller.live_job import LiveJob, submission
from moorage.host.controller.socket_server import Caller
from moorage.host.controller.store import Store, StoredJob
from moorage.host.machine.node_monitor import NodeMonitor
from moorage.model.errors import MoorageError
from moorage.runtime import whatif
from moorage.runtime.loop import Runtime


class RequestHandlers:
    def __init__(
        self,
        runtime: Runtime,
        machine: NodeMonitor,
        store: Store,
        driver: Driver,
        server_info: Callable[[], ServerInfo],
        shutdown: Callable[[], None] | None,
    ) -> None:
        self._runtime, self._machine, self._store, self._driver = runtime, machine, store, driver
        self._server_info, self._shutdown = server_info, shutdown
        self._explainer = whatif.Explainer(runtime)
        self._identities = Identities(runtime.engine)

    async def answer(self, caller: Caller, call: Call) -> None:
        match call:
            case protocol.Enqueue():
                await self._enqueue(caller, call)
            case protocol.OpenLog():
                await self._open_log(caller, call)
            case _:
                await caller.send(Reply(await self._value_for(caller, call)))

    async def _value_for(self, caller: Caller, call: Call) -> object:
        match call:
            case protocol.Shutdown():
                if self._shutdown is None:
                    raise MoorageError(f"another server (process {os.getpid()}) already uses this state")
                self._shutdown()
            case protocol.ListJobs():
                self._driver.dispatcher.save()
                return self._store.listing(call)
            case protocol.Show(job):
                return await self._details(caller, self._stored_job(job))
            case protocol.Why(job):
                return await self._account(self._stored_job(job).job)
            case protocol.AwaitEnd(job, task):
                return await self._await_end(caller, self._stored_job(job).job, task)
            case protocol.CancelJob(job):
                return await self._cancel(caller, job)
            case protocol.ListQueues():
                return list(queue_views(self._runtime.engine))
            case protocol.DryRunJob(request):
                owner = await self._identities.with_groups(caller.uid, caller.gid)
                self._admit(request, owner)
                await self._machine.refresh_with_timeout()
                job_event = submission(str(self._driver.next_id()), request, owner, self._runtime.now())
                return await whatif.dry_run(self._runtime, job_event)
            case protocol.PreviewConfig(yaml, horizon):
                return await whatif.preview_config(self._runtime, yaml, horizon)
        return self._server_info()

    async def _enqueue(self, caller: Caller, call: protocol.Enqueue) -> None:
        if len(caller.files) not in (0, 3):
            raise MoorageError("an attached job needs standard input, output and error")
        token = f"{caller.uid}:{call.token}"
        job = self._stored_job(self._store.id_for(token) or await self._submit(caller, call, token)).job
        if job.attached and caller.files and (live := self._driver.live.get(job.id)):
            live.attach(caller.files, terminal=call.terminal)
            caller.close_files()
            self._driver.dispatcher.save_soon()
            await self._stream_states(caller, live)
        await caller.send(Reply(job))

    async def _submit(self, caller: Caller, call: protocol.Enqueue, token: str) -> int:
        if call.accepted:
            raise MoorageError("the server no longer knows this job; has its state been removed?")
        owner = await self._identities.with_groups(caller.uid, caller.gid)
        await self._machine.refresh_with_timeout()
        if repeated_meanwhile := self._store.id_for(token):
            return repeated_meanwhile
        request = call.request
        queue = self._admit(request, owner)
        for earlier in (self._stored_job(job).job for job in request.after):
            if earlier.ended and earlier.state != "completed":
                raise MoorageError(f"this job could never start: job {earlier.id} has ended as {earlier.state}")
        name = request.name or call.command.words[0].rpartition(b"/")[2][:255].decode(errors="replace")
        job = Job(self._driver.next_id(), name, owner.name, queue, request, self._runtime.now(), bool(caller.files))
        self._driver.submit(StoredJob(job, owner), token, call.command)
        return job.id

    def _admit(self, request: Request, owner: Owner) -> str:
        if (request.gpus or request.gpu_memory) and self._machine.error:
            raise MoorageError(self._machine.error)
        return admit(self._runtime.engine.policy, self._machine.healthy_node(), request, owner)

    async def _stream_states(self, caller: Caller, live: LiveJob) -> None:
        """Report each new state but the last. A server that is shutting down cancels this, and not the job."""
        told = None
        live.watchers.append(caller.wake)
        try:
            while not live.job.ended:
                if told == live.job.state:
                    await caller.pause()
                else:
                    told = live.job.state
                    await caller.send(Reply(live.job))
        except ConnectionError:
            self._driver.cancel(live, "its `moorage run` went away")
            raise
        finally:
            live.watchers.remove(caller.wake)

    async def _await_end(self, caller: Caller, job: Job, index: int | None) -> Job:
        if live := self._driver.live.get(job.id):
            live.watchers.append(caller.wake)
            try:
                while not job.ended and not (index is not None and live.has_ended(index)):
                    await caller.pause()
            finally:
                live.watchers.remove(caller.wake)
        return job

    async def _cancel(self, caller: Caller, job: int) -> Job:
        who = await self._controller(caller, job, "cancel it")
        stored = self._stored_job(job)
        if live := self._driver.live.get(job):
            self._driver.cancel(live, f"{who.name} asked for it to stop")
            self._driver.dispatcher.save()
        return stored.job

    async def _open_log(self, caller: Caller, call: protocol.OpenLog) -> None:
        await self._controller(caller, call.job, "read its output")
        job = self._stored_job(call.job).job
        if job.attached:
            raise MoorageError(f"job {job.id} has no log: its output goes straight to its `moorage run`")
        if call.task >= job.request.count:
            raise MoorageError(f"job {job.id} has no task {call.task}; its last is {job.request.count - 1}")
        with ExitStack() as stack:
            files = []
            with suppress(FileNotFoundError):
                files.append(
                    stack.enter_context(self._driver.dispatcher.log_path(job.id, call.task).open("rb")).fileno()
                )
            await caller.send(Reply(job), files)

    async def _details(self, caller: Caller, stored: StoredJob) -> Details:
        job, command = stored.job.id, None
        with suppress(GroupsUnknown):
            if await self._identities.controller(caller.uid, caller.gid, stored):
                command = self._store.command(job)
        return Details(stored.job, [task for _, task in sorted(self._store.tasks(job).items())], command)

    async def _account(self, job: Job) -> JobStatus:
        live = self._driver.live.get(job.id)
        if live is None:
            return JobStatus(job)
        explanation = None if live.awaits else await self._explainer.explain(str(job.id))
        return JobStatus(job, explanation, sorted(live.awaits))

    def _stored_job(self, job: int) -> StoredJob:
        live = self._driver.live.get(job)
        if stored := live.stored if live else self._store.stored(job):
            return stored
        raise MoorageError(f"there is no job {job}" + (" any more" if 0 < job < self._driver.next_id() else ""))

    async def _controller(self, caller: Caller, job: int, act: str) -> Owner:
        stored = self._stored_job(job)
        if who := await self._identities.controller(caller.uid, caller.gid, stored):
            return who
        allowed = f"{stored.job.user} and the administrators of {stored.job.queue}"
        raise MoorageError(f"job {job} is not yours; only {allowed} may {act}")

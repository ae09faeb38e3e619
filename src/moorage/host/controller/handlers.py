"""Answers each call, with the rights of whoever makes it."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from moorage.config.resolvers import GroupsUnknown
from moorage.engine.views.queues import queue_views
from moorage.host.api import protocol
from moorage.host.api.jobs import Command, Details, Job, Owner, Request, Task
from moorage.host.api.protocol import Call, JobStatus, Reply, ServerInfo
from moorage.host.controller.admission import admit
from moorage.host.controller.control_handlers import ControlHandlers
from moorage.host.controller.identities import is_superuser
from moorage.host.controller.live_job import LiveJob
from moorage.host.controller.parts import Parts
from moorage.host.controller.socket_server import Caller
from moorage.host.controller.store import StoredJob
from moorage.host.controller.submission import submission
from moorage.model.errors import MoorageError
from moorage.model.views import DryRun
from moorage.runtime import whatif


class RequestHandlers:
    def __init__(
        self, parts: Parts, server_info: Callable[[], ServerInfo], shutdown: Callable[[], None] | None
    ) -> None:
        self._parts, self._runtime, self._store, self._driver = parts, parts.runtime, parts.store, parts.driver
        self._server_info, self._shutdown = server_info, shutdown
        self._explainer = whatif.Explainer(parts.runtime)
        self._control = ControlHandlers(parts)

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
                listing = self._store.listing(call)
                return replace(listing, jobs=[self._with_current_usage(j)[0] if j.running else j for j in listing.jobs])
            case protocol.ListMine():
                return [live.job.id for live in self._parts.jobs_of(caller.uid)]
            case protocol.Show(job):
                return await self._details(caller, self._parts.stored_job(job))
            case protocol.Why(job):
                return await self._status(self._parts.stored_job(job).job)
            case protocol.AwaitEnd(job, task):
                return await self._await_end(caller, self._parts.stored_job(job, task).job, task)
            case protocol.JobCall():
                return await self._control.act_on_job(caller, call)
            case protocol.UpdateJob():
                return await self._control.update(caller, call)
            case protocol.CancelAll():
                return self._control.cancel_all(caller)
            case protocol.DrainMachine() | protocol.ResumeMachine():
                await self._control.drain_or_resume(caller, call)
            case protocol.ListQueues():
                return list(queue_views(self._runtime.engine))
            case protocol.GetUsage(query):
                return await self._parts.history.usage(query)
            case protocol.GetTrace(query):
                return await self._parts.history.trace(query)
            case protocol.DryRunJob(request):
                return await self._dry_run(caller, request)
            case protocol.PreviewConfig(yaml, horizon):
                return await whatif.preview_config(self._runtime, yaml, horizon)
        return self._server_info()

    async def _enqueue(self, caller: Caller, call: protocol.Enqueue) -> None:
        if len(caller.files) not in (0, 3):
            raise MoorageError("an attached job needs standard input, output and error")
        token = f"{caller.uid}:{call.token}"
        job = self._parts.stored_job(self._store.id_for(token) or await self._submit(caller, call, token)).job
        if job.attached and caller.files and (live := self._driver.live_jobs.get(job.id)):
            live.attach(caller.files, terminal=call.terminal)
            caller.close_files()
            self._driver.dispatcher.save_soon()
            await self._stream_states(caller, live)
        await caller.send(Reply(job))

    async def _submit(self, caller: Caller, call: protocol.Enqueue, token: str) -> int:
        if call.accepted:
            raise MoorageError("the server no longer knows this job; has its state been removed?")
        if caller.files and call.request.retries:
            raise MoorageError(
                "an attached job cannot start again on input that it has read; use --retries with submit"
            )
        owner = await self._parts.identities.with_groups(caller.uid, caller.gid)
        await self._parts.machine.refresh_with_timeout()
        if repeated_meanwhile := self._store.id_for(token):
            return repeated_meanwhile
        (request, queue), command, now = self._admit(call.request, owner), call.command, self._runtime.now()
        program = command.script.name if command.script else command.words[0].rpartition(b"/")[2]
        name = request.name or program[:255].decode(errors="replace")
        job = Job(self._driver.next_id(), name, owner.name, queue, request, now, attached=bool(caller.files))
        job.held_by = owner.name if request.hold else None
        stored = StoredJob(job, owner, now, has_items=bool(call.items), has_on_end=bool(command.on_end))
        self._driver.submit(stored, token, command, call.items)
        return job.id

    def _admit(self, request: Request, owner: Owner) -> tuple[Request, str]:
        request, queue = admit(self._runtime.engine.policy, self._parts.machine, request, owner)
        self._parts.check_priority(owner, request.priority, queue)
        if (request.grace or 0) > (cap := self._parts.settings.grace_cap()):
            raise MoorageError(f"--grace may be at most {cap:g} s here (`moorage serve --max-grace`)")
        for job, _ in request.dependencies():
            self._parts.stored_job(job)
        return request, queue

    async def _dry_run(self, caller: Caller, request: Request) -> DryRun:
        owner, machine = await self._parts.identities.with_groups(caller.uid, caller.gid), self._parts.machine
        request, _ = self._admit(request, owner)
        if reason := self._driver.failed_dependency(request):
            raise MoorageError(f"the job would be cancelled at once: {reason}")
        await machine.refresh_with_timeout()
        event = submission(self._driver.next_id(), request, owner, machine.gpus.resource, self._runtime.now())
        event = replace(event, after=self._driver.awaited(request), held=request.hold, max_running=request.max_running)
        return await whatif.dry_run(self._runtime, event)

    async def _stream_states(self, caller: Caller, live: LiveJob) -> None:
        """Report each new state but the last. A server that is shutting down cancels this, and not the job."""
        reported = None
        live.watchers.append(caller.wake)
        try:
            while not live.job.ended:
                if reported == live.job.state:
                    await caller.pause()
                else:
                    reported = live.job.state
                    await caller.send(Reply(live.job))
        except ConnectionError:
            self._driver.cancel(live, "its `moorage run` went away")
            raise
        finally:
            live.watchers.remove(caller.wake)

    async def _await_end(self, caller: Caller, job: Job, index: int | None) -> Job:
        if live := self._driver.live_jobs.get(job.id):
            live.watchers.append(caller.wake)
            try:
                while not job.ended and not (index is not None and live.has_ended(index)):
                    await caller.pause()
            finally:
                live.watchers.remove(caller.wake)
        return job

    async def _open_log(self, caller: Caller, call: protocol.OpenLog) -> None:
        await self._parts.authorize(caller, call.job, "read its output")
        job = self._parts.stored_job(call.job, call.task).job
        if job.attached and not job.request.output:
            raise MoorageError(f"job {job.id} has no log: its output goes straight to its `moorage run`")
        with ExitStack() as stack:
            files = []
            with suppress(FileNotFoundError):
                log = stack.enter_context(self._driver.dispatcher.log_path(job.id, call.task).open("rb"))
                files.append(log.fileno())
            await caller.send(Reply(job), files)

    async def _details(self, caller: Caller, stored: StoredJob) -> Details:
        command = None
        with suppress(GroupsUnknown):
            if await self._parts.identities.controller(caller.uid, caller.gid, stored):
                command = self._store.command(stored.job.id)
        if command and caller.uid != stored.owner.uid and not is_superuser(caller.uid):
            command = _without_secrets(command)
        job, tasks = self._with_current_usage(stored.job)
        return Details(job, [task for _, task in sorted((self._store.tasks(job.id) | tasks).items())], command)

    async def _status(self, job: Job) -> JobStatus:
        if job.ended:
            return JobStatus(job)
        awaited = {int(dependency.job) for dependency in self._driver.awaited(job.request) if not job.started}
        explanation = await self._explainer.explain(str(job.id))
        return JobStatus(self._with_current_usage(job)[0], explanation, sorted(awaited))

    def _with_current_usage(self, job: Job) -> tuple[Job, dict[int, Task]]:
        """Copies of the job and of its running tasks, with what their supervisors have measured so far."""
        live = self._driver.live_jobs.get(job.id)
        if live is None:
            return job, {}
        tasks = {index: replace(task) for index, task in live.running.items()}
        copy = LiveJob(replace(live.stored, job=replace(job)), tasks)
        for task in tasks.values():
            if record := self._parts.runs.record(live.run_name(task)):
                copy.add_usage(task, record.usage)
        return copy.job, tasks


def _without_secrets(command: Command) -> Command:
    """Environments and scripts hold tokens, which administering a queue gives no right to."""
    return replace(command, environment={}, on_end=None, script=command.script and replace(command.script, text=b""))

"""Answers each call, with the rights of whoever makes it."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from moorage.config.resolvers import GroupsUnknown
from moorage.engine.views.queues import queue_views
from moorage.host.api import protocol
from moorage.host.api.jobs import Details, Job, Owner, Request
from moorage.host.api.protocol import About, Account, Call, Reply
from moorage.host.controller.admission import Identities, admit
from moorage.host.controller.driver import Driver
from moorage.host.controller.live_job import Active, submission
from moorage.host.controller.socket_server import Caller
from moorage.host.controller.store import Entry, Store
from moorage.host.machine.node_monitor import Machine
from moorage.model.errors import MoorageError
from moorage.runtime import whatif
from moorage.runtime.loop import Runtime


class Desk:
    def __init__(
        self,
        runtime: Runtime,
        machine: Machine,
        store: Store,
        driver: Driver,
        about: Callable[[], About],
        step_down: Callable[[], None] | None,
    ) -> None:
        self._runtime, self._machine, self._store, self._driver = runtime, machine, store, driver
        self._about, self._step_down = about, step_down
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
            case protocol.StepDown():
                if self._step_down is None:
                    raise MoorageError(f"another server (process {os.getpid()}) already uses this state")
                self._step_down()
            case protocol.ListJobs():
                self._driver.launcher.save()
                return self._store.listing(call)
            case protocol.Show(job):
                return await self._details(caller, self._entry(job))
            case protocol.Why(job):
                return await self._account(self._entry(job).job)
            case protocol.AwaitEnd(job, task):
                return await self._await_end(caller, self._entry(job).job, task)
            case protocol.CancelJob(job):
                return await self._cancel(caller, job)
            case protocol.ListQueues():
                return list(queue_views(self._runtime.engine))
            case protocol.Rehearse(request):
                owner = await self._identities.with_groups(caller.uid, caller.gid)
                self._admit(request, owner)
                await self._machine.glance()
                trial = submission(str(self._driver.next_id()), request, owner, self._runtime.now())
                return await whatif.dry_run(self._runtime, trial)
            case protocol.PreviewConfig(yaml, horizon):
                return await whatif.preview_config(self._runtime, yaml, horizon)
        return self._about()

    async def _enqueue(self, caller: Caller, call: protocol.Enqueue) -> None:
        if len(caller.files) not in (0, 3):
            raise MoorageError("an attached job needs standard input, output and error")
        token = f"{caller.uid}:{call.token}"
        job = self._entry(self._store.id_for(token) or await self._submit(caller, call, token)).job
        if job.attached and caller.files and (active := self._driver.active.get(job.id)):
            active.attach(caller.files, terminal=call.terminal)
            caller.close_files()
            self._driver.launcher.save_soon()
            await self._accompany(caller, active)
        await caller.send(Reply(job))

    async def _submit(self, caller: Caller, call: protocol.Enqueue, token: str) -> int:
        if call.accepted:
            raise MoorageError("the server no longer knows this job; has its state been removed?")
        owner = await self._identities.with_groups(caller.uid, caller.gid)
        await self._machine.glance()
        if repeated_meanwhile := self._store.id_for(token):
            return repeated_meanwhile
        request = call.request
        queue = self._admit(request, owner)
        for earlier in (self._entry(job).job for job in request.after):
            if earlier.ended and earlier.state != "completed":
                raise MoorageError(f"this job could never start: job {earlier.id} has ended as {earlier.state}")
        name = request.name or call.command.words[0].rpartition(b"/")[2][:255].decode(errors="replace")
        job = Job(self._driver.next_id(), name, owner.name, queue, request, self._runtime.now(), bool(caller.files))
        self._driver.submit(Entry(job, owner), token, call.command)
        return job.id

    def _admit(self, request: Request, owner: Owner) -> str:
        if (request.gpus or request.gpu_memory) and self._machine.fault:
            raise MoorageError(self._machine.fault)
        return admit(self._runtime.engine.policy, self._machine.at_its_best(), request, owner)

    async def _accompany(self, caller: Caller, active: Active) -> None:
        """Report each new state but the last. A server that is shutting down cancels this, and not the job."""
        told = None
        active.watchers.append(caller.stir)
        try:
            while not active.job.ended:
                if told == active.job.state:
                    await caller.pause()
                else:
                    told = active.job.state
                    await caller.send(Reply(active.job))
        except ConnectionError:
            self._driver.cancel(active, "its `moorage run` went away")
            raise
        finally:
            active.watchers.remove(caller.stir)

    async def _await_end(self, caller: Caller, job: Job, index: int | None) -> Job:
        if active := self._driver.active.get(job.id):
            active.watchers.append(caller.stir)
            try:
                while not job.ended and not (index is not None and active.has_ended(index)):
                    await caller.pause()
            finally:
                active.watchers.remove(caller.stir)
        return job

    async def _cancel(self, caller: Caller, job: int) -> Job:
        who = await self._controller(caller, job, "cancel it")
        entry = self._entry(job)
        if active := self._driver.active.get(job):
            self._driver.cancel(active, f"{who.name} asked for it to stop")
            self._driver.launcher.save()
        return entry.job

    async def _open_log(self, caller: Caller, call: protocol.OpenLog) -> None:
        await self._controller(caller, call.job, "read its output")
        job = self._entry(call.job).job
        if job.attached:
            raise MoorageError(f"job {job.id} has no log: its output goes straight to its `moorage run`")
        if call.task >= job.request.count:
            raise MoorageError(f"job {job.id} has no task {call.task}; its last is {job.request.count - 1}")
        with ExitStack() as stack:
            files = []
            with suppress(FileNotFoundError):
                files.append(stack.enter_context(self._driver.launcher.log_path(job.id, call.task).open("rb")).fileno())
            await caller.send(Reply(job), files)

    async def _details(self, caller: Caller, entry: Entry) -> Details:
        job, command = entry.job.id, None
        with suppress(GroupsUnknown):
            if await self._identities.controller(caller.uid, caller.gid, entry):
                command = self._store.command(job)
        return Details(entry.job, [task for _, task in sorted(self._store.tasks(job).items())], command)

    async def _account(self, job: Job) -> Account:
        active = self._driver.active.get(job.id)
        if active is None:
            return Account(job)
        explanation = None if active.awaits else await self._explainer.explain(str(job.id))
        return Account(job, explanation, sorted(active.awaits))

    def _entry(self, job: int) -> Entry:
        active = self._driver.active.get(job)
        if entry := active.entry if active else self._store.entry(job):
            return entry
        raise MoorageError(f"there is no job {job}" + (" any more" if 0 < job < self._driver.next_id() else ""))

    async def _controller(self, caller: Caller, job: int, act: str) -> Owner:
        entry = self._entry(job)
        if who := await self._identities.controller(caller.uid, caller.gid, entry):
            return who
        allowed = f"{entry.job.user} and the administrators of {entry.job.queue}"
        raise MoorageError(f"job {job} is not yours; only {allowed} may {act}")

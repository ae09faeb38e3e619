"""Checks the calls that change a job or the machine, and passes them on."""

from msgspec.structs import asdict, replace

from moorage.host.api import protocol
from moorage.host.api.jobs import Job, Owner
from moorage.host.client.options import is_in_queue
from moorage.host.controller.admission import admit
from moorage.host.controller.identities import is_superuser, may_administer
from moorage.host.controller.job_control import JobControl
from moorage.host.controller.live_job import LiveJob
from moorage.host.controller.parts import Parts
from moorage.host.controller.socket_server import Caller
from moorage.host.controller.store import DAMAGED
from moorage.model.errors import MoorageError

_VERBS: dict[type[protocol.JobCall], str] = {
    protocol.CancelJob: "cancel",
    protocol.HoldJob: "hold",
    protocol.ReleaseJob: "release",
    protocol.RequeueJob: "requeue",
    protocol.SignalJob: "signal",
}


class ControlHandlers:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._engine = parts, parts.runtime.engine
        self._control = JobControl(parts.runtime, parts.store, parts.runs, parts.driver)

    async def act_on_job(self, caller: Caller, call: protocol.JobCall) -> Job:
        verb = _VERBS[type(call)]
        who = await self._parts.authorize(caller, call.job, f"{verb} it")
        request, indices = self._parts.stored_job(call.job, *call.tasks).job.request, sorted(set(call.tasks))
        if len(indices) == request.count == 1:
            indices = []
        if indices and request.gang and not isinstance(call, protocol.SignalJob):
            raise MoorageError(f"job {call.job} is a gang, whose tasks run only together; {verb} the whole job")
        live = self._parts.driver.live_jobs.get(call.job)
        match call:
            case protocol.CancelJob() if live and indices:
                self._control.cancel_tasks(live, indices, who.name)
            case protocol.CancelJob():
                self._control.cancel([live] if live else [], who.name)
            case protocol.HoldJob():
                self._control.set_held(self._unfinished(call.job), indices, who.name)
            case protocol.ReleaseJob():
                self._check_release(self._unfinished(call.job), indices, who)
                self._control.set_held(self._unfinished(call.job), indices, None)
            case protocol.RequeueJob():
                await self._requeue(call, indices, who)
            case protocol.SignalJob():
                self._control.signal(self._unfinished(call.job), indices, call.signal, call.target)
        return self._parts.stored_job(call.job).job

    def cancel_all(self, caller: Caller) -> list[int]:
        jobs = self._parts.jobs_of(caller.uid)
        self._control.cancel(jobs, jobs[0].job.user if jobs else "")
        return [live.job.id for live in jobs]

    async def update(self, caller: Caller, call: protocol.UpdateJob) -> Job:
        """An owner stays within what the queue allows, or within what an administrator has already given the job."""
        who = await self._parts.authorize(caller, call.job, "change it")
        live = self._unfinished(call.job)
        before, owner = live.job.request, live.stored.owner
        changes = {name: value for name, value in asdict(call).items() if value is not None and name != "job"}
        if call.max_running and before.gang:
            raise MoorageError(f"job {call.job} is a gang, whose tasks all run at once")
        asked = replace(before, **changes)
        policy, machine = self._engine.policy, self._parts.machine
        _, queue = admit(policy, machine, asked, owner, any_time_limit=True)
        if call.queue and not is_in_queue(queue, call.queue):
            raise MoorageError(f"the placement rules put the jobs of {owner.name} in {queue}, not in {call.queue}")
        if not call.queue and queue != live.job.queue:
            raise MoorageError(f"the placement rules would now put job {call.job} in {queue}; give that as --queue")
        moves = queue != live.job.queue
        if moves or asked.priority > before.priority:
            self._parts.check_priority(who, asked.priority, queue)
        is_longer = call.time and (before.time is None or call.time > before.time)
        if (moves or is_longer) and not (asked.time and may_administer(self._engine, who, queue)):
            asked = replace(asked, time=admit(policy, machine, asked, owner)[0].time)
        self._control.update(live, asked, queue)
        return live.job

    async def drain_or_resume(self, caller: Caller, call: protocol.DrainMachine | protocol.ResumeMachine) -> None:
        if not is_superuser(caller.uid):
            who = await self._parts.identities.with_groups(caller.uid, caller.gid)
            if not may_administer(self._engine, who, "root"):
                raise MoorageError("only root and the administrators of queue root may drain or resume the machine")
        if isinstance(call, protocol.DrainMachine):
            self._parts.drains.drain(call.gpus, call.start, call.reason)
        else:
            self._parts.drains.resume(call.gpus)

    async def _requeue(self, call: protocol.RequeueJob, indices: list[int], who: Owner) -> None:
        stored = self._parts.stored_job(call.job)
        if stored.job.attached or stored.job.reason is DAMAGED:
            cause = "its input and output were those of a `moorage run`" if stored.job.attached else DAMAGED
            raise MoorageError(f"job {call.job} cannot start again, because {cause}")
        owner = stored.owner
        if stored.job.ended:
            owner = await self._parts.identities.with_groups(owner.uid, owner.gid)
            admit(self._engine.policy, self._parts.machine, stored.job.request, owner, any_time_limit=True)
        if live := self._parts.driver.live_jobs.get(call.job):
            self._control.requeue(live, indices, who.name, failed=call.failed)
        else:
            self._control.requeue_ended(self._parts.stored_job(call.job), indices, owner, who.name, failed=call.failed)

    def _check_release(self, live: LiveJob, indices: list[int], who: Owner) -> None:
        job = live.job
        holders = {live.tasks[index].held_by for index in indices or live.tasks if index in live.tasks}
        holders = (holders if indices else {*holders, job.held_by}) - {None, job.user}
        if holders and not may_administer(self._engine, who, job.queue):
            raise MoorageError(f"{holders.pop()} has held job {job.id}, so only an administrator may release it")

    def _unfinished(self, job: int) -> LiveJob:
        if live := self._parts.driver.live_jobs.get(job):
            return live
        raise MoorageError(f"job {job} has already ended as {self._parts.stored_job(job).job.state}")

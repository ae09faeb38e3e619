"""Following one job as it runs: its state, and the output of its pods."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

import aiohttp

from moorage.cluster.jobs import Jobs
from moorage.cluster.objects import TaskPod
from moorage.cluster.session import Emit
from moorage.cluster.status import as_cancelled, describe, in_order
from moorage.host.api.jobs import Job, Task
from moorage.kubernetes.api.retry import ApiError, retry
from moorage.model.errors import MoorageError

PAUSE_SECONDS = 0.1
"""Between looks at a job, so that a large array is not summed up again for each change of a pod."""
RECONNECT_SECONDS = 0.5
MAX_LOG_FAILURES = 8
_NO_LIMIT = aiohttp.ClientTimeout(connect=30)


class JobWatch:
    """Use it with `async with`. It carries on while the API server is away. With `position`, it sees only one task."""

    def __init__(self, jobs: Jobs, job: Job, position: int | None = None) -> None:
        self._jobs, self._job = jobs, job
        self._batches, self._pods = jobs.informers([job.id], position)
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()

    async def __aenter__(self) -> "JobWatch":
        for informer in self._batches, self._pods:
            await informer.load()
            informer.handlers.append(lambda old, new: self._changed.set())
            self._tasks.append(asyncio.create_task(informer.run()))
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()

    async def states(self) -> AsyncIterator[tuple[Job, list[Task]]]:
        """The job and its tasks, at once and after each change, until it has ended."""
        while True:
            self._changed.clear()
            batch = next(iter(self._batches.items.values()), None)
            if batch and batch.end():
                await self.__aexit__()
                await retry(self._pods.load)  # Their watch may have lagged behind the Job's.
            job, tasks = describe(batch, self._pods.items.values()) if batch else (None, [])
            self._job = job if job and job.state != "cancelled" else await self._deleted()
            yield self._job, tasks
            if self._job.ended:
                return
            await asyncio.sleep(PAUSE_SECONDS)
            await self._changed.wait()

    def pods_with_output(self) -> list[TaskPod]:
        return in_order(pod for pod in self._pods.items.values() if pod.has_started)

    async def copy_log(self, pod: TaskPod, emit: Emit[bytes], follow: bool, tail: int | None = None) -> None:
        """With `follow`, until the command has ended. A stream that breaks is taken up after its last line."""
        reader, failures = _LogReader(emit), 0
        while True:
            now = self._pods.items.get(pod.key)
            is_last = not (follow and now and now.main.state.running)
            params = {"container": pod.main.name, "timestamps": "true", "follow": str(not is_last).lower()}
            if reader.last_time:
                params["sinceTime"] = reader.last_time.decode()
            elif tail is not None:
                params["tailLines"] = str(tail)
            path = f"{self._jobs.core_path}/pods/{pod.metadata.name}/log"
            try:
                await self._jobs.client.exchange("GET", path, params, _NO_LIMIT, partial(reader.read, is_last=is_last))
                failures = 0
            except ApiError as error:
                # A kubelet removes the containers of a deleted pod with their logs, and answers 400 if it has none.
                is_gone = error.status == 400 or not now or now.metadata.deletion_timestamp
                if error.status == 404 or (is_last and is_gone):
                    return
                failures += 1
                if error.status in (401, 403) or (is_last and failures > MAX_LOG_FAILURES):
                    raise MoorageError(f"cannot read the output of pod {pod.key}: {error.message}") from None
                await error.pause(failures, longest=2)
                continue
            if is_last:
                return
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _deleted(self) -> Job:
        with contextlib.suppress(MoorageError):
            return (await self._jobs.details(self._job.id)).job
        return as_cancelled(self._job, "its Job was deleted")


class _LogReader:
    """Passes on a log's lines without their timestamps, and each only once however often the log is opened."""

    def __init__(self, emit: Emit[bytes]) -> None:
        self.last_time = b""
        self._emit = emit

    async def read(self, response: aiohttp.ClientResponse, is_last: bool) -> None:
        seen_until, unfinished = self.last_time, bytearray()
        async for chunk in response.content.iter_any():
            whole, newline, rest = chunk.rpartition(b"\n")
            if newline:
                await self._pass_on([line + b"\n" for line in (bytes(unfinished) + whole).split(b"\n")], seen_until)
                unfinished.clear()
            unfinished += rest
        if is_last and unfinished:
            await self._pass_on([bytes(unfinished)], seen_until)

    async def _pass_on(self, lines: list[bytes], seen_until: bytes) -> None:
        output = []
        for line in lines:
            moment, _, text = line.partition(b" ")
            if moment[:1].isdigit() and moment > seen_until:
                self.last_time = max(self.last_time, moment)
                output.append(text)
        if output:
            await self._emit(b"".join(output))

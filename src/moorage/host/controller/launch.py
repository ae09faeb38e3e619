"""What a supervisor is told about the task that it is to start."""

import math
import socket
from collections.abc import Collection
from contextlib import suppress

from moorage.host.api.jobs import Job, Task
from moorage.host.api.output_paths import expand, is_per_task
from moorage.host.controller.live_job import LiveJob
from moorage.host.machine.gpus import Gpus
from moorage.host.supervisor.messages import OutputFile

MASTER_ADDRESS = "127.0.0.1"
# Below Linux's ephemeral ports, so that no outgoing connection takes one before the gang listens on it.
PORTS = range(20_000, 29_000)
# Servers of different users number their jobs alike, so the search also starts from the user.
_PORT_STRIDE = 997


def job_variables(job: Job) -> dict[str, str]:
    cpus = math.ceil(job.request.cpus)
    return {"MOORAGE_JOB_ID": str(job.id), "MOORAGE_QUEUE": job.queue, "MOORAGE_CPUS": str(cpus)}


def visible_gpus(live: LiveJob, task: Task) -> list[str]:
    """A gang's tasks all see the same list, in the order of their ranks, so that they can reach one another's."""
    if not (live.job.request.gang and task.devices):
        return list(task.devices)
    return list(dict.fromkeys(device for index in sorted(live.running) for device in live.running[index].devices))


def task_variables(live: LiveJob, task: Task, gpus: Gpus) -> dict[str, str]:
    request, visible = live.job.request, visible_gpus(live, task)
    variables: dict[str, object] = {
        "MOORAGE_TASK_INDEX": task.index,
        "MOORAGE_TASK_COUNT": request.count,
        "MOORAGE_RESTARTS": task.starts - 1,
    }
    if request.gang:
        # Programs take the visible GPU at LOCAL_RANK. Tasks with shares may have the same one.
        has_share = len(task.devices) == 1 and request.gpus < 1
        variables |= {
            "MOORAGE_GANG": 1,
            "RANK": task.index,
            "WORLD_SIZE": request.count,
            "LOCAL_RANK": visible.index(task.devices[0]) if has_share else task.index,
            "LOCAL_WORLD_SIZE": request.count,
            "MASTER_ADDR": MASTER_ADDRESS,
            "MASTER_PORT": live.stored.port,
        }
    as_text = {name: str(value) for name, value in variables.items()}
    return job_variables(live.job) | as_text | gpus.variables(task.devices, visible)


def output_file(pattern: str | None, job: Job, task: Task) -> OutputFile | None:
    """It is emptied only at a task's first start, and only if no other task writes to it."""
    if pattern is None:
        return None
    is_own = job.request.count == 1 or is_per_task(pattern)
    return OutputFile(expand(pattern, job, task.index), is_own and task.starts == 1 and not job.request.append)


def free_port(live: LiveJob, taken: Collection[int | None]) -> int:
    start = live.job.id + live.stored.owner.uid * _PORT_STRIDE
    for offset in range(len(PORTS)):
        if (port := PORTS[(start + offset) % len(PORTS)]) not in taken:
            with suppress(OSError), socket.socket() as probe:
                probe.bind((MASTER_ADDRESS, port))
                return port
    return PORTS[start % len(PORTS)]

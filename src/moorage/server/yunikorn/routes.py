"""The routes, with YuniKorn's statuses. The messages that clients may match on are kept too."""

import asyncio
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from math import inf

from aiohttp import web

from moorage.config.load import ConfigError, load_policy
from moorage.config.names import is_group_name, is_user_name
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Job, PastJob
from moorage.engine.views.jobs import all_jobs
from moorage.engine.views.nodes import used_by_tasks
from moorage.runtime.forked import run_forked
from moorage.server.api.queries import DESK, Desk
from moorage.server.http.responses import JSON, Refusal, read_body, send
from moorage.server.telemetry.collector import MINUTES_KEPT
from moorage.server.yunikorn import events
from moorage.server.yunikorn.configuration import configuration, placement_rules
from moorage.server.yunikorn.forms import BUCKETS, Fields, bucket, nanoseconds, present
from moorage.server.yunikorn.objects import Objects
from moorage.server.yunikorn.usage import Usage, count_usage

Answer = Callable[[Desk, web.Request], Awaitable[object]]

PREFIX = "/ws/v1"
_ACTIVE = ("new", "accepted", "running", "completing", "failing", "resuming")
_VIOLATIONS_SHOWN = 20


def routes() -> Iterator[web.RouteDef]:
    within = "/partition/{partition}"
    answers: dict[str, Answer] = {
        "/clusters": _clusters,
        "/partitions": _partitions,
        f"{within}/queues": _queue,
        f"{within}/queue/{{queue}}": _queue,
        f"{within}/placementrules": _placement_rules,
        f"{within}/queue/{{queue}}/applications": _applications,
        f"{within}/queue/{{queue}}/applications/{{state}}": _applications,
        f"{within}/applications/{{state}}": _applications,
        f"{within}/application/{{application}}": _application,
        f"{within}/queue/{{queue}}/application/{{application}}": _application,
        f"{within}/nodes": _nodes,
        f"{within}/node/{{node}}": _node,
        f"{within}/usage/users": partial(_usage, "user"),
        f"{within}/usage/user/{{name}}": partial(_usage, "user"),
        f"{within}/usage/groups": partial(_usage, "group"),
        f"{within}/usage/group/{{name}}": partial(_usage, "group"),
        "/history/apps": partial(_history, "totalApplications", "jobs"),
        "/history/containers": partial(_history, "totalContainers", "tasks"),
        "/scheduler/healthcheck": _HealthCheck(),
        "/scheduler/node-utilizations": _node_utilizations,
    }
    for path, answer in answers.items():
        yield web.get(PREFIX + path, partial(_serve, answer))
    yield web.get(f"{PREFIX}/config", _config)
    yield web.post(f"{PREFIX}/validate-conf", partial(_serve, _validate))
    yield web.get(f"{PREFIX}/events/batch", events.batch)
    yield web.get(f"{PREFIX}/events/stream", events.stream)
    yield web.get("/debug/fullstatedump", partial(_serve, _full_state))
    yield web.get("/debug/stack", _stack)
    for name in "fullstatedump", "stack":
        yield web.get(f"{PREFIX}/{name}", partial(_moved, f"/debug/{name}"))


async def _serve(answer: Answer, request: web.Request) -> web.StreamResponse:
    desk = request.app[DESK]
    return await desk.send_json(request, await answer(desk, request))


async def _moved(path: str, request: web.Request) -> web.StreamResponse:
    raise web.HTTPMovedPermanently(path)


def _partition(desk: Desk, request: web.Request) -> Partition:
    return desk.partition(request.match_info["partition"])


async def _clusters(desk: Desk, request: web.Request) -> object:
    build = {"rmId": desk.site.cluster_id(), "buildVersion": version("moorage")}
    started = nanoseconds(desk.started)
    return [
        {"startTime": started, "rmBuildInformation": [build], "partition": name, "clusterName": "kubernetes"}
        for name in desk.engine.partitions
    ]


async def _partitions(desk: Desk, request: web.Request) -> object:
    return [Objects(desk, partition).partition() for partition in desk.engine.partitions.values()]


async def _queue(desk: Desk, request: web.Request) -> object:
    partition, path = _partition(desk, request), request.match_info.get("queue")
    queue = desk.queue(partition, path) if path else partition.tree.root
    return Objects(desk, partition).queue(queue, subtree=not path or "subtree" in request.query)


async def _placement_rules(desk: Desk, request: web.Request) -> object:
    return placement_rules(_partition(desk, request).policy.rules)


async def _applications(desk: Desk, request: web.Request) -> object:
    partition, path = _partition(desk, request), request.match_info.get("queue")
    queue = desk.queue(partition, path) if path else None
    state = request.match_info.get("state", "active").lower()
    allowed = ["active"] if queue else ["active", "rejected", "completed"]
    if state not in allowed:
        raise Refusal(400, f"Only following application states are allowed: {', '.join(allowed)}")
    jobs: Iterable[Job | PastJob]
    if state == "active":
        status = request.query.get("status", "").lower()
        if status and status not in _ACTIVE:
            raise Refusal(400, f"Only following active statuses are allowed: {','.join(_ACTIVE)}")
        live = (queue.residents if queue else partition.jobs).values()
        jobs = [job for job in live if not status or desk.state_of(job) == status]
    else:
        jobs = [job for job in partition.past.values() if (job.state == "rejected") == (state == "rejected")]
    return map(Objects(desk, partition).application, jobs)


async def _application(desk: Desk, request: web.Request) -> object:
    partition, path = _partition(desk, request), request.match_info.get("queue")
    job = (desk.queue(partition, path).residents if path else partition.jobs).get(request.match_info["application"])
    if job is None:
        raise Refusal(404, "Application not found")
    return Objects(desk, partition).application(job)


async def _nodes(desk: Desk, request: web.Request) -> object:
    partition = _partition(desk, request)
    return map(Objects(desk, partition).node, partition.fleet.by_name())


async def _node(desk: Desk, request: web.Request) -> object:
    partition = _partition(desk, request)
    node = partition.fleet.nodes.get(request.match_info["node"])
    if node is None:
        raise Refusal(404, "Node not found")
    return Objects(desk, partition).node(node)


async def _usage(kind: str, desk: Desk, request: web.Request) -> object:
    name = request.match_info.get("name")
    if name and not (is_group_name if kind == "group" else is_user_name)(name):
        raise Refusal(400, f"Invalid {kind} name")
    # YuniKorn does not look at the partition here, so its clients may name any.
    partition = desk.engine.partitions.get(request.match_info["partition"]) or desk.partition(None)
    found: dict[str, Usage] = {}
    await desk.pacer.run(count_usage(partition, found, kind == "group", name))
    if name and not found:
        raise Refusal(404, f"{kind.capitalize()} not found")
    return found[name].fields() if name else map(Usage.fields, found.values())


async def _history(field: str, counted: str, desk: Desk, request: web.Request) -> object:
    desk.observer.sample()
    counts = {census.minute: getattr(census, counted) for census in desk.observer.censuses}
    this_minute = int(desk.runtime.now() // 60)
    first = max(int(desk.started // 60), this_minute - MINUTES_KEPT)
    count = counts.get(max((minute for minute in counts if minute < first), default=first), 0)
    return [
        {"timestamp": nanoseconds(60 * (minute + 1)), field: str(count := counts.get(minute, count))}
        for minute in range(first, this_minute)
    ]


async def _node_utilizations(desk: Desk, request: web.Request) -> object:
    answers = []
    for name, partition in list(desk.engine.partitions.items()):
        tenths: defaultdict[str, list[list[str]]] = defaultdict(lambda: [[] for _ in range(BUCKETS)])
        async for node in desk.pacer.over(partition.fleet.by_name()):
            used = partition.lanes.unpack(used_by_tasks(node))
            for resource, capacity in node.capacity.items():
                tenths[resource][bucket(used.get(resource, 0), capacity)].append(node.id)
        utilizations = [
            {"type": resource, "utilization": [_tenth(number, nodes) for number, nodes in enumerate(buckets)]}
            for resource, buckets in tenths.items()
        ]
        answers.append(present(clusterId=desk.site.cluster_id(), partition=name, utilizations=utilizations))
    return answers


def _tenth(number: int, nodes: list[str]) -> Fields:
    return present(bucketName=f"{10 * number}-{10 * number + 10}%", numOfNodes=len(nodes), nodeNames=nodes)


class _HealthCheck:
    """Runs the invariant checker on a copy. An answer is given again until the engine changes, or for a while."""

    _FRESH_SECONDS = 30

    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()
        self._violations: list[str] = []
        self._version, self._at = -1, -inf

    async def __call__(self, desk: Desk, request: web.Request) -> object:
        async with self._one_at_a_time:
            latest, now = desk.observer.version, desk.runtime.now()
            if latest != self._version and now >= self._at + self._FRESH_SECONDS:
                self._violations = await run_forked(lambda: desk.engine.check()[:_VIOLATIONS_SHOWN])
                self._version, self._at = latest, now
        check = {
            "Name": "Consistency of data",
            "Succeeded": not self._violations,
            "Description": "Recount every node, queue, limit and line from the raw records",
            "DiagnosisMessage": "; ".join(self._violations) or "Everything agrees",
        }
        return {"Healthy": not self._violations, "HealthChecks": [check]}


async def _config(request: web.Request) -> web.StreamResponse:
    desk, as_json = request.app[DESK], request.headers.get("Accept") == "application/json"
    # Parsing a large file takes long, and it needs nothing of the engine but the text.
    text = await asyncio.to_thread(configuration, desk.engine.policy.text, dict(desk.site.extra()), as_json)
    return await send(request, desk.pacer.over([text]), JSON if as_json else "application/x-yaml; charset=UTF-8")


async def _validate(desk: Desk, request: web.Request) -> object:
    body = await read_body(request)

    def verdict() -> Fields:
        try:
            load_policy(body.decode())
        except (ConfigError, UnicodeDecodeError) as error:
            return {"allowed": False, "reason": str(error)}
        return {"allowed": True, "reason": ""}

    return await run_forked(verdict)


async def _full_state(desk: Desk, request: web.Request) -> object:
    each = [(partition, Objects(desk, partition)) for partition in desk.engine.partitions.values()]
    return {
        "timestamp": nanoseconds(desk.runtime.now()),
        "clusterInfo": await _clusters(desk, request),
        "partitions": await _partitions(desk, request),
        "queues": (objects.queue(partition.tree.root, subtree=True) for partition, objects in each),
        "applications": (objects.application(job) for partition, objects in each for job in all_jobs(partition)),
        "nodes": (
            {"partitionName": partition.policy.name, "nodesInfo": map(objects.node, partition.fleet.by_name())}
            for partition, objects in each
        ),
    }


async def _stack(request: web.Request) -> web.StreamResponse:
    """Where each task of the loop is waiting, without any of its values."""
    stacks = (
        traceback.StackSummary.extract((frame, frame.f_lineno) for frame in task.get_stack()).format()
        for task in asyncio.all_tasks()
    )
    return web.Response(text="\n".join(map("".join, stacks)))

"""The routes, with YuniKorn's statuses. The messages that clients may match on are kept too."""

import asyncio
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from importlib.metadata import version
from math import inf

from aiohttp import web

from moorage.config.load import ConfigError, load_policy
from moorage.config.names import is_group_name, is_user_name
from moorage.engine.views.limits import OwnerUse, count_use
from moorage.engine.views.partitions import PartitionReader, read_partitions
from moorage.runtime.forked import run_forked
from moorage.server.api.queries import QUERY_SERVICE, QueryService
from moorage.server.http.responses import JSON, HttpError, read_body, send
from moorage.server.telemetry.observer import MINUTES_KEPT
from moorage.server.yunikorn import events
from moorage.server.yunikorn.configuration import configuration, placement_rules
from moorage.server.yunikorn.formats import BUCKETS, Fields, bucket, nanoseconds, present
from moorage.server.yunikorn.objects import Objects, owner_usage

Handler = Callable[[QueryService, web.Request], Awaitable[object]]

PREFIX = "/ws/v1"
_ACTIVE = ("new", "accepted", "running", "completing", "failing", "resuming")
_VIOLATIONS_SHOWN = 20


def routes() -> Iterator[web.RouteDef]:
    within = "/partition/{partition}"
    handlers: dict[str, Handler] = {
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
    for path, handler in handlers.items():
        yield web.get(PREFIX + path, partial(_serve, handler))
    yield web.get(f"{PREFIX}/config", _config)
    yield web.post(f"{PREFIX}/validate-conf", partial(_serve, _validate))
    yield web.get(f"{PREFIX}/events/batch", events.batch)
    yield web.get(f"{PREFIX}/events/stream", events.stream)
    yield web.get("/debug/fullstatedump", partial(_serve, _full_state))
    yield web.get("/debug/stack", _stack)
    for name in "fullstatedump", "stack":
        yield web.get(f"{PREFIX}/{name}", partial(_moved, f"/debug/{name}"))


async def _serve(handler: Handler, request: web.Request) -> web.StreamResponse:
    service = request.app[QUERY_SERVICE]
    return await service.send_json(request, await handler(service, request))


async def _moved(path: str, request: web.Request) -> web.StreamResponse:
    raise web.HTTPMovedPermanently(path)


def _partition(service: QueryService, request: web.Request) -> PartitionReader:
    return service.partition(request.match_info["partition"])


async def _clusters(service: QueryService, request: web.Request) -> object:
    build = {"rmId": service.driver.cluster_id(), "buildVersion": version("moorage")}
    started = nanoseconds(service.started)
    return [
        {"startTime": started, "rmBuildInformation": [build], "partition": each.name, "clusterName": "kubernetes"}
        for each in read_partitions(service.engine)
    ]


async def _partitions(service: QueryService, request: web.Request) -> object:
    return [Objects(service, partition).partition() for partition in read_partitions(service.engine)]


async def _queue(service: QueryService, request: web.Request) -> object:
    partition, path = _partition(service, request), request.match_info.get("queue")
    queue = service.queue(partition, path) if path else partition.root
    return Objects(service, partition).queue(queue, subtree=not path or "subtree" in request.query)


async def _placement_rules(service: QueryService, request: web.Request) -> object:
    return placement_rules(_partition(service, request).policy.rules)


async def _applications(service: QueryService, request: web.Request) -> object:
    partition, path = _partition(service, request), request.match_info.get("queue")
    queue = service.queue(partition, path) if path else None
    state = request.match_info.get("state", "active").lower()
    allowed = ["active"] if queue else ["active", "rejected", "completed"]
    if state not in allowed:
        raise HttpError(400, f"Only following application states are allowed: {', '.join(allowed)}")
    if state == "active":
        status = request.query.get("status", "").lower()
        if status and status not in _ACTIVE:
            raise HttpError(400, f"Only following active statuses are allowed: {','.join(_ACTIVE)}")
        live = queue.jobs() if queue else partition.live_jobs()
        jobs = [job for job in live if not status or service.job_lists.state_of(job) == status]
    else:
        jobs = [job for job in partition.past_jobs() if (job.state == "rejected") == (state == "rejected")]
    return map(Objects(service, partition).application, jobs)


async def _application(service: QueryService, request: web.Request) -> object:
    partition, path = _partition(service, request), request.match_info.get("queue")
    queue, job = path and service.queue(partition, path).path, partition.live_job(request.match_info["application"])
    if job is None or (queue and job.queue != queue):
        raise HttpError(404, "Application not found")
    return Objects(service, partition).application(job)


async def _nodes(service: QueryService, request: web.Request) -> object:
    partition = _partition(service, request)
    return map(Objects(service, partition).node, partition.nodes())


async def _node(service: QueryService, request: web.Request) -> object:
    partition = _partition(service, request)
    node = partition.node(request.match_info["node"])
    if node is None:
        raise HttpError(404, "Node not found")
    return Objects(service, partition).node(node)


async def _usage(kind: str, service: QueryService, request: web.Request) -> object:
    name = request.match_info.get("name")
    if name and not (is_group_name if kind == "group" else is_user_name)(name):
        raise HttpError(400, f"Invalid {kind} name")
    # YuniKorn does not look at the partition here, so its clients may name any.
    named = (each for each in read_partitions(service.engine) if each.name == request.match_info["partition"])
    partition = next(named, None) or service.partition(None)
    found: dict[str, OwnerUse] = {}
    await service.pacer.run(count_use(partition, found, kind == "group", name))
    if name and not found:
        raise HttpError(404, f"{kind.capitalize()} not found")
    return owner_usage(found[name]) if name else map(owner_usage, found.values())


async def _history(field: str, counted: str, service: QueryService, request: web.Request) -> object:
    counts = {sample.minute: getattr(sample, counted) for sample in service.observer.minute_counts}
    this_minute = int(service.runtime.now() // 60)
    first = max(int(service.started // 60), this_minute - MINUTES_KEPT)
    count = counts.get(max((minute for minute in counts if minute < first), default=first), 0)
    return [
        {"timestamp": nanoseconds(60 * (minute + 1)), field: str(count := counts.get(minute, count))}
        for minute in range(first, this_minute)
    ]


async def _node_utilizations(service: QueryService, request: web.Request) -> object:
    results = []
    for partition in read_partitions(service.engine):
        tenths: defaultdict[str, list[list[str]]] = defaultdict(lambda: [[] for _ in range(BUCKETS)])
        async for node in service.pacer.over(partition.nodes()):
            used = node.used
            for resource, capacity in node.capacity.items():
                tenths[resource][bucket(used.get(resource, 0), capacity)].append(node.id)
        utilizations = [
            {"type": resource, "utilization": [_tenth(number, nodes) for number, nodes in enumerate(buckets)]}
            for resource, buckets in tenths.items()
        ]
        results.append(
            present(clusterId=service.driver.cluster_id(), partition=partition.name, utilizations=utilizations)
        )
    return results


def _tenth(number: int, nodes: list[str]) -> Fields:
    return present(bucketName=f"{10 * number}-{10 * number + 10}%", numOfNodes=len(nodes), nodeNames=nodes)


class _HealthCheck:
    """Runs the invariant checker on a copy. The result is cached until the engine changes, and for 30 s at least."""

    _FRESH_SECONDS = 30

    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()
        self._violations: list[str] = []
        self._version, self._at = -1, -inf

    async def __call__(self, service: QueryService, request: web.Request) -> object:
        async with self._one_at_a_time:
            latest, now = service.observer.version, service.runtime.now()
            if latest != self._version and now >= self._at + self._FRESH_SECONDS:
                self._violations = await run_forked(lambda: service.engine.check()[:_VIOLATIONS_SHOWN])
                self._version, self._at = latest, now
        check = {
            "Name": "Consistency of data",
            "Succeeded": not self._violations,
            "Description": "Recount every node, queue, limit and pending class from the raw records",
            "DiagnosisMessage": "; ".join(self._violations) or "Everything agrees",
        }
        return {"Healthy": not self._violations, "HealthChecks": [check]}


async def _config(request: web.Request) -> web.StreamResponse:
    service, as_json = request.app[QUERY_SERVICE], request.headers.get("Accept") == "application/json"
    # Parsing a large file takes long, and it needs nothing of the engine but the text.
    text = await asyncio.to_thread(configuration, service.engine.policy.text, dict(service.driver.extra()), as_json)
    return await send(request, service.pacer.over([text]), JSON if as_json else "application/x-yaml; charset=UTF-8")


async def _validate(service: QueryService, request: web.Request) -> object:
    body = await read_body(request)

    def validate() -> Fields:
        try:
            load_policy(body.decode())
        except (ConfigError, UnicodeDecodeError) as error:
            return {"allowed": False, "reason": str(error)}
        return {"allowed": True, "reason": ""}

    return await run_forked(validate)


async def _full_state(service: QueryService, request: web.Request) -> object:
    each = [(partition, Objects(service, partition)) for partition in read_partitions(service.engine)]
    return {
        "timestamp": nanoseconds(service.runtime.now()),
        "clusterInfo": await _clusters(service, request),
        "partitions": await _partitions(service, request),
        "queues": (objects.queue(partition.root, subtree=True) for partition, objects in each),
        "applications": (
            objects.application(job)
            for partition, objects in each
            for job in (*partition.live_jobs(), *partition.past_jobs())
        ),
        "nodes": (
            {"partitionName": partition.name, "nodesInfo": map(objects.node, partition.nodes())}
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

"""Converts a trace to the events of a workload."""

import re
from collections import Counter
from copy import copy
from functools import lru_cache
from itertools import pairwise
from math import ceil, inf
from operator import attrgetter
from unicodedata import normalize

from msgspec.structs import replace

from moorage.model.constraints import Constraints, Identity, Peers, Requirement
from moorage.model.errors import MoorageError
from moorage.model.events import MAX_TASKS_PER_EVENT, Configure, Event, SetNode, Submit, TaskGroup
from moorage.model.quantity import GPU, MEMORY, UNIT, VCORE
from moorage.model.resources import NOTHING, Resources
from moorage.model.text.wording import counted, describe_amounts
from moorage.model.topology import is_gpu
from moorage.simulator.input.demand import Demand
from moorage.simulator.input.policy import default_config
from moorage.simulator.input.traces.cells import MIB
from moorage.simulator.input.traces.nodes import MAX_NODES, MODEL_LABEL, OWNER_LABEL, capacity_of, plain_node
from moorage.simulator.input.traces.trace import MAX_ID_LENGTH, Trace, TraceJob
from moorage.simulator.input.workload import Workload

COVERED_TIME = 0.9
_HOST_LABEL = "host"
_size = attrgetter("cpus", "memory", "gpus", "nodes", "copies", "is_gang")
_AMOUNTS = {VCORE: "cpus", MEMORY: "memory", GPU: "gpus"}


def to_workload(trace: Trace, nodes: list[SetNode]) -> Workload:
    trace = copy(trace)  # The caller may convert it again, for other nodes.
    trace.notes = list(trace.notes)
    gpu = GPU
    if nodes:
        capacities = Counter(map(capacity_of, nodes))
        gpu = _gpu_resource(trace, capacities)
        machine = Resources(
            {name: max(size.get(gpu if name == GPU else name, 0) for size in capacities) for name in _AMOUNTS}
        )
    else:
        sizes = _by_size(trace.jobs)
        machine = trace.machine or _largest_task(sizes)
        nodes = _default_cluster(trace, sizes, machine)
    _drop_unavailable_requests(trace, machine, nodes)
    jobs = _submissions(trace.jobs, machine, len(nodes), gpu)
    if any(job.tasks[0].constraints for job in jobs):
        nodes = [replace(node, labels=(node.labels or {}) | {_HOST_LABEL: node.id}) for node in nodes]
    events: list[Event] = [*_guarantees(trace, nodes), *nodes, *jobs]
    waits = {job.id: job.wait for job in trace.jobs if job.wait is not None}
    return Workload(events, trace.source, notes=tuple(trace.notes), skipped=trace.skipped_rows(), real_waits=waits)


def _gpu_resource(trace: Trace, capacities: Counter[Resources]) -> str:
    """A trace's GPUs have no vendor, so they are the kind of which the cluster has most."""
    amounts: Counter[str] = Counter()
    for size, count in capacities.items():
        amounts.update({name: amount * count for name, amount in size.items() if is_gpu(name)})
    gpu = max(sorted(amounts), key=amounts.__getitem__, default=GPU)
    if len(amounts) > 1:
        trace.notes.append(f"The nodes have several kinds of GPU, and jobs ask only for the commonest, {gpu}.")
    return gpu


def _largest_task(jobs: list[TraceJob]) -> Resources:
    steps = {VCORE: UNIT, MEMORY: 1024 * MIB * UNIT, GPU: UNIT}
    return Resources(
        {
            name: ceil(max(getattr(job, field) / (job.nodes or 1) for job in jobs) / steps[name]) * steps[name]
            for name, field in _AMOUNTS.items()
        }
    )


def _default_cluster(trace: Trace, sizes: list[TraceJob], machine: Resources) -> list[SetNode]:
    if trace.is_single_pool:
        trace.notes.append(
            f"The cluster is one pool of {describe_amounts(machine)}, as in the log; --nodes changes it."
        )
        return [SetNode(at=0, id="pool", capacity=machine)]
    widest = max(_node_count(job, machine) * (job.copies if job.nodes != 1 or job.is_gang else 1) for job in sizes)
    count = min(MAX_NODES, max(widest, ceil(_typical_node_demand(trace.jobs, machine))))
    trace.notes.append(
        f"The trace names no cluster, so it runs on {counted(count, 'node')} of {describe_amounts(machine)}: "
        f"enough for its largest job, and for all its demand {COVERED_TIME:.0%} of the time. Give the real one with "
        "--nodes."
    )
    return [plain_node(f"node{number}", machine, {}, trace.source) for number in range(1, count + 1)]


def _typical_node_demand(jobs: list[TraceJob], machine: Resources) -> float:
    """The number of nodes that would be enough most of the time, if every job started at once."""
    cpus, memory, gpus = (machine.get(name, inf) for name in _AMOUNTS)
    end = max(job.submit + (job.duration or 0) for job in jobs) + 1
    holds = (
        (job.submit, job.duration, job.copies * max(job.cpus / cpus, job.memory / memory, job.gpus / gpus))
        for job in jobs
    )
    return Demand(holds, jobs[0].submit, end).covering(COVERED_TIME)


def _drop_unavailable_requests(trace: Trace, machine: Resources, nodes: list[SetNode]) -> None:
    for name in (VCORE, MEMORY):
        field = _AMOUNTS[name]
        if name not in machine and any(getattr(job, field) for job in trace.jobs):
            trace.notes.append(f"No node states its {field}, so requests for {field} are left out.")
            trace.jobs = [replace(job, **{field: 0}) for job in trace.jobs]
    if not all(job.cpus or job.memory or job.gpus for job in trace.jobs):
        raise MoorageError(f"some jobs of {trace.source} ask only for what no node has; give the nodes cpus and memory")
    if any(job.gpu_models for job in trace.jobs) and not any(MODEL_LABEL in (node.labels or ()) for node in nodes):
        trace.notes.append("No node states its GPU model, so jobs take any.")
        trace.jobs = [replace(job, gpu_models=()) for job in trace.jobs]


def _guarantees(trace: Trace, nodes: list[SetNode]) -> list[Configure]:
    owned: dict[str, Resources] = {}
    for node in nodes:
        if node.labels and (queue := _queue(node.labels.get(OWNER_LABEL, ""))[0]):
            name = queue.lower().removeprefix("root.")
            owned[name] = owned.get(name, NOTHING) + capacity_of(node)
    if not owned:
        return []
    trace.notes.append(
        f"The node list gives guarantees to {counted(len(owned), 'queue')}, unless a configuration is given: each "
        "lends what it leaves idle, and takes it back by preemption."
    )
    return [Configure(at=0, yaml=default_config(owned))]


def _by_size(jobs: list[TraceJob]) -> list[TraceJob]:
    """One job of each size. A trace has few sizes and many jobs."""
    return list(dict(zip(map(_size, jobs), jobs, strict=True)).values())


def _node_count(job: TraceJob, machine: Resources) -> int:
    """Over how many nodes the job is spread."""
    if job.nodes:
        return job.nodes
    needed = max(-(-job.cpus // machine.get(VCORE, job.cpus or 1)), -(-job.gpus // machine.get(GPU, job.gpus or 1)), 1)
    return min(needed, MAX_TASKS_PER_EVENT // job.copies)


def _needs_anti_affinity(job: TraceJob, machine: Resources, node_count: int) -> bool:
    """Each task gets its own node. The rule slows a run, so it is left out where no node could hold two anyway."""
    if not job.nodes or job.nodes == 1 or job.nodes * job.copies > node_count:
        return False
    smallest = _split_evenly(job.cpus, job.memory, job.gpus, job.nodes)[-1][0]
    return all(2 * amount <= machine.get(name, 0) for name, amount in smallest.items())


def _anti_affinity(job_id: str) -> Constraints:
    members = Peers((Requirement("job", values=frozenset({job_id})),), _HOST_LABEL)
    return Constraints(Identity(labels={"job": job_id}), anti_affinity=(members,))


def _submissions(jobs: list[TraceJob], machine: Resources, node_count: int, gpu: str) -> list[Submit]:
    layouts: dict[object, tuple[list[tuple[Resources, int]], bool, bool]] = {}
    submissions = []
    for job in jobs:
        if not (layout := layouts.get(_size(job))):
            width = _node_count(job, machine)
            parts = [(part, n * job.copies) for part, n in _split_evenly(job.cpus, job.memory, job.gpus, width, gpu)]
            layout = layouts[_size(job)] = (
                parts,
                width > 1 or job.is_gang,
                _needs_anti_affinity(job, machine, node_count),
            )
        parts, is_gang, is_apart = layout
        tasks = [TaskGroup(part, count, job.priority, job.duration, job.time_limit) for part, count in parts]
        if job.gpu_models or is_apart:
            selector = {MODEL_LABEL: list(job.gpu_models)} if job.gpu_models else None
            constraints = _anti_affinity(job.id) if is_apart else None
            tasks = [replace(group, selector=selector, constraints=constraints) for group in tasks]
        queue, tags = _queue(job.queue)
        user, groups = _identity(job.user, job.group)
        submissions.append(Submit(job.id, tasks, queue, user, groups, tags, is_gang, at=job.submit))
    return submissions


def _split_evenly(cpus: int, memory: int, gpus: int, width: int, gpu: str = GPU) -> tuple[tuple[Resources, int], ...]:
    """Even parts with their counts. Whole CPUs and GPUs stay whole, so the first members may get one more."""
    splits = {}
    for name, amount in ((VCORE, cpus), (MEMORY, memory), (gpu, gpus)):
        step = 1 if amount % UNIT else UNIT
        each, over = divmod(amount // step, width)
        splits[name] = (each + bool(over), 0, step) if name == MEMORY else (each, over, step)
    edges = sorted({0, width, *(over for _, over, _ in splits.values())})
    parts = (
        (Resources({name: (each + (start < over)) * step for name, (each, over, step) in splits.items()}), end - start)
        for start, end in pairwise(edges)
    )
    return tuple((resources, count) for resources, count in parts if resources)


@lru_cache(maxsize=4096)
def _queue(written: str) -> tuple[str | None, dict[str, str]]:
    """The queue and the tags that lead to it, by a `provided` rule or by YuniKorn's default rule."""
    if not written:
        return None, {}
    name = re.sub(r"[^a-zA-Z0-9_:#/@.-]", _escape, normalize("NFKC", written))
    name = name if name.lower().startswith("root.") else name.replace(".", "_")[:64]
    return name, {"namespace": name}


@lru_cache(maxsize=4096)
def _identity(user: str, group: str) -> tuple[str, tuple[str, ...]]:
    return _account_name(user, "u") or "nobody", (_account_name(group, "g"),) if group else ()


def _account_name(written: str, prefix: str) -> str:
    """A name that ACLs and limits can hold."""
    name = re.sub(r"[^a-zA-Z0-9_.@-]", _escape, normalize("NFKC", written[:MAX_ID_LENGTH]))
    return name if re.match(r"[a-zA-Z_]|$", name) else prefix + name


def _escape(character: re.Match[str]) -> str:
    """Names that differ only outside ASCII must stay apart."""
    return "_" if character[0].isascii() else f"_{ord(character[0]):x}_"

"""Whether what a job asks for could ever be granted, and what it gets where it leaves the choice open."""

from contextlib import suppress

from msgspec.structs import replace

from moorage.config.policy import Policy
from moorage.engine.engine import Engine
from moorage.host.api.jobs import Owner, Request
from moorage.host.controller.submission import submission
from moorage.host.machine.node_monitor import NodeMonitor
from moorage.model.decisions import Reject
from moorage.model.errors import MoorageError
from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.model.resources import NOTHING
from moorage.model.runs import Run
from moorage.model.text.sentences import describe

MAX_DEFAULT_CPUS_PER_GPU = 8


def admit(
    policy: Policy, machine: NodeMonitor, request: Request, owner: Owner, *, any_time_limit: bool = False
) -> tuple[Request, str]:
    """The request with its defaults filled in, and the queue that it would join."""

    def start(cpus: float) -> Run:
        return _start_on_empty_machine(policy, machine, replace(request, cpus=cpus), owner, any_time_limit)

    uses_gpus = request.gpus or request.gpu_memory
    if uses_gpus and machine.error:
        raise MoorageError(machine.error)
    run = start(request.cpus or (0 if uses_gpus else 1))
    if not run.resources.get(VCORE):
        run = start(1)
        with suppress(MoorageError):  # A quota may allow the GPUs but not that many CPUs.
            run = start(_default_cpus(machine, run.resources.get(machine.gpus.resource, 0) / UNIT))
    cpus, memory = run.resources[VCORE] / UNIT, run.resources.get(MEMORY, 0) // UNIT
    return replace(request, cpus=cpus, memory=memory, time=run.spec.time_limit), run.queue


def _default_cpus(machine: NodeMonitor, gpus: float) -> int:
    """The GPUs' share of the machine's CPUs, so that data loaders can keep up and every GPU can still be used."""
    capacity = machine.healthy_node().capacity or NOTHING
    per_gpu = min(capacity.get(VCORE, 0) // UNIT // len(machine.gpus.numbers), MAX_DEFAULT_CPUS_PER_GPU)
    return max(1, int(per_gpu * gpus))


def _start_on_empty_machine(
    policy: Policy, machine: NodeMonitor, request: Request, owner: Owner, as_requested: bool
) -> Run:
    """A request that does not start there never will."""
    engine = Engine(policy)
    engine.apply(machine.healthy_node())
    job = submission(0, request, owner, machine.gpus.resource, at=0)
    job = replace(job, tasks=[replace(job.tasks[0], count=request.count if request.gang else 1)])
    for decision in engine.apply(replace(job, as_requested=as_requested)):
        if isinstance(decision, Reject):
            raise MoorageError(decision.reason)
    engine.schedule(0)
    if run := next(iter(engine.runs), None):
        return run
    explanation = engine.explain(job.id, look_ahead=False)
    causes = [describe(wait.cause) for wait in explanation.waits] if explanation else []
    raise MoorageError(" ".join(["the job was not queued.", *causes]))

"""Which configuration a workload runs under."""

from collections.abc import Mapping

from msgspec.json import encode
from msgspec.structs import replace

from moorage.config.load import load_policy
from moorage.config.policy import Policy
from moorage.model.events import Configure, Event, Submit
from moorage.model.resources import Resources
from moorage.simulator.input.workload import Workload


def default_config(guarantees: Mapping[str, Resources]) -> str:
    """The configuration of a workload that has none, with these queues declared."""
    queues = [{"name": name, "resources": {"guaranteed": size.quantities()}} for name, size in guarantees.items()]
    partition = {
        "nodesortpolicy": "least-fragmentation",
        "placementrules": [
            {"name": "provided", "create": True},
            {"name": "fixed", "value": "root.default", "create": True},
        ],
        "queues": [{"name": "root", "submitacl": "*", "queues": queues}],
    }
    return encode({"partitions": [partition]}).decode()


def configure(workload: Workload, policy: Policy | None) -> tuple[Policy | None, list[Event]]:
    """The policy to start with, and the events to apply. `policy` replaces all of the workload's own."""
    events = workload.events
    if policy:
        return policy, _with_groups([event for event in events if type(event) is not Configure], policy)
    first = next((event for event in events if type(event) is Configure), None)
    if first is None:
        return None if workload.is_recording else load_policy(default_config({})), events
    policy = load_policy(first.yaml, f"the first configuration in {workload.source}")
    if not workload.is_recording:
        events = _with_groups(events, policy)
    if next(event for event in events if type(event) in (Configure, Submit)) is first:
        return policy, [event for event in events if event is not first]
    return None, events


def _with_groups(events: list[Event], policy: Policy) -> list[Event]:
    """As on a live server, the resolver that the first configuration names gives groups to jobs that have none."""
    kinds = {partition.name.lower(): partition.resolver for partition in policy.partitions if partition.resolver}
    if not kinds:
        return events
    from moorage.config.resolvers import resolver_for

    resolvers = {name: resolver_for(kind) for name, kind in kinds.items()}

    def resolved(job: Submit) -> Submit:
        resolver = resolvers.get((job.partition or policy.main_partition.name).lower())
        return replace(job, groups=resolver.groups(job.user)) if resolver else job

    return [resolved(event) if type(event) is Submit and not event.groups else event for event in events]

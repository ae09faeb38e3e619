"""Gangs that are just a number of pods: those of a Job or another controller, and Kueue's pod groups."""

from msgspec import field

from moorage.kubernetes.api.objects import Metadata, Object, Part, Pod
from moorage.kubernetes.gangs.references import GANG, gang_request
from moorage.kubernetes.gangs.workload import MAX_MEMBERS, Workload
from moorage.model.errors import quoted

KUEUE_TOTAL = "kueue.x-k8s.io/pod-group-total-count"


class _Template(Part):
    metadata: Metadata = field(default_factory=Metadata)


class JobSize(Part):
    parallelism: int = 1
    completions: int | None = None

    @property
    def pods_at_once(self) -> int:
        return self.parallelism if self.completions is None else min(self.parallelism, self.completions)


class _JobSpec(JobSize):
    template: _Template = field(default_factory=_Template)


class _JobStatus(Part):
    succeeded: int = 0
    failed_indexes: str = ""
    """Such as `1,4-6`."""


class Job(Object):
    spec: _JobSpec = field(default_factory=_JobSpec)
    status: _JobStatus = field(default_factory=_JobStatus)

    @property
    def may_be_a_gang(self) -> bool:
        return any(request_of(metadata) for metadata in (self.metadata, self.spec.template.metadata))

    @property
    def pods_still_at_once(self) -> int:
        """How many pods the Job controller now wants."""
        spec, status = self.spec, self.status
        if spec.completions is None:
            return 0 if status.succeeded else spec.parallelism  # A work queue gets no new pod after a success.
        ranges = (each.split("-") for each in status.failed_indexes.split(",") if each)
        given_up = sum(int(bounds[-1]) - int(bounds[0]) + 1 for bounds in ranges)
        return min(spec.parallelism, spec.completions - status.succeeded - given_up)


def request_of(metadata: Metadata) -> str | None:
    return gang_request(metadata.labels, metadata.annotations)


def read_job(job: Job, request: str) -> Workload:
    """Raises ValueError, as all readers do."""
    minimum = job.pods_still_at_once
    if request != "true":
        minimum = min(minimum, _count(GANG, request, "`true`, `false` or a number"))
    if minimum > MAX_MEMBERS:
        raise ValueError(f"a gang may have at most {MAX_MEMBERS:,} members")
    return Workload(minimum=minimum, counts_succeeded=False)


def read_controlled(request: str) -> Workload:
    return Workload(minimum=_count(GANG, request, "a number, unless the pod is of a Job, JobSet or LeaderWorkerSet"))


def read_kueue_group(pod: Pod) -> Workload:
    return Workload(minimum=_count(KUEUE_TOTAL, pod.metadata.annotations.get(KUEUE_TOTAL, ""), "a number"))


def _count(key: str, text: str, expected: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise ValueError(f"{key} is {quoted(text)}; it must be {expected}")
    if len(text) > 10 or int(text) > MAX_MEMBERS:
        raise ValueError(f"{key} is {quoted(text)}; a gang may have at most {MAX_MEMBERS:,} members")
    return int(text)

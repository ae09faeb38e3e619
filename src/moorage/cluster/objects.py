"""The fields of Jobs and pods that the client reads, and what it stores on them."""

from datetime import UTC, datetime

import msgspec
from msgspec import Struct, field

from moorage.host.api.jobs import Request
from moorage.kubernetes.api.objects import Condition, Named, Object, Part
from moorage.model.errors import MoorageError

ID_LABEL = "moorage.io/job-id"
SUBMISSION = "moorage.io/submission"
INDEX = "batch.kubernetes.io/job-completion-index"
FAILURE_COUNT = "batch.kubernetes.io/job-index-failure-count"
DISRUPTION_COUNT = "batch.kubernetes.io/job-index-ignored-failure-count"
FORMAT_VERSION = 1


def object_name(job: int) -> str:
    """Of the Job, and of the Service and the ConfigMap that it may own."""
    return f"moorage-{job}"


class Submission(Struct, frozen=True):
    """What was submitted, as the Job's annotation has it."""

    version: int
    id: int
    token: str
    name: str
    user: str
    request: Request
    words: list[str]
    directory: str


class JobCondition(Condition):
    last_transition_time: datetime = datetime.fromtimestamp(0, UTC)


class JobSpec(Part):
    suspend: bool = False


class JobStatus(Part):
    conditions: tuple[JobCondition, ...] = ()
    completed_indexes: str = ""
    failed_indexes: str = ""


class BatchJob(Object):
    spec: JobSpec = field(default_factory=JobSpec)
    status: JobStatus = field(default_factory=JobStatus)

    def submission(self) -> Submission:
        try:
            found = msgspec.json.decode(self.metadata.annotations.get(SUBMISSION, ""), type=Submission)
        except msgspec.DecodeError as error:
            raise MoorageError(f"Job {self.key}: cannot read its annotation {SUBMISSION}: {error}") from None
        if found.version != FORMAT_VERSION:
            raise MoorageError(f"Job {self.key} was submitted by a newer Moorage")
        return found

    def end(self) -> JobCondition | None:
        """A Job also fails when its deletion takes its pods away, which does not count."""
        deleted = self.metadata.deletion_timestamp
        for each in self.status.conditions:
            if each.type in ("Complete", "Failed") and each.status == "True":
                return None if deleted and each.type == "Failed" and each.last_transition_time >= deleted else each
        return None


class StateDetail(Part):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerState(Part):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(Part):
    name: str
    state: ContainerState = field(default_factory=ContainerState)
    container_id: str = field(default="", name="containerID")


class PodSpec(Part):
    containers: tuple[Named, ...]
    node_name: str = ""


class PodStatus(Part):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class TaskPod(Object):
    """One start of one task. The command runs in the first container."""

    spec: PodSpec
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def position(self) -> int:
        """Its task's place among the job's tasks, from 0."""
        return self._number(INDEX)

    @property
    def retries(self) -> int:
        return self._number(FAILURE_COUNT)

    @property
    def restarts(self) -> int:
        return self.retries + self._number(DISRUPTION_COUNT)

    @property
    def is_finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def main(self) -> ContainerStatus:
        name = self.spec.containers[0].name
        return next((each for each in self.status.container_statuses if each.name == name), ContainerStatus(name))

    @property
    def has_started(self) -> bool:
        return bool(self.main.container_id and (self.main.state.running or self.main.state.terminated))

    def condition(self, kind: str, status: str) -> Condition | None:
        return next((each for each in self.status.conditions if (each.type, each.status) == (kind, status)), None)

    def _number(self, annotation: str) -> int:
        text = self.metadata.annotations.get(annotation, "")
        return int(text) if text.isdecimal() else 0

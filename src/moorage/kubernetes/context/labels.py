"""The labels and annotations that YuniKorn's users write, and which of them wins."""

from moorage.kubernetes.api.objects import Metadata, Pod

PREFIX = "yunikorn.apache.org/"
APP_ID = PREFIX + "app-id"
QUEUE = PREFIX + "queue"
USER_INFO = PREFIX + "user.info"
ALLOW_PREEMPTION = PREFIX + "allow-preemption"
TASK_GROUPS = PREFIX + "task-groups"
TASK_GROUP_NAME = PREFIX + "task-group-name"
GANG_PARAMETERS = PREFIX + "schedulingPolicyParameters"
PLACEHOLDER = "internal.yunikorn.apache.org/placeholder"
PLAIN_APP_ID = "applicationId"
PLAIN_QUEUE = "queue"
SPARK_APP_ID = "spark-app-selector"

ALIGNED = "moorage.io/numa-aligned"
AUTOSCALER_POD = "moorage.io/stand-in"

_UNIQUE_ENDING = "-uniqueautogen"


def task_name(pod: Pod) -> str:
    """The uid distinguishes a pod from an earlier one of the same name."""
    return f"{pod.metadata.name}.{pod.metadata.uid[:8]}"


def written_app_ids(metadata: Metadata) -> list[str]:
    """Every id that a pod gives, strongest first."""
    label = metadata.labels.get
    found = label(APP_ID), metadata.annotations.get(APP_ID), label(PLAIN_APP_ID), label(SPARK_APP_ID)
    return [value for value in found if value]


def written_queues(metadata: Metadata) -> list[str]:
    """Every queue that a pod asks for, strongest first."""
    found = metadata.labels.get(QUEUE), metadata.annotations.get(QUEUE), metadata.labels.get(PLAIN_QUEUE)
    return [value for value in found if value]


def generated_app_id(namespace: str, unique: bool) -> str:
    """The id of a pod that gives none. At admission there is no uid yet, so a unique id has a marker in its place."""
    return namespace[:26] + _UNIQUE_ENDING if unique else f"yunikorn-{namespace}-autogen"[:63]


def app_id(metadata: Metadata, unique: bool) -> str:
    written = written_app_ids(metadata)
    found = written[0] if written else generated_app_id(metadata.namespace, unique)
    return f"{found.removesuffix(_UNIQUE_ENDING)}-{metadata.uid}" if found.endswith(_UNIQUE_ENDING) else found

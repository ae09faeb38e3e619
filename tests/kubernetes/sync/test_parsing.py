"""How quantities, pods, annotations and ConfigMaps are read. None of this needs a server."""

import gzip
import json

import msgspec
import pytest

from moorage.kubernetes.api.objects import ConfigMap, Metadata, Pod
from moorage.kubernetes.api.pod_requests import pod_request
from moorage.kubernetes.api.quantity import amount_of
from moorage.kubernetes.context import labels
from moorage.kubernetes.context.settings import MAX_UNZIPPED_BYTES, read_settings
from moorage.kubernetes.gangs.task_groups import MalformedAnnotation, declared_roles, gang_parameters
from moorage.kubernetes.ha import checkpoint
from moorage.kubernetes.sync.job_grouper import JobOrigin
from moorage.model.errors import MoorageError
from moorage.model.events import Restore
from moorage.model.resources import Resources
from tests.kubernetes.support.helpers import Y, group


def read_pod(**fields):
    return msgspec.json.decode(json.dumps({"metadata": {}, **fields}), type=Pod)


def container(cpu, name="main", **fields):
    return {"name": name, "resources": {"requests": {"cpu": str(cpu)}, "limits": {"cpu": "99"}}, **fields}


def sidecar(cpu):
    return container(cpu, "sidecar", restartPolicy="Always")


def resized(allocated, actual, **status):
    state = {"name": "main", "allocatedResources": {"cpu": allocated}, "resources": {"requests": {"cpu": actual}}}
    return {"containerStatuses": [state], **status}


@pytest.mark.parametrize(
    ("text", "resource", "thousandths"),
    [
        ("0.5", "vcore", 500),
        ("100u", "vcore", 1),
        ("2e3", "vcore", 2_000_000),
        ("1.5Gi", "memory", 1536 * 2**20 * 1000),
        ("1E", "memory", 10**21),
        ("1500m", "memory", 2000),
        ("1e-999999999", "vcore", 1),
        ("1e999999999", "vcore", 10**63),
        pytest.param("9" * 100_000, "vcore", 10**63, id="very long"),
        ("+1k", "example.com/thing", 10**6),
    ],
)
def test_quantities(text, resource, thousandths):
    assert amount_of(text, resource) == thousandths


@pytest.mark.parametrize("text", ["", "-1", "1K", "1GB", "Gi", "1e", "1" * 100_000 + "x"], ids=lambda text: text[:9])
def test_what_is_no_quantity(text):
    with pytest.raises(ValueError, match=r"quantity|negative"):
        amount_of(text, "memory")


INFEASIBLE = [{"type": "PodResizePending", "reason": "Infeasible"}]
REQUESTS = {  # name: (spec, status, cores)
    "no requests": ({"containers": [{"name": "main"}]}, {}, 0),
    "containers add up": ({"containers": [container(1), container("500m")]}, {}, 1.5),
    "a large init container": ({"initContainers": [container(3), container(2)], "containers": [container(1)]}, {}, 3),
    "a sidecar counts once": ({"initContainers": [sidecar(4), container(2)], "containers": [container(1)]}, {}, 6),
    "a later sidecar": ({"initContainers": [container(4), sidecar(2)], "containers": [container(1)]}, {}, 4),
    "overhead": ({"containers": [container(1)], "overhead": {"cpu": "250m"}}, {}, 1.25),
    "pod level": ({"containers": [container(1)], "resources": {"requests": {"cpu": "3", "a.io/b": "1"}}}, {}, 3),
    "growing": ({"containers": [container(4)]}, resized("2", "2"), 4),
    "shrinking": ({"containers": [container(1)]}, resized("1", "2"), 2),
    "refused growth": ({"containers": [container(64)]}, resized("2", "2", conditions=INFEASIBLE), 2),
    "refused growth, older form": ({"containers": [container(64)]}, resized("2", "2", resize="Infeasible"), 2),
}


@pytest.mark.parametrize(("spec", "status", "cores"), REQUESTS.values(), ids=REQUESTS)
def test_the_request_of_a_pod(spec, status, cores):
    assert pod_request(read_pod(spec=spec, status=status)) == Resources.parse({"vcore": cores, "pods": 1})


def test_a_request_past_63_bits_stays_huge():
    assert pod_request(read_pod(spec={"containers": [container("9E"), container("9E")]}))["vcore"] == 2**63 - 1


def test_the_strongest_id_and_queue_win():
    metadata = Metadata(
        namespace="team-a",
        labels={Y + "app-id": "1", "applicationId": "3", "spark-app-selector": "4", Y + "queue": "", "queue": "c"},
        annotations={Y + "app-id": "2", Y + "queue": "b"},
    )
    assert labels.written_app_ids(metadata) == ["1", "2", "3", "4"]
    assert labels.written_queues(metadata) == ["b", "c"]


def test_generated_ids():
    metadata = Metadata(namespace="team-a", uid="u-1")
    assert labels.app_id(metadata, unique=False) == "yunikorn-team-a-autogen"
    assert labels.app_id(metadata, unique=True) == "team-a-u-1"
    metadata.labels["applicationId"] = labels.generated_app_id("team-a", unique=True)
    assert labels.app_id(metadata, unique=False) == "team-a-u-1"


def roles_in(text):
    return declared_roles(read_pod(metadata={"annotations": {Y + "task-groups": text}}))


def test_task_groups_as_people_and_operators_write_them():
    written = [
        {"Name": "a", "MINMEMBER": 2, "minResource": {"cpu": 1}, "labels": {"Name": "x"}, "affinity": None, "new": 1},
        {"name": "b", "minMember": 1, "minResource": {}, "tolerations": [{"Key": "gpu", "Operator": "Exists"}]},
        group("scaled-to-zero", 0),
    ]
    roles = roles_in(json.dumps(written, indent=2))
    assert list(roles) == ["a", "b"]
    assert (roles["a"].min_member, roles["a"].requests, roles["a"].labels) == (2, {"cpu": "1"}, {"Name": "x"})
    assert roles["b"].tolerations == [{"key": "gpu", "operator": "Exists"}]


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("[{", "truncated"),
        ("[" * 100_000, "too deeply"),
        ([{"name": "a", "minResource": {}}], "minMember"),
        ([group("a", -1)], ">= 0"),
        ([group("a", 1, cpu="-1")], "negative"),
        ([group("a", 1, memory="4GB")], "memory: `4GB`"),
        ([group("a", 1, pods="1")], "`pods`"),
        ([group("a", 1, vcore="1")], "same resource"),
        ([group("a", 1), group("a", 2)], "two groups"),
        ([group("a", 16, memory="1Ei")], "63 bits"),
        ([group("a", 15_000), group("b", 15_000)], "at most 20,000"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_malformed_task_groups_name_the_cause(written, cause):
    with pytest.raises(MalformedAnnotation, match=cause):
        roles_in(written if isinstance(written, str) else json.dumps(written))


@pytest.mark.parametrize(
    ("text", "style", "timeout", "ignored"),
    [
        ("", "soft", 900, []),
        ("placeholderTimeoutInSeconds=60  gangSchedulingStyle=Hard", "hard", 60, []),
        ("placeholderTimeoutInSeconds=0 gangSchedulingStyle=hard", "soft", 900, ["gangSchedulingStyle=hard"]),
    ],
)
def test_gang_parameters(text, style, timeout, ignored):
    gang, words = gang_parameters(read_pod(metadata={"annotations": {Y + "schedulingPolicyParameters": text}}))
    assert (gang.style, gang.timeout, words) == (style, timeout, ignored)


def settings_from(data=None, binary=None, defaults=None):
    maps = {"yunikorn-defaults": ConfigMap(Metadata(), defaults or {})}
    return read_settings(maps | {"yunikorn-configs": ConfigMap(Metadata(), data or {}, binary or {})})


def test_the_administrators_map_wins_key_by_key_and_gzip_beats_text():
    settings = settings_from(
        defaults={"service.policyGroup": "mine", "service.volumeBindTimeout": "1m30s", "kubernetes.qps": "5"},
        data={"kubernetes.qps": " 7\n", "mine.yaml": "plain", "service.dispatchTimeout": "ignored"},
        binary={"mine.yaml.GZ": gzip.compress(b"\xef\xbb\xbfzipped")},
    )
    assert (settings.volume_bind_timeout, settings.qps, settings.queues_yaml) == (90, 7, "zipped")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"plain",
        gzip.compress(b"x" * 999)[:-9],
        gzip.compress(b"\xff"),
        gzip.compress(bytes(MAX_UNZIPPED_BYTES + 1)),
    ],
    ids=["empty", "not gzip", "cut short", "not text", "too large"],
)
def test_a_corrupt_gzip_value_is_never_skipped(content):
    with pytest.raises(MoorageError, match=r"yunikorn-configs: cannot read queues\.yaml\.gz"):
        settings_from(binary={"queues.yaml.gz": content})


def test_a_bad_setting_is_named_with_its_map():
    with pytest.raises(MoorageError, match=r"yunikorn-defaults: service\.disableGangScheduling is `yes`"):
        settings_from(defaults={"service.disableGangScheduling": "yes"})


def test_a_list_of_scheduler_names_must_hold_one():
    with pytest.raises(MoorageError, match="schedulerNames is `,`; write one or more names"):
        settings_from(defaults={"service.schedulerNames": ","})


def test_a_checkpoint_too_large_for_a_lease_keeps_deadlines_and_the_oldest_jobs():
    origins = [JobOrigin(f"ns/{n * 7919**5:x}", n, f"driver.{n**5:x}", None, "user1", ()) for n in range(40_000)]
    text = checkpoint.encode(checkpoint.Checkpoint(Restore(at=5, over_quota_since={"root.a": 1}), origins, {"a": "b"}))
    kept = checkpoint.decode(text)
    assert len(text) <= checkpoint.MAX_BYTES
    assert (kept.engine.over_quota_since, kept.settings) == ({"root.a": 1}, {"a": "b"})
    assert len(kept.jobs) > 1000
    assert kept.jobs == origins[: len(kept.jobs)]
    assert checkpoint.decode("2" + text[1:]) is checkpoint.decode("1:garbage") is None

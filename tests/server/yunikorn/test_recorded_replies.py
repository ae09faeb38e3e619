"""Our replies against those recorded from YuniKorn, 66 s into the same workload."""

import json

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from moorage.server.http.settings import DriverInfo
from tests.server.support.harness import Server
from tests.support import CASES

# What names an item of a list, whose order is arbitrary.
IDENTITIES = (
    *("applicationID", "allocationKey", "nodeID", "queuename", "queuePath", "userName", "groupName"),
    *("bucketName", "applicationState", "name", "Name", "Limit", "limit", "type"),
)
# Values that belong to the recorded run, or that are our own words.
OWN = {
    "message",
    "description",
    "rejectedMessage",
    "count",
    "clusterId",
    "rmId",
    "si/node-partition",
    "allocationDelay",
}
OWN |= {"InstanceUUID", "HighestID", "lastOccurrence", "timestamp", "time", "Checksum", "checksum"}


@pytest.fixture(scope="module")
def cases():
    return CASES / "rest"


@pytest.fixture(scope="module")
def server(cases):
    lines = [json.loads(line) for line in (cases / "workload.jsonl").read_text().splitlines()]
    with Server(driver=DriverInfo(extra=lambda: {"log.level": "PANIC"})) as server:
        for line in sorted([*lines, {"at": 4, "type": "finish", "job": "lint"}], key=lambda line: line["at"]):
            server.apply(line, at=line["at"])
        server.apply(at=66)
        yield server


def differences(theirs, ours, place=""):
    """Whatever YuniKorn says that we leave out or say otherwise."""
    if isinstance(theirs, dict):
        for key in theirs:
            if key not in ours:
                yield f"{place}/{key} is missing"
            elif key in OWN or key.endswith("Time"):
                assert type(ours[key]) is type(theirs[key]), f"{place}/{key}"
            else:
                yield from differences(theirs[key], ours[key], f"{place}/{key}")
    elif isinstance(theirs, list) and theirs and isinstance(theirs[0], dict):
        for item in theirs:
            key = next((key for key in IDENTITIES if key in item), None)
            match = next((other for other in ours if other.get(key) == item.get(key)), None)
            if match:
                yield from differences(item, match, f"{place}[{item.get(key)}]")
            elif "queuePath" not in item or "resourceUsage" in item:
                yield f"{place} lacks {item}"
    elif (sorted(theirs) != sorted(ours)) if isinstance(theirs, list) else theirs != ours:
        yield f"{place} is {ours!r}, not {theirs!r}"


def test_every_recorded_route_has_the_status_fields_and_values(server, cases):
    found = []
    for title, case in json.loads((cases / "index.json").read_text()).items():
        path, _, note = title.partition(" ")
        if "stream" in path:
            continue
        reply = server.request(path) if note else server.request(path, Accept="application/json")
        assert (reply.status, reply.headers["Content-Type"]) == (case["status"], case["content_type"]), title
        recorded = (cases / case["file"]).read_text()
        if case["file"].endswith((".json", ".yaml")) and "/events/" not in path and "health" not in path:
            read = yaml.safe_load if note else json.loads
            found += differences(read(recorded), read(reply.body), path)
    assert not found, "\n".join(found)


def test_the_checksum_is_yunikorns(server, cases):
    ours = server.request("/ws/v1/config", Accept="application/json").json()
    assert ours["Checksum"] == json.loads((cases / "config.json").read_text())["Checksum"]


def test_job_and_allocation_events_are_those_recorded(server, cases):
    def logged(batch):
        return {
            json.dumps(
                {key: value for key, value in record.items() if key not in ("timestampNano", "message")}, sort_keys=True
            )
            for record in batch["EventRecords"]
            if record["type"] in (2, 3, 4) and record.get("eventChangeDetail") not in (100, 403)
            if record["objectID"] not in ("~fence", "trespass")
        }

    assert logged(json.loads((cases / "events-batch.json").read_text())) <= logged(server.get("/ws/v1/events/batch"))


def test_health_check_has_the_recorded_fields(server, cases):
    theirs, ours = json.loads((cases / "healthcheck.json").read_text()), server.get("/ws/v1/scheduler/healthcheck")
    assert ours.keys() == theirs.keys()
    assert ours["HealthChecks"][0].keys() == theirs["HealthChecks"][0].keys()
    assert ours["Healthy"]


def test_scheduler_and_queue_gauges_have_the_recorded_values(server, cases):
    def series(text):
        return {
            (sample.name, *sorted(sample.labels.items())): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name.endswith(("queue_resource", "node_usage_total", "application_total", "submission_total"))
        }

    theirs, ours = series((cases / "metrics.txt").read_text()), series(server.request("/ws/v1/metrics").body.decode())
    assert len(theirs) > 80
    assert {key: ours.get(key, 0) for key in theirs} == theirs

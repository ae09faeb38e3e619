"""The parts of `/ws/v1` that the recorded replies do not reach."""

import json

import pytest

from moorage.server.http import responses
from moorage.server.telemetry import event_log
from moorage.server.yunikorn import events
from tests.server.support.harness import GPU, TWO_TEAMS, Server, config, job

DEFAULT = "/ws/v1/partition/default"


def open_stream(server, query=""):
    connection = server.connect()
    connection.request("GET", f"/ws/v1/events/stream{query}")
    return connection, connection.getresponse()


def test_a_batch_is_paged_by_event_number(busy):
    whole = busy.get("/ws/v1/events/batch")
    assert whole["HighestID"] - whole["LowestID"] + 1 == len(whole["EventRecords"])
    assert busy.get("/ws/v1/events/batch?start=5&count=3")["EventRecords"] == whole["EventRecords"][5:8]
    assert busy.get("/ws/v1/events/batch?start=99999")["EventRecords"] == []
    assert busy.request("/ws/v1/events/batch?start=-1").status == 400
    assert sum(record.get("eventChangeDetail") == 501 for record in whole["EventRecords"]) == 2


def test_a_long_batch_is_cut_short(busy, monkeypatch):
    monkeypatch.setattr(events, "MAX_BATCH", 4)
    assert [len(busy.get(f"/ws/v1/events/batch{query}")["EventRecords"]) for query in ("", "?count=9")] == [4, 4]


def test_a_stream_replays_and_then_follows(busy):
    batch = busy.get("/ws/v1/events/batch")
    _, stream = open_stream(busy, "?count=2")
    lines = [json.loads(stream.readline()) for _ in range(3)]
    assert lines == [{"InstanceUUID": batch["InstanceUUID"]}, *batch["EventRecords"][-2:]]
    busy.apply(job("fresh"))
    assert json.loads(stream.readline())["objectID"] == "fresh"


@pytest.mark.parametrize("limit", ["MAX_STREAMS_PER_CLIENT", "MAX_STREAMS"])
def test_streams_are_limited_and_freed_on_leaving(empty, monkeypatch, limit):
    monkeypatch.setattr(events, limit, 2)
    streams = [open_stream(empty) for _ in range(3)]
    assert [stream.status for _, stream in streams] == [200, 200, 503]
    streams[0][0].close()
    while open_stream(empty)[1].status == 503:
        pass


def test_a_stream_that_falls_out_of_the_event_log_ends(monkeypatch):
    monkeypatch.setattr(event_log, "MAX_ENTRIES", 50)
    with Server() as server:
        _, stream = open_stream(server)
        server.apply(config(TWO_TEAMS), job("array", count=200))
        assert len(stream.read().splitlines()) == 1
        batch = server.get("/ws/v1/events/batch")
    assert len(batch["EventRecords"]) == 50 < batch["LowestID"]


def test_a_client_that_stops_reading_is_dropped_and_scheduling_goes_on(busy, monkeypatch):
    monkeypatch.setattr(responses, "STALL_SECONDS", 0.05)
    monkeypatch.setattr(events, "MAX_STREAMS", 1)
    busy.apply(job("a" * 1000, count=10_000))
    stalled = open_stream(busy, "?count=100000")
    while open_stream(busy)[1].status == 503:
        pass
    busy.apply({"type": "cancel", "job": "train"})
    assert busy.get("/api/v1/jobs/sweep")["running"] == 4
    stalled[0].close()


def test_the_health_check_runs_the_invariant_checker(busy):
    assert busy.get("/ws/v1/scheduler/healthcheck")["Healthy"]
    busy.engine.partitions["default"].tree.root.used += 1
    busy.apply(job("more"), at=140)
    report = busy.get("/ws/v1/scheduler/healthcheck")
    assert not report["Healthy"]
    assert "root" in report["HealthChecks"][0]["DiagnosisMessage"]


@pytest.mark.parametrize(
    ("body", "reason"), [(TWO_TEAMS.encode(), ""), (b"partitions: [{nmae: x}]", "line 1"), (b"\xff", "utf-8")]
)
def test_validation_answers_200_either_way(empty, body, reason):
    reply = empty.request("/ws/v1/validate-conf", body)
    assert (reply.status, reply.json()["allowed"]) == (200, not reason)
    assert reason in reply.json()["reason"]


def test_the_configuration_that_is_shown_loads_again(busy):
    shown = busy.request("/ws/v1/config").body.partition(b"deadlock")[0]
    assert busy.request("/ws/v1/validate-conf", shown).json()["allowed"]


def test_an_allocation_has_its_real_time_and_delay(busy):
    (allocation,) = busy.get(f"{DEFAULT}/application/train")["allocations"]
    assert [allocation[field] // 10**9 for field in ("requestTime", "allocationTime", "allocationDelay")] == [
        20,
        50,
        30,
    ]


def test_an_overcommitted_node_counts_as_full(busy):
    busy.apply(job("found", gpus=4, node="node1"))
    (partition,) = busy.get("/ws/v1/scheduler/node-utilizations")
    gpus = next(each for each in partition["utilizations"] if each["type"] == GPU)
    assert gpus["utilization"][-1]["nodeNames"] == ["node1"]
    assert busy.get(f"{DEFAULT}/node/node1")["available"][GPU] == -4


def test_placeholders_are_listed(empty):
    holds = [{"resources": {"vcore": 1}, "count": 3, "role": "worker", "hold": True}]
    empty.apply(config(TWO_TEAMS), {"type": "node", "id": "node1", "capacity": {"vcore": 8}})
    empty.apply(job("gang") | {"gang": True, "tasks": holds})
    empty.apply(job("gang") | {"tasks": [{"resources": {"vcore": 1}, "role": "worker", "name": "pod"}]})
    application = empty.get(f"{DEFAULT}/application/gang")
    assert application["placeholderData"] == [
        {"taskGroupName": "worker", "count": 3, "minResource": {"vcore": 1000}, "replaced": 1}
    ]
    assert sum(allocation.get("placeholder", False) for allocation in application["allocations"]) == 2


def test_history_has_a_count_for_each_minute_of_the_last_day(busy):
    busy.apply({"type": "cancel", "job": "later"}, {"type": "cancel", "job": "sweep"}, at=130)
    busy.apply(at=250)
    assert [point["totalContainers"] for point in busy.get("/ws/v1/history/containers")] == ["3", "3", "1", "1"]
    busy.apply(at=200_000)
    assert [point["totalApplications"] for point in busy.get("/ws/v1/history/apps")] == ["1"] * 1440


def test_the_debug_routes_are_where_the_redirects_point(busy):
    dump, stack = (busy.request(f"/ws/v1/{name}") for name in ("fullstatedump", "stack"))
    assert dump.status == stack.status == 301
    assert len(busy.get(dump.headers["Location"])["applications"]) == 4
    assert b"history.py" in busy.request(stack.headers["Location"]).body

"""`/api/v1`, and the commands that read it."""

import gzip
import json
from urllib.parse import quote

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.engine.views import job_batches
from moorage.runtime import whatif
from moorage.server.api.client import Remote
from moorage.server.http.responses import json_chunks
from tests.server.support.harness import GPU, job
from tests.support import moorage


def ids(page):
    return [item["id"] for item in page["items"]]


def test_queues_show_use_against_guarantee_and_maximum(busy):
    root, team_a, team_b = busy.get("/api/v1/queues")["items"]
    assert (root["max"][GPU], root["used"][GPU], root["running_jobs"]) == ("4", "4", 2)
    assert [team_a[field][GPU] for field in ("used", "guaranteed", "max", "pending")] == ["2", "2", "4", "4"]
    assert (team_a["waiting_tasks"], team_b["waiting_tasks"]) == (3, 0)


@pytest.mark.parametrize(
    ("query", "expected"),
    {
        "": ["later", "train", "sweep", "lost"],
        "state=waiting": ["later", "sweep"],
        "state=running": ["train", "sweep"],
        "state=finished": ["lost"],
        "state=active&user=user1": ["later", "sweep"],
        "queue=ROOT.team-b": ["train"],
        "queue=root.team": [],
        "search=SWE+team-a": ["sweep"],
        "search=&state=&offset=1&limit=2": ["train", "sweep"],
    }.items(),
)
@pytest.mark.parametrize("batch", [job_batches.BATCH_JOBS, 1, 2])
def test_jobs_are_filtered_and_paged(busy, monkeypatch, query, expected, batch):
    monkeypatch.setattr(job_batches, "BATCH_JOBS", batch)
    assert ids(busy.get(f"/api/v1/jobs?{query}")) == expected


def test_a_search_follows_a_job_that_is_moved_or_renamed(busy):
    assert ids(busy.get("/api/v1/jobs?search=team-b")) == ["train"]
    busy.apply({"type": "update-job", "job": "later", "queue": "root.team-b"})
    assert ids(busy.get("/api/v1/jobs?search=team-b")) == ["later", "train"]
    busy.apply(job("sweep") | {"tags": {"name": "ablation"}})
    assert ids(busy.get("/api/v1/jobs?search=ablation")) == ["sweep"]


def test_a_job_is_found_by_the_name_its_user_gave_it(busy):
    busy.apply(job("7") | {"tags": {"name": "ablation", "note": "hunter2"}})
    reply = busy.request("/api/v1/jobs?search=ablat")
    assert ids(reply.json()) == ["7"]
    assert b"hunter2" not in reply.body


@pytest.mark.parametrize("in_place", [whatif._MAX_RECORDS_WITHOUT_FORK, 0])
def test_an_explanation_has_the_cause_and_the_expected_start(busy, monkeypatch, in_place):
    monkeypatch.setattr(whatif, "_MAX_RECORDS_WITHOUT_FORK", in_place)
    explanation = busy.get("/api/v1/jobs/sweep/explanation")
    assert (explanation["at"], explanation["place_in_line"]) == (100, 1)
    assert explanation["waits"][0]["cause"]["type"] == "no-room"
    assert explanation["waits"][0]["expected_start"] == 650


def test_a_node_says_who_holds_each_device(busy):
    node = busy.get("/api/v1/nodes/node1")
    assert sorted(holder["job"] for device in node["devices"] for holder in device["holders"]) == [
        *("sweep", "sweep", "train", "train")
    ]
    assert sum(holder["amount"] for numa in node["numa"] for holder in numa["holders"]) == 3
    assert busy.get("/api/v1/nodes/node1/tasks")["total"] == 3


def test_shares_and_foreign_use_of_devices_are_shown(busy):
    busy.apply(
        {"type": "cancel", "job": "sweep"}, {"type": "cancel", "job": "later"}, {"type": "cancel", "job": "train"}
    )
    busy.apply({"type": "foreign", "id": "miner", "node": "node1", "devices": ["gpu3"]}, job("nb", gpus=0.25, count=2))
    holders = [device["holders"] for device in busy.get("/api/v1/nodes/node1")["devices"] if device["holders"]]
    assert [[(holder["job"], holder["amount"]) for holder in each] for each in holders] == [
        [("nb", 0.25), ("nb", 0.25)],
        [(None, 1)],
    ]


def test_evictions_say_for_whom_and_why(busy):
    evictions = busy.get("/api/v1/evictions?job=train")["items"]
    assert [(e["at"], e["job"], e["cause"], e["queue"]) for e in evictions] == [
        (50, "sweep", "guarantee", "root.team-b")
    ] * 2
    assert busy.get("/api/v1/evictions?job=later")["total"] == 0


def test_use_over_time_follows_the_queues(busy):
    samples = busy.get("/api/v1/usage")
    assert [(sample["at"], sample["used"].get("root.team-a", {}).get(GPU)) for sample in samples] == [
        (0, None),
        (10, "4"),
        (50, "2"),
    ]


@pytest.mark.parametrize("name", ["space/app", "{braces}", "100%", "a?b#c", "größe", "a%2Fb"])
def test_any_id_has_an_address(busy, name):
    busy.apply(job(name))
    assert Remote(busy.url).explanation(name).job == name
    assert busy.get(f"/ws/v1/partition/default/application/{quote(name, safe='')}")["applicationID"] == name
    assert busy.request(f"/jobs/{quote(name, safe='')}").status == 200


@pytest.mark.parametrize(
    ("path", "status", "word"),
    [
        ("jobs?limit=1001", 400, "limit"),
        ("nodes?limit=251", 400, "limit"),
        ("jobs?offset=-1", 400, "offset"),
        ("jobs?state=asleep", 400, "asleep"),
        ("jobs/nobody", 404, "nobody"),
        ("nodes/nowhere", 404, "nowhere"),
        ("queues?partition=other", 404, "Partition"),
        ("usage?seconds=nan", 400, "seconds"),
    ],
)
def test_an_error_names_its_cause(busy, path, status, word):
    reply = busy.request(f"/api/v1/{path}")
    assert reply.status == status
    assert word in reply.json()["message"]


def test_a_long_reply_is_whole_and_compressed_on_request(busy):
    busy.apply(job("array", count=3000))
    reply = busy.request("/ws/v1/partition/default/application/array", Accept_Encoding="gzip")
    assert len(json.loads(gzip.decompress(reply.body))["requests"]) == 3000


@settings(max_examples=50)
@given(
    st.recursive(
        st.none(), lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from('a"{'), inner), max_leaves=8
    )
)
def test_json_in_chunks_is_the_same_json(value):
    def lazy(part, may=True):
        if isinstance(part, dict):
            return {name: lazy(each, may and isinstance(each, list)) for name, each in part.items()}
        return iter([lazy(each) for each in part]) if may and isinstance(part, list) else part

    assert json.loads(b"".join(json_chunks(lazy(value)))) == value


def test_the_client_reads_more_than_a_page(busy):
    busy.apply(*(job(f"many{n}") for n in range(1200)))
    page = Remote(busy.url).jobs(limit=5000, search="many")
    assert len({view.id for view in page.items}) == page.total == 1200


def test_read_commands_work_against_a_remote_server_and_keep_escapes_as_text(busy):
    name = "x\x1b[2J<b>"
    busy.apply(job(name))
    jobs, queues, why = (moorage(*words, "--server", busy.url) for words in (["jobs"], ["queues"], ["why", name]))
    assert "x\\x1b[2J<b>" in jobs.stdout
    assert "team-b" in queues.stdout
    assert "x\\x1b[2J<b>" in why.stdout
    assert "\x1b" not in jobs.stdout + why.stdout


def test_schemathesis_finds_no_error_and_no_reply_outside_the_description(busy):
    description = busy.get("/api/v1/openapi.json")
    for path in description["paths"].values():
        for parameter in next(iter(path.values()))["parameters"]:
            if parameter["in"] == "path":
                parameter["schema"] = {"anyOf": [{"enum": ["sweep", "lost", "node1"]}, parameter["schema"]]}
    statuses = set()
    for operation in schemathesis.openapi.from_dict(description).get_all_operations():
        cases = [operation.ok().as_strategy(mode) for mode in schemathesis.GenerationMode]

        @settings(max_examples=12)
        @given(st.one_of(cases))
        def check(case):
            checks = [schemathesis.checks.not_a_server_error, schemathesis.checks.response_schema_conformance]
            statuses.add(case.call_and_validate(base_url=busy.url, checks=checks).status_code)

        check()
    assert {200, 400, 404} <= statuses

"""Previews and dry runs, which ask a copy of the live engine."""

import json
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from moorage.cli.preview import describe_dry_run
from moorage.engine import preview
from moorage.model.codec import decoder
from moorage.model.decisions import Place, Preempt
from moorage.model.views import DryRun
from moorage.runtime import forked
from moorage.server.api.client import Remote
from tests.server.support.harness import TWO_TEAMS, config, gpu_node, job
from tests.support import eventually, moorage

TEAM_A = "resources: {guaranteed: {nvidia.com/gpu: 2}, max: {nvidia.com/gpu: 4}}"
CUT = TWO_TEAMS.replace(
    TEAM_A, "resources: {max: {nvidia.com/gpu: 1}}\n            properties: {quota.preemption.delay: 5m}", 1
)


def dry_run(server, line):
    reply = server.request("/api/v1/previews/job", json.dumps(line | {"at": 0}))
    assert reply.status == 200, reply.body
    return decoder(DryRun).decode(reply.body)


def test_the_same_configuration_changes_nothing(busy):
    difference = Remote(busy.url).preview(TWO_TEAMS + "# A comment\n", 86_400)
    assert (difference.starts, difference.delays, difference.evictions, difference.until) == ([], [], [], 86_500)


def test_a_preview_leaves_no_trace_and_then_comes_true(busy):
    before = busy.get("/debug/fullstatedump"), busy.get("/ws/v1/events/batch")
    difference = Remote(busy.url).preview(CUT, 1000)
    assert (busy.get("/debug/fullstatedump"), busy.get("/ws/v1/events/batch")) == before
    assert [(victim.at, victim.job, victim.cause) for victim in difference.evictions] == [(400, "sweep", "quota")]
    assert [(start.at, start.job, start.tasks) for start in difference.delays] == [(650, "sweep", 2)]

    decided = []
    busy.runtime.listeners.append(lambda _, decisions: decided.extend(decisions))
    busy.apply(config(CUT))
    busy.apply(at=600)
    assert [decision for decision in decided if isinstance(decision, Preempt | Place)] == difference.evictions


def test_a_raised_maximum_shows_what_would_start(empty):
    empty.apply(config(CUT), gpu_node("node1"), job("sweep", count=3))
    (start,) = Remote(empty.url).preview(TWO_TEAMS, 60).starts
    assert (start.at, start.job, start.queue, start.tasks, start.nodes) == (0, "sweep", "root.team-a", 2, ("node1",))


def test_a_renamed_queue_is_one_closed_and_one_added(busy):
    difference = Remote(busy.url).preview(TWO_TEAMS.replace("team-b", "team-c"), 0)
    assert (difference.removed_queues, difference.added_queues) == (["root.team-b"], ["root.team-c"])


def test_a_preview_is_bounded_in_length_and_in_work(empty, monkeypatch):
    monkeypatch.setattr(preview, "MAX_DECISIONS", 40)
    monkeypatch.setattr(preview, "MAX_ENTRIES", 2)
    empty.apply(config(CUT), gpu_node("node1"), job("sweep", count=1000, time_limit=10))
    difference = Remote(empty.url).preview(TWO_TEAMS, 86_400)
    assert difference.until < 100
    assert len(difference.starts) == 2 <= difference.omitted


def test_previews_at_once_are_limited(empty, monkeypatch, tmp_path):
    def run_until_told(work, pipe):
        run_child(lambda: eventually((tmp_path / "go").exists) and work(), pipe)

    def status():
        return empty.request("/api/v1/previews/config", TWO_TEAMS).status

    run_child = forked._run_child
    monkeypatch.setattr(forked, "_run_child", run_until_told)
    with ThreadPoolExecutor(forked.MAX_FORKS + 1) as pool:
        replies = as_completed([pool.submit(status) for _ in range(forked.MAX_FORKS + 1)])
        refused = next(replies).result()
        (tmp_path / "go").touch()
        assert [refused, *(reply.result() for reply in replies)] == [429, *[200] * forked.MAX_FORKS]
    assert status() == 200


def test_the_command_prints_what_would_happen(busy, tmp_path):
    (path := tmp_path / "queues.yaml").write_text("\ufeff" + CUT, newline="\r\n")
    printed = moorage("config", "preview", path, "--server", busy.url).stdout
    assert "in 5 min  sweep" in printed.partition("Would be evicted")[2]
    assert "Nothing was changed" in printed


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TWO_TEAMS.replace("guaranteed", "guarantee"), "queues.yaml, line 10"),
        (TWO_TEAMS.replace(TEAM_A, "queues: [{name: child}]", 1), "would be refused"),
    ],
)
def test_the_command_says_why_a_file_would_be_refused(busy, tmp_path, text, words):
    (path := tmp_path / "queues.yaml").write_text(text)
    result = moorage("config", "preview", path, "--server", busy.url)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr


def test_a_dry_run_that_fits_names_its_node_and_devices(empty):
    empty.apply(config(TWO_TEAMS), gpu_node("node1"))
    assert describe_dry_run(dry_run(empty, job("trial", gpus=2))) == [
        "Would start now in root.team-a on node1 with gpu0, gpu1."
    ]
    assert empty.get("/api/v1/jobs")["total"] == 0


def test_a_dry_run_waits_for_time_limits(busy):
    answer = dry_run(busy, job("trial", "root.team-b", time_limit=10))
    assert answer.start.at == 650
    assert answer.explanation.waits[0].cause.shortages


def test_a_dry_run_names_its_victims(empty):
    empty.apply(config(TWO_TEAMS), gpu_node("node1"), job("sweep", count=4))
    first, *_, last = describe_dry_run(dry_run(empty, job("trial", "root.team-b")))
    assert first.startswith("Would start in 30 s")
    assert last == "It would evict sweep."


def test_a_dry_run_says_when_it_cannot_tell_or_would_be_rejected(busy):
    assert "can never start" in " ".join(describe_dry_run(dry_run(busy, job("trial", gpus=5))))
    assert describe_dry_run(dry_run(busy, job("trial", "root.nowhere")))[0].startswith("Would be rejected")


@pytest.mark.parametrize("line", [job("sweep"), job("x", count=0), job("x", count=100_001), job("x", node="node1")])
def test_a_dry_run_refuses_what_is_no_new_job(busy, line):
    assert busy.request("/api/v1/previews/job", json.dumps(line | {"at": 0})).status == 400

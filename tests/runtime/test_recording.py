"""A recording replays, through `moorage simulate`, to the decisions that were made live."""

import asyncio
import json
import os
import random
from pathlib import Path

import pytest

from moorage.config.load import load_policy
from moorage.engine.engine import Engine
from moorage.model.codec import event_from
from moorage.model.decisions import Preempt
from moorage.model.errors import MoorageError
from moorage.model.events import Requeue
from moorage.runtime import loop
from moorage.runtime.recording import Recorder, decisions_path
from tests.support import moorage

CONFIG = """
partitions:
  - name: default
    placementrules: [{name: tag, value: Team}]
    queues:
      - name: root
        submitacl: '*'
        properties: {preemption.delay: 5s}
        queues:
          - {name: a, resources: {guaranteed: {vcore: 2}}}
          - {name: b, resources: {guaranteed: {vcore: 8}}, properties: {application.sort.policy: user-fair}}
"""


def record(path, **options):
    """Run a live loop in which events cut into bursts, and victims leave late."""
    rng, now = random.Random(3), 1.8e9

    async def play():
        nonlocal now
        runtime = loop.Runtime(Engine(load_policy(CONFIG)), lambda: now)
        recorder, victims = Recorder(path, runtime.engine, **options), []
        runtime.listeners += [recorder, lambda _, made: victims.extend(d for d in made if isinstance(d, Preempt))]
        scheduling = asyncio.create_task(runtime.run())
        for step in range(400):
            now += rng.random() * 3
            if step % 100 == 0:
                line = {"type": "node", "id": f"node{step}", "capacity": {"vcore": 4}}
            elif rng.random() < 0.3:
                line = {"type": "finish", "job": f"job{rng.randrange(step)}"}
            else:
                tasks = [{"resources": {"vcore": rng.choice([0.5, 1, 3])}, "count": 3, "time_limit": 50}]
                tags = {"team": "a" if step < 150 else rng.choice("ab"), "api-key": "hunter2"}
                line = {"type": "job", "id": f"job{step}", "tasks": tasks, "tags": tags, "user": f"user{step % 3}"}
            runtime.apply(event_from(line | {"at": runtime.now()}))
            if victims and rng.random() < 0.5:
                victim = victims.pop(0)
                runtime.apply(Requeue(at=runtime.now(), job=victim.job, task=victim.task))
            for _ in range(rng.randrange(4)):
                await asyncio.sleep(0)
        scheduling.cancel()
        recorder.close()

    asyncio.run(play())
    return decisions_path(path).read_text()


def replay(path):
    result = moorage("simulate", path, "--decisions", path.with_name("replayed"))
    assert result.returncode == 0, result.stderr
    return path.with_name("replayed").read_text()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SLICE_BUDGET", 2)
    return tmp_path / "recording.jsonl"


def test_it_replays_to_identical_decisions_and_keeps_no_other_tag(path):
    decided = record(path)
    assert {"place", "preempt", "finish"} <= {json.loads(line)["type"] for line in decided.splitlines()}
    assert replay(path) == decided
    assert path.read_text().startswith('{"type":"recording","version":1}\n')
    assert "hunter2" not in path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_full_recording_stops_and_still_replays(path, caplog):
    decided = record(path, max_bytes=20_000)
    assert 15_000 < path.stat().st_size + len(decided) < 20_100
    assert caplog.text.count("it is full") == 1
    assert replay(path) == decided


def test_a_recording_cut_by_a_crash_replays_up_to_the_cut(path):
    decided = record(path)
    path.write_bytes(path.read_bytes()[:-3000].rstrip(b"}\n"))
    replayed = replay(path)
    assert replayed and decided.startswith(replayed)


def test_a_full_disk_ends_the_recording_and_not_the_scheduler(path, caplog):
    engine = Engine()
    recorder = Recorder(path, engine)
    with Path("/dev/full").open("wb") as full:
        os.dup2(full.fileno(), recorder._events.fileno())
    for _ in range(2):
        recorder(event_from({"type": "cancel", "at": 0, "job": "job1"}), [])
    assert caplog.text.count("No space left") == 1


def test_a_restart_keeps_the_recording_before_and_no_other_file_is_overwritten(path):
    decided = record(path)
    for _ in range(3):
        Recorder(path, Engine()).close()
    assert replay(path.with_name("recording.jsonl.previous")) == decided
    path.write_text("partitions: []")
    with pytest.raises(MoorageError, match="not a recording"):
        Recorder(path, Engine())
    assert path.read_text() == "partitions: []"


def test_a_file_in_the_place_of_the_recording_before_is_not_overwritten(path):
    Recorder(path, Engine()).close()
    path.with_name("recording.jsonl.previous").write_text("notes")
    with pytest.raises(MoorageError, match="previous exists and is not a recording"):
        Recorder(path, Engine())

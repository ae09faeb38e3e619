"""What the first release stored keeps opening. It wrote the `version_1` files, which must never change."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from moorage.model.errors import MoorageError
from tests.support import moorage, require

HERE = Path(__file__).parents[1] / "support"
RECORD = '{"shepherd":27014,"outcome":{"cause":"exit","status":5,"at":1698791100.0,"detail":""}}'


def test_its_state_opens_whole_and_its_unfinished_jobs_go_on(server):
    require(os.geteuid() == 0, "root, who owns the stored jobs")
    for folder in "runs", "logs":
        (server.state / folder).mkdir(parents=True)
    with closing(sqlite3.connect(server.state / "jobs.sqlite")) as database:
        database.executescript((HERE / "version_1.sql").read_text())
    (server.state / "runs/2-1.1.json").write_text(RECORD.ljust(1024))
    (server.state / "logs/2-0.log").write_text("0\n")
    client = server.start("--keep-days", 36_500, cpus=2, gpus=2).client

    assert [client.wait(job).exit_status for job in (1, 2, 3, 4)] == [3, 5, 0, 0]
    first, array = client.job(1), client.job(2)
    assert (first.job.name, first.job.request.memory, first.job.request.time) == ("first", 2**30, 60)
    assert (first.command.words, first.command.environment[b"PATH"]) == ([b"sh", b"-c", b"exit 3"], b"/bin:/usr/bin")
    assert [(task.exit_status, task.starts) for task in array.tasks] == [(0, 1), (5, 1), (0, 1)]
    assert array.tasks[1].devices == ("GPU-00000000",)
    assert (server.log(2), server.log(3)) == ("0\n2\n", "later\n")
    assert server.submit("true") == 5


@pytest.mark.parametrize("reason", ["null", '"it was evicted"'])
def test_its_running_task_is_adopted_and_gets_no_message_but_a_stop(server, reason):
    """This process stands in for its supervisor, which took anything on the pipe for an order to stop."""
    require(os.geteuid() == 0, "root, who owns the stored jobs")
    (server.state / "runs").mkdir(parents=True)
    script = (HERE / "version_1.sql").read_text().replace('"time":null', '"time":1e9')
    with closing(sqlite3.connect(server.state / "jobs.sqlite")) as database:
        database.executescript(script.replace('"exit_status":null,"reason":null}\'', f'"reason":{reason}}}\''))
    (server.state / "runs/2-1.1.json").write_text(f'{{"shepherd":{os.getpid()}}}')
    os.mkfifo(server.state / "runs/2-1.1")
    with os.fdopen(os.open(server.state / "runs/2-1.1", os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        client = server.start("--keep-days", 36_500, cpus=2, gpus=2).client
        with pytest.raises(MoorageError, match="can only be stopped"):
            client.signal(2, "USR1")
        assert (server.job(2).running, pipe.read() is None) == (1, reason == "null")
        client.cancel(2)
        assert pipe.read()


def test_a_private_server_takes_up_its_settings(server):
    server.state.mkdir()
    with closing(sqlite3.connect(server.state / "jobs.sqlite")) as database:
        database.executescript((HERE / "version_1.sql").read_text() + "DELETE FROM jobs WHERE id > 1;")
    try:
        assert [job["name"] for job in json.loads(server.cli("jobs", "--json").stdout)] == ["first"]
    finally:
        server.start()  # The private one exits.


def test_its_recording_replays(tmp_path):
    replay = moorage("simulate", HERE / "version_1.jsonl", "--decisions", tmp_path / "decided")
    assert replay.returncode == 0, replay.stderr
    decided = [json.loads(line) for line in (tmp_path / "decided").read_text().splitlines()]
    assert [(each["task"], each.get("devices")) for each in decided if each["type"] == "place"] == [
        ("1-0", None),
        ("2-0", ["GPU-00000000"]),
        ("2-1", ["GPU-00000000"]),
    ]
    assert [each["job"] for each in decided if each["type"] == "accept"] == ["1", "2", "3"]

"""A full disk, a damaged database and a clock that is set."""

import os

import pytest

from moorage.host.client.client import Client
from moorage.model.errors import MoorageError
from tests.host.support.queues import PREEMPTING
from tests.host.support.server import Mounts, can_unshare
from tests.support import eventually, require

# The server's wall clock is ahead by the number of seconds in the file `ahead`.
MOVABLE_CLOCK = """
import pathlib, time
real, ahead = time.time, pathlib.Path(__file__).with_name("ahead")
time.time = lambda: real() + float(ahead.read_text() or 0)
"""


def test_on_a_full_disk_a_change_is_refused_and_has_no_effect(server):
    require(can_unshare("--mount"), "root with mount namespaces")
    server.state.mkdir()
    with Mounts(f"mount -t tmpfs -o size=4m,mode=755 tmpfs {server.state}") as mounts:
        disk = mounts.seen_from_outside(server.state)
        server.prefix, server.client = mounts.prefix, Client(disk, start_server=False)
        client = server.start(cpus=2).client
        running, job = server.submit("echo $$ > pid; exec sleep 600", cpus=2), server.submit("true", count=2)
        eventually((server.folder / "pid").exists)
        with pytest.raises(OSError, match="No space"):
            (disk / "ballast").write_bytes(bytes(4 << 20))
        before = server.job(job)
        changes = (
            lambda: client.cancel(job),
            lambda: client.cancel(job, [1]),
            client.cancel_all,
            lambda: client.hold(job),
            lambda: client.update(job, time=9),
            lambda: client.requeue(running),
            client.drain,
        )
        for change in changes:
            with pytest.raises(MoorageError, match=r"nothing was changed.*disk is full"):
                change()
            assert server.job(job) == before
        client.signal(running, "KILL")
        assert client.wait(running).exit_status == 137
        (disk / "ballast").unlink()
        assert client.wait(job).completed == 2


@pytest.mark.parametrize("content", [b"", b"no database" * 500], ids=["empty", "overwritten"])
def test_a_ruined_database_is_refused_and_without_it_tasks_keep_their_gpus_and_logs(server, content):
    os.mkfifo(server.folder / "gate")
    old = server.start(cpus=2, gpus=2).submit("echo old; read _ < gate", gpus=2, cpus=1)
    eventually(lambda: server.log(old))
    server.stop()
    (server.state / "jobs.sqlite").write_bytes(content)
    assert "jobs.sqlite is damaged" in server.cli("submit", "true").stderr

    (server.state / "jobs.sqlite").unlink()
    new = server.start().submit("echo new", gpus=1)
    assert f"task {old}-0 is not in the database, and still runs" in server.cli("why", new).stdout
    assert (new, server.job(new).state) == (old + 1, "waiting")
    server.open("gate")
    assert server.output(new) == "new\n"


def test_a_bad_row_costs_only_its_own_job(server):
    server.start(cpus=2)
    bad_job, bad_command, bad_task, good = (server.submit("echo ran", hold=True, count=2) for _ in range(4))
    bad_item = server.submit("true {}", each=["a"], hold=True)
    follower = server.submit("true", after=[bad_job])
    server.client.hold(bad_task, [0])
    server.stop()
    server.in_database("UPDATE jobs SET entry = ? WHERE id = ?", b'{"job":{"id":\xff', bad_job)
    server.in_database("UPDATE commands SET command = 7 WHERE job = ?", bad_command)
    server.in_database("UPDATE tasks SET task = '[]'")
    server.in_database("UPDATE facts SET value = 'x' WHERE name = 'memory'")
    server.in_database("DELETE FROM items")
    client = server.start().client
    client.release(bad_item)
    assert "damaged" in client.wait(bad_item).reason
    for job in bad_command, bad_task, good:
        client.release(job)
    ended = [client.wait(job) for job in (bad_job, bad_command, bad_task, good, follower)]
    assert [job.state for job in ended] == ["lost", "failed", "lost", "completed", "cancelled"]
    assert all("damaged" in job.reason for job in ended[:3])
    assert [job.state for job in client.jobs(limit=9).jobs if job.id != bad_item] == [job.state for job in ended]
    assert "cannot start again" in server.cli("requeue", bad_job).stderr


@pytest.mark.parametrize("restarts", [False, True])
def test_a_clock_that_steps_ahead_and_back_does_not_stop_preemption(server, restarts):
    (server.folder / "sitecustomize.py").write_text(MOVABLE_CLOCK)
    server.env["PYTHONPATH"] = str(server.folder)
    (ahead := server.folder / "ahead").write_text("86400" if restarts else "0")
    server.start(cpus=2, config=PREEMPTING)
    ahead.write_text("86400")
    server.until(server.submit("sleep 600", cpus=2), "running")
    if restarts:
        server.stop()
    ahead.write_text("0")
    if restarts:
        server.start()
    assert server.client.wait(server.submit("true", queue="b")).state == "completed"

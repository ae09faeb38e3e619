import os
import random
import signal
import subprocess
import threading
import time
from contextlib import suppress

import pytest
from msgspec.structs import replace

from moorage.host.client.client import Client, enqueue_call
from moorage.host.client.connection import NoServer
from moorage.model.errors import MoorageError
from tests.host.support.server import Mounts, can_unshare, is_alive, pid_in, shell
from tests.support import eventually, require


def test_a_job_is_stored_once_before_submit_returns(host):
    call = enqueue_call(["true"], {})
    job = host.client.enqueue(call).id
    assert host.in_database("SELECT max(id) FROM jobs") == [(job,)]
    assert host.client.enqueue(call).id == job


def test_a_run_whose_job_is_forgotten_does_not_start_it_again(host):
    with pytest.raises(MoorageError, match="no longer knows this job"):
        host.client.enqueue(replace(enqueue_call(["true"], {}), accepted=True))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_jobs_outlive_the_server_with_their_status_their_gpus_and_their_order(server, number):
    server.start(cpus=2, gpus=2)
    ends_meanwhile, goes_on = server.hold("first", status=3, gpus=1), server.hold("second", status=4, gpus=1)
    waiting = [server.submit(f"echo {n} $CUDA_VISIBLE_DEVICES >> order", gpus=1) for n in range(3)]
    follower = server.submit("true", after=waiting)
    (freed,) = server.client.job(ends_meanwhile).tasks[0].gpus
    eventually(lambda: len(list(server.state.glob("runs/*.json"))) == 2)
    server.stop(number)
    server.open("first")
    server.start()
    assert [server.client.wait(job).exit_status for job in (ends_meanwhile, follower)] == [3, 0]
    assert (server.folder / "order").read_text().splitlines() == [f"{n} {freed}" for n in range(3)]
    server.open("second")
    assert server.client.wait(goes_on).exit_status == 4


def test_run_carries_on_across_a_restart(server):
    server.start(cpus=2)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with server.spawn("run", "--cpus", 2, *shell("echo begun; cat; exit 3"), **pipes) as running:
        assert running.stdout.readline() == "begun\n"
        with server.spawn("run", "echo", "my turn", **pipes) as waiting:
            eventually(lambda: len(server.client.jobs().jobs) == 2)
            server.restart()
            assert (running.communicate("typed")[0], running.returncode) == ("typed", 3)
            assert (waiting.communicate()[0], waiting.returncode) == ("my turn\n", 0)


def test_killing_the_server_at_random_moments_loses_nothing_and_starts_nothing_twice(server):
    rng = random.Random(5)
    server.start(cpus=8)
    plans = [(rng.choice([0, 0, 0.01, 0.3]), rng.randrange(4)) for _ in range(200)]
    statuses = {}

    def submit_all():
        for number, (seconds, status) in enumerate(plans):
            line = f"echo {number} >> started; sleep {seconds}; exit {status}"
            call = enqueue_call(shell(line), {"folder": server.folder})
            while len(statuses) == number:
                with suppress(NoServer):
                    statuses[server.client.enqueue(call).id] = status
                time.sleep(0.005)

    submitter = threading.Thread(target=submit_all, daemon=True)
    submitter.start()
    for moment in sorted(rng.sample(range(200), 8)):
        eventually(lambda moment=moment: len(statuses) >= moment)
        time.sleep(rng.random() / 50)
        server.restart()
    submitter.join()
    assert {job: server.client.wait(job).exit_status for job in statuses} == statuses
    assert sorted(map(int, (server.folder / "started").read_text().split())) == list(range(200))
    assert len(server.client.jobs().jobs) == 200
    assert not any(queue.used or queue.pending for queue in server.client.queues())
    eventually(lambda: not list(server.state.glob("runs/*")))


def test_a_half_done_array_goes_on_where_it_was(server):
    server.start(cpus=2)
    job = server.submit("echo $MOORAGE_TASK_INDEX >> started; sleep 0.02", count=40)
    eventually(lambda: server.job(job).completed > 5)
    server.restart()
    assert server.client.wait(job).completed == 40
    assert sorted(map(int, (server.folder / "started").read_text().split())) == list(range(40))


def test_a_gang_that_is_being_cancelled_keeps_its_room_across_a_restart(server):
    server.start("--grace", 600, cpus=4)
    os.mkfifo(server.folder / "gate")
    gang = server.submit("trap '' TERM; echo ready; read _ < gate", count=2, cpus=2, gang=True)
    follower = server.submit("true", cpus=4)
    eventually(lambda: server.log(gang) == "ready\n" * 2)
    server.client.cancel(gang)
    server.restart()
    assert (server.job(gang).running, server.job(follower).state) == (2, "waiting")
    gate = os.open(server.folder / "gate", os.O_RDWR)
    os.write(gate, b"\n\n")
    assert [server.client.wait(job).state for job in (gang, follower)] == ["cancelled", "completed"]
    os.close(gate)


def test_after_a_reboot_running_jobs_are_lost_and_their_process_ids_are_not_trusted(server):
    server.start(cpus=2)
    running = [server.submit(f"echo $$ >> pid{n}; exec sleep 600") for n in range(2)]
    waiting = server.submit("true")
    pids = [pid_in(server.folder / f"pid{n}") for n in range(2)]
    server.kill_everything()
    server.in_database("UPDATE facts SET value = ? WHERE name = 'boot'", b'"an earlier boot"')
    unsynced, reused = sorted(server.state.glob("runs/*.json"))
    unsynced.unlink()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        reused.write_text(f'{{"shepherd": {stranger.pid}}}')
        server.start()
        assert [server.client.cancel(job).state for job in running] == ["lost", "lost"]
        assert server.client.wait(waiting).state == "completed"
        assert stranger.poll() is None
    assert [pid_in(server.folder / f"pid{n}") for n in range(2)] == pids


def test_a_time_limit_needs_no_server(server):
    job = server.start().submit("echo $$ > pid; exec sleep 600", time=1)
    pid = pid_in(server.folder / "pid")
    server.kill()
    eventually(lambda: not is_alive(pid))
    assert server.start().client.wait(job).state == "timed-out"


def test_a_second_server_refuses_to_start(host):
    second = host.cli("serve", "--listen", "127.0.0.1:0")
    assert second.returncode == 1
    assert f"another server (process {host.process.pid}) already uses this state" in second.stderr
    assert host.client.server_info().pid == host.process.pid


def test_old_jobs_and_logs_expire_and_their_ids_are_not_used_again(server):
    server.start("--keep-days", 0.5 / 86_400, cpus=2)
    running, old = server.submit("echo new; sleep 600"), server.submit("echo old")
    eventually(lambda: [job.id for job in server.client.jobs().jobs] == [running])
    eventually(lambda: [path.name for path in server.state.glob("logs/*")] == [f"{running}-0.log"])
    server.restart()
    assert server.submit("true") > old


def test_a_newer_database_is_refused(server):
    server.state.mkdir()
    server.in_database("PRAGMA user_version = 99")
    assert "has format 99, which needs a newer Moorage" in server.cli("submit", "true").stderr


def test_a_full_disk_refuses_new_jobs_and_loses_none(server):
    require(can_unshare("--mount"), "root with mount namespaces")
    server.state.mkdir()
    with Mounts(f"mount -t tmpfs -o size=4m,mode=755 tmpfs {server.state}") as mounts:
        disk = mounts.seen_from_outside(server.state)
        server.prefix, server.client = mounts.prefix, Client(disk, start_server=False)
        server.start(cpus=2)
        running = server.hold("gate", status=3, cpus=2)
        waiting = server.submit("echo once >> started")
        eventually(lambda: list(disk.glob("runs/*.json")))
        with pytest.raises(OSError, match="No space"):
            (disk / "ballast").write_bytes(bytes(4 << 20))

        with pytest.raises(MoorageError, match=r"not accepted.*disk is full"):
            server.submit("echo refused >> started")
        server.open("gate")
        assert server.client.wait(running).exit_status == 3
        eventually(lambda: "no job can start" in "".join(server.client.server_info().remarks))
        server.restart()
        assert server.client.wait(running).exit_status == 3
        assert not (server.folder / "started").exists()

        (disk / "ballast").unlink()
        assert server.client.wait(waiting).state == "completed"
        assert (server.folder / "started").read_text() == "once\n"
        assert len(server.client.jobs().jobs) == 2

import os
import re
import subprocess
from types import SimpleNamespace

import pytest

from moorage.host.api.settings import Settings
from moorage.host.client.client import Client
from moorage.host.supervisor.logs import TAIL_BYTES, Log
from tests.host.support.server import Mounts, can_unshare
from tests.support import eventually, moorage, require

MIB = 2**20
NUMBERS = "".join(f"{number}\n" for number in range(1, 1_000_001))


def test_the_limit_is_a_gibibyte_by_default():
    assert Settings().log_limit == 2**30
    assert "[default: 1Gi]" in " ".join(moorage("serve", "--help").stdout.split())


@pytest.mark.parametrize("size", ["0", "100", "much"])
def test_a_bad_limit_is_refused(size):
    refused = moorage("serve", "--log-limit", size)
    assert (refused.returncode, "--log-limit" in refused.stderr) == (2, True)


def test_a_log_at_its_limit_keeps_its_start_and_its_end_and_says_so_with_no_server(server):
    server.start("--log-limit", "1Mi", cpus=2)
    job = server.submit("echo ready > ready; until [ -e go ]; do sleep 0.02; done; seq 1000000; touch done")
    eventually((server.folder / "ready").exists)
    server.kill()
    (server.folder / "go").touch()
    eventually((server.folder / "done").exists)
    server.start()

    missing = len(NUMBERS) - MIB - TAIL_BYTES
    cause = "because a log may have at most 1,048,576 bytes (`moorage serve --log-limit`)"
    notices = f"\nmoorage: output is left out from here on, {cause}\nmoorage: {missing:,} bytes were left out\n"
    assert server.output(job) == NUMBERS[:MIB] + notices + NUMBERS[-TAIL_BYTES:]
    for command in ("wait", "logs", "why", "jobs"):
        told = server.cli(command, job)
        assert told.returncode == 0
        assert f"{missing:,} bytes of output are missing from its log, {cause}" in told.stdout + told.stderr


def test_a_log_that_just_fits_is_whole_and_a_failure_outranks_a_cut_log(server):
    server.start("--log-limit", "1Mi", cpus=2)
    fits = server.submit("head -c 1M /dev/zero")
    assert (len(server.output(fits)), server.job(fits).reason) == (MIB, None)
    fails = server.submit("[ $MOORAGE_TASK_INDEX = 1 ] && exit 3; seq 1000000", count=2, cpus=2)
    assert server.client.wait(fails).reason == "task 1: it exited with status 3"
    assert "moorage: task 0: " in server.cli("logs", fails).stderr


@pytest.mark.parametrize(
    ("free", "held", "kept"), [(1025, 300, True), (1023, 300, False), (257, 255, True), (255, 0, False)]
)
def test_a_large_disk_keeps_a_fixed_reserve(tmp_path, monkeypatch, free, held, kept):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_frsize=MIB, f_blocks=10**6, f_bavail=free))
    with (tmp_path / "1-0.log").open("w") as earlier:
        earlier.truncate(held * MIB)
    log = Log(tmp_path / "2-0.log", os.geteuid(), 2**30)
    log.add(b"hello\n")
    log.close()
    assert ((tmp_path / "2-0.log").read_text() == "hello\n", not log.loss) == (kept, kept)


def test_opening_standard_error_again_overwrites_nothing(host):
    assert host.output(host.submit("echo one; echo two > /dev/stderr; echo three")) == "one\ntwo\nthree\n"


def test_output_that_a_full_disk_refuses_is_counted_and_the_log_goes_on_once_there_is_room(server):
    require(can_unshare("--mount"), "root with mount namespaces")
    server.state.mkdir()
    with Mounts(f"mount -t tmpfs -o size=32m,mode=755 tmpfs {server.state}") as mounts:
        disk = mounts.seen_from_outside(server.state)
        server.prefix, server.client = mounts.prefix, Client(disk, start_server=False)
        steps = "echo first; step full; seq 1000000; touch said; step freed; echo last"
        job = server.start().submit(f"step() {{ until [ -e $1 ]; do sleep 0.02; done; }}; {steps}")
        eventually(lambda: server.log(job))
        assert subprocess.run(["cp", "/dev/zero", disk / "ballast"], capture_output=True).returncode
        (server.folder / "full").touch()
        eventually((server.folder / "said").exists)
        (disk / "ballast").unlink()
        (server.folder / "freed").touch()

        log = server.output(job)
        start, missing, end = re.split(r"moorage: ([\d,]+) bytes were left out\n", log)
        assert start.startswith("first\n\nmoorage: output is left out from here on")
        assert end == NUMBERS[int(missing.replace(",", "")) :] + "last\n"
        assert server.job(job).reason.startswith(f"{missing} bytes of output are missing")

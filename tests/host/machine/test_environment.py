"""Kernels, file systems and drivers that behave otherwise than this machine's."""

import asyncio
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage.devices.nvml import Nvml
from moorage.engine.engine import Engine
from moorage.host.api import paths
from moorage.host.machine import node_monitor
from moorage.host.machine.runs import Runs
from moorage.host.supervisor import fd_passing, linux
from moorage.model.errors import MoorageError
from moorage.model.quantity import GPU
from moorage.model.topology import Device
from moorage.runtime.loop import Runtime
from tests.support import eventually

MIB = 2**20


@pytest.mark.parametrize(("kind", "name"), [("ext4", "moorage"), ("nfs4", f"moorage-{os.uname().nodename}")])
def test_machines_that_share_a_home_keep_their_states_apart(tmp_path, monkeypatch, kind, name):
    device = tmp_path.stat().st_dev
    mounts = tmp_path / "mountinfo"
    mounts.write_text(f"36 35 {os.major(device)}:{os.minor(device)} / /home rw shared:1 - {kind} store:/home rw\n")
    monkeypatch.setattr(paths, "MOUNTS", mounts)
    monkeypatch.delenv(paths.STATE_VARIABLE, raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "not/yet"))
    assert paths.state_dir() == tmp_path / "not/yet" / name


def test_memory_is_limited_on_a_kernel_that_does_not_split_shares_by_kind(monkeypatch):
    tables = {"status": {b"RssAnon:": 100 * MIB}, "smaps_rollup": {b"Pss:": 60 * MIB}}
    monkeypatch.setattr(linux, "_sizes_in", lambda table: tables[table.rpartition("/")[2]])
    assert [linux.memory_above([1, 2], limit * MIB) for limit in (110, 130)] == [120 * MIB, 0]


def test_a_kernel_that_cannot_list_children_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "can_find_children", lambda: False)
    with pytest.raises(MoorageError, match="CONFIG_PROC_CHILDREN"):
        Runs(tmp_path, None)


def test_a_signal_in_the_middle_of_a_launch_loses_none_of_it():
    near, far = socket.socketpair()
    reader, received = threading.get_ident(), []

    def has_read_all():
        try:
            return not near.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return True

    def send():
        far.sendall((4).to_bytes(fd_passing.LENGTH_BYTES) + b"ab")
        eventually(has_read_all)
        signal.pthread_kill(reader, signal.SIGUSR1)
        eventually(lambda: received)
        far.sendall(b"cd")

    before = signal.signal(signal.SIGUSR1, lambda *_: received.append(True))
    try:
        with near, far, ThreadPoolExecutor(1) as sender:
            sender.submit(send)
            assert fd_passing.receive(near) == (b"abcd", [])
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_gpu_that_hangs_holds_up_no_submission_for_long(monkeypatch):
    released, polls = threading.Event(), []
    monkeypatch.setattr(Nvml, "gpus", lambda _: (Device("GPU-hangs", GPU, address="0000:01:00.0"),))
    monkeypatch.setattr(Nvml, "poll", lambda *_: polls.append(released.wait()) or {})
    monkeypatch.setattr(node_monitor, "REFRESH_TIMEOUT_SECONDS", 0.05)

    async def submit_twice():
        node = node_monitor.NodeMonitor(None, Runtime(Engine()), dict, set)
        await node.refresh_with_timeout()
        await node.refresh_with_timeout()

    try:
        asyncio.run(submit_twice())
        assert not polls
    finally:
        released.set()


def test_a_broken_driver_is_named_in_the_remarks_and_to_jobs_that_need_it(server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import pynvml\n"
        "def fail(): raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)\n"
        "pynvml.nvmlInit = fail\n"
    )
    server.env["PYTHONPATH"] = str(tmp_path)
    [print_notice] = server.start().client.server_info().remarks
    assert "version mismatch" in print_notice
    with pytest.raises(MoorageError, match="version mismatch"):
        server.submit("true", gpus=1)
    assert server.client.wait(server.submit("true")).state == "completed"

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from moorage.host.client.connection import NoServer
from tests.host.support.server import is_alive
from tests.support import eventually

LEAVES_SOON = """
import asyncio, pathlib, sys
from moorage.host.controller import main
state = pathlib.Path(sys.argv[1])
main.take_lock(state)
asyncio.run(main.serve(state, None, lambda about: print(flush=True), idle_seconds=0.2))
"""

TWO_QUEUES = "partitions: [{name: default, queues: [{name: root, submitacl: '*', queues: [{name: a}, {name: b}]}]}]"


@pytest.fixture
def nobody(server):
    """A state without a server, where whichever one the test starts is stopped afterwards."""
    yield server
    with suppress(NoServer):
        if not server.process or server.process.poll() is not None:
            os.kill(server.client.server_info().pid, signal.SIGTERM)


def test_racing_clients_share_one_private_server_however_deep_its_folder(nobody):
    nobody.env["MOORAGE_STATE_DIR"] = str(deep := nobody.folder / ("long" * 40))
    nobody.state.symlink_to(deep)
    runs = [nobody.spawn("run", "printenv", "MOORAGE_JOB_ID", stdout=subprocess.PIPE) for _ in range(3)]
    assert sorted(int(run.communicate()[0]) for run in runs) == [1, 2, 3]
    assert nobody.client.server_info().url is None


def test_a_private_server_exits_for_serve_and_later_carries_on_under_the_same_settings(nobody):
    assert nobody.cli("run", "true").returncode == 0
    private, job = nobody.client.server_info().pid, nobody.hold("gate", status=2)
    nobody.until(job, "running")
    nobody.start(config=TWO_QUEUES)
    eventually(lambda: not is_alive(private))
    nobody.open("gate")
    assert nobody.client.wait(job).exit_status == 2
    assert nobody.stop() == 0
    assert nobody.cli("run", "--queue", "b", "printenv", "MOORAGE_QUEUE").stdout == "root.b\n"


def test_a_private_server_leaves_when_idle_but_not_before(server):
    server.start().hold("gate")
    server.stop()
    with subprocess.Popen([sys.executable, "-c", LEAVES_SOON, server.state], stdout=subprocess.PIPE) as private:
        private.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            private.wait(0.6)
        server.open("gate")
        assert private.wait() == 0


def test_a_shared_folder_is_refused_as_state(server):
    server.state.mkdir()
    server.state.chmod(0o1777)
    assert "is not a directory of your own" in server.cli("run", "true").stderr
